"""The op's rules in float64, a row at a time, and how a result is held to them."""

import math
from typing import NamedTuple

import torch


class Row(NamedTuple):
    result: torch.Tensor
    entropy: torch.Tensor
    weight: torch.Tensor
    head: torch.Tensor
    stable: bool = True  # whether the accuracy bound on probabilities applies


def _log_softmax(logits):
    x = logits.detach().cpu().double()
    x[x <= torch.finfo(logits.dtype).min] = -math.inf
    bad = x.isnan().any() or (x == math.inf).any() or (x == -math.inf).all()
    return x, None if bad else x.log_softmax(0)


def reference_row(logits, layer_logits, k=5, alpha=1.0, beta=0.2, space="prob", renormalize=True, given=None):
    """`given` is the caller's own weights."""
    x, log_p = _log_softmax(logits)
    if given is not None:
        layer_logits = layer_logits.masked_fill(given[:, None] == 0, 0)
    log_qs = [_log_softmax(layer)[1] for layer in layer_logits]
    entropy = torch.tensor(
        [math.nan if log_q is None else torch.special.entr(log_q.exp()).sum() for log_q in log_qs],
        dtype=torch.float64,
    )
    order = sorted(range(len(log_qs)), key=lambda i: (-entropy[i], i))
    weight = torch.zeros_like(entropy)
    weight[order[:k]] = entropy[order[:k]].softmax(0) if renormalize else entropy.softmax(0)[order[:k]]
    if given is not None:
        weight, k = given.cpu().double(), len(given)
    if entropy.isnan().any() or not ((weight >= 0) & (weight <= 1e6)).all():
        weight[:] = math.nan

    undefined = torch.full_like(x, math.nan)
    if log_p is None:
        return Row(undefined, entropy, weight, torch.zeros(len(x), dtype=torch.bool))
    cut = torch.tensor(math.log(beta) if beta else -math.inf, dtype=torch.float32)
    head = x.isfinite() & (x.float() - x.float().max() >= cut)
    if head.sum() == 1:
        return Row(head.double().log(), entropy, weight, head)
    if weight.isnan().any():
        return Row(undefined, entropy, weight, head)

    stable = alpha <= 10 and (k >= len(order) or entropy[order[k - 1]] - entropy[order[k]] > 4e-5)
    log_q = torch.stack(log_qs)[:, head]
    log_p = log_p[head]
    if space == "prob":
        s = ((1 + alpha) * log_p.exp() - alpha * (weight @ log_q.exp())).clamp_min(0)
        stable = stable and s.sum() >= 0.1
        log_s = s.log() if s.any() and alpha else log_p
    else:
        log_s = log_p + alpha * (log_p - weight @ torch.maximum(log_q, log_p.clamp_max(-100)))
    result = torch.full_like(x, -math.inf)
    result[head] = log_s.log_softmax(0)
    return Row(result, entropy, weight, head, bool(stable))


def assert_row(result, expected):
    result = result.cpu().double()
    if expected.result.isnan().any():
        assert result.isnan().all()
        return
    assert not result.isnan().any()
    assert (result[~expected.head] == -math.inf).all()
    assert abs(result.exp().sum() - 1) < 1e-5
    if expected.head.sum() == 1:
        assert result[expected.head] == 0
    if expected.stable:
        assert (result.exp() - expected.result.exp()).abs().max() <= 1e-5


def assert_parity(logits, layer_logits, **rule):
    """Check `contrast` and its relatives on every row. Returns the reference's rows."""
    result = torch.ops.valid.contrast(logits, layer_logits, **rule)
    again, entropy, weight = torch.ops.valid.contrast_stats(logits, layer_logits, **rule)
    contested = torch.ops.valid.contested(logits, rule.get("beta", 0.2))
    assert (result.shape, result.dtype, result.is_contiguous()) == (logits.shape, torch.float32, True)
    assert entropy.shape == weight.shape == layer_logits.shape[:-1]
    assert_same(again, result)
    assert_sampled(result, *torch.ops.valid.sample(logits, layer_logits, **rule))
    rows = []
    for index in torch.ones(logits.shape[:-1]).nonzero().tolist():
        index = tuple(index)
        expected = reference_row(logits[index], layer_logits[index], **rule)
        assert_row(result[index], expected)
        assert contested[index] == (expected.head.sum() > 1)
        close = {"rtol": 0, "atol": 2e-5, "equal_nan": True}
        torch.testing.assert_close(entropy[index].cpu().double(), expected.entropy, **close)
        if (expected.stable and expected.head.sum() > 1) or expected.weight.isnan().any():
            torch.testing.assert_close(weight[index].cpu().double(), expected.weight, **close)
        rows.append(expected)
    return rows


def assert_sampled(result, token, log_prob, uniform=None, temperature=1.0):
    """Hold `sample`'s outputs to `contrast`'s result."""
    assert (token.dtype, log_prob.dtype) == (torch.int64, torch.float32)
    assert token.shape == log_prob.shape == result.shape[:-1]
    result, token, log_prob = result.cpu(), token.cpu(), log_prob.cpu()
    defined = ~result.isnan().any(-1)
    assert (token[~defined] == -1).all()
    assert log_prob[~defined].isnan().all()
    result, token, log_prob = result[defined], token[defined][:, None], log_prob[defined]
    assert_same(log_prob, result.gather(1, token)[:, 0])
    assert log_prob.isfinite().all()
    if uniform is None or temperature == 0:
        assert_same(token, result.argmax(1, keepdim=True))
        return
    chances = (result.double() / temperature).softmax(1)
    upper, number = chances.cumsum(1).gather(1, token), uniform.cpu()[defined][:, None]
    slack = 1e-6 * max(1, 1 / temperature)  # the result's own rounding, divided by the temperature
    assert (upper - chances.gather(1, token) - slack <= number).all()
    assert (number < upper + slack).all()


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)


def peaked(batch, layers, vocab, dtype=torch.float32, seed=0, device="cpu"):
    """Logits as a model gives them: a long tail, and a few rivals that make every row contested."""
    random = torch.Generator().manual_seed(seed)
    logits = torch.randn(batch, vocab, generator=random) * 2
    rivals = torch.rand(batch, vocab, generator=random).topk(min(vocab, 4)).indices
    logits.scatter_(1, rivals, 15 + torch.rand(rivals.shape, generator=random))
    layer_logits = logits[:, None] * (0.7 + 0.4 * torch.rand(batch, layers, 1, generator=random))
    layer_logits += 0.5 * torch.randn(batch, layers, vocab, generator=random)
    return logits.to(device, dtype), layer_logits.to(device, dtype)
