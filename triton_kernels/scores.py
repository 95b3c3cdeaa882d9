"""The contrast itself, on one chunk. It gathers only the head's tokens from the candidates."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .arguments import Stack
from .merge import Candidates, Head, in_head
from .moments import INF, LOG2E, LOWEST, load_base, load_candidate

LEAST = tl.constexpr(1.2e-38)  # a smaller score counts as 0


class Row(NamedTuple):
    """All that a row's scores need."""

    stack: Stack
    index: Any
    head: Head
    candidates: Candidates
    alpha: Any  # 0 asks for the base's own head


@triton.jit
def pick(values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(chosen, values, 0), 0)


@triton.jit
def first_from(marked: tl.tensor, start: tl.tensor) -> tl.tensor:
    """The first marked index from `start` on, or the length if there is none."""
    each = tl.arange(0, marked.shape[0])
    return tl.min(tl.where(marked & (each >= start), each, marked.shape[0]), 0)


@triton.jit
def _reference(
    row: Row, layer: tl.tensor, tokens: tl.tensor, inside: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A candidate's logits on the head, its maximum and mass, and alpha times its weight."""
    each = row.candidates
    chosen = tl.arange(0, each.weight.shape[0]) == layer
    x = load_candidate(row.stack, row.index, layer, tokens, inside)
    return x, pick(each.top, chosen), pick(each.mass, chosen), row.alpha * pick(each.weight, chosen)


@triton.jit
def _prob_scores(row: Row, gap: tl.tensor, tokens: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """(1 + alpha) p - sum of pull * q"""
    s = tl.exp2(gap * LOG2E) * ((1 + row.alpha) / row.head.mass)
    kept = row.candidates.weight > 0
    layer = first_from(kept, 0)
    while layer < row.stack.layers:
        x, top, mass, pull = _reference(row, layer, tokens, inside)
        s = tl.fma(tl.exp2((x - top) * LOG2E), -pull / mass, s)
        layer = first_from(kept, layer + 1)
    return s


@triton.jit
def _split(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A multiple of 1/16, and the rest. Float32 adds and multiplies such multiples exactly."""
    coarse = (x + 786432.0) - 786432.0
    return coarse, x - coarse


@triton.jit
def _add_product(
    coarse: tl.tensor, fine: tl.tensor, factor: tl.tensor, x_coarse: tl.tensor, x_fine: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    factor_coarse, factor_fine = _split(factor)
    fine = tl.fma(x_fine, factor, tl.fma(x_coarse, factor_fine, fine))
    return tl.fma(x_coarse, factor_coarse, coarse), fine


@triton.jit
def _logit_scores(
    row: Row, gap: tl.tensor, tokens: tl.tensor, inside: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """(1 + alpha) ln p - sum of pull * ln q, up to a constant, as the sum of two parts.

    Large terms cancel, and do so exactly in the coarse part. Float64 would be slow on most GPUs.
    """
    gap = tl.maximum(gap, -1e20)  # so that no product overflows
    floor = tl.minimum(gap - tl.log(row.head.mass), -100.0)
    coarse, fine = _split(gap)
    coarse, fine = _add_product(coarse, fine, row.alpha, coarse, fine)
    kept = row.candidates.weight > 0
    layer = first_from(kept, 0)
    while layer < row.stack.layers:
        x, top, mass, pull = _reference(row, layer, tokens, inside)
        x_coarse, x_fine = _split(x)
        top_coarse, top_fine = _split(top)
        log_coarse, log_fine = _split(tl.log(mass))
        x_coarse, x_fine = (x_coarse - top_coarse) - log_coarse, x_fine - (top_fine + log_fine)
        above = x_coarse + x_fine > floor
        x_coarse, x_fine = tl.where(above, x_coarse, floor), tl.where(above, x_fine, 0.0)
        coarse, fine = _add_product(coarse, fine, -pull, x_coarse, x_fine)
        layer = first_from(kept, layer + 1)
    return coarse, fine


@triton.jit
def chunk_scores(
    row: Row, tokens: tl.tensor, LOGIT_SPACE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each token's ln s, with the chunk's largest at 0, and `high` and `low`, whose sum they are short by.

    Where the contrast leaves a chunk nothing, it gives the base's own scores and a `high` of -inf. They then
    count only if no chunk has anything left.
    """
    x = load_base(row.stack, row.index, tokens)
    inside = in_head(x, row.head.top, row.head.cut)
    score = tl.maximum(x - row.head.top, LOWEST)
    high = tl.zeros((), tl.float32)
    if row.alpha != 0:
        if LOGIT_SPACE:
            coarse, fine = _logit_scores(row, score, tokens, inside)
            high = tl.max(tl.where(inside, coarse + fine, -INF), 0)
            score = (coarse - high) + fine
        else:
            s = tl.where(inside, _prob_scores(row, score, tokens, inside), 0.0)
            if tl.max(s, 0) > LEAST:
                score = tl.where(s > LEAST, tl.log(s), -INF)
            else:
                high -= INF
    score = tl.where(inside, score, -INF)
    low = tl.max(score, 0)
    return score - low, high, low
