"""The second launch: a row's programs score its head, and the last to be done makes the result or the token.

That one knows itself by its ticket, from a counter in this call's own scratch. No program waits for another.
"""

import triton
import triton.language as tl

from .arguments import (
    FINISH,
    HIGH,
    LOW,
    MASS,
    RESULT,
    SCORE,
    STATS,
    TEMPERED,
    TICKETS,
    Columns,
    Outputs,
    Rule,
    Stack,
)
from .merge import MAX_ALPHA, find_head, row_cut, setting, weigh
from .moments import INF, LOG2E, row_scratch
from .scores import Row, chunk_scores, first_from, pick


@triton.jit
def _from_others(pointers: tl.tensor, mask: tl.tensor, other: tl.constexpr) -> tl.tensor:
    """Loads what other programs of this launch wrote, past any cache that they do not share."""
    return tl.load(pointers, mask, other=other, cache_modifier=".cg")


@triton.jit
def _shifts(planes: tl.tensor, chunks: tl.tensor, holders: tl.tensor) -> tl.tensor:
    """For each chunk, what turns its scores into results."""
    each = planes + tl.arange(0, holders.shape[0])
    high = _from_others(each + HIGH * chunks, holders, -INF)
    highest = tl.max(high, 0)
    offset = tl.where(high == highest, 0.0, high - highest) + _from_others(each + LOW * chunks, holders, -INF)
    offset -= tl.max(offset, 0)
    return offset - tl.log(
        tl.sum(tl.exp2(offset * LOG2E) * _from_others(each + MASS * chunks, holders, 0.0), 0)
    )


