"""The CPU back end: packs a call into the `Job` of csrc/job.h, and hands that to the C++ kernel."""

import functools
import importlib
import os
import struct

import torch
from torch import Tensor

from valid_ext.op.layout import Layout
from valid_ext.op.outputs import Outputs
from valid_ext.op.rule import PerRow, Rule, row_step

NAME = "cpp"

KERNELS = importlib.import_module("valid_ext._C").kernels
_wanted = os.environ.get("VALID_CPU_ISA") or next(iter(KERNELS))
if _wanted not in KERNELS:
    raise ValueError(f"VALID_CPU_ISA is {_wanted!r}; this processor runs {', '.join(KERNELS)}")
kernel = KERNELS[_wanted]

_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_LAYOUT, _RULE, _PER_ROW, _ADDRESSES = map(struct.Struct, ("8q", "q3d2q", "10q", "9q"))
_NO_ROWS = bytes(_PER_ROW.size)


@functools.lru_cache(maxsize=1024)
def _packed_layout(layout: Layout) -> bytes:
    dtypes = _CODES[layout.dtype], _CODES[layout.layer_dtype]
    return _LAYOUT.pack(layout.rows, layout.vocab, layout.layers, *dtypes, *layout.strides)


def _packed_rows(per_row: PerRow) -> bytes:
    numbers: list[int] = []
    for values in per_row:
        numbers += (0, 0) if values is None else (values.data_ptr(), row_step(values))
    return _PER_ROW.pack(*numbers)


def run(layout: Layout, logits: Tensor, layer_logits: Tensor | None, rule: Rule, out: Outputs) -> None:
    k, alpha, beta, temperature, logit_space, renormalize, per_row = rule
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (layer_logits, *out)]
    kernel(
        _packed_layout(layout)
        + _RULE.pack(k, alpha, beta, temperature, logit_space, renormalize)
        + (_NO_ROWS if per_row is None else _packed_rows(per_row))
        + _ADDRESSES.pack(torch.get_num_threads(), logits.data_ptr(), *addresses)
    )
