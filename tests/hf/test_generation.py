"""`valid_ext.generate` against plain `generate` and against whole separate models."""

import copy
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import accelerate
import pytest
import torch
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    GenerationConfig,
    LogitsProcessor,
    StoppingCriteria,
)
from transformers.generation.utils import DeferredStopCheck
from transformers.masking_utils import flash_attention_mask

from tests.hf.helpers import all_logits, close, every_family, rows_for
from tests.models import processors, tiny
from tests.op.reference import reference_row
from valid_ext import M3ID, RITUAL, VCD, Chain, MaskOnly, Streams, VaLiD, generate, generate_from
from valid_ext.errors import InputError

FULL = {"max_new_tokens": 6, "output_scores": True, "return_dict_in_generate": True}
METHOD = VaLiD([1, 2, 4], k=2, beta=0.3, paper=True)


def scores(output):
    return torch.stack(output.scores, 1)


def same(a, b):
    assert torch.equal(a.sequences, b.sequences)
    close(scores(a).softmax(-1), scores(b).softmax(-1))


@every_family
def test_every_step_is_the_rule_on_truncated_models(family):
    model, inputs = tiny.model(family), tiny.inputs(family)
    output = generate(model, method=METHOD, **inputs, **FULL)
    models = [model, *(tiny.truncated(family, layer) for layer in METHOD.layers)]
    new = output.sequences[:, -len(output.scores) :]
    for step, result in enumerate(output.scores):
        base, *layers = (tiny.uncached_logits(each, inputs, new[:, :step])[0] for each in models)
        expected = reference_row(base, torch.stack(layers), k=2, beta=0.3).result
        close(result[0].exp().cpu(), expected.exp().float())
        assert new[0, step] == expected.argmax()


@every_family
@pytest.mark.parametrize(
    "bans", [{}, {"repetition_penalty": 1.7, "bad_words_ids": [[i] for i in range(40, 80)]}]
)
def test_no_contrast_gives_plain_generate(family, bans):
    model, inputs = tiny.model(family), tiny.inputs(family)
    plain = model.generate(**inputs, **FULL, **bans)
    standard = Streams(model, **inputs).architecture.tower.standard
    for method in (
        VaLiD(alpha=0, beta=0),
        VaLiD([standard], alpha=1, beta=0, space="prob"),
        VaLiD([standard], beta=0, space="logit"),
    ):
        output = generate(model, method=method, **inputs, **FULL, **bans)
        same(output, plain)
        assert (type(output), list(output)) == (type(plain), list(plain))


@every_family
@pytest.mark.parametrize("search", [{}, {"num_beams": 3, "num_return_sequences": 2}], ids=["greedy", "beams"])
def test_skipping_changes_nothing_and_rows_end_apart(family, search):
    model, inputs = tiny.model(family), tiny.inputs(family, rows_for(family))
    method = VaLiD([1, 2], beta=0.02 if search else 0.5, space="logit")
    end = generate(model, method, **inputs, max_new_tokens=2)[0, -1].item()
    settings = {**inputs, **FULL, **search, "eos_token_id": end}
    joint, *others = (
        generate(model, method, policy=policy, **settings) for policy in ("joint", "wake", "lazy")
    )
    new = joint.sequences[:, -len(joint.scores) :]
    live = ((new == end).cumsum(1) - (new == end).long()) == 0
    for other in others:
        assert torch.equal(other.sequences, joint.sequences)
        if search:
            close(other.sequences_scores, joint.sequences_scores)
        else:
            close(scores(other)[live].exp(), scores(joint)[live].exp())
            assert not live.all()


def test_some_steps_are_decided_and_their_references_sleep():
    model, passes = tiny.build("llava"), []
    model.lm_head.register_forward_hook(lambda _, args, out: passes.append(len(out)))
    output = generate(
        model, VaLiD([1, 2], beta=0.5, space="logit"), policy="lazy", **tiny.inputs("llava"), **FULL
    )
    contested = (scores(output)[0].isfinite().sum(-1) > 1).tolist()
    assert True in contested and False in contested
    assert passes.count(2) == sum(contested) + (not contested[0])  # a late start takes two


@every_family
def test_rows_decode_as_they_would_alone(family):
    model, rows = tiny.model(family), rows_for(family)
    settings = {**FULL, "eos_token_id": None}
    batch = generate(model, METHOD, **tiny.inputs(family, rows, "right"), **settings)
    solos = [generate(model, METHOD, **tiny.inputs(family, [row]), **settings) for row in rows]
    close(scores(batch).exp(), torch.cat([scores(solo) for solo in solos]).exp())


