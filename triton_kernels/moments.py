"""The first launch, the only pass over all the logits: each chunk of each stream becomes a few numbers."""

import triton
import triton.language as tl

from .arguments import RESULT, RUNNER_UP, STREAMS, TICKETS, Column, Stack

LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)
LOWEST = tl.constexpr(-3.4028234663852886e38)
INF = tl.constexpr(float("inf"))


@triton.jit
def row_scratch(scratch: tl.tensor, row: tl.tensor, layers: tl.tensor, chunks: tl.tensor) -> tl.tensor:
    return scratch + row * (STREAMS + 3 * (layers + 1)) * chunks


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """In float32, with -inf for masked lanes and for the dtype's minimum."""
    x = tl.load(pointers, mask, other=-INF).to(tl.float32)
    if pointers.dtype.element_ty == tl.float16:
        x = tl.where(x <= -65504.0, -INF, x)
    elif pointers.dtype.element_ty == tl.bfloat16:
        x = tl.where(x <= -3.3895313892515355e38, -INF, x)
    else:
        x = tl.where(x <= LOWEST, -INF, x)
    return x


@triton.jit
def load_base(stack: Stack, row: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return _load(stack.logits + row * stack.logits_stride + tokens, tokens < stack.vocab)


@triton.jit
def load_candidate(
    stack: Stack, row: tl.tensor, layer: tl.tensor, tokens: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    start = row * stack.row_stride + layer.to(tl.int64) * stack.layer_stride
    return _load(stack.layer_logits + start + tokens, mask)


@triton.jit
def _store_moments(x: tl.tensor, planes: tl.tensor, chunks: tl.tensor) -> tl.tensor:
    top = tl.max(x, 0)
    # A NaN or +inf reaches the mass as NaN. The floor keeps 0 * -inf out of the moment.
    y = (x - tl.maximum(top, LOWEST)) * LOG2E
    power = tl.exp2(y)
    tl.store(planes, top)
    tl.store(planes + chunks, tl.sum(power, 0))
    tl.store(planes + 2 * chunks, tl.sum(power * tl.maximum(y, LOWEST), 0))
    return top


@triton.jit
def moments_kernel(
    stack: Stack, weight: Column, scratch: tl.tensor, result: tl.tensor, task: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Grid: rows x chunks, then streams. The base's programs also fill the result and clear the tickets."""
    chunks = tl.cdiv(stack.vocab, BLOCK)
    row, chunk = (tl.program_id(0) // chunks).to(tl.int64), tl.program_id(0) % chunks
    stream = tl.program_id(1)
    tokens = chunk * BLOCK + tl.arange(0, BLOCK)
    planes = row_scratch(scratch, row, stack.layers, chunks) + chunk
    if stream == 0:
        x = load_base(stack, row, tokens)
        if (task & RESULT) != 0:
            tl.store(result + row * stack.vocab + tokens, -INF, tokens < stack.vocab)
        top = _store_moments(x, planes + STREAMS * chunks, chunks)
        tied = tl.sum((x == top).to(tl.int32), 0) > 1
        tl.store(planes + RUNNER_UP * chunks, tl.where(tied, top, tl.max(tl.where(x < top, x, -INF), 0)))
        tl.store(planes + TICKETS * chunks, 0.0)
    else:
        wanted = stream > 0
        if weight is not None:
            wanted = tl.load(weight.data + row * weight.step + (stream - 1)) != 0
        if wanted:
            x = load_candidate(stack, row, stream - 1, tokens, tokens < stack.vocab)
            _store_moments(x, planes + (STREAMS + 3 * stream) * chunks, chunks)
