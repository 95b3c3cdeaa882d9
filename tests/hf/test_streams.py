"""The engine gives each stream the logits that a whole separate model would."""

import itertools

import pytest
import torch
from transformers import FalconH1Config, Gemma2Config, MiniMaxConfig, RecurrentGemmaConfig, cache_utils

from tests.hf.helpers import TOKENS, all_logits, close, every_family, rows_for
from tests.models import tiny
from valid_ext import M3ID, VCD, Chain, Streams, Tower, VaLiD
from valid_ext.errors import InputError
from valid_ext.hf.check import check
from valid_ext.hf.streams import POLICIES


@every_family
@pytest.mark.parametrize("policy", POLICIES)
def test_each_reference_is_a_really_truncated_model(family, policy):
    model, inputs, layers = tiny.model(family), tiny.inputs(family), [1, 2, 3, 4]
    models = [model, *(tiny.truncated(family, layer) for layer in layers)]
    streams = Streams(model, VaLiD(layers, paper=True), policy=policy, **inputs)
    for step in range(5):
        expected = torch.stack([tiny.uncached_logits(each, inputs, TOKENS[:, :step]) for each in models], 1)
        close(streams.logits(), expected[:, 0])
        close(streams.glance(), expected[:, 1:])
        if step not in (0, 2):  # a late start, and a step to catch up on
            close(streams.layer_logits(), expected[:, 1:])
        assert all((a - b).abs().max() > 2e-3 for a, b in itertools.combinations(expected[0, 1:], 2))
        streams.append(TOKENS[:, step])


@pytest.mark.parametrize("family", ["idefics3", "qwen2_vl", "llama4"])
def test_layer_zero_is_the_patch_embedding(family):
    inputs = tiny.inputs(family)
    _, layer_logits = Streams(tiny.model(family), VaLiD([0], paper=True), policy="joint", **inputs).step()
    close(layer_logits[:, 0], tiny.uncached_logits(tiny.truncated(family, 0), inputs, TOKENS[:, :0]))


@every_family
@pytest.mark.parametrize(
    "method", [Chain(VaLiD([1, 2], align=True), VCD()), M3ID()], ids=["aligned+vcd", "m3id"]
)
@pytest.mark.parametrize("side", ["left", "right"])
def test_each_row_equals_its_solo_run(family, method, side):
    model, rows = tiny.model(family), rows_for(family)
    batch = Streams(model, method, **tiny.inputs(family, rows, side))
    solos = [Streams(model, method, **tiny.inputs(family, [row])) for row in rows]
    for token in TOKENS[0, :3]:
        close(all_logits(batch), torch.cat([all_logits(solo) for solo in solos]))
        for streams in (batch, *solos):
            streams.append(token.expand(len(streams)))


@every_family
def test_m3id_reads_the_prompt_without_the_image(family):
    model, inputs = tiny.model(family), tiny.inputs(family)
    streams = Streams(model, M3ID(), **inputs)
    streams.append(TOKENS)
    if "blip" in family:
        text = {"input_ids": TOKENS.new_tensor([[tiny.BOS, 5, 6, 7]])}
        if family.endswith("t5"):
            text["decoder_input_ids"] = torch.nn.functional.pad(TOKENS, (1, 0))
        else:
            text["input_ids"] = torch.cat([text["input_ids"], TOKENS], 1)
        expected = model.language_model(**text).logits[:, -1]
    else:
        expected = tiny.uncached_logits(tiny.build(family), tiny.inputs(family, [((), (5, 6, 7))]), TOKENS)
    close(streams.layer_logits()[:, 0], expected)


