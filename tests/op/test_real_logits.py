import pytest
import torch

from tests.op.reference import assert_parity, assert_row, assert_sampled


@pytest.mark.parametrize(("space", "beta"), [("prob", 0.2), ("logit", 0.1), ("prob", 0.0)])
def test_a_real_models_logits(backend, real_logits, space, beta):
    logits, layers = (t[: 2 if backend.slow else None].to(backend.device) for t in real_logits)
    rows = assert_parity(logits, layers, k=2, space=space, beta=beta)
    assert any(row.stable and row.head.sum() > 1 for row in rows)
    uniform = torch.linspace(0.2, 0.99, len(logits), device=backend.device)
    result, _, weight = torch.ops.valid.contrast_stats(logits, layers, k=2, space=space, beta=beta)
    assert_sampled(
        result, *torch.ops.valid.sample(logits, layers, uniform, k=2, space=space, beta=beta), uniform
    )
    for again, row in zip(
        torch.ops.valid.contrast.weighted(logits, layers, weight, space=space, beta=beta), rows, strict=True
    ):
        assert_row(again, row)
