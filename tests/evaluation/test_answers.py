import pytest

from valid_ext.errors import InputError
from valid_ext.evaluation.answers.replies import read_answers
from valid_ext.evaluation.benchmarks.pope import Pope
from valid_ext.evaluation.benchmarks.suite import Question


@pytest.mark.parametrize(
    "rows",
    [
        [{"question_id": "2", "text": ""}, {"question_id": 1, "text": "Yes", "answer": "no"}],
        [{"id": 1, "response": "Yes"}, {"id": 2, "response": ""}],
        [{"question": "Is there a thing 1? Be brief.", "answer": "Yes"}, {"answer": ""}],
        [{"question_id": 1, "text": "Is there a thing 1?", "answer": "Yes"}, {"question_id": 2, "text": ""}],
    ],
)
def test_each_scripts_answers_come_back_in_question_order(write, make_suite, rows):
    assert read_answers(write("answers", rows), make_suite([1, 0]))[1].texts == ["Yes", ""]


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([1], "no answer to id 2"),
        ([1, 2, "1"], r"answers:3: id 1 is doubled, first at .*answers:1"),
        ([1, 2, 9], "answers:3: id 9 is not a question"),
    ],
)
def test_a_wrong_id_is_named(write, make_suite, ids, message):
    with pytest.raises(InputError, match=message):
        read_answers(write("answers", [{"question_id": i, "text": "No"} for i in ids]), make_suite([1, 0]))


def test_answers_without_ids_go_by_their_questions_or_else_by_position(write, make_suite):
    suite = make_suite([1, 0])
    rows = [{"question": q.text, "answer": f"No {q.id}"} for q in reversed(suite.questions)]
    assert read_answers(write("answers", rows), suite).replies.texts == ["No 1", "No 2"]
    with pytest.raises(InputError, match="answers:1: answers 'Is there a thing 2"):
        read_answers(write("answers", rows[:1] * 2), suite)
    with pytest.raises(InputError, match="1 answers for 2 questions"):
        read_answers(write("answers", [{"answer": "No"}]), suite)


def test_partial_keeps_the_answered_questions(write, make_suite):
    suite, answers, *_ = read_answers(
        write("a", [{"question_id": 2, "text": "No"}]), make_suite([1, 0]), True
    )
    assert ([question.id for question in suite.questions], answers.texts) == ([2], ["No"])


@pytest.fixture
def suite():
    asked = [("a.jpg", "a dog", True), ("a.jpg", "a apple", False), ("b.jpg", "a dog", False)]
    questions = [
        Question(i, image, f"Is there {thing} in the imange?", label)
        for i, (image, thing, label) in enumerate(asked, 1)
    ]
    return Pope("toy", questions)


REPLIES = ["No", "Yes, is it not?", "No"]


def records(suite, fields):
    pairs = zip(suite.questions, REPLIES, strict=True)
    return [{"question_id": q.id} | fields(q, reply, "yes" if q.label else "no") for q, reply in pairs]


@pytest.mark.parametrize(
    "fields",
    [
        lambda q, reply, truth: {"question": q.text, "answer": truth, "prediction": reply},
        lambda q, reply, truth: {"text": f"{q.text} Answer yes or no.", "answer": reply, "label": truth},
        lambda q, reply, truth: {"text": q.text, "label": truth, "output": reply},
        lambda q, reply, truth: {
            "text": f"USER: {q.text} Answer yes or no. ASSISTANT: {reply}",
            "answer": truth,
        },
        lambda q, reply, truth: {"prompt": f"Does this photo show {q.text.split()[3]}s?", "text": reply},
        lambda q, reply, truth: {
            "prompt": q.text.replace("a a", "an a").replace("ange", "age"),
            "text": reply,
        },
        lambda q, reply, truth: {"prompt": f"图中有{q.id}吗?", "image": f"{q.id}.png", "text": reply},
        lambda q, reply, truth: {
            "instruction": "Look in the photo.",
            "image": f"C:\\x\\{q.image}",
            "text": reply,
        },
    ],
)
def test_the_reply_is_found_beside_the_question_and_the_truth(write, suite, fields):
    assert read_answers(write("answers", records(suite, fields)), suite)[1].texts == REPLIES


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (lambda q, reply, truth: {"answer": truth, "mine": reply}, "both `answer` and `mine`"),
        (lambda q, reply, truth: {"response": truth, "pred": truth.title(), "mine": reply}, "`pred` differ"),
        (lambda q, reply, truth: {"text": q.text, "label": truth, "mine": reply}, "no reply among"),
    ],
)
def test_a_doubtful_reply_is_refused_until_its_field_is_named(write, suite, fields, message):
    path = write("answers", records(suite, fields))
    with pytest.raises(InputError, match=f"{message}.*--answer-field"):
        read_answers(path, suite)
    assert read_answers(path, suite, field="mine")[1].texts == REPLIES


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"prompt": "Is there a mug in the image?\nOne word."}, "answers 'Is there a mug"),
        ({"question": "Is there a dog in the image?"}, "answers 'Is there a dog"),
        ({"text": "Is there a mug in the image?"}, "answers 'Is there a mug"),
        ({"image": "photos/b.jpg"}, "is about photos/b.jpg"),
    ],
)
def test_an_answer_to_another_question_or_photo_is_refused(write, suite, other, message):
    rows = records(suite, lambda q, reply, truth: {"text": q.text, "image": q.image, "response": reply})
    rows[1] |= other
    with pytest.raises(InputError, match=f"^[^\n]*answers:2: {message}"):
        read_answers(write("answers", rows), suite)