@triton.jit
def _draw(chances: tl.tensor, share: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first index at which the chances add up past `share` of their sum, and how far into it that lies.

    If rounding leaves the sum short, it is the last index with any chance.
    """
    each = tl.arange(0, chances.shape[0])
    totals, target = tl.cumsum(chances, 0), share * tl.sum(chances, 0)
    last = tl.max(tl.where(chances > 0, each, 0), 0)
    index = tl.minimum(first_from((totals > target) & (chances > 0), 0), last)
    return index, pick(tl.maximum(1 - (totals - target) / chances, 0.0), each == index)


@triton.jit
def _read_draw(rule: Rule, own: Columns, row: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """log2 e / temperature, or 0 for the likeliest token; the number to draw with; whether both are valid."""
    temperature = setting(own.temperature, row, rule.temperature)
    sharpness, uniform = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    if own.uniform is not None:
        sharpness = tl.where(temperature > 0, LOG2E / tl.maximum(temperature, 1e-30), 0.0)
        uniform = tl.where(temperature > 0, setting(own.uniform, row, 0.0), 0.0)
    return (
        sharpness,
        uniform,
        (temperature >= 0) & (temperature <= MAX_ALPHA) & (uniform >= 0) & (uniform < 1),
    )


@triton.jit
def finish_kernel(
    stack: Stack,
    rule: Rule,
    own: Columns,
    out: Outputs,
    scratch: tl.tensor,
    task: tl.tensor,
    BLOCK: tl.constexpr,
    CHUNKS: tl.constexpr,
    LAYERS: tl.constexpr,
    LOGIT_SPACE: tl.constexpr,
) -> None:
    """Grid: rows, then the programs that take a row's chunks in turn. Their number changes no bit."""
    index, part, parts = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    chunks = tl.cdiv(stack.vocab, BLOCK)
    planes = row_scratch(scratch, index, stack.layers, chunks)
    head, holders = find_head(planes, chunks, row_cut(own.beta, index, rule.cut), CHUNKS)
    candidates = weigh(planes, chunks, stack.layers, index, rule, own, LAYERS)
    if ((task & STATS) != 0) & (part == 0):
        layer = tl.arange(0, LAYERS)
        tl.store(out.entropy + index * stack.layers + layer, candidates.entropy, layer < stack.layers)
        tl.store(out.weight + index * stack.layers + layer, candidates.weight, layer < stack.layers)

    alpha = setting(own.alpha, index, rule.alpha)
    sharpness, uniform, defined = _read_draw(rule, own, index)
    usable = tl.min(((candidates.weight >= 0) & (candidates.weight <= MAX_ALPHA)).to(tl.int32), 0) > 0
    defined &= (alpha > -1) & (alpha <= MAX_ALPHA) & ((head.size == 1) | (head.size > 1) & usable)
    row = Row(stack, index, head, candidates, tl.where(head.size > 1, alpha, 0.0))
    writes_result = (task & RESULT) != 0
    result, within = out.result + index * stack.vocab, tl.arange(0, BLOCK)

    if defined:
        mine = holders & (tl.arange(0, CHUNKS) % parts == part)
        chunk = first_from(mine & ((task & SCORE) != 0), 0)
        while chunk < chunks:
            tokens = chunk * BLOCK + within
            score, high, low = chunk_scores(row, tokens, LOGIT_SPACE)
            tl.store(planes + HIGH * chunks + chunk, high)
            tl.store(planes + LOW * chunks + chunk, low)
            tl.store(planes + MASS * chunks + chunk, tl.sum(tl.exp2(score * LOG2E), 0))
            if writes_result:
                tl.store(result + tokens, score, tokens < stack.vocab)
            if sharpness > 0:
                tl.store(planes + TEMPERED * chunks + chunk, tl.sum(tl.exp2(score * sharpness), 0))
            chunk = first_from(mine, chunk + 1)

        finishes = (task & FINISH) != 0
        if finishes & ((task & SCORE) != 0):
            tl.debug_barrier()  # one thread takes the ticket, and speaks for the stores of all
            finishes = tl.atomic_add(planes + TICKETS * chunks, 1.0, sem="acq_rel", scope="gpu") == parts - 1
            tl.debug_barrier()
            mine = holders
        if finishes:
            shifts = _shifts(planes, chunks, holders)
            if writes_result:
                _normalise(result, stack.vocab, shifts, mine, BLOCK)
            else:
                tempered = planes + TEMPERED * chunks
                token, log_prob = _choose(
                    row, shifts, tempered, holders, sharpness, uniform, BLOCK, LOGIT_SPACE
                )
                tl.store(out.token + index, token.to(tl.int64))
                tl.store(out.log_prob + index, log_prob)
    elif writes_result:
        start = part * BLOCK
        while start < stack.vocab:
            tl.store(result + start + within, float("nan"), start + within < stack.vocab)
            start += parts * BLOCK
    elif part == 0:
        tl.store(out.token + index, -1)
        tl.store(out.log_prob + index, float("nan"))


@triton.jit
def _normalise(
    result: tl.tensor, vocab: tl.tensor, shifts: tl.tensor, mine: tl.tensor, BLOCK: tl.constexpr
) -> None:
    chunk = first_from(mine, 0)
    while chunk < mine.shape[0]:
        tokens = chunk * BLOCK + tl.arange(0, BLOCK)
        score = _from_others(result + tokens, tokens < vocab, 0.0)
        tl.store(result + tokens, score + pick(shifts, tl.arange(0, mine.shape[0]) == chunk), tokens < vocab)
        chunk = first_from(mine, chunk + 1)


@triton.jit
def _choose(
    row: Row,
    shifts: tl.tensor,
    tempered: tl.tensor,
    holders: tl.tensor,
    sharpness: tl.tensor,
    uniform: tl.tensor,
    BLOCK: tl.constexpr,
    LOGIT_SPACE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Chooses a chunk from the totals, and scores that one again to choose within it.

    The likeliest token is the draw with 0 among those whose result is the largest.
    """
    each, best, draws = tl.arange(0, shifts.shape[0]), tl.max(shifts, 0), sharpness > 0
    chances = (shifts == best).to(tl.float32)
    if draws:
        chances = _from_others(tempered + each, holders, 0.0) * tl.exp2((shifts - best) * sharpness)
    chunk, share = _draw(chances, uniform)
    within = tl.arange(0, BLOCK)
    score, _, _ = chunk_scores(row, chunk * BLOCK + within, LOGIT_SPACE)
    value = score + pick(shifts, each == chunk)
    token, _ = _draw(tl.where(draws, tl.exp2(score * sharpness), (value == best).to(tl.float32)), share)
    return chunk * BLOCK + token, pick(value, within == token)
