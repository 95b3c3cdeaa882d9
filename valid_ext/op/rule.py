"""A call's settings: their defaults and ranges, and the one value in which the back ends get them."""

import functools
from typing import NamedTuple

from torch import Tensor

K, ALPHA, BETA, SPACE, TEMPERATURE = 5, 1.0, 0.2, "prob", 1.0
MAX_LAYERS = 128
MAX_ALPHA = 1e6  # which also bounds the temperature and a given weight


class PerRow(NamedTuple):
    """Float32 values for each row. The host never sees them, so the back end checks their ranges."""

    # `[...]` or 0-d, in place of the rule's own
    alpha: Tensor | None = None
    beta: Tensor | None = None
    temperature: Tensor | None = None
    uniform: Tensor | None = None  # [...], to draw with; without it the likeliest token is taken
    weight: Tensor | None = None  # [..., L] with a last stride of 1, in place of the weights from entropy


def row_step(values: Tensor) -> int:
    """The elements from one row's value to the next, in one of `PerRow`'s tensors."""
    return (values.stride() or (0,))[0]


class Rule(NamedTuple):
    k: int
    alpha: float
    beta: float
    temperature: float
    logit_space: bool
    renormalize: bool
    per_row: PerRow | None = None

    def with_rows(self, per_row: PerRow) -> "Rule":
        return tuple.__new__(Rule, (*self[:-1], per_row))  # a third of `_replace`'s time


def check_rule(
    k: int = K,
    alpha: float = ALPHA,
    beta: float = BETA,
    space: str = SPACE,
    renormalize: bool = True,
    temperature: float = TEMPERATURE,
) -> Rule:
    if k < 1:
        raise ValueError(f"k must be at least 1, not {k}")
    if not -1 < alpha <= MAX_ALPHA:
        raise ValueError(f"alpha must be above -1 and at most 1e6, not {alpha}")
    if not 0 <= beta <= 1:
        raise ValueError(f"beta must be in [0, 1], not {beta}")
    if space not in ("prob", "logit"):
        raise ValueError(f'space must be "prob" or "logit", not {space!r}')
    if not 0 <= temperature <= MAX_ALPHA:
        raise ValueError(f"temperature must be in [0, 1e6], not {temperature}")
    return Rule(min(k, MAX_LAYERS), alpha, beta, temperature, space == "logit", renormalize)


remembered_rule = functools.lru_cache(maxsize=256)(check_rule)
