"""The rules of docs/op.md, on every back end."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.op.reference import assert_parity, assert_row, assert_same, peaked, reference_row

contrast = torch.ops.valid.contrast
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
SPACES = ["prob", "logit"]


@pytest.mark.parametrize(
    ("p", "q", "beta", "space", "expected"),
    [
        ([0.6, 0.3, 0.1], [0.55, 0.44, 0.01], 0.1, "prob", [0.65, 0.16, 0.19]),
        ([0.6, 0.3, 0.1], [0.55, 0.44, 0.01], 0.1, "logit", [0.3521, 0.1100, 0.5379]),
        ([0.6, 0.3, 0.1], [0.1, 0.8, 0.1], 0.1, "prob", [0.9167, 0, 0.0833]),
        ([0.6, 0.3, 0.1], [0.55, 0.44, 0.01], 0.2, "prob", [0.8025, 0.1975, 0]),
        ([0.2, 0.16] + [0.02] * 32, [0.5, 0.5] + [0] * 32, 0.5, "prob", [0.5556, 0.4444] + [0] * 32),
    ],
)
def test_worked_values(backend, p, q, beta, space, expected):
    p, q = torch.tensor(p, device=backend.device), torch.tensor([q], device=backend.device)
    result = contrast(p.log(), q.log(), beta=beta, space=space)
    assert result.exp().tolist() == pytest.approx(expected, abs=5e-5)
    assert (result == -math.inf).tolist() == [value == 0 for value in expected]
    assert_parity(p.log(), q.log(), beta=beta, space=space)


@pytest.mark.parametrize(("renormalize", "expected"), [(True, [2 / 3, 1 / 3, 0]), (False, [4 / 7, 2 / 7, 0])])
def test_worked_weights(backend, renormalize, expected):
    layers = torch.tensor([[1.0, 1, 1, 1], [1, 1, 0, 0], [1, 0, 0, 0]], device=backend.device).log()
    _, entropy, weight = torch.ops.valid.contrast_stats(layers[0], layers, k=2, renormalize=renormalize)
    assert entropy.tolist() == pytest.approx([math.log(4), math.log(2), 0], abs=1e-6)
    assert weight.tolist() == pytest.approx(expected, abs=1e-6)


def test_the_lower_index_wins_a_tie(backend):
    logits, layers = peaked(1, 1, 50, device=backend.device)
    _, _, weight = torch.ops.valid.contrast_stats(logits, layers.expand(1, 4, 50), k=2)
    assert weight.tolist() == [[0.5, 0.5, 0, 0]]


@pytest.mark.parametrize("layers", [1, 9, 33, 128])
def test_any_number_of_layers(backend, layers):
    assert_parity(*peaked(1, layers, 40, device=backend.device), k=20)


@pytest.mark.parametrize("space", SPACES)
def test_no_contrast_and_no_cut_is_log_softmax(backend, space):
    logits = torch.linspace(3, -200, 5000, device=backend.device)
    result = contrast(logits, logits.flip(0)[None], alpha=0.0, beta=0.0, space=space)
    torch.testing.assert_close(result.double(), logits.double().log_softmax(0), rtol=0, atol=1e-4)


def test_beta_one_keeps_tied_maxima(backend):
    logits, layers = peaked(1, 2, 9000, device=backend.device)
    logits[0, [5, 8999]] = 20
    assert contrast(logits, layers, beta=1.0, space="logit")[0].isfinite().nonzero().flatten().tolist() == [
        5,
        8999,
    ]


@pytest.mark.parametrize("beta", [0.1, 0.2, 0.37, 1e-30])
def test_the_cut_is_exact_in_float32(backend, beta):
    cut = torch.tensor(math.log(beta))
    logits = torch.tensor([[0, cut], [0, cut.nextafter(cut - 1)]], device=backend.device)
    assert torch.ops.valid.contested(logits, beta).tolist() == [True, False]
    assert_parity(logits, torch.zeros_like(logits)[:, None], beta=beta, space="logit")


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("fault", ["nan", "+inf", "all -inf", "all minimum", "nan among -inf"])
def test_a_bad_row_is_nan_and_a_decided_one_ignores_its_candidates(backend, fault, space):
    logits, layers = peaked(4, 2, 4200, torch.bfloat16, device=backend.device)
    logits[2, 77] = 40
    for stream in (logits[0], layers[1, 1], layers[2, 0]):
        if fault in ("all -inf", "all minimum", "nan among -inf"):
            stream[:] = torch.finfo(stream.dtype).min if fault == "all minimum" else -math.inf
        if fault == "nan among -inf":
            stream[:2] = 1
        if not fault.startswith("all"):
            stream[-1] = math.inf if fault == "+inf" else math.nan
    rows = assert_parity(logits, layers, k=1, space=space)
    assert [bool(row.result.isnan().all()) for row in rows] == [True, True, False, False]


@pytest.mark.parametrize("rivals", [(0, 1, 2), (0, 1, 8999), (0, 4500, 8999)])
@pytest.mark.parametrize("survivors", [0, 1])
def test_the_base_returns_only_if_the_whole_head_is_wiped_out(backend, rivals, survivors):
    logits, layers = torch.zeros(9000, device=backend.device), torch.zeros(1, 9000, device=backend.device)
    logits[list(rivals)] = torch.tensor([5, 4.8, 4.6], device=backend.device)
    layers[0, list(rivals[survivors:])] = 20
    (row,) = assert_parity(logits, layers, alpha=2.0)
    assert row.result.isfinite().sum() == (1 if survivors else 3)
    assert_same(contrast(logits, layers, alpha=2.0).isfinite().cpu(), row.result.isfinite())


def test_a_token_that_a_reference_rules_out_stays_finite(backend):
    logits = torch.tensor([0.0, -0.5, -1, -150], device=backend.device)
    layers = torch.tensor([[0, -math.inf, -math.inf, -math.inf]], device=backend.device)
    assert contrast(logits, layers, beta=0.0, space="logit").isfinite().all()
    assert_parity(logits, layers, alpha=10.0, beta=0.0, space="logit")


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("alpha", [-0.999, 1e6])
def test_extreme_values_give_a_distribution(backend, alpha, space):
    logits, layers = peaked(2, 3, 100, device=backend.device)
    logits[0, :3] = layers[0, 0, 3:6] = torch.tensor([3e38, 3e38, -3e38])
    layers[1, :, :50] = -1e30
    assert_parity(logits, layers, alpha=alpha, beta=0.0, space=space)


@pytest.mark.parametrize("space", SPACES)
def test_per_row_settings(backend, space):
    alpha = torch.tensor([0.5, 0, -0.5, 3, -1, 2e6, math.nan, 1, 1, 1], device=backend.device)
    beta = torch.tensor([0.1, 0, 1, 0.7, 0.2, 0.2, 0.2, -0.1, 1.5, math.nan], device=backend.device)
    logits, layers = peaked(10, 3, 70, device=backend.device)
    result = contrast.per_row(logits, layers, 2, alpha, beta, space)
    for i in range(4):
        assert_row(result[i], reference_row(logits[i], layers[i], 2, alpha[i].item(), beta[i].item(), space))
    assert result[4:].isnan().all()
    stats = torch.ops.valid.contrast_stats
    assert_same(stats.per_row(logits, layers, 2, alpha, beta, space), (result, *stats(logits, layers, 2)[1:]))
    contested = [bool(torch.ops.valid.contested(logits[i], beta[i].item())) for i in range(7)]
    assert torch.ops.valid.contested.per_row(logits, beta).tolist() == [*contested, False, False, False]
    assert set(contested) == {True, False}
    shared = contrast.per_row(
        logits.view(2, 5, 70), layers.view(2, 5, 3, 70), 2, alpha[0], beta[0].expand(2, 5), space
    )
    assert_same(shared[0, 0], result[0])
    assert not shared.isnan().any()


def test_inputs_stay_as_they_were_and_the_result_needs_no_grad(backend):
    inputs = [t.requires_grad_() for t in peaked(2, 3, 100, device=backend.device)]
    copies = [t.detach().clone() for t in inputs]
    one = torch.ones((), device=backend.device, requires_grad=True)
    results = [
        contrast(*inputs),
        contrast.per_row(*inputs, alpha=one),
        *torch.ops.valid.contrast_stats(*inputs),
    ]
    assert not any(result.requires_grad for result in results)
    assert all(torch.equal(*pair) for pair in zip(inputs, copies, strict=True))


def test_batch_shapes(backend):
    logits, layers = peaked(6, 2, 30, device=backend.device)
    assert_parity(logits.view(2, 1, 3, 30), layers.view(2, 1, 3, 2, 30))
    assert_parity(logits[:0], layers[:0])
    assert contrast(logits.view(2, 3, 30)[:, :0], layers.view(2, 3, 2, 30)[:, :0]).shape == (2, 0, 30)


def test_the_default_dtype_and_device_change_nothing(backend):
    inputs = peaked(2, 2, 30, device=backend.device)
    expected = contrast(*inputs)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            result = contrast(*inputs)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(result, expected)


def test_random_inputs(backend):
    @settings(
        max_examples=20 if backend.slow else 300,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(
        shape=st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 130) | st.integers(4000, 9000)),
        dtypes=st.tuples(st.sampled_from(DTYPES), st.sampled_from(DTYPES)),
        scale=st.sampled_from([0.05, 0.5, 1, 4]),
        masked=st.sampled_from([0, 0.3]),
        seed=st.integers(0, 1000),
        k=st.integers(1, 10),
        alpha=st.floats(-0.99, 10),
        beta=st.sampled_from([0.0, 1e-6, 0.1, 0.2, 0.9, 1.0]),
        space=st.sampled_from(SPACES),
        renormalize=st.booleans(),
    )
    def check(shape, dtypes, scale, masked, seed, **rule):
        random = torch.Generator().manual_seed(seed)
        inputs = [
            (t * scale)
            .masked_fill(torch.rand(t.shape, generator=random) < masked, -math.inf)
            .to(backend.device, dtype)
            for t, dtype in zip(peaked(*shape, seed=seed), dtypes, strict=True)
        ]
        assert_parity(*inputs, **rule)

    check()
