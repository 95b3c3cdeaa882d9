"""The kernels' arguments, in named groups, and the layout of their scratch.

A field holds a value in a launch, and that value's type when a kernel is compiled. None is compiled away.
"""

from typing import Any, NamedTuple

import triton.language as tl


class Stack(NamedTuple):
    logits: Any
    layer_logits: Any
    vocab: Any
    logits_stride: Any
    row_stride: Any
    layer_stride: Any
    layers: Any


class Column(NamedTuple):
    """A float32 for each row."""

    data: Any
    step: Any


class Columns(NamedTuple):
    """The rule's `PerRow`, each a `Column` or None."""

    alpha: Any
    beta: Any
    temperature: Any
    uniform: Any
    weight: Any


class Rule(NamedTuple):
    k: Any
    alpha: Any
    cut: Any  # ln beta
    temperature: Any
    renormalize: Any


class Outputs(NamedTuple):
    """`task` says which are written. The others point anywhere."""

    result: Any
    entropy: Any
    weight: Any
    token: Any
    log_prob: Any


# The bits of `task`. They are read at run time, so that every op runs the same code and gets the same bits.
SCORE = tl.constexpr(1)  # score the head
FINISH = tl.constexpr(2)  # turn scores into the result or a token
RESULT = tl.constexpr(4)  # write the result, not a token
STATS = tl.constexpr(8)  # write the entropies and weights

# A row's scratch is float32 planes, each with a number for every chunk.
RUNNER_UP = tl.constexpr(0)  # the base's second largest logit
TICKETS = tl.constexpr(1)  # the first counts the programs that have scored their chunks
HIGH = tl.constexpr(2)  # a chunk's scores are short by this,
LOW = tl.constexpr(3)  # and by this
MASS = tl.constexpr(4)  # the sum of e^score
TEMPERED = tl.constexpr(5)  # the sum of e^(score / temperature)
# From here each stream has three, the base first: its maximum and, with y = (x - maximum) log2 e, the sums of
# 2^y and of y 2^y.
STREAMS = tl.constexpr(6)
