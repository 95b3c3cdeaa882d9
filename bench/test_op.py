"""The op's timings, under pytest-benchmark. `python -m bench.op` runs them and writes the report."""

import functools
import os

import pytest
import torch

import valid_ext
from bench import baselines, cases
from bench.measure import DEVICE, REHEARSAL, finished, graphed, peak_bytes, rotation
from valid_ext.op import backends, definition

CASES = cases.REHEARSAL_CASES if REHEARSAL else cases.GPU_CASES if DEVICE == "cuda" else cases.CASES
VARIANTS = [
    "op",
    "compile",
    "eager",
    "floor",
    *(["op graph", "compile graph"] if DEVICE == "cuda" or REHEARSAL else []),
]
RELATIVES = ["per_row", "contrast_stats", "contested", "fallback"]
# The variants take turns, and each keeps its best turn: the baselines swing with the allocator's state.
RUNS = [
    pytest.param(case, variant, id=f"{case.kind} {case} {variant} {turn}")
    for case in CASES
    for turn in range(1 if REHEARSAL else 3)
    for variant in VARIANTS + RELATIVES * case.relatives
]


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
        calls["fallback"] = lambda x, y: definition.contrast(
            x, y, *rule[:3], None, rule[3] == "logit", True, False
        )[0]
    # Eager's float32 entropies are coarse, so where two all but tie it may fuse another layer.
    ranked = ops.contrast_stats(*inputs, *rule)[1].sort(descending=True).values[:, rule[0] - 1 : rule[0] + 1]
    clear = (ranked.diff().abs() > 1e-2).all(1)
    expected = calls["eager"](*inputs).exp()[clear]
    assert clear.float().mean() >= 0.5
    for call in calls.values():
        assert (call(*inputs).exp()[clear] - expected).abs().sum(1).max() < 1e-2
    contested = ops.contested(inputs[0], rule[2])
    assert case.kind == "real" or (contested != (case.kind == "decided")).all()
    calls["floor"] = lambda x, y: baselines.floor(x, y, out)
    calls["contested"] = lambda x, y: ops.contested(x, rule[2])
    return rotation(inputs), calls


@pytest.mark.parametrize(("case", "variant"), RUNS)
def test_op(benchmark, monkeypatch, request, case, variant):
    assert valid_ext.backend(DEVICE) == ("triton" if DEVICE == "cuda" or REHEARSAL else "cpp")
    if case.kind == "real" and os.environ.get("HF_HUB_OFFLINE") == "1":
        pytest.skip("needs the Hugging Face hub")
    if case.one_thread:
        request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
        torch.set_num_threads(1)
    if case.avx2:
        cpp = backends.select(torch.device("cpu"))
        if "avx2" not in cpp.KERNELS:
            pytest.skip("needs AVX2")
        monkeypatch.setattr(cpp, "kernel", cpp.KERNELS["avx2"])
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
