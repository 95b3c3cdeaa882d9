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
_SETTINGS, _PER_ROW, _ADDRESSES = map(struct.Struct, ("9q3d2q", "10q", "9q"))
_NO_ROWS = bytes(_PER_ROW.size)


@functools.lru_cache(maxsize=1024)
def _packed(layout: Layout, settings: tuple[float, ...]) -> bytes:
    dtypes = _CODES[layout.dtype], _CODES[layout.layer_dtype]
    return _SETTINGS.pack(layout.rows, layout.vocab, layout.layers, *dtypes, *layout.strides, *settings)


def _packed_rows(per_row: PerRow) -> bytes:
    numbers: list[int] = []
    for values in per_row:
        numbers += (0, 0) if values is None else (values.data_ptr(), row_step(values))
    return _PER_ROW.pack(*numbers)


def run(layout: Layout, logits: Tensor, layer_logits: Tensor | None, rule: Rule, out: Outputs) -> None:
    result, entropy, weight, token, log_prob, contested = out
    addresses = _ADDRESSES.pack(  # written out, as a loop would add a twentieth to a small call
        torch.get_num_threads(),
        logits.data_ptr(),
        0 if layer_logits is None else layer_logits.data_ptr(),
        0 if result is None else result.data_ptr(),
        0 if entropy is None else entropy.data_ptr(),
        0 if weight is None else weight.data_ptr(),
        0 if token is None else token.data_ptr(),
        0 if log_prob is None else log_prob.data_ptr(),
        0 if contested is None else contested.data_ptr(),
    )
    per_row = rule.per_row
    kernel(_packed(layout, rule[:-1]) + (_NO_ROWS if per_row is None else _packed_rows(per_row)) + addresses)