@every_family
def test_aligned_taps_reach_the_projector_with_the_standard_statistics(family):
    model, seen = tiny.build(family), []
    ends = (
        "merger.mlp",
        "merger.linear_fc1",
        "patch_merger",
        "connector",
        "qformer",
        "vision_adapter",
        "multi_modal_projector",
        "visual.downsample",
        "attn_pool",
        "pooler",
        "msfa",
    )
    reader = next(
        m for end in ends for name, m in model.named_modules() if name.endswith("." + end) or name == end
    )

    def note(_, args, named):
        features = args[0] if args else named.get("encoder_hidden_states", named.get("hidden_states"))
        features = features[-1] if family == "gemma3n" else features  # of the last stage
        seen.append(features.movedim(1, -1) if family.startswith(("glm", "gemma3n")) else features)

    reader.register_forward_pre_hook(note, with_kwargs=True)
    for align in (True, False):
        Streams(model, VaLiD([2], align=align), **tiny.inputs(family, [((1,), (5,))])).layer_logits()
    patches = {"idefics3": slice(12), "smolvlm": slice(12)}.get(family, slice("blip" in family, None))
    if family == "llava_next" or family == "llava_onevision":
        seen = [features[2] for features in seen]  # any one tile
    width = seen[0].shape[-1] if family == "llava_two_layers" else 32
    base, aligned, _, raw = (torch.stack(torch.std_mean(f.reshape(-1, width)[patches], 0)) for f in seen)
    close(aligned, base)
    assert (raw - base).abs().max() > 0.01


@every_family
@pytest.mark.parametrize("policy", POLICIES)
def test_select_and_fork(family, policy):
    model, rows, method = tiny.model(family), rows_for(family), VaLiD([1, 2])
    streams = Streams(model, method, policy=policy, **tiny.inputs(family, rows))
    streams.layer_logits(torch.arange(len(rows)) == 2)
    streams.append(TOKENS[:, 0].expand(len(rows)))
    fork = streams.fork([2, 0, 0])
    streams.select([0])
    fork.append(TOKENS[0, 1:4])

    fresh = Streams(model, method, **tiny.inputs(family, [rows[2], rows[0], rows[0]]))
    fresh.append(TOKENS[:, 0].expand(3))
    close(all_logits(streams), all_logits(fresh)[1:2])
    fresh.append(TOKENS[0, 1:4])
    close(all_logits(fork), all_logits(fresh))


@pytest.mark.parametrize(
    ("policy", "expected"),
    [("joint", [2, 4, 6, 6, 6, 6]), ("wake", [2, 2, 2, 2, 4, 4, 4]), ("lazy", [2, 2, 2, 2, 2, 2, 2, 2])],
)
def test_forwards_are_counted(policy, expected):
    """Two rows and two references, with row 1 contested at steps 1 and 4."""
    model, batches, towers, widths = tiny.build("llava"), [], [], []
    model.lm_head.register_forward_hook(
        lambda _, args, out: batches.append(len(out)) or widths.append(out.shape[1])
    )
    next(m for m in model.modules() if type(m).__name__ == "CLIPEncoderLayer").register_forward_hook(
        lambda *_: towers.append(1)
    )
    inputs = tiny.inputs("llava", [((1,), (5,)), ((2,), (6,))])
    streams = Streams(model, VaLiD([1, 2, 3]), policy=policy, **inputs)  # 3 is the standard layer
    for step in range(5):
        streams.layer_logits(torch.tensor([False, step in (1, 4)]))
        streams.append(TOKENS[:, step].expand(2))
    assert (batches, towers, set(widths)) == (expected, [1], {1})


@pytest.mark.parametrize("family", ["instructblip", "paligemma"])
def test_rows_with_one_photo_share_the_vision_pass(family):
    model, batches = tiny.build(family), []
    next(
        m for name, m in model.named_modules() if "vision" in name and name.endswith(".mlp")
    ).register_forward_hook(lambda _, args, out: batches.append(len(out)))
    Streams(
        model, VaLiD([1]), **tiny.inputs(family, [((1,), (5,)), ((1,), (6,)), ((2,), (6,))])
    ).layer_logits()
    assert batches == [2]


@every_family
def test_check_passes(family):
    assert all(finding.holds for finding in check(tiny.model(family), **tiny.inputs(family)))


def test_a_feature_layer_that_the_model_ignores_is_ignored():
    model = tiny.build("lfm2_vl")
    model.config.vision_feature_layer = -2
    assert all(finding.holds for finding in check(model, **tiny.inputs("lfm2_vl")))


