"""Once references are awake, a step waits for a GPU no more often than stock `generate` does."""

import warnings
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers import CompileConfig
from transformers.generation.utils import DeferredStopCheck

from tests.hf.helpers import close
from tests.models import tiny
from valid_ext import M3ID, VCD, DoLa, Streams, VaLiD, generate

READS = {
    "item",
    "tolist",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "nonzero",
    "equal",
    "cpu",
    "numpy",
}
WRITES = {"tensor", "as_tensor", "new_tensor"}
AWAKE = VaLiD([1, 2], beta=1e-9)


class Waits(TorchFunctionMode):
    """Counts the calls that would block on a GPU, taking every tensor to be there unless it was fetched."""

    def __init__(self):
        super().__init__()
        self.count = Counter()

    def __torch_function__(self, function, types, arguments=(), named=None):
        name, named = getattr(function, "__name__", ""), named or {}
        result = function(*arguments, **named)
        if name == "cpu" or (name == "to" and "cpu" in arguments[1:]):
            self.count["read"] += not named.get("non_blocking")
            result = result.clone()
            result.fetched = True
        elif name in READS or (name == "as_tensor" and torch.is_tensor(arguments[0])):
            self.count["read"] += not hasattr(arguments[0], "fetched")
        elif name in WRITES:
            self.count["write"] += named.get("device") != "cpu"
        elif name in ("__getitem__", "__setitem__"):
            index = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:2]
            self.count["write"] += sum(isinstance(each, list) for each in index)
            self.count["read"] += sum(getattr(each, "dtype", None) is torch.bool for each in index)
        return result


class Silent:
    put = end = lambda *_: None


@contextmanager
def counting():
    """Yields a function that gives the waits so far. On a GPU they are those that CUDA itself reports."""
    if tiny.DEVICE == "cpu":
        with Waits() as waits:
            yield waits.count.copy
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lambda: Counter(wait=sum("synchronizing" in str(each.message) for each in caught))
        finally:
            torch.cuda.set_sync_debug_mode("default")


def in_four_steps(decode, **settings):
    counts = []
    with counting() as so_far:

        def note(ids, scores, **_):
            counts.append(so_far())
            return torch.zeros_like(ids[:, 0], dtype=torch.bool)

        decode(**settings, max_new_tokens=9, stopping_criteria=[note])
    return counts[8] - counts[4]


def ending_early(model, inputs):
    """Settings under which row 0 ends at its second token, and row 1 goes on."""

    def ends(ids, scores):
        scores[:, 99] = -torch.inf
        scores[:1, 99] = torch.inf if ids.shape[1] > inputs["input_ids"].shape[1] else -torch.inf
        return scores

    return {"logits_processor": [ends], "eos_token_id": 99}


SAMPLED = {"do_sample": True, "top_k": 5}
CASES = {
    "greedy": (AWAKE, {}),
    "scores": (AWAKE, {"output_scores": True, "return_dict_in_generate": True}),
    "a row has ended": (AWAKE, ending_early),
    "streamed": (AWAKE, {"streamer": Silent()}),
    "sampled": (AWAKE, SAMPLED),
    "seeded": (AWAKE, SAMPLED | {"seeds": [1, 2]}),
    "beams": (AWAKE, {"num_beams": 2}),
    "static": (AWAKE, {"cache_implementation": "static", "disable_compile": True}),
    "by row": (VaLiD([1, 2], alpha=[1, 2], beta=1e-9), {}),
    "VCD": (VCD(beta=1e-9), {}),
    "M3ID": (M3ID(confidence=1.0, offset=1), {}),
    "DoLa": (DoLa(), {}),
}


@pytest.mark.parametrize(
    ("family", "case"),
    [*(("llava", case) for case in CASES), ("qwen2_5_vl", "greedy"), ("instructblip_t5", "greedy")],
)
def test_a_step_waits_no_more_often_than_stock(family, case):
    model, inputs = tiny.model(family), tiny.inputs(family, [((1,), (5, 6, 7)), ((2,), (8,))])
    method, settings = CASES[case]
    settings = {
        "eos_token_id": None,
        **inputs,
        **(settings(model, inputs) if callable(settings) else settings),
    }
    ours = in_four_steps(lambda **given: generate(model, method, **given), **settings)
    settings.pop("seeds", None)
    stock = in_four_steps(model.generate, **settings)
    assert stock.total() >= 4 and ours <= stock


def counting_graphs():
    graphs = []
    config = CompileConfig(
        backend=lambda graph, _, **__: graphs.append(graph) or graph, mode=None, fullgraph=True
    )
    config._compile_all_devices = True
    torch.compiler.reset()
    return graphs, {"cache_implementation": "static", "compile_config": config}


@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl"])
def test_a_static_cache_compiles_once_for_every_prompt_that_fits(family):
    model, (graphs, static) = tiny.build(family), counting_graphs()
    for text, count in (((5, 6, 7), 4), ((8,), 7), (tuple(range(9, 20)), 3)):
        settings = {**tiny.inputs(family, [((len(text),), text), ((2,), (5,))]), "max_new_tokens": count}
        compiled = generate(model, AWAKE, **settings, **static, max_cache_len=48)
        assert torch.equal(compiled, generate(model, AWAKE, **settings))
    assert len(graphs) == 1


def test_a_compiled_forward_lets_generate_check_for_the_end_late(monkeypatch):
    told = []
    monkeypatch.setattr(
        DeferredStopCheck, "is_supported", lambda *_, **named: told.append(named.get("is_compiled", True))
    )
    generate(tiny.build("llava"), AWAKE, **tiny.inputs("llava"), **counting_graphs()[1], max_new_tokens=2)
    assert told == [True]


def test_the_op_compiles_whole_beside_a_static_forward():
    streams = Streams(
        tiny.model("llava"), VaLiD([1, 2], alpha=[1, 2]), **tiny.inputs("llava", [((1,), (5,))] * 2)
    )
    streams.use_static_cache(4)
    graphs, token = [], None
    contrast = torch.compile(
        streams.method.contrast, fullgraph=True, backend=lambda g, _: graphs.append(g) or g
    )
    for _ in range(4):
        operands = streams.step(token)
        close(contrast(*operands, 0), expected := streams.method.contrast(*operands, 0))
        token = expected.argmax(-1)
    assert len(graphs) == 1