@every_family
@pytest.mark.parametrize(
    "search",
    [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 3, "top_k": 9, "temperature": 0.7}],
)
def test_beams_and_sampling_with_no_contrast_are_plain(family, search):
    model, inputs = tiny.model(family), tiny.inputs(family)
    torch.manual_seed(1)
    plain = model.generate(**inputs, max_new_tokens=6, **search)
    torch.manual_seed(1)
    assert torch.equal(
        generate(model, VaLiD([1], alpha=0, beta=0), **inputs, max_new_tokens=6, **search), plain
    )


@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl", "instructblip_t5", "qwen3_5", "lfm2_vl"])
@pytest.mark.parametrize("do_sample", [False, True])
def test_references_follow_their_beams(family, do_sample):
    model, inputs = tiny.model(family), tiny.inputs(family)
    method = VaLiD([1, 2], beta=0.2, space="logit")
    torch.manual_seed(0)
    output = generate(
        model,
        method,
        **inputs,
        **FULL,
        num_beams=3,
        length_penalty=0.0,
        do_sample=do_sample,
        eos_token_id=None,
    )
    streams, total, token = Streams(model, method, **inputs), 0, None
    for following in output.sequences[0, -6:]:
        total += streams.method.contrast(*streams.step(token), streams.steps)[0, following]
        token = following[None]
    close(output.sequences_scores[0], total)


@every_family
def test_a_static_cache(family):
    model, inputs = tiny.model(family), tiny.inputs(family, rows_for(family))
    settings = {**inputs, **FULL, "eos_token_id": None}
    static = generate(model, METHOD, **settings, cache_implementation="static", disable_compile=True)
    same(static, generate(model, METHOD, **settings))
    cache = list(static.values())[-1]
    assert type(getattr(cache, "self_attention_cache", cache)).__name__ == "StaticCache"


def test_the_returned_cache_is_the_bases():
    model, inputs = tiny.model("llava"), tiny.inputs("llava")
    ours, plain = (
        generate(model, VaLiD([1], alpha=0, beta=0), **inputs, **FULL),
        model.generate(**inputs, **FULL),
    )
    close(*(list(output.values())[-1].layers[1].keys for output in (ours, plain)))


@every_family
def test_a_banned_end_of_text_that_was_the_only_plausible_token(family):
    model, inputs = tiny.model(family), tiny.inputs(family)
    end = model.generate(**inputs, max_new_tokens=1)[0, -1].item()
    output = generate(model, VaLiD([1], beta=1.0), **inputs, **FULL, eos_token_id=end, min_new_tokens=6)
    assert end not in output.sequences[0, -6:]
    assert not scores(output).isnan().any()


def test_a_users_processor_is_called_once_a_step_and_is_not_amplified():
    class Boost(LogitsProcessor):
        calls = 0

        def __call__(self, input_ids, scores):
            self.calls += 1
            scores[:, 30] += 2
            return scores

    model, inputs, boost = tiny.model("llava"), tiny.inputs("llava"), Boost()
    method = VaLiD([1], alpha=3, beta=0, space="logit")
    boosted = generate(model, method, **inputs, **FULL, logits_processor=[boost])
    change = boosted.scores[0][0] - generate(model, method, **inputs, **FULL).scores[0][0]
    assert (boost.calls, (change[30] - change[31]).item()) == (6, pytest.approx(2, abs=1e-4))


def test_streamers_stopping_criteria_and_a_generation_config():
    class AtThree(StoppingCriteria):
        def __call__(self, input_ids, scores, **_):
            return torch.full((1,), input_ids.shape[1] >= width + 3, device=input_ids.device)

    model, inputs, seen = tiny.model("llava"), tiny.inputs("llava"), []
    ids, width = inputs.pop("input_ids"), inputs.pop("attention_mask").shape[1]
    streamer = SimpleNamespace(
        put=lambda tokens: seen.extend(tokens.flatten().tolist()), end=lambda: seen.append("end")
    )
    config = GenerationConfig(max_new_tokens=9)
    output = generate(
        model, ids, **inputs, generation_config=config, streamer=streamer, stopping_criteria=[AtThree()]
    )
    assert output.shape == (1, width + 3)
    assert seen == [*output[0].tolist(), "end"]