def test_an_unlisted_family():
    model, inputs = tiny.model("vipllava"), tiny.inputs("vipllava")
    with pytest.raises(InputError, match=r"vipllava is not a listed.*model\.vision_tower\S*\.layers"):
        Streams(model, **inputs)
    blocks = next(name for name, _ in model.named_modules() if name.endswith("encoder.layers"))
    assert all(finding.holds for finding in check(model, Tower(blocks, -2, also=(1,)), **inputs))
    for wrong in (Tower(blocks, -1, also=(1,)), Tower(blocks, -2)):
        assert not check(model, wrong, **inputs)[1].holds
    with pytest.raises(InputError, match="never reached"):
        Streams(model, VaLiD([1]), tower=Tower("model.language_model.layers"), **inputs)
    assert Streams(model, VaLiD([2]), tower=Tower(blocks, -2, also=(1,)), **inputs).step()[1].shape == (
        1,
        1,
        tiny.VOCAB,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RecurrentGemmaConfig(**tiny._TEXT, lru_width=32, block_types=["recurrent", "attention"]), "outside"),
        (FalconH1Config(**tiny._TEXT, mamba_d_ssm=32, mamba_n_heads=2), "LinearAttentionAndFull"),
        (MiniMaxConfig(**tiny._TEXT), "outside"),
    ],
    ids=["in its modules", "an unknown layer", "a cache of its own"],
)
def test_state_that_cannot_follow_rows_is_refused(text, message):
    config = tiny.CONFIGS["llava"]()
    config.text_config = text
    with pytest.raises(InputError, match=message):
        Streams(tiny.build("llava", config), **tiny.inputs("llava"))


def test_a_cache_layer_that_holds_more_than_its_base_class_is_refused(monkeypatch):
    monkeypatch.setitem(
        cache_utils.DYNAMIC_LAYER_TYPE_MAPPING,
        "full_attention",
        type("Indexed", (cache_utils.DynamicLayer,), {}),
    )
    with pytest.raises(InputError, match="has a Indexed"):
        Streams(tiny.model("llava"), **tiny.inputs("llava"))


@pytest.mark.parametrize("family", ["llava", *tiny.WITHOUT_GAPS])
@pytest.mark.parametrize("kept", [(2, 2), (1, 3)], ids=["evenly", "unevenly"])
def test_tokens_that_are_taken_back_leave_no_trace(family, kept):
    model, inputs = tiny.model(family), tiny.inputs(family, [((1,), (5, 6)), ((2,), (7,))])
    streams, fresh = (Streams(model, VaLiD([1, 2]), **inputs) for _ in range(2))
    streams.advance(TOKENS[:, :4].expand(2, -1))
    all_logits(streams)
    wanted = TOKENS[:, :4].repeat(2, 1)
    wanted[0, kept[0] :], wanted[1, kept[1] :] = 20, 21
    streams.rewrite(4, wanted, torch.ones_like(wanted))
    fresh.advance(wanted)
    close(all_logits(streams), all_logits(fresh))


def test_a_convolutional_encoders_earlier_stages_run_once_and_are_no_layer():
    model, inputs, passes = tiny.build("gemma3n"), tiny.inputs("gemma3n"), []
    model.model.vision_tower.timm_model.blocks[1][0].register_forward_hook(lambda *_: passes.append(1))
    Streams(model, VaLiD([1, 2, 3]), **inputs).layer_logits()
    assert passes == [1]
    with pytest.raises(InputError, match="has layers 1 to 4"):
        Streams(model, VaLiD([0]), **inputs)


def test_images_under_another_name_are_refused():
    inputs = tiny.inputs("llava")
    inputs["image_patches"] = inputs.pop("pixel_values")
    with pytest.raises(InputError, match="`image_patches` is not supported"):
        Streams(tiny.model("llava"), **inputs)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("forwards", [0, 1, 2], ids=lambda count: f"after {count} forwards")
