"""Tells whether code is still torch's or transformers' own. A faster path may stand in only for that.

Libraries such as Liger, and research code that steers attention, replace functions for every model at once.
"""

from typing import Any

from torch import nn

_LIBRARIES = ("torch.", "transformers.", "kernels.")  # transformers wraps some functions with the last


def is_from(function: Any, module: str) -> bool:
    """Whether `function` stands in that module of one of the libraries, and no other code has wrapped it."""
    if isinstance(function, nn.Module):  # `kernels` turns a function into one, and names its class after it
        return type(function).__module__ == module
    home = getattr(function, "__globals__", {}).get("__name__", "")  # `functools.wraps` copies `__module__`
    if not home.startswith(_LIBRARIES):
        return False
    return is_from(function.__wrapped__, module) if hasattr(function, "__wrapped__") else home == module


def has_own_forward(kind: Any) -> bool:
    return is_from(kind.forward, kind.__module__)
