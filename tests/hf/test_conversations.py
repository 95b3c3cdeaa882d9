"""A later turn goes on from the caches, and gives what reading the whole conversation afresh gives."""

import pytest
import torch
from transformers import DynamicCache

from tests.hf.helpers import all_logits, close, every_family
from tests.models import processors, tiny
from valid_ext import ICD, M3ID, RITUAL, VCD, Chain, DoLa, Streams, VaLiD, generate, generate_from
from valid_ext.errors import InputError

METHOD = Chain(VaLiD([1, 2], beta=0.02, space="logit", align=True), VCD())
PHOTOS = [processors.photo(seed) for seed in (1, 3, 5, 7)]


def watched(family):
    """A pipeline, the widths of its language model's passes, and the sizes of its vision passes."""
    pipeline, widths, seen = processors.pipeline(family), [], []
    model = pipeline.model
    layers = next(m for m in model.get_decoder().modules() if isinstance(m, torch.nn.ModuleList))
    next(m for m in layers[0].modules() if isinstance(m, torch.nn.Linear)).register_forward_pre_hook(
        lambda _, args: widths.append(args[0].shape[1])
    )
    block = model.get_submodule(pipeline.architecture.tower.blocks)[0]
    next(
        m for m in block.modules() if isinstance(m, torch.nn.Linear | torch.nn.Conv2d)
    ).register_forward_pre_hook(lambda _, args: seen.append(args[0].numel()))
    return pipeline, widths, seen


def turns(pipeline, *rows):
    """The inputs for each row's turns: photos and text, the user's and the model's in turn."""
    prompts = [
        pipeline.render(
            [
                {
                    "role": "assistant" if i % 2 else "user",
                    "content": [
                        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in turn
                    ],
                }
                for i, turn in enumerate(row)
            ]
        )
        for row in rows
    ]
    return pipeline.encode(
        [[p for turn in row for p in turn if not isinstance(p, str)] for row in rows], prompts
    )


def ids(pipeline, *texts):
    return pipeline.processor.tokenizer(list(texts), add_special_tokens=False, return_tensors="pt").input_ids


def agree(streams, fresh):
    for _ in range(2):
        close(all_logits(streams), all_logits(fresh))
        close(streams.text(), fresh.text())
        for each in (streams, fresh):
            each.advance(torch.full((len(each),), 9))


@every_family
def test_a_turn_with_a_new_photo(family):
    if family.startswith(("instructblip", "paligemma")):
        streams, inputs = Streams(tiny.model(family), **tiny.inputs(family)), tiny.inputs(family)
        with pytest.raises(InputError, match="no image can follow"):
            streams.append(inputs.pop("input_ids"), inputs.pop("attention_mask"), **inputs)
        return
    pipeline, widths, seen = watched(family)
    first = [PHOTOS[0], "is there a dog ?"]
    streams = Streams(pipeline.model, METHOD, **turns(pipeline, [first]))
    streams.step(ids(pipeline, "a dog or"))
    streams.layer_logits()
    whole, one_photo = turns(pipeline, [first, ["a dog"], [PHOTOS[1], "or a cat ?"]]), seen[0]
    del widths[:], seen[:]
    streams.resume(**whole)
    all_logits(streams)
    # These cannot take the last token back, and OneVision tiles a photo only if it is alone.
    if not family.startswith(("gemma3", "llava_onevision", *tiny.WITHOUT_GAPS)):
        assert widths == [whole["input_ids"].shape[1] - turns(pipeline, [first])["input_ids"].shape[1] - 2]
        assert seen == [one_photo] * 2  # as it is, and noised
    assert streams.steps == 0
    agree(streams, Streams(pipeline.model, METHOD, **whole))


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "smolvlm", "qwen3_5", "gemma4"])
@pytest.mark.parametrize("method", [METHOD, M3ID(), ICD(), DoLa(norm=True)], ids=lambda m: type(m).__name__)
@pytest.mark.parametrize("opening", [PHOTOS[:1], []], ids=["photo", "text"])
def test_rows_append_photos_and_then_text(family, method, opening):
    pipeline = processors.pipeline(family)
    model, options = pipeline.model, {"processor": pipeline.processor}
    first = [[*opening, "a dog"]], [[*opening, "is there a cat"]]
    streams = Streams(model, method, policy="lazy", **options, **turns(pipeline, *first))
    streams.layer_logits(torch.tensor([True, False]))  # the other row's references start later
    streams.advance(ids(pipeline, "a", "an"))
    later = [PHOTOS[1], "this"], [PHOTOS[2], "or a car"]
    part = turns(pipeline, *([turn] for turn in later))
    part["attention_mask"] *= part["input_ids"] != tiny.BOS
    streams.append(part.pop("input_ids"), part.pop("attention_mask"), **part)
    rows = [[*a, [answer], b] for a, answer, b in zip(first, ("a", "an"), later, strict=True)]
    fresh = Streams(model, method, **options, **turns(pipeline, *rows))
    close(all_logits(streams), all_logits(fresh))
    for each in (streams, fresh):
        each.append(ids(pipeline, "a dog", "a cat"), torch.tensor([[0, 1], [1, 1]]))
    close(all_logits(streams), all_logits(fresh))


