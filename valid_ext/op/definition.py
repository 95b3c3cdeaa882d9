"""The op in plain PyTorch: its definition, and the back end for any device without a kernel."""

import math

import torch
from torch import Tensor

from valid_ext.op.layout import Layout
from valid_ext.op.outputs import Outputs
from valid_ext.op.rule import MAX_ALPHA, PerRow, Rule

NAME = "torch"
_LEAST = -80  # exponents stop here: smaller powers add nothing, and subnormal floats are slow


def _gaps(logits: Tensor) -> Tensor:
    """`logit - max logit` in float32. A row with no softmax has a NaN."""
    x = logits.detach().to(torch.float32, copy=True)
    return torch.threshold_(x, torch.finfo(logits.dtype).min, -math.inf).sub_(x.amax(-1, keepdim=True))


def _exp(gaps: Tensor) -> Tensor:
    return torch.threshold_(gaps.clamp_min(_LEAST).exp_(), math.exp(_LEAST + 0.1), 0)


def _head(gaps: Tensor, beta: float | Tensor) -> Tensor:
    if isinstance(beta, Tensor):
        cut = beta.to(_precise(beta)).log().float().clamp_min(torch.finfo(torch.float32).min)
        return gaps >= cut
    return gaps >= math.log(beta) if beta else gaps > -math.inf


def _precise(tensor: Tensor) -> torch.dtype:
    lacks = tensor.is_mps or (tensor.is_xpu and not torch.xpu.get_device_properties(tensor.device).has_fp64)
    return torch.float32 if lacks else torch.float64


def _setting(shared: float, own: Tensor | None) -> float | Tensor:
    """A number, or a column of them."""
    return shared if own is None else own.detach().reshape(-1, 1)


def _weights(entropy: Tensor, rule: Rule) -> Tensor:
    order = entropy.argsort(dim=-1, descending=True, stable=True)
    kept = order.argsort(dim=-1) < rule.k
    return (entropy.masked_fill(~kept, -math.inf) if rule.renormalize else entropy).softmax(-1) * kept


def _scores(
    gaps: Tensor, layer_gaps: Tensor, alpha: float | Tensor, rule: Rule, given: Tensor | None, out: Outputs
) -> tuple[Tensor, Tensor]:
    """ln s up to a constant, `[B, V]`, and whether a row's candidates and weights are usable, `[B, 1]`."""
    if given is not None:
        layer_gaps.masked_fill_((given == 0)[..., None], 0)  # whatever those candidates hold
    # Softmaxes are written out: the built-in ones sum too coarsely for a large vocabulary.
    p, q = _exp(gaps), _exp(layer_gaps)
    mass, layer_mass = p.sum(-1, keepdim=True), q.sum(-1)
    if given is None:
        entropy = layer_mass.log() - layer_gaps.clamp_min(_LEAST).mul_(q).sum(-1) / layer_mass
        weight = _weights(entropy, rule)
        if out.entropy is not None and out.weight is not None:
            out.entropy.copy_(entropy)
            out.weight.copy_(weight)
    else:
        weight = given.detach()
    usable = ((layer_mass > 0) & (weight >= 0) & (weight <= MAX_ALPHA)).all(-1, keepdim=True)

    if not rule.logit_space:
        fused = q.mul_((alpha * weight / layer_mass)[..., None]).sum(1)
        scores = p.mul_((1 + alpha) / mass).sub_(fused)
        return torch.threshold_(scores.clamp_min_(1e-37).log_(), math.log(2e-37), -math.inf), usable
    finite = gaps.clamp_min(torch.finfo(torch.float32).min)
    floor = (finite - mass.log()).clamp_max_(-100)[:, None] + layer_mass.log()[..., None]
    floored = torch.maximum(layer_gaps, floor, out=floor)  # ln q, less a constant
    scores = finite.to(_precise(gaps)) * (1 + alpha)  # large terms cancel
    for log_q, pull in zip(floored.unbind(1), (alpha * weight.to(scores.dtype)).T, strict=True):
        scores.addcmul_(log_q.to(scores.dtype), pull[:, None], value=-1)
    return scores, usable


def _choose(result: Tensor, temperature: float | Tensor, uniform: Tensor | None) -> Tensor:
    """Each row's token, `[B, 1]`, or -1 where the temperature or the number is out of range."""
    top, token = result.max(-1, keepdim=True)
    allowed = (temperature >= 0) & (temperature <= MAX_ALPHA) & ~top.isnan()
    if uniform is not None:
        draws = torch.as_tensor(temperature, device=result.device) > 0
        number = uniform.detach()[:, None]
        totals = _exp((result - top) / temperature).cumsum(-1, dtype=_precise(result))
        drawn = (totals <= number * totals[:, -1:]).sum(-1, keepdim=True)
        token = torch.where(draws, drawn.minimum(totals.argmax(-1, keepdim=True)), token)
        allowed &= ~draws | (number >= 0) & (number < 1)
    return token.masked_fill_(~allowed, -1)


def run(layout: Layout, logits: Tensor, layer_logits: Tensor | None, rule: Rule, out: Outputs) -> None:
    own = rule.per_row or PerRow()
    alpha, beta = _setting(rule.alpha, own.alpha), _setting(rule.beta, own.beta)
    gaps = _gaps(logits)
    head = _head(gaps, beta)
    size = head.sum(-1, keepdim=True) * ((alpha > -1) & (alpha <= MAX_ALPHA) & (beta >= 0) & (beta <= 1))
    if layer_logits is None:
        torch.gt(size[:, 0], 1, out=out.contested)
        return

    scores, usable = _scores(gaps, _gaps(layer_logits), alpha, rule, own.weight, out)
    scores.masked_fill_(~head, -math.inf)
    plain = (size == 1) | (alpha == 0) | (scores.amax(-1, keepdim=True) == -math.inf)
    scores = torch.where(plain & head, gaps, scores)
    scores = (scores - scores.amax(-1, keepdim=True)).float()
    result = torch.sub(scores, _exp(scores).sum(-1, keepdim=True).log(), out=out.result)
    result.masked_fill_((size == 0) | (size > 1) & ~usable, math.nan)

    if out.token is not None and out.log_prob is not None:
        token = _choose(result, _setting(rule.temperature, own.temperature), own.uniform)
        out.token.copy_(token[:, 0])
        out.log_prob.copy_(result.gather(1, token.clamp_min(0)).masked_fill_(token < 0, math.nan)[:, 0])
