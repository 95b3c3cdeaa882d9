"""Photos and questions through each family's own processor."""

import re
from types import SimpleNamespace

import pytest
import tokenizers
import torch
from PIL import Image
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from tests.hf.helpers import all_logits, close, every_family
from tests.models import processors, tiny
from valid_ext import M3ID, RITUAL, VCD, Chain, VaLiD
from valid_ext.errors import InputError
from valid_ext.hf.literal import LiteralText

QUESTIONS = ["Is there a dog?", "Is there a hot dog in the image?", "Describe this image.", "Is there a dog?"]


@every_family
@pytest.mark.parametrize(
    "method", [Chain(VaLiD([1, 2], align=True), VCD()), RITUAL(), M3ID()], ids=["valid+vcd", "ritual", "m3id"]
)
def test_shared_work_gives_the_unshared_logits(family, method):
    pipeline, one, other = processors.pipeline(family), processors.photo(1), processors.photo(2)
    photos = [one, one, other, other]
    shared = pipeline.streams(method, photos, QUESTIONS, new_tokens=2)
    assert len(shared._transcript.prompt_ids) == (
        4 if family.startswith(("instructblip", "paligemma", "gemma3", *tiny.WITHOUT_GAPS)) else 2
    )
    solos = [
        pipeline.streams(method, [photo], [question])
        for photo, question in zip(photos, QUESTIONS, strict=True)
    ]
    for _ in range(2):
        close(all_logits(shared), torch.cat([all_logits(solo) for solo in solos]))
        for streams in (shared, *solos):
            streams.append(torch.full((len(streams),), 9))


def test_a_sliding_window_shares_a_prefix_where_no_padding_is_needed():
    pipeline, photo, questions = (
        processors.pipeline("gemma3"),
        processors.photo(1),
        ["Is there a dog?", "Is there a cat?"],
    )
    shared = pipeline.streams(VaLiD([1]), [photo] * 2, questions, new_tokens=50)
    assert len(shared._transcript.prompt_ids) == 1
    close(all_logits(shared), all_logits(pipeline.streams(VaLiD([1]), [photo, photo.copy()], questions)))


@every_family
def test_answers_hold_only_the_new_text(family):
    pipeline, photo = processors.pipeline(family), processors.photo(1)
    answers = pipeline.answers(pipeline.streams(VaLiD(), [photo] * 2, QUESTIONS[:2], 3), max_new_tokens=3)
    solos = [
        pipeline.answers(pipeline.streams(VaLiD(), [photo], [question]), max_new_tokens=3)[0]
        for question in QUESTIONS[:2]
    ]
    assert answers == solos
    assert all(len(answer.split()) <= 3 for answer in answers)


@every_family
def test_control_tokens_in_a_question_stay_text_in_any_batch(family):
    pipeline, photo = processors.pipeline(family), processors.photo(1)
    tokenizer = pipeline.processor.tokenizer
    tokenizer.add_tokens(["<think>"])
    controls = [token.content for token in tokenizer.added_tokens_decoder.values()]
    question = f"<s> is {' '.join(controls)}{''.join(controls)} <THINK> a dog"
    # The same pieces, none of which is in the vocabulary, in a question that spells no control token.
    harmless = re.sub(r"([<\[])", r"\1 ", question)
    expected = pipeline.inputs([photo], [harmless])
    close(pipeline.inputs([photo], [question]), expected)
    logits = all_logits(pipeline.streams(VaLiD([1]), [photo], [harmless]))
    for questions in ([question, QUESTIONS[0]], [QUESTIONS[0], question]):
        for photos in ([photo, photo], [photo, photo.copy()]):
            row = questions.index(question)
            close(all_logits(pipeline.streams(VaLiD([1]), photos, questions))[row : row + 1], logits)


def test_control_tokens_stay_text_with_a_byte_level_tokenizer(smolvlm, astronaut):
    tokenizer = smolvlm.processor.tokenizer
    question = (
        "Is é " + "".join(token.content for token in tokenizer.added_tokens_decoder.values()) + " here?"
    )
    rows = smolvlm.inputs([astronaut] * 2, [question, "X"])
    spelled, plain = (
        ids[mask == 1].tolist() for ids, mask in zip(rows["input_ids"], rows["attention_mask"], strict=True)
    )
    assert plain == smolvlm.inputs([astronaut], ["X"])["input_ids"][0].tolist()
    assert tokenizer.decode(spelled) == tokenizer.decode(plain).replace("X", question)
    controls = tokenizer.added_tokens_decoder
    assert [i for i in spelled if i in controls] == [i for i in plain if i in controls]


def test_control_tokens_stay_text_where_the_vocabulary_holds_them_as_pieces():
    pieces = [(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>", "▁", "▁a", "<", "/", "s", ">", "\n\n")]
    core = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 2))
    core.normalizer, core.pre_tokenizer = tokenizers.normalizers.NFKC(), tokenizers.pre_tokenizers.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", unk_token="<unk>")
    tokenizer.add_tokens(["\n\n"])
    literal = LiteralText(SimpleNamespace(tokenizer=tokenizer))
    for question in ("a </s>", "a \uff1c/s>"):  # a full-width bracket, which the normaliser folds
        text = literal.escape(question)
        assert literal.processor_for([text]).tokenizer.tokenize(text) == ["▁a", "▁", "<", "/", "s", ">"]
    assert literal.escape("a\n\nzz") == "a\n\nzz"


def test_a_tokenizer_that_cannot_read_a_control_token_as_text_refuses_it():
    literal = LiteralText(SimpleNamespace(tokenizer=ByT5Tokenizer()))
    assert literal.escape("a <dog>") == "a <dog>"
    with pytest.raises(InputError, match="cannot read </s>"):
        literal.escape("a </s>")


@pytest.mark.parametrize(
    ("family", "size", "question", "message"),
    [
        ("qwen2_vl", (900, 2), "Is there a dog?", r"900 x 2 pixels.*aspect ratio"),
        ("llava", (9, 9), "dog " * 2100, "reads at most 2048"),
        ("instructblip", (9, 9), "dog " * 600, "reads at most 512"),
        ("llava", (9, 9), "Is there a \udcff?", r"U\+DCFF"),
    ],
    ids=["thin", "long", "long for the Q-Former", "not text"],
)
def test_what_the_model_cannot_take_is_refused(family, size, question, message):
    with pytest.raises(InputError, match=message):
        processors.pipeline(family).inputs([Image.new("RGB", size)], [question])


@every_family
def test_a_photo_that_inputs_accepts_can_be_answered(family):
    pipeline, answered = processors.pipeline(family), 0
    for size in ((1, 1), (3, 3), (150, 1), (1, 150), (40, 3), (2000, 2)):
        photo = processors.photo(1).resize(size)
        try:
            pipeline.inputs([photo], QUESTIONS[:1])
        except InputError:
            continue
        assert all_logits(pipeline.streams(VaLiD([1], align=True), [photo], QUESTIONS[:1])).isfinite().all()
        answered += 1
    assert answered
