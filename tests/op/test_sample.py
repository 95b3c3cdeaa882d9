"""`sample` against `contrast`, on every back end. `assert_parity` checks its greedy token too."""

import math

import pytest
import torch

from tests.op.reference import assert_same, assert_sampled, peaked

contrast, sample = torch.ops.valid.contrast, torch.ops.valid.sample
LAST = 1 - 2**-24  # the largest float32 under 1


def _repeated(logits, layers, rows):
    return logits.expand(rows, -1), layers.expand(rows, -1, -1)


@pytest.mark.parametrize(
    ("temperature", "expected"),
    [
        (1.0, [0, 0, 1, 1, 2, 2]),
        (0.5, [0, 0, 0, 0, 0, 2]),
        (1e6, [0, 1, 1, 2, 2, 2]),
        (0.0, [0] * 6),
        (1e-30, [0] * 6),
    ],
)
def test_worked_draws(backend, temperature, expected):
    """The result is .65 .16 .19, which at temperature 0.5 becomes .873 .053 .075."""
    p, q = torch.tensor([[0.6, 0.3, 0.1]]), torch.tensor([[[0.55, 0.44, 0.01]]])
    stack = _repeated(p.log().to(backend.device), q.log().to(backend.device), 6)
    uniform = torch.tensor([0, 0.649, 0.651, 0.809, 0.811, LAST], device=backend.device)
    token, log_prob = sample(*stack, uniform, beta=0.1, temperature=temperature)
    assert token.tolist() == expected
    assert log_prob.exp().tolist() == pytest.approx([(0.65, 0.16, 0.19)[i] for i in expected], abs=1e-6)


@pytest.mark.parametrize("space", ["prob", "logit"])
@pytest.mark.parametrize(
    ("beta", "scale", "temperature"), [(0.2, 1, 0.7), (0.0, 1, 5.0), (0.1, 0.1, 1.0), (0.0, 0.1, 0.05)]
)
def test_draws_follow_the_cumulative_sum(backend, space, beta, scale, temperature):
    rows = 4 if backend.slow else 200
    logits, layers = (t * scale for t in peaked(1, 3, 9001, torch.bfloat16, device=backend.device))
    uniform = torch.linspace(0, LAST, rows, device=backend.device)
    result = contrast(logits, layers, 2, 1.0, beta, space).expand(rows, -1)
    drawn = sample(*_repeated(logits, layers, rows), uniform, 2, 1.0, beta, space, temperature=temperature)
    assert_sampled(result, *drawn, uniform, temperature)
    assert len(drawn[0].unique()) > 1


def test_a_draw_never_lands_on_a_dropped_token(backend):
    logits = torch.full((1, 13_000), -5.0, device=backend.device)
    logits[0, [4100, 4101, 6000, 8200]] = 0
    layers = logits[:, None].clone()
    layers[0, 0, [4100, 8200]] = 9  # the contrast drops the head's first and last
    uniform = torch.tensor([0, 0.49, 0.51, LAST], device=backend.device)
    assert sample(*_repeated(logits, layers, 4), uniform)[0].tolist() == [4101, 4101, 6000, 6000]


@pytest.mark.parametrize("space", ["prob", "logit"])
def test_the_lowest_id_wins_a_tie(backend, space):
    logits = torch.zeros(2, 9000, device=backend.device)
    logits[0, [4200, 4300, 8999]] = 5
    assert sample(logits, torch.zeros_like(logits)[:, None], space=space)[0].tolist() == [4200, 0]


def test_scores_that_round_to_one_result_are_tied(backend):
    logits = torch.zeros(1, 9000, device=backend.device)
    logits[0, 77] = 1e-8
    result = contrast(logits, logits[:, None], alpha=0.0)
    assert result[0, 77] == result[0, 0]
    assert sample(logits, logits[:, None], alpha=0.0)[0] == 0


def test_a_row_with_no_answer_leaves_the_others_alone(backend):
    logits, layers = peaked(8, 2, 70, device=backend.device)
    logits[1, 3] = layers[2, 1, 3] = math.nan
    logits[6, 9], layers[6] = 40, math.nan  # decided
    uniform = torch.tensor([0.5, 0.5, 0.5, 1, -0.1, math.nan, 0.99, 0.5], device=backend.device)
    result = contrast(logits, layers)
    result[3:6] = math.nan
    token, log_prob = sample(logits, layers, uniform)
    assert_sampled(result, token, log_prob, uniform)
    assert (token[6], log_prob[6]) == (9, 0)
    assert (token < 0).tolist() == [False, *[True] * 5, False, False]


@pytest.mark.parametrize("space", ["prob", "logit"])
def test_per_row_settings(backend, space):
    table = torch.tensor(  # alpha, beta, temperature and the number, read as strided columns
        [
            [0.5, 0.125, 1, 0.3],
            [0, 0, 8, 0.9],
            [2, 0.25, 0, math.nan],  # greedy, so its number is not read
            [-0.5, 0.25, 0.25, 0.7],
            *[[1, 0.25, bad, 0.5] for bad in (-1, math.nan, math.inf)],
            [-1, 0.25, 1, 0.5],
            [1, 2, 1, 0.5],
        ],
        device=backend.device,
    )
    alpha, beta, temperature, uniform = table.unbind(1)
    logits, layers = peaked(len(table), 3, 70, device=backend.device)
    token, log_prob = sample.per_row(logits, layers, uniform, 2, alpha, beta, space, True, temperature)
    result = contrast.per_row(logits, layers, 2, alpha, beta, space)
    for i in range(4):
        assert_sampled(result[i], token[i], log_prob[i], uniform[i], temperature[i].item())
    assert (token[4:] == -1).all()
    assert log_prob[4:].isnan().all()
    assert_same(
        sample.per_row(logits[:2], layers[:2], uniform[:2]), sample(logits[:2], layers[:2], uniform[:2])
    )


def test_the_kernels_allocate_nothing_as_large_as_the_vocabulary(backend):
    logits, layers = peaked(1, 2, 20_000, device=backend.device)
    uniform = logits.new_full((1,), 0.5)
    with torch.profiler.profile(profile_memory=True) as profile:
        sample(logits, layers, uniform, beta=0.0)
    largest = max(max(event.cpu_memory_usage, event.device_memory_usage) for event in profile.events())
    assert (largest < 20_000) == (backend.name != "torch")
