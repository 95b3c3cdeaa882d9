"""Registers `torch.ops.valid`. Each op checks its arguments, allocates its outputs and has them filled.

One function serves an op's overloads and, with `traced` set, torch's compilers.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from valid_ext.op.layout import Layout, layout_of, traced_layout
from valid_ext.op.outputs import Outputs
from valid_ext.op.rows import run
from valid_ext.op.rule import ALPHA, BETA, SPACE, TEMPERATURE, K, PerRow, Rule, check_rule, remembered_rule

_F32 = torch.float32


class _Ops:
    def __init__(self, traced: bool, per_row: bool) -> None:
        self.traced = traced
        self.layout = traced_layout if traced else layout_of
        self.shared_rule = check_rule if traced else remembered_rule
        self.per_row = per_row

    def rule(
        self,
        layout: Layout,
        k: int,
        alpha: Any,
        beta: Any,
        space: str,
        renormalize: bool,
        temperature: Any = TEMPERATURE,
        uniform: Tensor | None = None,
    ) -> Rule:
        if uniform is not None:
            layout.check_beside("uniform", uniform, layout.batch, False, self.traced)
        if not self.per_row:
            rule = self.shared_rule(k, alpha, beta, space, renormalize, temperature)
            return rule if uniform is None else rule.with_rows(PerRow(None, None, None, uniform))
        own = [value if isinstance(value, Tensor) else None for value in (alpha, beta, temperature)]
        for name, values in zip(PerRow._fields, own, strict=False):
            if values is not None:
                layout.check_beside(name, values, layout.batch, True, self.traced)
        return self.shared_rule(k, ALPHA, BETA, space, renormalize).with_rows(
            PerRow._make((*own, uniform, None))
        )

    def contrast(
        self,
        logits: Tensor,
        layer_logits: Tensor,
        k: int = K,
        alpha: Any = ALPHA,
        beta: Any = BETA,
        space: str = SPACE,
        renormalize: bool = True,
        *,
        stats: bool = False,
    ) -> Any:
        layout = self.layout(logits, layer_logits)
        rule = self.rule(layout, k, alpha, beta, space, renormalize)
        result = torch.empty(*layout.shape, dtype=_F32, device=layout.device)
        if not stats:
            run(layout, logits, layer_logits, rule, Outputs(result))
            return result
        entropy, weight = (result.new_empty(*layout.batch, layout.layers) for _ in range(2))
        run(layout, logits, layer_logits, rule, Outputs(result, entropy, weight))
        return result, entropy, weight

    def weighted(
        self,
        logits: Tensor,
        layer_logits: Tensor,
        weight: Tensor,
        alpha: float = ALPHA,
        beta: float = BETA,
        space: str = SPACE,
    ) -> Tensor:
        layout = self.layout(logits, layer_logits)
        layout.check_beside("weight", weight, (*layout.batch, layout.layers), False, self.traced)
        own = PerRow(weight=weight if weight.stride(-1) == 1 else weight.contiguous())
        rule = self.shared_rule(K, alpha, beta, space).with_rows(own)
        result = torch.empty(*layout.shape, dtype=_F32, device=layout.device)
        run(layout, logits, layer_logits, rule, Outputs(result))
        return result

    def sample(
        self,
        logits: Tensor,
        layer_logits: Tensor,
        uniform: Tensor | None = None,
        k: int = K,
        alpha: Any = ALPHA,
        beta: Any = BETA,
        space: str = SPACE,
        renormalize: bool = True,
        temperature: Any = TEMPERATURE,
    ) -> tuple[Tensor, Tensor]:
        layout = self.layout(logits, layer_logits)
        rule = self.rule(layout, k, alpha, beta, space, renormalize, temperature, uniform)
        log_prob = torch.empty(size=layout.batch, dtype=_F32, device=layout.device)
        token = torch.empty_like(log_prob, dtype=torch.int64)
        run(layout, logits, layer_logits, rule, Outputs(None, None, None, token, log_prob))
        return token, log_prob

    def contested(self, logits: Tensor, beta: Any = BETA) -> Tensor:
        layout = self.layout(logits, None)
        rule = self.rule(layout, K, ALPHA, beta, SPACE, True)
        contested = torch.empty(size=layout.batch, dtype=torch.bool, device=layout.device)
        run(layout, logits, None, rule, Outputs(contested=contested))
        return contested


_library = torch.library.Library("valid", "DEF")


def _register(name: str, signature: str, function: Callable[[_Ops], Any], per_row: bool = False) -> None:
    defaults = {"alpha": ALPHA, "beta": BETA, "temperature": TEMPERATURE}
    settings = {n: f"Tensor? {n}=None" if per_row else f"float {n}={v}" for n, v in defaults.items()}
    _library.define(name + signature.format(**settings), tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, function(_Ops(False, per_row)), "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # results never require grad
    torch.library.register_fake(f"valid::{name}", function(_Ops(True, per_row)), lib=_library)


_STACK = "Tensor logits, Tensor layer_logits"
_SCORING = f'{{alpha}}, {{beta}}, str space="{SPACE}"'
_RULE = f"int k={K}, {_SCORING}, bool renormalize=True"

for _overload, _per_row in (("", False), (".per_row", True)):
    _register(f"contrast{_overload}", f"({_STACK}, {_RULE}) -> Tensor", lambda ops: ops.contrast, _per_row)
    _register(
        f"contrast_stats{_overload}",
        f"({_STACK}, {_RULE}) -> (Tensor result, Tensor entropy, Tensor weight)",
        lambda ops: functools.partial(ops.contrast, stats=True),
        _per_row,
    )
    _register(
        f"sample{_overload}",
        f"({_STACK}, Tensor? uniform=None, {_RULE}, {{temperature}}) -> (Tensor token, Tensor log_prob)",
        lambda ops: ops.sample,
        _per_row,
    )
    _register(
        f"contested{_overload}", "(Tensor logits, {beta}) -> Tensor", lambda ops: ops.contested, _per_row
    )
_register("contrast.weighted", f"({_STACK}, Tensor weight, {_SCORING}) -> Tensor", lambda ops: ops.weighted)
