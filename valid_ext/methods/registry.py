"""The built-in methods: those that this package exports."""

from typing import Any

import valid_ext.methods
from valid_ext.methods.method import Method


def built_in() -> dict[str, type[Method]]:
    """By the name of the class."""
    exports = {name: getattr(valid_ext.methods, name) for name in valid_ext.methods.__all__}
    return {name: kind for name, kind in exports.items() if is_method_class(kind) and kind is not Method}


def presets() -> dict[str, tuple[type[Method], dict[str, Any]]]:
    """Each name in `parse_method`, with its class and settings."""
    return {
        name: (kind, settings)
        for kind in built_in().values()
        for name, settings in (vars(kind).get("presets") or {kind.__name__.lower(): {}}).items()
    }


def is_method_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Method)
