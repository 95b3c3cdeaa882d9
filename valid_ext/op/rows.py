"""Hands a call to its device's back end, as `[B, V]` rows whose last stride is 1."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor

from valid_ext.op.backends import Unavailable, fall_back, select
from valid_ext.op.layout import Layout, layout_of
from valid_ext.op.outputs import Outputs
from valid_ext.op.rule import PerRow, Rule


def run(layout: Layout, logits: Tensor, layer_logits: Tensor | None, rule: Rule, out: Outputs) -> None:
    if layout.direct:
        try:
            select(layout.device).run(layout, logits, layer_logits, rule, out)
        except Unavailable as error:
            fall_back(layout.device, error).run(layout, logits, layer_logits, rule, out)
    elif layout.rows:
        _rearrange(layout, logits, layer_logits, rule, out)


def _rearrange(layout: Layout, logits: Tensor, layer_logits: Tensor | None, rule: Rule, out: Outputs) -> None:
    depth, given = len(layout.batch), rule.per_row or PerRow()

    def go_on(stack: list[Any], change: Callable[[Tensor], Tensor]) -> None:
        own = rule.with_rows(PerRow._make(change(t) if t is not None and t.ndim else t for t in given))
        parts = Outputs._make(None if t is None else change(t) for t in out)
        run(layout_of(*stack), stack[0], stack[1], own, parts)

    def flat(tensor: Tensor) -> tuple[int, ...]:
        return layout.rows, *tensor.shape[depth:]

    stack = [t if t is None or t.stride(-1) == 1 else t.contiguous() for t in (logits, layer_logits)]
    try:
        merged = [None if t is None else t.view(flat(t)) for t in stack]
    except RuntimeError:  # no one stride steps through the rows, and a copy would cost more than the op
        for i in range(layout.batch[0]):
            go_on([None if t is None else t[i] for t in stack], operator.itemgetter(i))
    else:
        go_on(merged, lambda t: t.reshape(flat(t)))
