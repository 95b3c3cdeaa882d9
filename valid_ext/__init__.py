"""VaLiD, visual layer fusion contrastive decoding. Importing this registers `torch.ops.valid`."""

import importlib
import pkgutil
import sys
from typing import TYPE_CHECKING, Any

# A checkout shadows an installed copy, and only that one holds the compiled and the Triton kernels.
__path__ = pkgutil.extend_path(__path__, __name__)

if "_valid_command" not in sys.modules:
    from valid_ext import op  # noqa: F401

if TYPE_CHECKING:
    from valid_ext.decoding.generation import generate, generate_from
    from valid_ext.decoding.methods import M3ID, RITUAL, VCD, Chain, MaskOnly, VaLiD
    from valid_ext.decoding.settings import load_settings
    from valid_ext.decoding.streams import Streams
    from valid_ext.decoding.towers import Tower
    from valid_ext.op.backends import backend

__all__ = [
    "M3ID",
    "RITUAL",
    "VCD",
    "Chain",
    "MaskOnly",
    "Streams",
    "Tower",
    "VaLiD",
    "backend",
    "generate",
    "generate_from",
    "load_settings",
]

# Where to look for those names, so that transformers loads only with the first that needs it.
_MODULES = ("op.backends", "decoding.towers", "decoding.methods", "decoding.settings", "decoding.generation")


def __getattr__(name: str) -> Any:
    for module in _MODULES if name in __all__ else ():
        if found := getattr(importlib.import_module(f"valid_ext.{module}"), name, None):
            globals()[name] = found
            return found
    raise AttributeError(f"module 'valid_ext' has no attribute {name!r}")