def test_seeds_make_sampling_independent_of_the_batch():
    model, rows = tiny.model("llava"), rows_for("llava")
    settings = {"method": VaLiD([1], beta=0.01), "max_new_tokens": 6, "do_sample": True, "eos_token_id": None}
    batch = generate(model, **tiny.inputs("llava", rows), **settings, seeds=[1, 2, 3, 4])[:, -6:]
    alone = [
        generate(model, **tiny.inputs("llava", rows[2:3]), **settings, seeds=[seed])[0, -6:]
        for seed in (3, 4)
    ]
    assert [torch.equal(batch[2], tokens) for tokens in alone] == [True, False]


def test_seeded_sampling_follows_the_distribution():
    model, inputs = tiny.model("llava"), tiny.inputs("llava", [((), (5,))] * 2000)
    settings = {"method": MaskOnly(0.1), **inputs, **FULL, "max_new_tokens": 1}
    drawn = generate(model, **settings, do_sample=True, seeds=range(2000)).sequences[:, -1]
    expected = generate(model, **settings).scores[0][0].exp()
    assert expected.max() < 0.9
    torch.testing.assert_close(drawn.bincount(minlength=tiny.VOCAB) / 2000, expected, rtol=0, atol=0.04)


@pytest.mark.parametrize("method", [METHOD, Chain(METHOD, VCD()), M3ID(), MaskOnly()], ids=repr)
def test_a_trace(method):
    model, inputs, trace = tiny.model("llava"), tiny.inputs("llava"), []
    output = generate(model, method, **inputs, **FULL, trace=trace)
    same(output, generate(model, method, **inputs, **FULL))
    assert [step.top_after[0, 0] for step in trace] == output.sequences[0, -6:].tolist()
    close(trace[3].after, output.scores[3].exp().cpu().gather(1, trace[3].tokens))
    if method is METHOD:
        references = Streams(model, method, policy="joint", **inputs).step()[1].softmax(-1).cpu()
        close(trace[0].entropy, torch.special.entr(references).sum(-1))
        assert trace[0].chosen() == [
            f"layer {METHOD.layers[i]}" for i in sorted(trace[0].entropy[0].topk(2).indices)
        ]


