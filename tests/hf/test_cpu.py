"""The faster CPU paths give the model's own results, whatever processor runs the tests."""

import copy
import functools

import pytest
import torch
from transformers import AttentionInterface, DynamicCache, DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.llama import modeling_llama

from tests.hf.helpers import TOKENS, all_logits, close, rows_for
from tests.models import tiny
from valid_ext import Streams, VaLiD, generate
from valid_ext.hf import compat
from valid_ext.hf.cpu import attention, products, sped_up

pytestmark = pytest.mark.skipif(
    tiny.DEVICE != "cpu" or not torch.backends.mkldnn.is_available(), reason="needs oneDNN, and no GPU"
)
METHOD = VaLiD([1, 2])


@pytest.fixture
def onednn(monkeypatch):
    """Switches the paths on, and returns the activation of each product that oneDNN then makes."""
    monkeypatch.setattr(products, "dtypes", lambda: (torch.float32,))
    monkeypatch.setattr(attention, "_LEAST_SCORES", 64)
    monkeypatch.setattr(attention, "_SCORES", 100)
    monkeypatch.setattr(attention, "_MOST_THREADS", 10_000)
    calls, linear = [], compat.onednn_linear
    monkeypatch.setattr(compat, "onednn_linear", lambda *a: calls.append((*a, "", "")[3]) or linear(*a))
    return calls


def two_steps(model, inputs):
    streams = Streams(model, METHOD, **inputs)
    first = all_logits(streams)
    streams.advance(TOKENS[:, :2].expand(len(streams), -1))
    return first, all_logits(streams)


@pytest.mark.parametrize("family", ["smolvlm", "llava", "qwen2_5_vl", "gemma3", "instructblip_t5"])
def test_logits_are_those_of_torchs_own_paths(family, onednn, monkeypatch):
    model, inputs = tiny.model(family), tiny.inputs(family, rows_for(family))
    fast = two_steps(model, inputs)
    assert onednn and (family != "smolvlm" or {"gelu_tanh", "silu"} <= set(onednn))
    onednn.clear()
    monkeypatch.setattr(products, "dtypes", tuple)
    monkeypatch.setattr(attention, "suits", lambda _: False)
    close(fast, two_steps(model, inputs))
    assert not onednn


def test_the_model_is_unchanged_and_no_weight_is_copied(onednn):
    model = tiny.build("smolvlm")

    def state():
        parts = (*model.modules(), *(each.config for each in model.modules() if hasattr(each, "config")))
        return [
            (type(each), {name: dict(v) if isinstance(v, dict) else v for name, v in vars(each).items()})
            for each in parts
        ]

    model.model.text_model.layers[0].self_attn.config = model.config  # one with configs inside it
    model.model.text_model.layers[0].mlp.act_fn = torch.nn.Tanh()
    before = state()
    clone = sped_up(model)
    generate(model, METHOD, **tiny.inputs("smolvlm"), max_new_tokens=2)
    assert before == state()
    assert clone is not model and set(map(id, clone.parameters())) == set(map(id, model.parameters()))


@pytest.mark.parametrize(
    "part", ["vision_model.encoder.layers.0.mlp.fc1", "text_model.layers.0.mlp.gate_proj"]
)
@pytest.mark.parametrize("how", ["hook", "forward"])
def test_a_part_that_the_user_changed_is_still_called(part, how, onednn):
    model, inputs = tiny.build("smolvlm"), tiny.inputs("smolvlm")
    changed = copy.deepcopy(model)
    for weight in changed.model.get_submodule(part).parameters():
        weight.mul_(-2)
    module = model.model.get_submodule(part)
    if how == "hook":
        module.register_forward_hook(lambda _, __, output: -2 * output)
    else:
        module.forward = changed.model.get_submodule(part).forward
    close(two_steps(model, inputs), two_steps(changed, inputs))


def halved(function):
    @functools.wraps(function)
    def patched(*arguments, **named):
        output = function(*arguments, **named)
        return (output[0] / 2, *output[1:]) if isinstance(output, tuple) else output / 2

    return patched


@pytest.mark.parametrize(
    "part",
    [
        "text_model.layers.0",
        "text_model.layers.0.self_attn",
        "text_model.layers.0.mlp",
        "text_model.layers.0.mlp.act_fn",
        "text_model.layers.0.mlp.up_proj",
        "text_model.layers.0.input_layernorm",
        "vision_model.encoder.layers.0.mlp.activation_fn",
        "apply_rotary_pos_emb",
        "rotate_half",
        "sdpa",
        "a gated network",
        "a hook on every module",
    ],
)
def test_code_that_a_library_replaced_for_every_model_still_runs(part, onednn, monkeypatch, request):
    model, inputs = tiny.model("smolvlm"), tiny.inputs("smolvlm")
    unchanged = Streams(model, METHOD, **inputs).logits()
    if "." in part:
        kind = type(model.model.get_submodule(part))
        monkeypatch.setattr(kind, "forward", halved(kind.forward))
    elif part == "sdpa":
        monkeypatch.setitem(AttentionInterface._global_mapping, part, halved(sdpa_attention_forward))
    elif part == "a gated network":
        kind = type(model.model.vision_model.encoder.layers[0].mlp)
        monkeypatch.setattr(kind, "forward", lambda s, x: s.fc2((h := s.fc1(x)) * s.activation_fn(h)))
    elif part == "a hook on every module":
        hook = torch.nn.modules.module.register_module_forward_hook(
            lambda module, _, output: output / 2 if isinstance(module, modeling_llama.LlamaMLP) else None
        )
        request.addfinalizer(hook.remove)
    else:
        monkeypatch.setattr(modeling_llama, part, halved(getattr(modeling_llama, part)))
    own = model(**inputs).logits[:, -1]
    assert (own - unchanged).abs().max() > 0.01
    close(Streams(model, METHOD, **inputs).logits(), own)


