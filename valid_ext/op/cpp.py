"""The CPU back end: hands tensors' addresses to the C++ kernel."""

import importlib
import os

import torch
from torch import Tensor

NAME = "cpp"

KERNELS = importlib.import_module("valid_ext._C").kernels
_wanted = os.environ.get("VALID_CPU_ISA") or next(iter(KERNELS))
if _wanted not in KERNELS:
    raise ValueError(f"VALID_CPU_ISA is {_wanted!r}; this processor runs {', '.join(KERNELS)}")
kernel = KERNELS[_wanted]

_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # Dtype in csrc/job.h
_CPU = torch.device("cpu")  # named, since the default device may be another


def contested(logits: Tensor, beta: float) -> Tensor:
    rows, vocab = logits.shape
    result = torch.empty(rows, dtype=torch.bool, device=_CPU)
    kernel(
        rows, vocab, 0,
        logits.data_ptr(), _CODES[logits.dtype], logits.stride(0),
        0, 0, 0, 0,
        0, 0.0, beta, 0, False, False,
        0, 0, 0, result.data_ptr(),
        torch.get_num_threads(),
    )  # fmt: skip
    return result


def contrast(
    logits: Tensor,
    layer_logits: Tensor,
    k: int,
    alpha: float,
    beta: float,
    settings: Tensor | None,
    logit_space: bool,
    renormalize: bool,
    stats: bool,
) -> tuple[Tensor, ...]:
    rows, layers, vocab = layer_logits.shape
    row_stride, layer_stride, _ = layer_logits.stride()
    result = torch.empty(rows, vocab, dtype=torch.float32, device=_CPU)
    if stats:
        entropy, weight = result.new_empty(rows, layers), result.new_empty(rows, layers)
    kernel(
        rows, vocab, layers,
        logits.data_ptr(), _CODES[logits.dtype], logits.stride()[0],
        layer_logits.data_ptr(), _CODES[layer_logits.dtype], row_stride, layer_stride,
        k, alpha, beta, 0 if settings is None else settings.data_ptr(), logit_space, renormalize,
        result.data_ptr(), entropy.data_ptr() if stats else 0, weight.data_ptr() if stats else 0, 0,
        torch.get_num_threads(),
    )  # fmt: skip
    return (result, entropy, weight) if stats else (result,)