@pytest.mark.parametrize("family", ["llava", "qwen3_vl", "gemma3", "instructblip", "qwen_vl", "qwen3_5"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(family, dtype):
    inputs, method = (
        tiny.inputs(family),
        Chain(VaLiD([1, 2], alpha=0.5, beta=0, align=True), VCD(alpha=0.1, space="prob")),
    )
    exact = generate(tiny.model(family), method.first, **inputs, **FULL).scores[0]
    inputs["pixel_values"] = inputs["pixel_values"].to(dtype)
    model = tiny.build(family).to(dtype)
    torch.testing.assert_close(
        generate(model, method.first, **inputs, **FULL).scores[0].exp(), exact.exp(), rtol=0, atol=0.05
    )
    assert not scores(generate(model, method, **inputs, **FULL)).isnan().any()


@pytest.mark.parametrize("family", ["llava", "qwen3_vl", "idefics3", "instructblip", "qwen3_5"])
def test_offloaded_weights(family, tmp_path):
    model, inputs, method = tiny.build(family), tiny.inputs(family), VaLiD([1, 2], align=True)
    expected = generate(model, method, **inputs, **FULL)
    owners = [name.rpartition(".")[0] or name for name in model.state_dict()]
    blocks = [re.match(r".*?\.(layers|blocks)\.\d+|.*", owner)[0] for owner in owners]
    places = {name: "disk" if re.search(r"\d$|norm|head", name) else tiny.DEVICE for name in blocks}
    accelerate.dispatch_model(model, places, main_device=tiny.DEVICE, offload_dir=tmp_path)
    for _ in range(2):
        same(generate(model, method, **inputs, **FULL), expected)
    assert sum(weight.is_meta for weight in model.parameters()) > 10


def snapshot(model):
    def frozen(value):
        return list(value) if isinstance(value, dict) else id(value)

    modules = [{name: frozen(value) for name, value in vars(module).items()} for module in model.modules()]
    return modules, model.config.to_dict(), copy.deepcopy(model.generation_config)


@every_family
def test_the_model_is_left_as_it_was_even_after_an_exception(family):
    def fail(input_ids, scores):
        raise KeyboardInterrupt

    model, inputs = tiny.build(family), tiny.inputs(family)
    before = snapshot(model)
    generate(model, Chain(VaLiD(align=True, beta=0), VCD()), **inputs, max_new_tokens=3, num_beams=2)
    with pytest.raises(KeyboardInterrupt):
        generate(model, **inputs, max_new_tokens=3, logits_processor=[fail])
    assert snapshot(model) == before


@pytest.mark.parametrize("family", ["llava", "qwen3_vl"])
def test_threads_share_a_model(family):
    model, together = tiny.model(family), threading.Barrier(4)

    def run(seed, wait=False):
        if wait:
            together.wait()
        return generate(
            model, VaLiD([seed % 3], beta=0.01), **tiny.inputs(family, [((seed,), (5, 6))]), **FULL
        )

    with ThreadPoolExecutor(4) as pool:
        for seed, output in enumerate(list(pool.map(run, range(8), [True] * 8))):
            same(output, run(seed))


@pytest.mark.parametrize(
    "argument",
    [
        {"assistant_model": object()},
        {"prompt_lookup_num_tokens": 3},
        {"prefill_chunk_size": 4},
        {"guidance_scale": 2.0},
        {"output_hidden_states": True},
        {"cache_implementation": "paged"},
        {"past_key_values": object()},
        {"inputs_embeds": torch.zeros(1)},
        {"pixel_values_videos": torch.zeros(1)},
        {"policy": "eager"},
        {"method": "vdc"},
        {"adapter_names": ["a"]},
    ],
    ids=lambda argument: next(iter(argument)),
)
def test_what_is_not_supported_is_refused_by_name(argument):
    with pytest.raises(InputError, match=next(iter(argument))):
        generate(tiny.model("qwen2_vl"), **tiny.inputs("qwen2_vl"), max_new_tokens=2, **argument)


def test_a_mistyped_setting_is_an_error():
    with pytest.raises(ValueError, match="max_tokens"):
        generate(tiny.model("llava"), **tiny.inputs("llava"), max_tokens=2)


def test_a_static_cache_after_a_fork_leaves_the_original_dynamic():
    model, inputs = tiny.model("llava"), tiny.inputs("llava")
    streams, expected = Streams(model, METHOD, **inputs), generate(model, METHOD, **inputs, **FULL)
    same(generate_from(streams.fork(), **FULL, cache_implementation="static", disable_compile=True), expected)
    assert streams.runner.static_length is None
    same(generate_from(streams, **FULL), expected)


def flash_like(module, query, key, value, attention_mask, scaling=None, **_):
    """As flash attention, it learns only from a 2-D mask where the keys end. For unpadded rows."""
    length = key.shape[2] if attention_mask is None else attention_mask.shape[1]
    key, value = (t[:, :, :length] for t in (key, value))
    causal = torch.ones(query.shape[2], length, dtype=torch.bool).tril(length - query.shape[2])
    output = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, causal.to(query.device), scale=scaling, enable_gqa=True
    )
    return output.transpose(1, 2), None


def test_flash_attention_reads_no_empty_slot_of_a_static_cache():
    AttentionInterface.register("unpadding", flash_like)
    AttentionMaskInterface.register("unpadding", flash_attention_mask)
    model, inputs = tiny.build("llava"), tiny.inputs("llava")
    expected = generate(model, METHOD, **inputs, **FULL)
    model.config.text_config._attn_implementation = "unpadding"
    static = generate(model, METHOD, **inputs, **FULL, cache_implementation="static", disable_compile=True)
    same(static, expected)


@pytest.mark.parametrize(
    "bans",
    [
        {"repetition_penalty": 1.5},
        {"no_repeat_ngram_size": 1},
        {"bad_words_ids": [[i] for i in range(3, 60)]},
        {"min_new_tokens": 5, "eos_token_id": list(range(2, 30))},
        {"prefix_allowed_tokens_fn": lambda *_: [5, 6, 7, 20]},
        {"sequence_bias": {(30,): 3.0}, "do_sample": True},
        # Beams that have no token left.
        {"logits_processor": [lambda ids, scores: scores.masked_fill(ids[:, -1:] % 3 == 2, -torch.inf)]},
    ],
    ids=lambda bans: next(iter(bans)),
)
def test_beams_under_bans_and_penalties_with_no_contrast_are_plain(bans):
    model = tiny.model("qwen2_5_vl")
    inputs = tiny.inputs("qwen2_5_vl", (((1,), (5, 6, 7)), ((2,), (8, 9, 10, 11, 12))))
    settings = {**inputs, **FULL, **bans, "num_beams": 3, "num_return_sequences": 2}
    torch.manual_seed(0)
    plain = model.generate(**settings)
    for method in (MaskOnly(0.0), VaLiD([1], alpha=0, beta=0)):
        torch.manual_seed(0)
        output = generate(model, method, **settings)
        assert torch.equal(output.sequences, plain.sequences)
        close(output.sequences_scores, plain.sequences_scores)


def test_a_token_forced_with_infinity_is_chosen():
    def force(input_ids, scores):
        return scores.index_fill(1, input_ids.new_tensor([30]), torch.inf)

    output = generate(tiny.model("llava"), **tiny.inputs("llava"), max_new_tokens=2, logits_processor=[force])
    assert output[0, -2:].tolist() == [30, 30]


def test_seeds_leave_the_scores_as_the_distribution_drawn_from():
    model, inputs, seen = tiny.model("llava"), tiny.inputs("llava"), []
    method = VaLiD([1], beta=0.01, space="logit")
    watch = [lambda ids, scores, **_: seen.append(scores[-1]) or ids[:, 0] < 0]
    settings = {**FULL, "do_sample": True, "temperature": 0.5, "top_k": 0, "stopping_criteria": watch}
    output = generate(model, method, **inputs, **settings, seeds=[1])
    streams, token = Streams(model, method, **inputs), None
    for step, following in enumerate(output.sequences[0, -6:]):
        close(output.scores[step], streams.method.contrast(*streams.step(token), streams.steps) / 0.5)
        token = following[None]
    assert scores(output).isfinite().sum() > 6
    close(torch.stack(seen, 1), scores(output))


@pytest.mark.parametrize("method", [METHOD, VCD(), M3ID(offset=20), RITUAL(), Chain(METHOD, VCD())], ids=repr)
def test_the_documented_loop_is_generate(method):
    pipeline, photo = processors.pipeline("llava"), processors.photo(1)
    output = generate_from(
        pipeline.streams(method, [photo], ["Describe this image."]), **FULL, eos_token_id=None
    )
    streams, token = pipeline.streams(method, [photo], ["Describe this image."]), None
    for expected in output.scores:
        logits, layer_logits = streams.step(token)
        close(streams.method.contrast(logits, layer_logits, streams.steps).exp(), expected.exp())
        token = expected.argmax(-1)
    if isinstance(method, VaLiD | VCD):
        close(torch.ops.valid.contrast(logits, layer_logits, **streams.method.rule()).exp(), expected.exp())
    else:
        with pytest.raises(InputError, match="more than one call"):
            streams.method.rule()


@pytest.fixture
def deferred(monkeypatch):
    """The stop check that transformers uses on MPS, which finds out a step late."""
    monkeypatch.setattr(DeferredStopCheck, "is_supported", staticmethod(lambda *_, **__: True))
    monkeypatch.setattr(torch, "Event", lambda **_: SimpleNamespace(record=int, synchronize=int))


STOCK_LOOP = {"do_sample": True, "top_k": 1}  # greedy, but not in our own loop, which defers nothing


@pytest.mark.parametrize("family", ["llava", "gemma3", "instructblip_t5"])
def test_a_deferred_stop_check_leaves_no_extra_step(family, request):
    model, inputs = tiny.model(family), tiny.inputs(family)
    end = generate(model, METHOD, **inputs, max_new_tokens=3)[0, -1].item()

    def run():
        trace, streams = [], Streams(model, METHOD, **inputs)
        output = generate(model, METHOD, **inputs, **FULL, eos_token_id=end, trace=trace)
        cache = list(output.values())[-1]
        streamed = []
        streamer = SimpleNamespace(put=streamed.append, end=int)
        generate_from(streams, max_new_tokens=6, eos_token_id=end, streamer=streamer, **STOCK_LOOP)
        counts = torch.tensor([len(trace), cache.get_seq_length(), streams.steps, *streamed[1:]])
        return counts, scores(output).exp(), streams.logits()

    expected = run()
    assert expected[0][0] <= 3
    request.getfixturevalue("deferred")
    close(run(), expected)


def overflowing(block):
    """In float16, with a vision block that overflows. The model reads block 3's output, and not block 4's."""
    model, inputs = tiny.build("llava").half(), tiny.inputs("llava")
    last = next(m for name, m in model.model.vision_tower.named_modules() if name.endswith(f"s.{block - 1}"))
    last.mlp.fc2.weight.mul_(3e5).clamp_(-6e4, 6e4)
    return model, inputs | {"pixel_values": inputs["pixel_values"].half()}


@pytest.mark.parametrize("late", [False, True], ids=["at once", "deferred"])
@pytest.mark.parametrize(
    "search",
    [{}, {"do_sample": True}, {"do_sample": True, "seeds": [0]}, {"num_beams": 2}, {"min_new_tokens": 3}],
    ids=str,
)
def test_a_nan_reference_is_named_with_its_cure(search, late, request):
    if late:
        request.getfixturevalue("deferred")
    (model, inputs), seen = overflowing(4), []
    if "num_beams" not in search:
        search = {**search, "streamer": SimpleNamespace(put=seen.append, end=lambda: seen.append("end"))}
    with pytest.raises(InputError, match=r"reference \(layer 4\) are NaN.*bfloat16 or float32"):
        generate(model, VaLiD([1, 4], beta=0), **inputs, **search, max_new_tokens=6)
    assert seen[1:] == (["end"] if "streamer" in search else [])  # the prompt, and no token


def test_nan_logits_are_named_wherever_they_would_become_a_token():
    model, inputs = overflowing(4)
    for read in (Streams.step, Streams.glance):
        with pytest.raises(InputError, match=r"reference \(layer 4\)"):
            read(Streams(model, VaLiD([1, 4], beta=0), **inputs))
    model, inputs = overflowing(3)
    with pytest.raises(InputError, match=r"the model's own logits are NaN.*bfloat16 or float32$"):
        generate(model, MaskOnly(0.0), **inputs, max_new_tokens=2)
    spoil = [lambda _, scores: scores * torch.nan]
    with pytest.raises(InputError, match="a logits processor"):
        generate(tiny.model("llava"), **tiny.inputs("llava"), max_new_tokens=2, logits_processor=spoil)


@pytest.mark.parametrize(
    "family", ["llava", "qwen3_vl", "gemma3", "paligemma", "instructblip_t5", "qwen3_5", "gemma4"]
)
@pytest.mark.parametrize(
    "search",
    [
        {"eos_token_id": None},
        {},
        {"num_beams": 3, "num_return_sequences": 2},
        {"eos_token_id": None, "cache_implementation": "static", "disable_compile": True},
    ],
    ids=["even", "ending apart", "beams", "static"],
)
def test_streams_stand_after_what_generate_from_returned(family, search):
    model, rows, method = tiny.model(family), rows_for(family), VaLiD([1, 2], beta=0.02, space="logit")
    inputs = tiny.inputs(family, rows)
    end = generate(model, method, **inputs, max_new_tokens=2)[0, -1].item()
    search = {"eos_token_id": end, **search}
    streams = Streams(model, method, **inputs)
    start = 1 if family.endswith("t5") else inputs["input_ids"].shape[1]
    new = generate_from(streams, max_new_tokens=4, **search)[:, start:]
    assert (len(streams), streams.steps) == new.shape
    solos = []
    for row, tokens in enumerate(new.tolist()):
        count = tokens.index(end) + 1 if search["eos_token_id"] and end in tokens else len(tokens)
        solos.append(Streams(model, method, **tiny.inputs(family, [rows[row * len(rows) // len(new)]])))
        solos[-1].advance(new[row : row + 1, :count])
    for _ in range(3):
        close(all_logits(streams), torch.cat([all_logits(solo) for solo in solos]))
        for each in (streams, *solos):
            each.append(torch.full((len(each), 1), 9))


@pytest.mark.parametrize("beta", [1.0, 0.7, 0.4])
@pytest.mark.parametrize("ends", [False, True])
def test_beams_that_the_cut_leaves_too_few_of(beta, ends):
    model, inputs = tiny.model("llava"), tiny.inputs("llava")
    end = model.generate(**inputs, max_new_tokens=2)[0, -1].item() if ends else None
    settings = {**FULL, "max_new_tokens": 3, "eos_token_id": end, "length_penalty": 0.0}
    output = generate(model, MaskOnly(beta), **inputs, **settings, num_beams=6, num_return_sequences=6)
    answers = output.sequences[:, inputs["input_ids"].shape[1] :]
    assert len(answers) == 6 and (beta < 1 or len(answers.unique(dim=0)) == 1)
    for answer, score in zip(answers.tolist(), output.sequences_scores, strict=True):
        streams, total = Streams(model, MaskOnly(beta), **inputs), 0
        assert end in answer or len(answer) == 3
        for token in answer[: answer.index(end) + 1 if end in answer else None]:
            total += streams.method.contrast(*streams.step(), 0)[0, token]
            streams.advance(torch.tensor([token]))
        close(score, total)
