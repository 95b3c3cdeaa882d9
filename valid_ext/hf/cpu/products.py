"""Matrix products through oneDNN, which reads the weights where they are.

torch gives float32 products to MKL. On AMD processors that takes twice oneDNN's time, and for the few rows of
a decoding step it reads the weights more than once.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from valid_ext.hf import compat
from valid_ext.hf.cpu import stock

_GELUS = {"GELUTanh": "gelu_tanh", "NewGELUActivation": "gelu_tanh", "GELUActivation": "gelu"}  # by class


@functools.cache
def dtypes() -> tuple[torch.dtype, ...]:
    """Those in which oneDNN is the faster on this processor."""
    has = torch.cpu.get_capabilities()
    if not (has.get("sse4a") and has.get("avx2") and torch.backends.mkldnn.is_available()):  # AMD's alone
        return ()
    return (torch.float32, torch.bfloat16) if compat.has_native_bfloat16() else (torch.float32,)


class _Linear(nn.Linear):
    gelu = ""  # one that has been made part of this module

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if input.dtype is weight.dtype and input.numel() and not torch.is_autocast_enabled("cpu"):
            return compat.onednn_linear(input, weight, self.bias, self.gelu)
        output = super().forward(input)
        return nn.functional.gelu(output, approximate=self.gelu[5:] or "none") if self.gelu else output


def suits(module: Any) -> bool:
    if type(module) is not nn.Linear or type(weight := module.weight) is not nn.Parameter:  # or is quantised
        return False
    plain = weight.is_cpu and weight.layout is torch.strided and weight.is_contiguous()
    return plain and weight.dtype in dtypes() and stock.has_own_forward(nn.Linear)


def install(linear: nn.Module) -> None:
    linear.__class__ = _Linear


def _in_order(network: Any, states: Any) -> Any:
    """The forward of a vision block's two-layer network, in the words that transformers always uses."""
    states = network.fc1(states)
    states = network.activation_fn(states)
    states = network.fc2(states)
    return states


def gelu_of(network: Any) -> str | None:
    """The GELU that can go into the first product of such a network. Others gate with it, or use it twice."""
    code, usual = getattr(type(network).forward, "__code__", None), _in_order.__code__
    if code is None or (code.co_names, code.co_code) != (usual.co_names, usual.co_code):
        return None
    first, activation = network.fc1, network.activation_fn
    gelu = _GELUS.get(type(activation).__name__)
    if not (gelu and suits(first) and stock.has_own_forward(type(activation))):
        return None
    return None if compat.is_watched(first) or compat.is_watched(activation) else gelu


def fuse_gelu(network: Any) -> None:
    """After `install` on its products."""
    network.fc1.gelu = _GELUS[type(network.activation_fn).__name__]
    network.activation_fn = nn.Identity()
