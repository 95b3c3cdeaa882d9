"""Work that streams or methods have in common is done once, and changes no result."""

from dataclasses import dataclass

import pytest
import torch

from tests.hf.helpers import TOKENS, all_logits, close
from tests.models import processors, tiny
from valid_ext import ICD, Method, Reference, Streams, Tap, VaLiD, generate, parse_method
from valid_ext.errors import InputError
from valid_ext.evaluation.runs import sharing
from valid_ext.hf import schedule


def with_text_first(family):
    """Two rows, with 9 and 12 tokens before their photos."""
    inputs = tiny.inputs(family, [((1,), (5, 6)), ((3,), (7, 8))])
    text = torch.arange(20, 42, device=tiny.DEVICE).view(2, 11)
    mask = torch.ones_like(text)
    mask[0, :3] = 0
    before = {
        "input_ids": text,
        "attention_mask": mask,
        "token_type_ids": 0 * text,
        "mm_token_type_ids": 0 * text,
    }
    return inputs | {
        name: torch.cat([before[name], inputs[name]], 1) for name in before.keys() & inputs.keys()
    }


@dataclass(frozen=True)
class LastPatches(Reference):
    """Leaves an image's first tokens as they are. In Gemma 3 those still see the later ones."""

    def vision_layers(self):
        return (tiny.DEPTH,)

    def change_features(self, layers):
        features = layers[tiny.DEPTH].clone()
        features[..., -2:, :] *= -3
        return features


@dataclass(frozen=True)
class Listed(Method):
    listed: tuple

    def references(self):
        return self.listed


@pytest.mark.parametrize(
    "method", [VaLiD([1, 2]), Listed((LastPatches(),))], ids=["taps", "part of the image"]
)
@pytest.mark.parametrize("family", ["llava", "smolvlm", "qwen3_vl", "gemma3", "paligemma"])
def test_references_take_the_text_before_an_image_from_the_base(family, method, monkeypatch):
    config = tiny.CONFIGS[family]()
    if family == "gemma3":
        config.text_config.sliding_window = 64
    model, inputs, read = tiny.build(family, config), with_text_first(family), []
    model.get_decoder().layers[0].register_forward_hook(lambda _, __, states: read.append(states.shape[1]))

    def run():
        streams = Streams(model, method, **inputs)
        streams.logits()
        streams.select([1, 0, 1])
        streams.advance(TOKENS[0, :3])
        return all_logits(streams)

    shared, width = run(), inputs["input_ids"].shape[1]
    assert read[0] == width and (read[2] == width if family == "paligemma" else read[2] <= width - 12)
    monkeypatch.setattr(schedule, "_LEAST_SHARED", 2)
    close(shared, run())


@pytest.mark.parametrize("family", ["llava", "gemma3", "qwen3_5", "instructblip_t5"])
@pytest.mark.parametrize("policy", ["joint", "wake"])
def test_beams_are_followed_without_the_host_as_with_it(family, policy, monkeypatch):
    model, inputs = tiny.model(family), tiny.inputs(family, [((1,), (5, 6)), ((2,), (7,))])
    settings = {"num_beams": 3, "max_new_tokens": 20, "output_scores": True, "return_dict_in_generate": True}
    fast = generate(model, VaLiD([1, 2], beta=0.02), policy=policy, **inputs, **settings)
    monkeypatch.setattr(Streams, "follow_beams", Streams.select)
    slow = generate(model, VaLiD([1, 2], beta=0.02), policy=policy, **inputs, **settings)
    assert torch.equal(fast.sequences, slow.sequences)
    close(fast.sequences_scores, slow.sequences_scores)


@pytest.mark.parametrize("repeats", [1, 2], ids=["a question a photo", "two"])
@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl", "instructblip"])
def test_methods_share_the_vision_pass_and_the_bases_prompt(family, repeats, monkeypatch):
    pipeline, passes, clock = processors.pipeline(family), [], [0.0]
    texts = [
        "plain",
        "valid(layers=[1,2])",
        "dola",
        "icd",
        "valid(layers=[3],align=true)",
        "m3id",
        "vcd",
        "plain",
    ]
    methods = [parse_method(text).resolve(pipeline.architecture) for text in texts]
    photos = [photo for photo in map(processors.photo, (1, 2)) for _ in range(repeats)]
    questions = ["Is there a dog?", "Is there a big cat?"] * repeats

    def start(method):
        clock[0] += 100
        return pipeline.streams(method, photos, questions)

    block = pipeline.model.get_submodule(pipeline.architecture.tower.blocks)[0]
    with block.register_forward_hook(lambda *_: passes.append(1)):
        expected = [all_logits(start(method)) for method in methods]
        passes.clear()
        monkeypatch.setattr(sharing.time, "perf_counter", lambda: clock[0])
        shared, began = sharing.SharedStart(start, methods), clock[0]
        for method, logits in zip(methods, expected, strict=True):
            streams = shared.streams(method)
            assert streams._schedule.batches  # the base has read its prompt
            assert torch.equal(all_logits(streams), logits)
            streams.advance(TOKENS[0, :1].expand(len(streams)))
            streams.logits()
    assert len(passes) == 2  # the photos, and VCD's noisy ones
    assert clock[0] - began == 100 and shared.saved == 100 * (len(methods) - 1)


def test_another_method_is_refused_if_what_it_needs_is_gone():
    pipeline = processors.pipeline("llava")

    def start(text):
        return pipeline.streams(parse_method(text), [processors.photo(1)], ["Is there a dog?"])

    woken = start("valid(layers=[1,2])")
    woken.layer_logits()
    for streams, method in (
        (start("plain"), VaLiD([1])),
        (start("plain"), ICD()),
        (start("valid(layers=[1])"), VaLiD([2])),
        (woken, VaLiD([1])),
    ):
        with pytest.raises(InputError, match="start new streams"):
            streams.with_method(method)


def test_changing_what_was_returned_changes_nothing_else():
    streams = Streams(tiny.model("llava"), VaLiD([1, 2]), policy="joint", **tiny.inputs("llava"))
    expected = all_logits(streams)
    for logits in streams.step():
        logits /= 2
    assert torch.equal(all_logits(streams), expected)


@dataclass(frozen=True)
class Blanked(Reference):
    """Hides part of the photo, or of layer 2, by writing on what it is given or on a copy."""

    in_place: bool

    def vision_layers(self):
        return (2,)

    def change_features(self, layers):
        features = layers[2] if self.in_place else layers[2].clone()
        features[..., :8, :] = 0
        return features


class BlankedPhoto(Reference):
    def change_photo(self, photo):
        photo.paste(0, (0, 0, photo.width, photo.height // 2))
        return photo


@pytest.mark.parametrize("family", ["llava", "smolvlm", "internvl"])
def test_a_reference_may_write_on_what_it_is_given(family):
    pipeline, photo = processors.pipeline(family), processors.photo(1).copy()
    before = photo.tobytes()
    ours, expected = (
        all_logits(pipeline.streams(Listed((Blanked(in_place), Tap(2), BlankedPhoto())), [photo], ["A dog?"]))
        for in_place in (True, False)
    )
    assert torch.equal(ours, expected)
    assert photo.tobytes() == before
