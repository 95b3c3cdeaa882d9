"""The two kernels that serve a layout, and their grids."""

import functools
from typing import NamedTuple

import torch
import triton

from valid_ext.op.layout import Layout

from .arguments import STREAMS, Column, Columns, Outputs, Rule, Stack
from .finish import finish_kernel
from .launch import TABLE, Launcher, Type, Variant, settings_for
from .merge import contested_kernel
from .moments import moments_kernel

_POINTERS = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.float16: "*fp16"}
_INT, _FLOAT, _FLOATS = Type("i32"), Type("fp32"), Type("*fp32")


def variants(
    dtypes: tuple[torch.dtype, torch.dtype],
    vocab: int,
    layers: int,
    aligned: bool,  # addresses are multiples of 16 bytes, and the vocabulary and strides of 8 elements
    logit_space: bool,
    per_row: tuple[bool, ...],  # which of `Columns` are given
) -> tuple[Variant, Variant]:
    """No layers means `contested`."""
    settings = settings_for(vocab, dtypes[1])
    block = settings["block"]
    bytes_, elements = (16, 8) if aligned else (1, 1)
    stride, result = Type("i64", elements), Type("*fp32", bytes_)
    logits, layer_logits = (Type(_POINTERS[dtype], bytes_) for dtype in dtypes)
    stack = Stack(logits, layer_logits, Type("i32", elements), stride, stride, stride, _INT)
    own = Columns._make(Column(_FLOATS, Type("i64")) if given else None for given in per_row)
    moments = Variant(
        moments_kernel, (stack, own.weight, _FLOATS, result, _INT), (block,), settings["warps"], True
    )

    chunks = max(128, triton.next_power_of_2(triton.cdiv(vocab, block)))
    if not layers:
        types = (_FLOATS, Type("*i1"), _INT, _FLOAT, own.beta)
        return moments, Variant(contested_kernel, types, (chunks,), 1, False)
    rule, out = (
        Rule(_INT, _FLOAT, _FLOAT, _FLOAT, _INT),
        Outputs(result, _FLOATS, _FLOATS, Type("*i64"), _FLOATS),
    )
    constants = (block, chunks, next(size for size in (8, 32, 128) if layers <= size), logit_space)
    warps = min(block // 256, 16)  # the scores take many registers a token
    return moments, Variant(finish_kernel, (stack, rule, own, out, _FLOATS, _INT), constants, warps, False)


class Plan(NamedTuple):
    moments: Launcher
    finish: Launcher
    sizes: tuple[int, ...]  # the rest of a `Stack`
    chunks: int
    parts: int  # programs that share a row in the second launch
    scratch: int


@functools.lru_cache(maxsize=1024)
def plan_for(layout: Layout, addresses_aligned: bool, logit_space: bool, per_row: tuple[bool, ...]) -> Plan:
    rows, vocab, layers = layout.rows, layout.vocab, layout.layers
    aligned = addresses_aligned and not any(size % 8 for size in (vocab, *layout.strides))
    first, second = variants((layout.dtype, layout.layer_dtype), vocab, layers, aligned, logit_space, per_row)
    chunks = triton.cdiv(vocab, first.constants[0])
    return Plan(
        first.launcher(layout.device),
        second.launcher(layout.device),
        (vocab, *layout.strides, layers),
        chunks,
        min(chunks, triton.cdiv(TABLE["finish_programs"], rows)),
        rows * (STREAMS.value + 3 * (layers + 1)) * chunks,
    )
