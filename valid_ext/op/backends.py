"""Which back end serves a device.

A back end is a module with `NAME` and the `contrast` and `contested` of definition.py. It is given
checked arguments: at least one row, a last stride of 1, and `k <= L`.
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


class _Unavailable(RuntimeError):
    pass


def _load(name: str, device: torch.device) -> ModuleType:
    if name == "cpp" and device.type != "cpu":
        raise _Unavailable("it takes CPU tensors only")
    try:
        module = importlib.import_module(_MODULES[name])
        if name == "triton":
            module.try_out(device)
    except (ImportError, RuntimeError) as error:
        raise _Unavailable(str(error)) from error
    return module


@functools.cache
def select(device: torch.device) -> ModuleType:
    """The back end for `device`. VALID_BACKEND is read once, on the device's first use."""
    forced = os.environ.get("VALID_BACKEND")
    if forced and forced not in _MODULES:
        raise ValueError(f"VALID_BACKEND is {forced!r}; allowed: {', '.join(_MODULES)}")
    name = forced or _FASTEST.get(device.type, "torch")
    try:
        return _load(name, device)
    except _Unavailable as error:
        problem = f"the {name} back end cannot run on {device.type}: {error}"
        if forced:
            raise RuntimeError(f"VALID_BACKEND is {name!r}, but {problem}") from error
    _warn_once(f"valid_ext is using its slower PyTorch fallback, as {problem}")
    return _load("torch", device)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def backend(device: torch.device | str | int) -> str:
    """The back end that runs the op on `device`: "triton", "cpp" or "torch"."""
    name: str = select(torch.device(device)).NAME
    return name