@pytest.mark.parametrize("family", tiny.WITHOUT_GAPS)
def test_a_turn_that_takes_nothing_back_goes_on_from_any_cache(family):
    (pipeline, widths, _), first = watched(family), [PHOTOS[0], "a dog"]
    streams = Streams(pipeline.model, METHOD, policy="joint", **turns(pipeline, [first]))
    streams.step()
    whole = turns(pipeline, [first, ["a cat"], [PHOTOS[1], "or this"]])
    streams.resume(**whole)
    all_logits(streams)
    assert len(widths) == 2 and sum(widths) == whole["input_ids"].shape[1]
    agree(streams, Streams(pipeline.model, METHOD, **whole))


def test_gemmas_later_photo_is_read_in_both_directions_from_the_cache():
    pipeline, first = processors.pipeline("gemma3"), [PHOTOS[0], "a dog"]
    streams = Streams(pipeline.model, METHOD, policy="joint", **turns(pipeline, [first]))
    streams.step(ids(pipeline, "a"))
    whole = turns(pipeline, [first, ["a"], [PHOTOS[1], "or"]])
    streams.resume(**whole)
    close(streams.logits(), pipeline.model(**whole).logits[:, -1])


@pytest.mark.parametrize("change", ["photo", "question"])
def test_a_conversation_whose_start_changed_is_read_afresh(change):
    pipeline = processors.pipeline("llava")
    streams = Streams(pipeline.model, METHOD, **turns(pipeline, [[PHOTOS[0], "a dog"]]))
    streams.step()
    whole = turns(
        pipeline, [[PHOTOS[1], "a dog"] if change == "photo" else [PHOTOS[0], "a cat"], ["a"], ["or"]]
    )
    streams.resume(**whole)
    agree(streams, Streams(pipeline.model, METHOD, **whole))


def test_ritual_changes_only_the_new_photo():
    pipeline = processors.pipeline("qwen2_vl")

    def inputs(photos):
        def make(photos):
            return turns(
                pipeline, [[photos[0], "a dog"], *([["a"], [photos[1], "or"]] if photos[1:] else [])]
            )

        return {"images": photos, "preprocess": make, **make(photos)}

    streams = Streams(pipeline.model, RITUAL(), policy="joint", **inputs(PHOTOS[:1]))
    streams.step()
    streams.resume(**inputs(PHOTOS[:2]))
    agree(streams, Streams(pipeline.model, RITUAL(), **inputs(PHOTOS[:2])))


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
@pytest.mark.parametrize("method", [METHOD, ICD()], ids=lambda m: type(m).__name__)
def test_generate_goes_on_from_its_own_cache(family, method):
    pipeline, widths, seen = watched(family)
    model, cache = pipeline.model, DynamicCache()
    options = {"processor": pipeline.processor, "max_new_tokens": 3, "eos_token_id": None}
    rows = [[PHOTOS[0], "a dog"]], [[PHOTOS[1], "is there a cat"]]
    generate(model, method, **turns(pipeline, *rows), **options, past_key_values=cache, policy="joint")
    whole = turns(pipeline, [*rows[0], ["an image"], ["or"]], [*rows[1], ["a"], ["describe this image ."]])
    del widths[:], seen[:]
    second = generate(model, method, **whole, **options, past_key_values=cache, return_dict_in_generate=True)
    assert not seen and (family == "gemma3" or widths == [9, 1, 1])
    fresh = generate(model, method, **whole, **options, return_dict_in_generate=True)
    close(second.sequences, fresh.sequences)
    # The cache is the base's, in the columns of the sequences: the model itself can go on from it.
    assert cache.get_seq_length() == fresh.sequences.shape[1] - 1
    own = model(**whole, use_cache=True, output_hidden_states=False)
    own = next(value for value in own.values() if isinstance(value, DynamicCache))
    real = whole["attention_mask"].bool()
    close(*(each.layers[1].values[:, 0, : real.shape[1]][real] for each in (cache, own)))
    with pytest.raises(InputError, match="another model or method"):
        generate(model, "vcd", **whole, **options, past_key_values=cache)
    with pytest.raises(InputError, match="lacks the references' caches"):
        generate(model, method, **whole, **options, past_key_values=own)


@pytest.mark.parametrize("search", [{}, {"num_beams": 3, "num_return_sequences": 2}], ids=["apart", "beams"])
def test_no_prompt_is_read_again_after_rows_end_apart_or_a_beam_search(search):
    pipeline, widths, _ = watched("llava")
    model, inputs = pipeline.model, tiny.inputs("llava", [((1,), (5, 6, 7)), ((2,), (8,))])
    method = VaLiD([1, 2], beta=0, space="logit")
    end = generate(model, method, **inputs, max_new_tokens=2)[0, -1].item()
    streams = Streams(model, method, **inputs)
    output = generate_from(streams, max_new_tokens=5, eos_token_id=end, **search)
    assert (output[:, -1] == tiny.PAD).any() or search
    del widths[:]
    all_logits(streams)
    assert max(widths) <= 6 < inputs["input_ids"].shape[1]
