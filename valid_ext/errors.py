"""The errors for faults that the user can mend."""

import importlib
from types import ModuleType


class InputError(ValueError):
    """A file, option or model cannot be used. The message names it and says what would work."""


def import_with_extra(name: str) -> ModuleType:
    """Import a module that needs the extra `vlm`, and name that extra if a library is missing."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. This needs the extra: valid-ext[vlm]", name=error.name
        ) from error
