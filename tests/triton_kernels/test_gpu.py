"""What only a GPU can show: races, streams, graphs and host syncs."""

import pytest
import torch

import valid_ext
from tests.op.reference import assert_parity, assert_same, peaked

pytestmark = pytest.mark.gpu
contrast, sample = torch.ops.valid.contrast, torch.ops.valid.sample


@pytest.fixture
def cases():
    """Two inputs, each with its result."""
    assert valid_ext.backend("cuda") == "triton"
    inputs = [peaked(3, 7, 32_064, torch.bfloat16, seed, "cuda") for seed in (0, 1)]
    for pair in inputs:
        assert_parity(*pair)
    return [(pair, contrast(*pair)) for pair in inputs]


def test_queued_calls_repeat_exactly(cases):
    wrong = torch.zeros((), dtype=torch.bool, device="cuda")
    uniform = torch.tensor([0.1, 0.5, 0.9], device="cuda")
    tokens = [sample(*inputs, uniform)[0] for inputs, _ in cases]
    for i in range(100_000):
        inputs, expected = cases[i % 2]
        wrong |= (contrast(*inputs) != expected).any() | (sample(*inputs, uniform)[0] != tokens[i % 2]).any()
    assert not wrong


def test_two_streams_at_once(cases):
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], [[], []]
    torch.cuda.synchronize()
    for _ in range(200):
        for stream, (inputs, _), kept in zip(streams, cases, results, strict=True):
            with torch.cuda.stream(stream):
                kept.append(contrast(*inputs))
    torch.cuda.synchronize()
    for (_, expected), kept in zip(cases, results, strict=True):
        assert_same(torch.stack(kept), expected.expand(200, -1, -1))


def test_graph_replay_on_new_data_among_other_allocations(cases):
    static = [t.clone() for t in cases[0][0]]
    alpha = torch.ones(3, device="cuda")
    contrast.per_row(*static, alpha=alpha)
    sample(*static, alpha / 11)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = contrast(*static), contrast.per_row(*static, alpha=alpha), sample(*static, alpha / 11)
    for i in range(100):
        inputs, expected = cases[i % 2]
        torch._foreach_copy_(static, list(inputs))
        alpha.fill_(i / 10)
        torch.full((1000 * (i + 1),), torch.nan, device="cuda")
        graph.replay()
        assert_same(results, (expected, contrast.per_row(*inputs, alpha=alpha), sample(*inputs, alpha / 11)))


def test_no_host_sync_and_no_compile_after_warm_up(cases, monkeypatch):
    (logits, layers), expected = cases[0]
    calls = [
        contrast,
        contrast.per_row,
        sample,
        lambda x, y: sample(x, y, torch.rand(len(x), device="cuda")),
        lambda x, y: contrast.weighted(x, y, torch.rand(y.shape[:2], device="cuda")),
        torch.ops.valid.contrast_stats,
        lambda x, _: torch.ops.valid.contested(x),
    ]
    for call in calls:
        call(logits, layers)
    monkeypatch.setattr("triton.compile", lambda *_, **__: pytest.fail("compiled again"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for call in calls:
            call(logits[:2], layers[:2])
        result = contrast(logits, layers)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(result, expected)


@pytest.mark.gpu(count=2)
def test_a_gpu_that_is_not_current(cases):
    inputs, expected = cases[0]
    assert_same(contrast(*(t.to("cuda:1") for t in inputs)).to("cuda:0"), expected)
    assert torch.cuda.current_device() == 0