def test_an_interrupted_step_is_computed_again(policy, forwards):
    model, inputs, left = tiny.build("llava"), tiny.inputs("llava"), []

    def interrupt(*_):
        if left and left.pop():
            raise KeyboardInterrupt

    model.model.language_model.layers[1].mlp.register_forward_pre_hook(interrupt)
    method = VaLiD([1, 2], beta=0)
    unbroken, streams = (Streams(model, method, policy=policy, **inputs) for _ in range(2))
    streams.logits()
    left += [True, *[False] * (forwards if policy != "joint" else 0)]
    with pytest.raises(KeyboardInterrupt):
        streams.step(TOKENS[:, 0])
    with pytest.raises(InputError, match="has taken its token"):
        streams.step(TOKENS[:, 0])
    close(streams.step(), unbroken.step(TOKENS[:, 0]))
    close(streams.step(TOKENS[:, 1]), unbroken.step(TOKENS[:, 1]))


@pytest.mark.parametrize("family", ["paligemma", "instructblip", "instructblip_t5"])
@pytest.mark.parametrize("branch", ["fork", "select"])
def test_rows_cannot_share_part_of_a_bidirectional_prompt(family, branch):
    model, inputs = tiny.model(family), tiny.inputs(family)
    streams = Streams(model, **inputs)
    streams = getattr(streams, branch)([0, 0]) or streams
    with pytest.raises(InputError, match="both directions"):
        streams.append(TOKENS.expand(2, -1))
    streams.advance(TOKENS.expand(2, -1))
    close(streams.logits()[:1], tiny.uncached_logits(model, inputs, TOKENS))


def windowed(family):
    """Gemma 3's prompt fills its window. LLaVA-NeXT and PaliGemma get one that appended text fills."""
    config = tiny.CONFIGS[family]()
    if family == "llava_next":
        config.text_config.sliding_window = 100
    elif family == "paligemma":
        config.text_config = Gemma2Config(**tiny._TEXT, sliding_window=28)
    return tiny.build(family, config)


@pytest.mark.parametrize(
    "family", ["gemma3", "llava_next", "paligemma", "qwen3_vl", "instructblip_t5", *tiny.WITHOUT_GAPS]
)
@pytest.mark.parametrize("policy", POLICIES)
def test_the_padding_of_appended_text_takes_no_room_in_a_sliding_window(family, policy):
    model, inputs = windowed(family), tiny.inputs(family)
    batch, *solos = (Streams(model, VaLiD([1, 2]), policy=policy, **inputs) for _ in range(3))
    batch.advance(TOKENS[:, 0])
    batch = batch.fork([0, 0])
    for solo in solos:
        solo.advance(TOKENS[:, 0])
    for masks in ([[0, 0, 0, 0, 1], [1] * 5], [[1]] * 2, [[1, 1, 1], [1, 0, 0]], *[[[1] * 4] * 2] * 5):
        mask = TOKENS.new_tensor(masks)
        tokens = TOKENS[:, : mask.shape[1]].expand(2, -1)
        batch.append(tokens, mask)
        for solo, text, kept in zip(solos, tokens, mask, strict=True):
            solo.append(text[kept == 1][None])
        close(all_logits(batch), torch.cat([all_logits(solo) for solo in solos]))


@pytest.mark.parametrize(
    ("family", "read"), [("llava", -1), ("llava", 2), ("llava_two_layers", [2, 4]), ("internvl", -2)]
)
@pytest.mark.parametrize("align", [False, True])
def test_a_calls_vision_feature_layer_acts_as_the_configs(family, read, align):
    model, configured, inputs = tiny.model(family), tiny.build(family), tiny.inputs(family)
    configured.config.vision_feature_layer = read
    method = VaLiD([1, 2, 3, 4], align=align)
    close(
        all_logits(Streams(model, method, **inputs, vision_feature_layer=read)),
        all_logits(Streams(configured, method, **inputs)),
    )
    assert all(finding.holds for finding in check(model, **inputs, vision_feature_layer=read))
