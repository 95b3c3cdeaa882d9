"""Each stage that a reference can change, against the model's own uncached forward."""

from dataclasses import dataclass

import pytest
import torch

from tests.hf.helpers import TOKENS, all_logits, close, every_family
from tests.models import processors, tiny
from valid_ext import ICD, Exit, Method, Reference, Streams, Tap
from valid_ext.errors import InputError


@dataclass(frozen=True)
class Of(Method):
    own: tuple

    def references(self):
        return self.own


@every_family
def test_an_exit_is_the_model_whose_later_layers_do_nothing(family):
    model, cut, inputs = tiny.build(family), tiny.build(family), tiny.inputs(family)
    if family == "gemma3n":
        with pytest.raises(InputError, match="no early exit"):
            Streams(model, Of((Exit(1),)), **inputs)
        return
    decoder = getattr(cut, "language_model", cut).get_decoder()
    for later in next(m for m in decoder.modules() if isinstance(m, torch.nn.ModuleList))[1:]:
        later.register_forward_hook(
            lambda _, args, out: (args[0], *out[1:]) if isinstance(out, tuple) else args[0]
        )
    batches = []
    model.get_output_embeddings().register_forward_hook(lambda _, args, out: batches.append(len(out)))
    streams = Streams(model, Of((Exit(1),)), **inputs)
    for step in range(3):
        expected = [
            tiny.uncached_logits(each, inputs, TOKENS[:, :step]) for each in (tiny.model(family), cut)
        ]
        close(all_logits(streams), torch.stack(expected, 1))
        close(streams.glance()[:, 0], expected[1])
        streams.advance(TOKENS[:, step])
    assert batches == [1, 1, 1]  # no stream or pass of its own


def test_an_exit_without_the_norm_and_without_an_image():
    model, inputs = tiny.model("llava"), tiny.inputs("llava", [((), (5, 6))])
    states = model(**inputs, output_hidden_states=True).hidden_states
    streams = Streams(model, Of((Exit(0, norm=False), Exit(1, norm=False))), **inputs)
    close(streams.layer_logits(), model.lm_head(torch.stack(states[:2], 1)[:, :, -1]))
    with pytest.raises(InputError, match="exits 0 to 1"):
        Streams(model, Of((Exit(2),)), **inputs)


@every_family
def test_icd_reads_the_instruction_before_the_prompt(family):
    pipeline, photos = processors.pipeline(family), [processors.photo(1), processors.photo(2)]
    questions, method = ["is there a dog", "a cat"], ICD("describe a hot car")
    with pytest.raises(InputError, match="`processor=`"):
        Streams(pipeline.model, method, **pipeline.inputs(photos, questions))
    streams = pipeline.streams(method, photos, questions)
    streams.advance(TOKENS[:, :2].expand(2, -1))
    for row, (photo, question) in enumerate(zip(photos, questions, strict=True)):
        plain = pipeline.inputs([photo], [question])
        prefixed = pipeline.inputs([photo], [f"{method.instruction} {question}"])
        if "blip" in family:
            told = plain | {name: value for name, value in prefixed.items() if "qformer" in name}
        elif family == "paligemma":
            told = prefixed
        else:
            told = pipeline.encode(
                [[photo]], [pipeline.prompt(question).replace("<s>", f"<s>{method.instruction} ")]
            )
        expected = [tiny.uncached_logits(tiny.build(family), each, TOKENS[:, :2]) for each in (plain, told)]
        close(all_logits(streams)[row], torch.cat(expected))


class FlippedPixels(Reference):
    def change_pixels(self, pixels):
        return pixels.flip(-1).roll(1, -3)


class FlippedPhoto(Reference):
    def change_photo(self, photo):
        from PIL import Image, ImageOps

        red, green, blue = ImageOps.mirror(photo).split()
        return Image.merge("RGB", (blue, red, green))


@pytest.mark.parametrize("family", ["qwen2_5_vl", "smolvlm", "glm4v", "gemma4", "lfm2_vl"])
def test_pixels_come_as_images_however_they_are_packed(family):
    pipeline, photo = (
        processors.pipeline(family),
        processors.photo(1).resize((16, 16) if family == "smolvlm" else (24, 16)),
    )
    images = pipeline.processor.image_processor
    images.image_mean, images.image_std, images.do_resize = [0.5] * 3, [0.5] * 3, False
    base, pixels, raw = all_logits(pipeline.streams(Of((FlippedPixels(), FlippedPhoto())), [photo], ["a"]))[0]
    close(pixels, raw)
    assert (pixels - base).abs().max() > 0.01


@pytest.mark.parametrize("family", ["llava", "smolvlm", "qwen2_vl"])
def test_features_made_of_several_layers(family):
    class Mixed(Reference):
        def __init__(self, share):
            self.share = share

        def vision_layers(self):
            return (1, 2)

        def change_features(self, layers):
            return layers.align(layers[1] * self.share + layers[2] * (1 - self.share))

    method = Of((Mixed(1), Mixed(0), Mixed(0.5), Tap(1, True), Tap(2, True)))
    logits = Streams(tiny.model(family), method, **tiny.inputs(family)).layer_logits()[0]
    close(logits[:2], logits[3:])
    assert (logits[2] - logits[3:]).abs().amax(1).min() > 0.01
