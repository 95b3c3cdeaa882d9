"""The op's timings, under pytest-benchmark. `python -m bench.op` runs them and writes the report."""

import functools
import os
from unittest import mock

import pytest
import torch

import valid_ext
from bench import baselines, cases
from bench.measure import DEVICE, REHEARSAL, finished, graphed, peak_bytes, rotation
from valid_ext.op import backends, definition

CASES = cases.REHEARSAL_CASES if REHEARSAL else cases.GPU_CASES if DEVICE == "cuda" else cases.CASES
VARIANTS = ["op", "compile", "sample", "compile sample"]
VARIANTS += [f"{name} graph" for name in VARIANTS if DEVICE == "cuda" or REHEARSAL] + ["eager", "floor"]
RELATIVES = ["per_row", "weighted", "contrast_stats", "contested", "fallback"]
TEMPERATURE = 0.8
# The variants take turns, and each keeps its best turn: the baselines swing with the allocator's state.
RUNS = [
    pytest.param(case, variant, id=f"{case.kind} {case} {variant} {turn}")
    for case in CASES
    for turn in range(1 if REHEARSAL else 3)
    for variant in VARIANTS + RELATIVES * case.relatives
]


def on_the_fallback(logits, layer_logits, rule):
    with mock.patch.dict(backends.chosen, {logits.device: definition}):
        return torch.ops.valid.contrast(logits, layer_logits, *rule)


@functools.lru_cache(maxsize=1)
def prepared(case):
    """The inputs, and each variant as a function of them, warm and checked against eager."""
    torch._dynamo.reset()
    ops, rule = torch.ops.valid, case.rule
    inputs = case.inputs(DEVICE)
    compiled = torch.compile(baselines.eager, fullgraph=True, dynamic=False)
    alpha, beta = (torch.full((case.batch,), value, device=DEVICE) for value in rule[1:3])
    out = torch.empty(inputs[0].shape, device=DEVICE)
    calls = {
        "op": lambda x, y: torch.ops.valid.contrast(x, y, *rule),
        "compile": lambda x, y: compiled(x, y, *rule),
        "eager": lambda x, y: baselines.eager(x, y, *rule),
    }
    if case.relatives:
        calls["per_row"] = lambda x, y: ops.contrast.per_row(x, y, rule[0], alpha, beta, rule[3])
        calls["contrast_stats"] = lambda x, y: ops.contrast_stats(x, y, *rule)[0]
        weight = ops.contrast_stats(*inputs, *rule)[2]
        calls["weighted"] = lambda x, y: ops.contrast.weighted(x, y, weight, *rule[1:])
        calls["fallback"] = lambda x, y: on_the_fallback(x, y, rule)
    # Eager's float32 entropies are coarse, so where two all but tie it may fuse another layer.
    ranked = ops.contrast_stats(*inputs, *rule)[1].sort(descending=True).values[:, rule[0] - 1 : rule[0] + 1]
    clear = (ranked.diff().abs() > 1e-2).all(1)
    expected = calls["eager"](*inputs).exp()[clear]
    assert clear.float().mean() >= 0.5
    for call in calls.values():
        assert (call(*inputs).exp()[clear] - expected).abs().sum(1).max() < 1e-2
    contested = ops.contested(inputs[0], rule[2])
    assert case.kind == "real" or (contested != (case.kind == "decided")).all()
    uniform = torch.rand(case.batch, device=DEVICE)
    drawing = torch.compile(baselines.eager_sample, fullgraph=True, dynamic=False)
    calls["sample"] = lambda x, y: ops.sample(x, y, uniform, *rule, True, TEMPERATURE)
    calls["compile sample"] = lambda x, y: drawing(x, y, uniform, TEMPERATURE, *rule)
    totals = (calls["op"](*inputs).double() / TEMPERATURE).softmax(-1).cumsum(-1)
    ours, theirs = (
        totals.gather(1, calls[name](*inputs)[0][:, None]) for name in ("sample", "compile sample")
    )
    assert (ours - theirs)[clear].abs().max() < 1e-2
    calls["floor"] = lambda x, y: baselines.floor(x, y, out)
    calls["contested"] = lambda x, y: ops.contested(x, rule[2])
    return rotation(inputs), calls


@pytest.mark.parametrize(("case", "variant"), RUNS)
def test_op(benchmark, request, case, variant):
    assert valid_ext.backend(DEVICE) == ("triton" if DEVICE == "cuda" or REHEARSAL else "cpp")
    if case.kind == "real" and os.environ.get("HF_HUB_OFFLINE") == "1":
        pytest.skip("needs the Hugging Face hub")
    if case.one_thread:
        request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
        torch.set_num_threads(1)
    copies, calls = prepared(case)
    call = calls[variant.removesuffix(" graph")]

    def each_copy():
        for inputs in copies:
            call(*inputs)

    run = graphed(each_copy) if variant.endswith(" graph") or variant == "floor" else each_copy
    if DEVICE == "cuda":
        benchmark(finished, run)
    else:
        benchmark(call, *copies[0])
    benchmark.extra_info.update(
        case=str(case),
        group=case.group,
        variant=variant,
        calls=len(copies),
        bytes=case.bytes_moved,
        peak=peak_bytes(lambda: call(*copies[0])),
    )
