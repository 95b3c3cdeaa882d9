import pytest
import torch

from tests.models import tiny

every_family = pytest.mark.parametrize("family", tiny.FAMILIES)
TOKENS = torch.tensor([[9, 33, 71, 12, 50]], device=tiny.DEVICE)


def close(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=2e-4)


def all_logits(streams):
    return torch.cat([streams.logits()[:, None], streams.layer_logits()], 1)


def rows_for(family):
    if "blip" in family:  # exactly one image a row
        return [((1,), (5, 6, 7)), ((1,), (8,)), ((2,), (9, 10, 11, 12, 13))]
    return [((1,), (5, 6, 7)), ((), (8, 9)), ((2, 3), (10,)), ((3,), (11, 12))]
