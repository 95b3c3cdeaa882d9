"""`contrast.weighted`, on every back end."""

import math

import pytest
import torch

from tests.op.reference import assert_row, peaked, reference_row

contrast = torch.ops.valid.contrast
pytestmark = pytest.mark.parametrize("space", ["prob", "logit"])


def _assert_parity(logits, layers, weight, **rule):
    result = contrast.weighted(logits, layers, weight, **rule)
    for i in range(len(logits)):
        assert_row(result[i], reference_row(logits[i], layers[i], given=weight[i], **rule))
    return result


@pytest.mark.parametrize(("alpha", "beta"), [(1.0, 0.2), (10.0, 0.0), (-0.5, 0.1)])
def test_weights_are_used_as_given(backend, space, alpha, beta):
    logits, layers = peaked(4, 3, 4500, torch.float16, device=backend.device)
    weight = torch.tensor([[0.2, 0.3, 0.5], [0, 1, 0], [0.7, 0, 0.6], [0, 0, 0]], device=backend.device)
    _assert_parity(logits, layers, weight, alpha=alpha, beta=beta, space=space)


def test_the_entropy_weights_give_the_plain_result(backend, space):
    logits, layers = peaked(2, 9, 300, device=backend.device)
    result, _, weight = torch.ops.valid.contrast_stats(logits, layers, space=space)
    torch.testing.assert_close(contrast.weighted(logits, layers, weight, space=space), result)


def test_only_a_contested_row_minds_a_bad_weight_or_a_bad_candidate_that_counts(backend, space):
    logits, layers = peaked(8, 2, 70, device=backend.device)
    weights = [[1, 0], [1, 1e-9], [1, -0.1], [math.nan, 1], [math.inf, 1], [2e6, 1], [-1, math.nan], [1e6, 0]]
    layers[:2, 1] = math.nan
    logits[6, 0] = 40
    result = _assert_parity(logits[:7], layers[:7], logits.new_tensor(weights[:7]), space=space)
    assert result.isnan().all(1).tolist() == [False, *[True] * 5, False]
    largest = contrast.weighted(logits[7], layers[7], logits.new_tensor(weights[7]), 1e6, 0.0, space)
    assert largest.exp().sum().item() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    "view", [lambda w: w.T.contiguous().T, lambda w: w[:1].expand(3, 2), lambda w: w.repeat(1, 2)[:, :2]]
)
def test_views_of_the_weights(backend, space, view):
    logits, layers = peaked(3, 2, 70, device=backend.device)
    _assert_parity(logits, layers, view(layers[..., 0].sigmoid()), space=space)
