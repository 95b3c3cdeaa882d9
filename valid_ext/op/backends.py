"""Which back end serves a device.

A back end is a module with `NAME` and `run(layout, logits, layer_logits, rule, out)`, as in definition.py.
Its arguments are checked, and its layout is direct. It raises `Unavailable` if it cannot run.
"""

import functools
import importlib
import os
import warnings
from types import ModuleType

import torch

_MODULES = {
    "triton": "valid_ext.triton_kernels",
    "cpp": "valid_ext.op.cpp",
    "torch": "valid_ext.op.definition",
}
_FASTEST = {"cuda": "triton", "cpu": "cpp"}


class Unavailable(RuntimeError):
    pass


def _wanted(device: torch.device) -> str:
    forced = os.environ.get("VALID_BACKEND")
    if forced and forced not in _MODULES:
        raise ValueError(f"VALID_BACKEND is {forced!r}; allowed: {', '.join(_MODULES)}")
    return forced or _FASTEST.get(device.type, "torch")


class _Chosen(dict[torch.device, ModuleType]):
    """VALID_BACKEND is read on a device's first use."""

    def __missing__(self, device: torch.device) -> ModuleType:
        name = _wanted(device)
        try:
            if name == "cpp" and device.type != "cpu":
                raise Unavailable("it takes CPU tensors only")
            module = importlib.import_module(_MODULES[name])
            if name == "triton":
                module.try_out(device)
        except (ImportError, RuntimeError) as error:
            return fall_back(device, error)
        self[device] = module
        return module


chosen = _Chosen()
select = chosen.__getitem__


def fall_back(device: torch.device, error: Exception) -> ModuleType:
    """Serve `device` with PyTorch from now on, unless its back end was forced."""
    name = _wanted(device)
    problem = f"the {name} back end cannot run on {device.type}: {error}"
    if os.environ.get("VALID_BACKEND"):
        raise RuntimeError(f"VALID_BACKEND is {name!r}, but {problem}") from error
    _warn_once(f"valid_ext is using its slower PyTorch fallback, as {problem}")
    chosen[device] = importlib.import_module(_MODULES["torch"])
    return chosen[device]


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def backend(device: torch.device | str | int) -> str:
    """The back end that runs the op on `device`: "triton", "cpp" or "torch"."""
    device = torch.device(device)
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())  # as a tensor names it
    name: str = select(device).NAME
    return name
