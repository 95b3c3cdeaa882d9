"""The op in plain PyTorch: its definition, and the back end for any device without a kernel."""

import math

import torch
from torch import Tensor

from valid_ext.op.checks import MAX_ALPHA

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
    return torch.float32 if tensor.is_mps else torch.float64


def contested(logits: Tensor, beta: float) -> Tensor:
    return _head(_gaps(logits), beta).sum(-1) > 1


def contrast(
    logits: Tensor,  # [B, V]
    layer_logits: Tensor,  # [B, L, V]
    k: int,
    alpha: float | Tensor,
    beta: float | Tensor,
    settings: Tensor | None,  # [B, 2]: each row's own alpha and beta, in place of those two
    logit_space: bool,
    renormalize: bool,
    stats: bool,
) -> tuple[Tensor, ...]:
    if settings is not None:
        alpha, beta = settings[:, :1], settings[:, 1:]

    gaps, layer_gaps = _gaps(logits), _gaps(layer_logits)
    # Softmaxes are written out: the built-in ones sum too coarsely for a large vocabulary.
    p, q = _exp(gaps), _exp(layer_gaps)
    mass, layer_mass = p.sum(-1, keepdim=True), q.sum(-1)
    entropy = layer_mass.log() - layer_gaps.clamp_min(_LEAST).mul_(q).sum(-1) / layer_mass

    order = entropy.argsort(dim=-1, descending=True, stable=True)
    kept = order.argsort(dim=-1) < k
    weight = (entropy.masked_fill(~kept, -math.inf) if renormalize else entropy).softmax(-1) * kept

    if logit_space:
        finite = gaps.clamp_min(torch.finfo(torch.float32).min)
        floor = (finite - mass.log()).clamp_max_(-100)[:, None] + layer_mass.log()[..., None]
        # ln q, less a constant that the last step takes out.
        floored = torch.maximum(layer_gaps, floor, out=floor)
        scores = finite.to(_precise(logits)) * (1 + alpha)  # large terms cancel
        for log_q, pull in zip(floored.unbind(1), (alpha * weight.to(scores.dtype)).T, strict=True):
            scores.addcmul_(log_q.to(scores.dtype), pull[:, None], value=-1)
    else:
        fused = q.mul_((alpha * weight / layer_mass)[..., None]).sum(1)
        scores = p.mul_((1 + alpha) / mass).sub_(fused)
        scores = torch.threshold_(scores.clamp_min_(1e-37).log_(), math.log(2e-37), -math.inf)

    head = _head(gaps, beta)
    size = head.sum(-1, keepdim=True)
    scores.masked_fill_(~head, -math.inf)
    plain = (size == 1) | (alpha == 0) | (scores.amax(-1, keepdim=True) == -math.inf)
    scores = torch.where(plain & head, gaps, scores)
    scores = (scores - scores.amax(-1, keepdim=True)).float()
    result = scores - _exp(scores).sum(-1, keepdim=True).log()

    undefined = mass.isnan() | (size > 1) & entropy.isnan().any(-1, keepdim=True)
    if isinstance(alpha, Tensor):
        undefined |= ~((alpha > -1) & (alpha <= MAX_ALPHA) & (beta >= 0) & (beta <= 1))
    result = result.masked_fill_(undefined, math.nan).contiguous()
    return (result, entropy.contiguous(), weight.contiguous()) if stats else (result,)
