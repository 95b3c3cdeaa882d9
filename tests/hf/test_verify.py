"""`distrust` and `Verify`, held to a model that computes every step afresh."""

import functools
import json
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

import valid_ext
from tests.models import processors
from valid_ext import M3ID, MaskOnly, VaLiD, Verify
from valid_ext.errors import InputError
from valid_ext.hf.templates import question_messages
from valid_ext.hf.yes_no import YesOrNo
from valid_ext.methods.drafts import Draft
from valid_ext.things import Thing

PHOTOS = [processors.photo(i) for i in range(3)]
QUESTIONS = ["describe this image", "describe", "describe this image . describe this"]
SAID = ["a", "the", "dog", "cat", "car", "person", "."]


def asked_afresh(pipeline, photo, thing):
    inputs = pipeline.inputs([photo], [thing.question])
    output = pipeline.model.generate(
        **inputs, max_new_tokens=1, output_logits=True, return_dict_in_generate=True
    )
    yes, no = YesOrNo(pipeline).likeliest(output.logits[0][0])
    return (no - yes).sigmoid().item()


@pytest.mark.parametrize("family", sorted(processors.PROCESSORS.keys() - {"vipllava", "llava_two_layers"}))
def test_distrust_is_the_models_own_answer(family):
    pipeline, answer = processors.pipeline(family), "A Dog sees no cat. A hot dog and a dog."
    mentions = valid_ext.distrust(pipeline.model, pipeline.processor, PHOTOS[1], answer)
    assert [m[:3] for m in mentions] == [("Dog", 2, 5), ("hot dog", 21, 28), ("dog", 35, 38)]
    expected = [asked_afresh(pipeline, PHOTOS[1], Thing(0, 0, m.text.lower(), False)) for m in mentions]
    assert [m.distrust for m in mentions] == pytest.approx(expected, rel=3e-4)
    assert expected[0] != pytest.approx(expected[1], rel=1e-3)


def wordy(pipeline, **settings):
    """Settings under which a random model writes short sentences of things."""
    tokenizer = pipeline.processor.tokenizer
    said = tokenizer.convert_tokens_to_ids(SAID)
    banned = [i for i in range(pipeline.model.config.get_text_config().vocab_size) if i not in said]
    return {"max_new_tokens": 14, "suppress_tokens": banned, "no_repeat_ngram_size": 2, **settings}


