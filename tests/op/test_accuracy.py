"""Inputs that cost a careless kernel its precision."""

import math

import pytest
import torch

from tests.op.reference import assert_parity, assert_same, peaked

stats = torch.ops.valid.contrast_stats


def test_masked_entries_add_no_entropy(backend):
    layers = torch.tensor([[1, 1, 1, -math.inf]], device=backend.device)
    assert stats(layers[0], layers)[1].item() == pytest.approx(math.log(3), abs=1e-6)


@pytest.mark.parametrize("space", ["prob", "logit"])
def test_whole_blocks_masked_first_or_last(backend, space):
    logits, layers = peaked(1, 2, 13000, device=backend.device)
    layers[0, 0, :8192] = layers[0, 1, 4096:] = logits[0, 12288:] = -math.inf
    assert assert_parity(logits, layers, space=space)[0].entropy.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("beta", "space"), [(0.0, "prob"), (0.0, "logit"), (0.2, "logit")])
def test_the_minimum_counts_as_minus_infinity(backend, dtype, beta, space):
    results = []
    for mask in (-math.inf, torch.finfo(dtype).min):
        logits, layers = peaked(1, 2, 300, dtype, device=backend.device)
        logits[:, ::3] = layers[:, 0, ::2] = mask
        results.append(torch.ops.valid.contrast(logits, layers, beta=beta, space=space))
    assert_same(*results)
    assert_parity(logits, layers, beta=beta, space=space)


@pytest.mark.parametrize("space", ["prob", "logit"])
@pytest.mark.parametrize("shift", [40_000, -65_440])
def test_float16_far_from_zero(backend, space, shift):
    steps = torch.tensor([[0, 0, -1, 0, -2], [0, -1, 0, 0, -2], [0, 0, 0, -1, -1]], device=backend.device)
    far = (shift + 32 * steps).half()
    assert_parity(far[0], far[1:], space=space)
    if shift > 0:
        near = (32 * steps).half()
        torch.testing.assert_close(stats(far[0], far[1:], space=space), stats(near[0], near[1:], space=space))


def test_float16_subnormals(backend):
    logits = torch.tensor([5e-5, 4e-5, -5e-5, 6e-8, 0], dtype=torch.float16, device=backend.device)
    assert_parity(logits, logits.flip(0)[None], alpha=10.0, beta=1 - 2e-5, space="logit")


def test_one_spike_over_a_flat_tail(backend):
    layers = torch.zeros(3, 262_208, device=backend.device)
    layers[0, 0], layers[1, 131_000], layers[2, -1] = 12.5, 16.7, 19
    expected = torch.special.entr(layers.double().softmax(-1)).sum(-1)
    torch.testing.assert_close(stats(layers[0], layers)[1].double(), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("vocab", [1, 7, 32_001, 65_537, 262_145])
def test_tail_lanes_count_for_nothing(backend, vocab):
    logits = torch.full((vocab,), -20.0, device=backend.device)
    result, entropy, _ = stats(logits, logits[None])
    assert entropy.item() == pytest.approx(math.log(vocab), abs=2e-5)
    assert (result + math.log(vocab)).abs().max() < 1e-5


def test_bfloat16_entropies_rank_finely(backend):
    # 148 tokens at 0 and one at x: search x for the two entropies.
    xs = torch.linspace(-4, 0, 2000).bfloat16()
    rows = torch.cat([torch.zeros(2000, 148), xs[:, None]], 1)
    entropies = torch.special.entr(rows.double().softmax(-1)).sum(-1)
    layers = rows[(entropies - torch.tensor([[5.000], [5.005]])).abs().argmin(1)]
    layers = layers.to(backend.device, torch.bfloat16)
    _, entropy, weight = stats(layers[0], layers, k=1)
    assert entropy.tolist() == pytest.approx([5.000, 5.005], abs=1.1e-3)
    assert weight.tolist() == [0, 1]


@pytest.mark.parametrize("depth", [83, 88, 95, 100, 150, 177.5, 200, 1e4, 1e30])
def test_one_logit_far_under_a_flat_chunk_adds_nothing(backend, depth):
    """One nat under the top, flat logits weigh most against the C++ test for a wrapped exponent."""
    layers = torch.full((1, 4096), -1.0, device=backend.device)
    layers[0, :2] = torch.tensor([0, -depth])
    expected = torch.special.entr(layers.double().softmax(-1)).sum()
    assert stats(layers[0], layers)[1].item() == pytest.approx(expected.item(), abs=2e-5)


@pytest.mark.parametrize("shift", [0, -300, 5000])
def test_large_terms_cancel_in_logit_space(backend, shift):
    """Tokens 80 nats down come level with the top, through terms of 800."""
    random = torch.Generator().manual_seed(0)
    logits = -80 * torch.rand(2, 40, generator=random)
    layers = logits[:, None] * 1.1 + 0.1 * torch.rand(2, 1, 40, generator=random) + shift
    logits[:, 0], layers[..., 0] = 0, shift
    rows = assert_parity(
        logits.to(backend.device), layers.to(backend.device), alpha=10.0, beta=0.0, space="logit"
    )
    assert all(row.stable and row.result.max() < -2 for row in rows)


def test_exp_and_log_over_their_range(backend):
    """With the base as its own reference, "prob" takes the logarithm of an exponential."""
    logits = torch.linspace(0, -60, 20_011, device=backend.device)
    result = torch.ops.valid.contrast(logits, logits[None], alpha=-0.5, beta=0.0).double()
    torch.testing.assert_close(result, logits.double().log_softmax(0), rtol=2e-7, atol=5e-7)


@pytest.mark.parametrize("space", ["prob", "logit"])
@pytest.mark.parametrize("beta", [0.0, 0.1])
def test_strong_contrast_at_a_real_vocabulary(backend, space, beta):
    logits, layers = peaked(1 if backend.slow else 16, 3, 32_064, device=backend.device)
    rows = assert_parity(logits, layers, k=2, alpha=10.0, beta=beta, space=space)
    assert any(row.stable for row in rows)
