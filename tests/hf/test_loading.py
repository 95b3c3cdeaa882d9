"""A loaded model is the checkpoint's, and reads photos as it was asked to."""

import json

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from tests.hf.helpers import all_logits, close, every_family
from tests.models import processors, tiny
from valid_ext import VaLiD, load
from valid_ext.errors import InputError
from valid_ext.hf.pipeline import Pipeline
from valid_ext.hf.tiling import set_splitting


def save(pipeline, folder):
    pipeline.model.save_pretrained(folder)
    pipeline.processor.save_pretrained(folder)
    return str(folder)


def with_weights(folder, change):
    name = save(processors.pipeline("llava"), folder)
    weights = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    layer = next(
        key for key in weights if "language_model" in key and key.endswith("layers.1.mlp.up_proj.weight")
    )
    save_file(change(weights, layer), folder / "model.safetensors", {"format": "pt"})
    return name


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w, _: {f"_orig_mod.{key}": value for key, value in w.items()}, "are missing.*_orig_mod"),
        (lambda w, one: {key: w[key] for key in w if key != one}, "1 of its weights are missing.*up_proj"),
        (lambda w, one: w | {one: w[one][1:]}, "another shape.*up_proj"),
        (lambda w, one: w | {one.replace("s.1.", "s.2."): w[one].clone()}, r"no place.*layers\.2"),
        (lambda w, one: w | {one.replace("weight", "bias"): torch.ones(48)}, "no place.*bias"),
    ],
    ids=["renamed", "missing", "mismatched", "a spare layer", "a spare bias"],
)
def test_weights_that_do_not_fit_are_refused(change, message, tmp_path):
    with pytest.raises(InputError, match=message):
        Pipeline.load(with_weights(tmp_path, change))


@pytest.mark.parametrize(("stored", "ends"), [(1, [1, 2]), (None, [2]), ([2, 7], [2, 7])])
def test_the_tokenizers_end_token_also_ends_an_answer(stored, ends, tmp_path):
    pipeline = processors.pipeline("instructblip")
    pipeline.model.config.text_config.eos_token_id = stored
    model, _ = load(save(pipeline, tmp_path))
    assert model.language_model.generation_config.eos_token_id == ends


def test_a_spare_head_does_no_harm(tmp_path):
    name = with_weights(tmp_path, lambda weights, _: weights | {"value_head.weight": torch.ones(1, 32)})
    close(Pipeline.load(name, dtype="float32").model.state_dict(), tiny.model("llava").state_dict())


@every_family
def test_without_splitting_no_family_cuts_a_photo_into_tiles(family, tmp_path):
    original, photo = processors.pipeline(family), processors.photo(1).resize((64, 32))
    if hasattr(original.processor.image_processor, "do_image_splitting"):
        original.processor.image_processor.do_image_splitting = True
    name = save(original, tmp_path)
    split, whole = (Pipeline.load(name, dtype="float32", image_splitting=wanted) for wanted in (True, False))
    shapes = [pipeline.inputs([photo], ["a"])["pixel_values"].shape for pipeline in (split, whole)]
    views = [shape[: 1 if len(shape) == 3 else -3].numel() for shape in shapes]
    # LLaVA-NeXT's two are both of the whole photo.
    assert views[1] == (2 if family in ("llava_next", "llava_onevision") else 1)
    tiling = ("llava_next", "llava_onevision", "idefics3", "smolvlm", "internvl", "lfm2_vl", "llama4")
    assert (views[0] > views[1]) == (family in tiling)
    assert whole.streams(VaLiD([1]), [photo], ["a"]).step()[0].shape[0] == 1


@every_family
def test_a_photos_tokens_are_capped_or_the_cap_is_refused(family, tmp_path):
    def most(pipeline):
        sizes = ((200, 200), (240, 120), (90, 200), (20, 14))
        rows = (pipeline.inputs([processors.photo(1).resize(size)], ["a"]) for size in sizes)
        return max(int((row["input_ids"] == pipeline.model.config.image_token_id).sum()) for row in rows)

    original = processors.pipeline(family)
    larger = {"do_image_splitting": True, "max_soft_tokens": 140, "max_patches": 4}
    for key in filter(lambda key: hasattr(original.processor.image_processor, key), larger):
        setattr(original.processor.image_processor, key, larger[key])
    if family == "mistral3":
        original.processor.image_processor.size.longest_edge = 32
    name = save(original, tmp_path)
    usual = most(Pipeline.load(name))
    assert most(Pipeline.load(name, max_image_tokens=10_000)) == usual
    fixed = ("llava", "llava_two_layers", "gemma3", "gemma3n", "paligemma", "qwen_vl")
    if family in fixed or "blip" in family:
        with pytest.raises(InputError, match=f"in {usual - 1} tokens: it takes {usual}"):
            load(name, max_image_tokens=usual - 1)
        return
    capped = Pipeline.load(name, dtype="float32", max_image_tokens=usual - 1)
    assert usual / 6 < most(capped) < usual
    assert (
        all_logits(capped.streams(VaLiD([1]), [processors.photo(1).resize((200, 200))], ["a"]))
        .isfinite()
        .all()
    )


def test_a_photo_too_thin_for_the_cap_is_refused(tmp_path):
    pipeline = Pipeline.load(save(processors.pipeline("qwen2_vl"), tmp_path), max_image_tokens=4)
    with pytest.raises(InputError, match="cannot read a photo in 4 tokens"):
        pipeline.inputs([processors.photo(1).resize((900, 9))], ["a"])


def test_an_unlisted_family_whose_tiling_has_no_switch_is_refused():
    pipeline = processors.pipeline("vipllava")
    set_splitting(pipeline.model, pipeline.processor, False)
    pipeline.processor.image_processor = tf.Llama4ImageProcessor(size={"height": 16, "width": 16})
    with pytest.raises(InputError, match="cannot be turned off for vipllava"):
        set_splitting(pipeline.model, pipeline.processor, False)


def test_a_chat_template_must_show_the_image(tmp_path):
    save(processors.pipeline("qwen2_5_vl"), tmp_path)
    template, config = tmp_path / "chat_template.jinja", tmp_path / "tokenizer_config.json"
    own = template.read_text()
    for text in (
        "{{ 'user: ' + messages[0].content }}",
        "{{ messages[0].content }}",
        "{{ messages[0].content[1].text }}",
    ):
        template.write_text(text)
        with pytest.raises(InputError, match=r"^[^\n]*template is for text only[^\n]*$"):
            load(tmp_path)
    template.unlink()
    with pytest.raises(InputError, match="has no chat template"):
        load(tmp_path)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": own}))
    assert load(tmp_path)[1].chat_template == own