def test_a_hook_in_the_language_model_gets_the_users_own_module(onednn):
    model, inputs, called = tiny.build("smolvlm"), tiny.inputs("smolvlm"), []
    layers = model.model.text_model.layers
    watched = [layers[0], layers[1].mlp.up_proj]
    for module in watched:
        module.register_forward_hook(lambda module, *_: called.append(module))
    Streams(model, METHOD, **inputs).logits()
    assert called == watched


def test_a_later_turn_sees_the_model_as_it_is_then(onednn):
    model, inputs, cache, calls = tiny.build("smolvlm"), tiny.inputs("smolvlm"), DynamicCache(), []
    ids = generate(model, METHOD, **inputs, max_new_tokens=2, past_key_values=cache)
    model.model.text_model.layers[0].mlp.register_forward_hook(lambda *_: calls.append(1))
    ids = torch.cat([ids, TOKENS], 1)
    inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    generate(model, METHOD, **inputs, max_new_tokens=1, past_key_values=cache)
    assert calls


def test_float64_keeps_its_precision(onednn):
    torch.manual_seed(0)
    states, module = torch.randn(3, 1, 2, 23, 8, dtype=torch.float64), torch.nn.Module()
    module.is_causal = True
    ours, own = (f(module, *states, None)[0] for f in (attention.attend, sdpa_attention_forward))
    torch.testing.assert_close(ours, own, rtol=0, atol=1e-12)


def test_autocast_runs_as_it_does_in_the_model(onednn):
    model, inputs = tiny.model("llava"), tiny.inputs("llava")
    with torch.autocast("cpu", torch.bfloat16):
        ours, own = Streams(model, METHOD, **inputs).logits(), model(**inputs).logits[:, -1]
    assert ours.dtype == torch.bfloat16
    torch.testing.assert_close(ours, own, rtol=0, atol=0.1)


@pytest.mark.parametrize("length", [1, 3, 23])
@pytest.mark.parametrize("kind", ["causal", "whole", "padded", "two-way"])
def test_attention_is_transformers_own(kind, length, onednn):
    torch.manual_seed(0)
    columns = length if kind == "causal" else 23
    query, (key, value) = torch.randn(2, 6, length, 8), torch.randn(2, 2, 2, columns, 8)
    module = torch.nn.Module()
    module.is_causal, module.num_key_value_groups, mask = kind != "whole", 3, None
    if kind in ("padded", "two-way"):
        mask = torch.ones(2, 1, columns, columns, dtype=torch.bool).tril()
        mask[1, :, 5:, :5] = False
        mask[:, :, 8:20, 8:20] |= kind == "two-way"
        mask = mask[:, :, -length:]
    expected, _ = sdpa_attention_forward(module, query, key, value, mask, scaling=0.3)
    close(attention.attend(module, query, key, value, mask, scaling=0.3)[0], expected)
    assert bool(onednn) == (length * columns >= 64)


def test_a_lone_bfloat16_query(onednn):
    torch.manual_seed(0)
    query, key, value = (torch.randn(2, 3, count, 8).bfloat16() for count in (1, 9, 9))
    module, mask = torch.nn.Module(), torch.arange(9).view(1, 1, 1, 9) > 2
    module.is_causal = True
    ours, own = (f(module, query, key, value, mask)[0] for f in (attention.attend, sdpa_attention_forward))
    torch.testing.assert_close(ours, own)


def test_a_cache_grows_in_place_and_is_returned_as_transformers_own():
    model, inputs = tiny.model("llava"), tiny.inputs("llava")
    streams, places = Streams(model, METHOD, policy="joint", **inputs), []
    for _ in range(40):
        streams.step(TOKENS[:, 0])
        places.append(streams._schedule.batches[0].cache.layers[0].keys.data_ptr())
    assert sum(map(int.__ne__, places, places[1:])) == 3
    close(streams.logits(), tiny.uncached_logits(model, inputs, TOKENS[:, :1].expand(1, 40)))
    assert {type(layer) for layer in streams.base_cache().layers} == {DynamicLayer}


def test_a_compiled_layer_fills_the_cache():
    model, inputs = tiny.build("llava"), tiny.inputs("llava")
    expected = tiny.uncached_logits(model, inputs, TOKENS[:, :2])
    torch.compiler.reset()
    model.model.language_model.layers[0].self_attn.compile(backend="aot_eager", dynamic=False)
    streams = Streams(model, METHOD, **inputs)
    for token in TOKENS[0, :2]:
        streams.logits()
        streams.advance(token[None])
    close(streams.logits(), expected)


@pytest.mark.parametrize("mode", [torch.inference_mode, functools.partial(torch.autocast, "cpu")])
def test_a_cache_goes_on_outside_the_mode_that_filled_it(mode):
    model, inputs = tiny.model("qwen2_vl"), tiny.inputs("qwen2_vl")
    with mode():
        streams = Streams(model, METHOD, **inputs)
        streams.logits()
    streams.advance(TOKENS[:, 0])
    expected = tiny.uncached_logits(model, inputs, TOKENS[:, :1])
    torch.testing.assert_close(
        streams.logits(), expected, rtol=0, atol=2e-4 if mode is torch.inference_mode else 0.3
    )
