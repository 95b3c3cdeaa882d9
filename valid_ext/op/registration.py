"""Registers `torch.ops.valid`: checks a call, lays it out as rows and hands it to the device's back end."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from valid_ext.op.backends import select
from valid_ext.op.checks import check_logits, check_per_row, check_rule, check_stack

Results = tuple[Tensor, ...]


def _by_rows(run: Callable[..., Results], batch: torch.Size, *tensors: Tensor) -> Results:
    """Apply `run`, which takes one leading dimension, to tensors that have `batch` as theirs."""
    try:
        flat = [t.view(batch.numel(), *t.shape[len(batch) :]) for t in tensors]
    except RuntimeError:  # no one stride steps through the rows, and a copy would cost more than the op
        parts = [_by_rows(run, batch[1:], *slices) for slices in zip(*tensors, strict=True)]
        return tuple(torch.stack(results) for results in zip(*parts, strict=True))
    return tuple(result.view(batch + result.shape[1:]) for result in run(*flat))


def _unit_stride(logits: Tensor) -> Tensor:
    return logits if logits.stride()[-1] == 1 else logits.contiguous()


def _run(
    logits: Tensor,
    layer_logits: Tensor,
    k: int,
    alpha: float,
    beta: float,
    settings: Tensor | None,
    logit_space: bool,
    renormalize: bool,
    stats: bool,
) -> Results:
    if not logits.numel():
        return _allocate(logits, layer_logits, stats=stats)
    contrast = select(logits.device).contrast
    logits, layer_logits = _unit_stride(logits), _unit_stride(layer_logits)
    if logits.ndim == 2:
        return contrast(logits, layer_logits, k, alpha, beta, settings, logit_space, renormalize, stats)

    def run(base: Tensor, layers: Tensor, own: Tensor | None = None) -> Results:
        return contrast(base, layers, k, alpha, beta, own, logit_space, renormalize, stats)

    return _by_rows(run, logits.shape[:-1], logits, layer_logits, *(() if settings is None else (settings,)))


def _allocate(logits: Tensor, layer_logits: Tensor, *_: Any, stats: bool) -> Results:
    shapes = [logits.shape, layer_logits.shape[:-1], layer_logits.shape[:-1]] if stats else [logits.shape]
    return tuple(logits.new_empty(shape, dtype=torch.float32) for shape in shapes)


def _contrast(
    fake: bool,
    stats: bool,
    logits: Tensor,
    layer_logits: Tensor,
    k: int = 5,
    alpha: float = 1.0,
    beta: float = 0.2,
    space: str = "prob",
    renormalize: bool = True,
    settings: Tensor | None = None,
) -> Tensor | Results:
    layers = check_stack(logits, layer_logits)
    check_rule(k, alpha, beta, space)
    if fake:
        results = _allocate(logits, layer_logits, stats=stats)
    else:
        results = _run(
            logits, layer_logits, min(k, layers), alpha, beta, settings, space == "logit", renormalize, stats
        )
    return results if stats else results[0]


def _per_row(
    fake: bool,
    logits: Tensor,
    layer_logits: Tensor,
    k: int = 5,
    alpha: Tensor | None = None,
    beta: Tensor | None = None,
    space: str = "prob",
    renormalize: bool = True,
) -> Tensor | Results:
    alpha = logits.new_full((), 1.0, dtype=torch.float32) if alpha is None else alpha
    beta = logits.new_full((), 0.2, dtype=torch.float32) if beta is None else beta
    check_per_row("alpha", alpha, logits)
    check_per_row("beta", beta, logits)
    batch = logits.shape[:-1]
    settings = torch.stack((alpha.expand(batch), beta.expand(batch)), -1).detach()
    return _contrast(fake, False, logits, layer_logits, k, 0.0, 0.0, space, renormalize, settings)


def _contested(fake: bool, logits: Tensor, beta: float = 0.2) -> Tensor:
    check_logits(logits)
    check_rule(beta=beta)
    if fake or not logits.numel():
        return logits.new_empty(logits.shape[:-1], dtype=torch.bool)
    contested, logits = select(logits.device).contested, _unit_stride(logits)
    if logits.ndim == 2:
        return contested(logits, beta)
    return _by_rows(lambda rows: (contested(rows, beta),), logits.shape[:-1], logits)[0]


_library = torch.library.Library("valid", "DEF")


def _register(name: str, signature: str, function: Callable[..., Any], *bound: bool) -> None:
    _library.define(name + signature, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, functools.partial(function, False, *bound), "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # results never require grad
    torch.library.register_fake(f"valid::{name}", functools.partial(function, True, *bound), lib=_library)


_STACK = "Tensor logits, Tensor layer_logits"
_RULE = 'str space="prob", bool renormalize=True'
_ARGUMENTS = f"({_STACK}, int k=5, float alpha=1.0, float beta=0.2, {_RULE})"

_register("contrast", f"{_ARGUMENTS} -> Tensor", _contrast, False)
_register(
    "contrast.per_row",
    f"({_STACK}, int k=5, Tensor? alpha=None, Tensor? beta=None, {_RULE}) -> Tensor",
    _per_row,
)
_register(
    "contrast_stats", f"{_ARGUMENTS} -> (Tensor result, Tensor entropy, Tensor weight)", _contrast, True
)
_register("contested", "(Tensor logits, float beta=0.2) -> Tensor", _contested)