def verified_afresh(pipeline, method, photo, question, settings):
    """Verify's rule with no cache, batch or going back: each token comes from a new `generate`."""
    tokenizer = pipeline.processor.tokenizer
    draft, rewrites = (
        Draft(functools.partial(tokenizer.decode, skip_special_tokens=True), question, method.tries),
        0,
    )
    score = functools.cache(lambda name: asked_afresh(pipeline, photo, Thing(0, 0, name, False)))
    one = settings | {"max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}

    def step(each):
        streams = pipeline.streams(each, [photo], [question])
        if draft.tokens:
            streams.advance(torch.tensor([draft.tokens]))
        return valid_ext.generate_from(streams, **one).scores[0][0]

    while draft.released < settings["max_new_tokens"]:
        token, own = step(method.method).argmax().item(), step(MaskOnly(0.0))
        rivals = [
            ((own[token] - own[i]).item(), i)
            for i in own.topk(4).indices.tolist()
            if i != token and own[i].isfinite()
        ]
        draft.add(token, rivals[:3])
        while draft.released < len(draft.tokens) and (
            draft.at_sentence_end or len(draft.tokens) == settings["max_new_tokens"]
        ):
            denied = [thing for thing in draft.things() if score(thing.name) > method.threshold]
            rewrites += bool(denied)
            if not draft.judge(denied):
                return tokenizer.decode(draft.tokens), rewrites
    return tokenizer.decode(draft.tokens), rewrites


def median_distrust(pipeline):
    scores = [
        asked_afresh(pipeline, photo, Thing(0, 0, name, False)) for photo in PHOTOS for name in SAID[2:6]
    ]
    return sum(sorted(scores)[7:9]) / 2


@pytest.mark.parametrize(
    ("family", "inner"),
    [
        ("smolvlm", MaskOnly(0.0)),
        ("llava", M3ID(rate=0.3, confidence=1.0)),  # its alpha follows each row's own length
        ("qwen3_vl", VaLiD([1, 2], space="logit")),  # positions in three axes, and references that wake
        ("gemma3", MaskOnly(0.0)),  # a sliding window
    ],
)
def test_a_batch_that_goes_back_gives_what_recomputing_each_row_gives(family, inner):
    pipeline = processors.pipeline(family)
    method, settings, shown = Verify(inner, median_distrust(pipeline), tries=4), wordy(pipeline), []
    streamer = SimpleNamespace(put=shown.append, end=lambda: shown.append(None))
    streams = pipeline.streams(method, PHOTOS, QUESTIONS)
    start = streams.answer_start
    tokens = valid_ext.generate_from(streams, **settings, streamer=streamer)[:, start:]
    expected, rewrites = zip(
        *(verified_afresh(pipeline, method, *row, settings) for row in zip(PHOTOS, QUESTIONS, strict=True)),
        strict=True,
    )
    assert pipeline.processor.batch_decode(tokens, skip_special_tokens=True) == list(expected)
    assert sum(rewrites) >= 2
    assert shown[-1] is None
    assert torch.equal(torch.stack(shown[1:-1], 1), tokens.cpu())
    kept = [row[mask != 0].tolist() for row, mask in zip(*streams.text().values(), strict=True)]
    assert all(
        text.endswith(want)
        for text, want in zip(
            pipeline.processor.batch_decode(kept, skip_special_tokens=True), expected, strict=True
        )
    )


@pytest.mark.parametrize(
    "sampling", [{}, {"do_sample": True, "temperature": 2.0, "top_k": 4, "seeds": [1, 2, 3]}]
)
def test_with_nothing_denied_it_is_the_wrapped_method(sampling):
    pipeline, inner = processors.pipeline("llava"), VaLiD([1, 2], alpha=[0.5, 1, 3], beta=0.01)
    settings = wordy(pipeline, repetition_penalty=1.3, **sampling)
    first, second = (
        pipeline.answers(pipeline.streams(method, PHOTOS, QUESTIONS), **settings)
        for method in (inner, Verify(inner, 1.0))
    )
    assert first == second


def test_a_row_with_no_photo_is_left_alone():
    pipeline = processors.pipeline("qwen2_vl")
    method, settings = Verify(threshold=median_distrust(pipeline)), wordy(pipeline)
    mixed = pipeline.answers(pipeline.streams(method, [PHOTOS[0], []], QUESTIONS[:2]), **settings)
    assert mixed[0] == verified_afresh(pipeline, method, PHOTOS[0], QUESTIONS[0], settings)[0]
    assert mixed[1] == pipeline.answers(pipeline.streams(MaskOnly(0.0), [[]], QUESTIONS[1:2]), **settings)[0]


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llava", {"processor": None}, "pass `processor=`"),
        ("llava", {"processor": object()}, "not its tokenizer"),
        ("llava", {"num_beams": 2}, "`num_beams` is not supported"),
        ("llava", {"trace": []}, "`trace` is not supported"),
        (
            "llava",
            {"output_scores": True, "return_dict_in_generate": True},
            "`output_scores` is not supported",
        ),
        ("llava", {"logits_processor": [lambda ids, scores: scores]}, "`logits_processor` is not supported"),
        ("paligemma", {}, "reads a photo before its question"),
    ],
)
def test_what_verify_cannot_do_is_refused(family, changes, message):
    pipeline = processors.pipeline(family)
    arguments = {"processor": pipeline.processor, "max_new_tokens": 2, **changes}
    with pytest.raises(InputError, match=message):
        valid_ext.generate(
            pipeline.model, "verify", **pipeline.inputs(PHOTOS[:1], QUESTIONS[:1]), **arguments
        )


def test_a_model_that_verify_cannot_ask_is_refused_before_it_runs():
    with pytest.raises(InputError, match="reads a photo before its question"):
        valid_ext.apply(processors.pipeline("paligemma").model, "verify")


