"""What a row's moments add up to: its head and its references. Each program works that out for itself."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .arguments import RUNNER_UP, STREAMS, Column, Columns, Rule
from .moments import INF, LN2, LOG2E, LOWEST, row_scratch

MAX_ALPHA = tl.constexpr(1e6)


class Head(NamedTuple):
    top: Any  # the base's maximum
    mass: Any  # its sum of e^(x - top)
    cut: Any
    size: Any  # 0 if the row has no answer, 1 if it is decided, and more if it is contested


class Candidates(NamedTuple):
    """Each a vector of LAYERS."""

    top: Any
    mass: Any
    entropy: Any
    weight: Any  # NaN or out of range somewhere, if they cannot be used


@triton.jit
def in_head(x: tl.tensor, top: tl.tensor, cut: tl.tensor) -> tl.tensor:
    return (x > -INF) & (x - top >= cut)


@triton.jit
def setting(own: Column, row: tl.tensor, shared: tl.tensor) -> tl.tensor:
    if own is not None:
        shared = tl.load(own.data + row * own.step)
    return tl.cast(shared, tl.float32)


@triton.jit
def row_cut(own: Column, row: tl.tensor, cut: tl.tensor) -> tl.tensor:
    """ln beta. A row's own value out of range gives NaN, which leaves no head."""
    if own is not None:
        beta = setting(own, row, 0.0)
        # The only float64, on one number: the cut must round as the host's does.
        cut = tl.where(beta <= 1, tl.log(beta.to(tl.float64)).to(tl.float32), float("nan"))
    return tl.cast(cut, tl.float32)


@triton.jit
def find_head(
    planes: tl.tensor, chunks: tl.tensor, cut: tl.tensor, CHUNKS: tl.constexpr
) -> tuple[Head, tl.tensor]:
    """The head, and which chunks hold part of it."""
    each = tl.arange(0, CHUNKS)
    tops = tl.load(planes + STREAMS * chunks + each, each < chunks, other=-INF)
    masses = tl.load(planes + (STREAMS + 1) * chunks + each, each < chunks, other=0.0)
    runners_up = tl.load(planes + RUNNER_UP * chunks + each, each < chunks, other=-INF)
    top = tl.maximum(tl.max(tops, 0), LOWEST)
    mass = tl.sum(tl.exp2((tops - top) * LOG2E) * masses, 0)
    holders = in_head(tops, top, cut)
    size = tl.sum(holders.to(tl.int32) + in_head(runners_up, top, cut).to(tl.int32), 0)
    return Head(top, mass, cut, tl.where(mass > 0, size, 0)), holders


@triton.jit
def _softmaxes(
    planes: tl.tensor, layer: tl.tensor, wanted: tl.tensor, chunks: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each candidate's maximum, sum of e^(x - maximum) and entropy. The last two are NaN for a bad one."""
    first = planes + (STREAMS + 3 + 3 * layer[:, None]) * chunks
    top = tl.full(layer.shape, LOWEST, tl.float32)
    mass, moment = tl.zeros(layer.shape, tl.float32), tl.zeros(layer.shape, tl.float32)
    start = 0
    while start < chunks:
        chunk = start + tl.arange(0, WIDTH)[None, :]
        mask = wanted[:, None] & (chunk < chunks)
        tops = tl.load(first + chunk, mask, other=-INF)
        masses = tl.load(first + chunks + chunk, mask, other=0.0)
        moments = tl.load(first + 2 * chunks + chunk, mask, other=0.0)
        higher = tl.maximum(top, tl.max(tops, 1))
        shifts = tl.maximum((tops - higher[:, None]) * LOG2E, -200.0)
        shift = tl.maximum((top - higher) * LOG2E, -200.0)
        moment = tl.exp2(shift) * (moment + shift * mass) + tl.sum(
            tl.exp2(shifts) * (moments + shifts * masses), 1
        )
        mass = tl.exp2(shift) * mass + tl.sum(tl.exp2(shifts) * masses, 1)
        top = higher
        start += WIDTH
    mass = tl.where(mass > 0, mass, float("nan"))
    return top, mass, tl.log(mass) - LN2 * moment / mass


@triton.jit
def _weights(entropy: tl.tensor, layer: tl.tensor, rule: Rule) -> tl.tensor:
    """The softmax of the k highest entropies, 0 for the others, and all NaN if one entropy is."""
    ahead = (entropy[None, :] > entropy[:, None]) | (entropy[None, :] == entropy[:, None]) & (
        layer[None, :] < layer[:, None]
    )
    share = tl.exp(entropy - tl.max(entropy, 0))
    kept = share * (tl.sum(ahead.to(tl.int32), 1) < rule.k)
    return kept / tl.sum(tl.where(rule.renormalize != 0, kept, share), 0)


@triton.jit
def weigh(
    planes: tl.tensor,
    chunks: tl.tensor,
    layers: tl.tensor,
    row: tl.tensor,
    rule: Rule,
    own: Columns,
    LAYERS: tl.constexpr,
) -> Candidates:
    layer = tl.arange(0, LAYERS)
    wanted = layer < layers
    if own.weight is not None:
        weight = tl.load(own.weight.data + row * own.weight.step + layer, wanted, other=0.0)
        wanted = weight != 0
    top, mass, entropy = _softmaxes(planes, layer, wanted, chunks, 512 // LAYERS)
    if own.weight is not None:
        weight = tl.where(wanted & (mass != mass), float("nan"), weight)
    else:
        weight = _weights(tl.where(wanted, entropy, -INF), layer, rule)
    return Candidates(top, mass, entropy, weight)


@triton.jit
def contested_kernel(
    scratch: tl.tensor,
    result: tl.tensor,
    chunks: tl.tensor,
    cut: tl.tensor,
    beta: Column,
    CHUNKS: tl.constexpr,
) -> None:
    """Grid: rows."""
    row = tl.program_id(0).to(tl.int64)
    head, _ = find_head(row_scratch(scratch, row, 0, chunks), chunks, row_cut(beta, row, cut), CHUNKS)
    tl.store(result + row, head.size > 1)
