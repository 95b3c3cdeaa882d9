"""Methods as JSON: the file that `valid tune` saves. Reading one builds only built-in methods."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from valid_ext.errors import InputError
from valid_ext.methods.method import Method
from valid_ext.methods.registry import built_in
from valid_ext.methods.source import code_digest

FORMAT = {"format": "valid-settings", "version": 1}


def describe(method: Method) -> dict[str, Any]:
    values = {field.name: getattr(method, field.name) for field in fields(method)}
    plain = {name: describe(v) if isinstance(v, Method) else v for name, v in values.items()}
    kind = type(method)
    name = kind.__name__
    if kind not in built_in().values():
        name = f"{kind.__module__}:{kind.__qualname__}"
        plain = {"name_" if key == "name" else key: value for key, value in plain.items()}
        plain["code_digest"] = code_digest(kind)
    try:
        return {"name": name, **json.loads(json.dumps(plain))}
    except TypeError as error:
        raise InputError(f"the settings of {name} cannot be stored: {error}") from None


def from_description(description: dict[str, Any]) -> Method:
    values: dict[str, Any] = {
        name: from_description(v) if isinstance(v, dict) else v for name, v in description.items()
    }
    method: Method = built_in()[values.pop("name")](**values)
    return method


def load_settings(path: str | Path) -> Method:
    """The method in a file that `valid tune` saved."""
    try:
        stored = json.loads(Path(path).read_bytes())
        if {name: stored[name] for name in FORMAT} != FORMAT:
            raise ValueError(
                f"it is {stored['format']} version {stored['version']}, and this release reads {FORMAT}"
            )
        return from_description(stored["method"])
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise InputError(f"{path} does not hold usable settings: {cause}") from None