def test_a_token_forced_with_infinity_is_chosen():
    pipeline = processors.pipeline("llava")
    bias = [[[pipeline.processor.tokenizer.convert_tokens_to_ids("the")], torch.inf]]
    streams = pipeline.streams(Verify(VaLiD()), PHOTOS[:2], QUESTIONS[:2])
    assert pipeline.answers(streams, max_new_tokens=2, sequence_bias=bias) == ["the the"] * 2


@pytest.mark.parametrize("new_photos", [0, 1])
def test_a_second_turn_under_apply_gives_what_recomputing_gives(new_photos):
    pipeline = processors.pipeline("smolvlm")
    model, settings = pipeline.model, wordy(pipeline, no_repeat_ngram_size=3)
    messages = question_messages(QUESTIONS[1])
    inputs = pipeline.encode([PHOTOS[:1]], [pipeline.render(messages)])
    with valid_ext.apply(model, Verify(VaLiD([1, 2]), threshold=0.0), processor=pipeline.processor):
        first = model.generate(**inputs, **settings, return_dict_in_generate=True)
        text = pipeline.processor.decode(first.sequences[0, inputs["input_ids"].shape[1] :], True)
        messages += [{"role": "assistant", "content": [{"type": "text", "text": text}]}]
        messages += question_messages(QUESTIONS[0], new_photos)
        inputs = pipeline.encode([PHOTOS[: 1 + new_photos]], [pipeline.render(messages)])
        resumed = model.generate(**inputs, **settings, past_key_values=first.past_key_values)
        assert torch.equal(resumed, model.generate(**inputs, **settings))
    assert not torch.equal(resumed, valid_ext.generate(model, VaLiD([1, 2]), **inputs, **settings))


@pytest.mark.parametrize(
    ("photo", "answer"), [([], "A dog."), (None, "A dog."), ("dog.jpg", "A dog."), (PHOTOS[0], ["A dog."])]
)
def test_distrust_needs_a_photo_and_a_text(photo, answer):
    pipeline = processors.pipeline("llava")
    with pytest.raises(InputError, match="must be"):
        valid_ext.distrust(pipeline.model, pipeline.processor, photo, answer)


@pytest.mark.parametrize("opener", ["template", "model"])
def test_a_model_that_reasons_first_gives_no_score(opener):
    pipeline = processors.pipeline("llava")
    model, processor = pipeline.model, pipeline.processor
    if opener == "template":
        processor.chat_template += " <think>"
    else:
        inputs = pipeline.inputs(PHOTOS[:1], [Thing(0, 0, "dog", False).question])
        likeliest, decode = model(**inputs).logits[0, -1].argmax().item(), processor.tokenizer.decode
        processor.tokenizer.decode = lambda token: "<think>" if token == likeliest else decode(token)
    with pytest.raises(InputError, match="reasons first"):
        valid_ext.distrust(model, processor, PHOTOS[0], "A dog." if opener == "model" else "")


def test_a_real_model_denies_what_is_not_there(smolvlm):
    import skimage.data

    cat = Image.fromarray(skimage.data.chelsea())
    mentions = valid_ext.distrust(smolvlm.model, smolvlm.processor, cat, "A cat sits on a motorcycle.")
    assert [(m.text, m.distrust > 0.5) for m in mentions] == [("cat", False), ("motorcycle", True)]


def test_the_command_marks_things_and_writes_json(capsys):
    from valid_ext.cli.answers import print_answers, print_json
    from valid_ext.hf.distrusting import Mention

    answers = {"plain": "\x1b[2J[red]A cat, a dog."}
    mentions = {"plain": [Mention("cat", 11, 14, 0.125), Mention("dog", 18, 21, 0.75)]}
    print_answers(answers, mentions)
    assert capsys.readouterr().out.split("\n")[:5] == [
        r"\x1b[2J[red]A cat, a dog[?].",
        "",
        "distrust  thing",
        "    0.75  dog",
        "    0.12  cat",
    ]
    print_answers({"plain": "A long line. " * 40}, {})
    assert capsys.readouterr().out == "A long line. " * 40 + "\n"
    print_json(answers, mentions)
    (record,) = json.loads(capsys.readouterr().out)
    assert record["answer"] == answers["plain"]
    assert record["things"][1] == {"text": "dog", "start": 18, "end": 21, "distrust": 0.75}
