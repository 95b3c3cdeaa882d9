import pytest

from valid_ext import evaluation
from valid_ext.errors import InputError


def load(path, **options):
    [suite] = evaluation.load("custom", path, **options)
    return suite


def test_yes_and_no_make_a_yes_no_suite_whose_photos_lie_by_the_file(write):
    path = write("data/mine.csv", "Photo;Question;Answer\nsub\\a.jpg;A dog?;TRUE\nb.jpg;A cat?;no\n")
    suite = load(path)
    assert [q.photo for q in suite.questions] == [path.parent / "sub/a.jpg", path.parent / "b.jpg"]
    scores = suite.score(["There is.", "YES"])
    assert [scores[name] for name in ("accuracy", "false_yeses")] == [50, 1]


@pytest.mark.parametrize(
    ("answer", "reply", "accuracy", "exact"),
    [
        ("a red bus", "Red bus.", 100, 100),
        (2, "There are two of them.", 100, 0),
        (2, "There are 12, or 2.5.", 0, 0),
        (["sofa", "couch"], "<think>A bed?</think>A couch", 100, 100),
        (2.0, "2", 100, 100),
        ("A", "It is (A).", 100, 0),
        ("A", "A red one, so B", 0, 0),
        ("cat", "A caterpillar", 0, 0),
        ("猫", "这是一只猫。", 100, 0),
        ("no", "Yes, and no leash.", 0, 0),
    ],
)
def test_open_answers_are_scored_where_they_are_given(write, answer, reply, accuracy, exact):
    rows = [
        {"image": "a.jpg", "question": "What?", "answer": answer},
        {"image": "a.jpg", "question": "Why?", "answer": float("nan")},
    ]
    scores = load(write("mine.jsonl", rows)).score([reply, "Because."])
    assert [scores[name] for name in ("accuracy", "exact", "questions")] == [accuracy, exact, 2]


def test_without_answers_there_is_no_accuracy(write):
    suite = load(write("mine.csv", "image,question\na.jpg,What?"))
    assert suite.score(["A big dog"]) == {"length": 3, "repetition": 0, "questions": 1}


def test_a_new_row_changes_no_other_rows_id(write):
    rows = ["a.jpg,What?", "a.jpg,What?", "b.jpg,What?"]
    before, after = (
        [q.id for q in load(write("mine.csv", "\n".join(["image,question", *lines]))).questions]
        for lines in (rows, ["c.jpg,Who?", *rows])
    )
    assert after[1:] == before
    assert len(set(after)) == 4


def test_doubtful_columns_are_named_with_the_option_that_settles_them(write):
    path = write("mine.csv", "image,question,prompt,answer,label\na.jpg,What?,Who?,dog,cat")
    with pytest.raises(InputError, match=r"`question` and `prompt` .* --question-field"):
        load(path)
    with pytest.raises(InputError, match=r"`answer` and `label` .* --label-field"):
        load(path, question_field="Prompt")
    [question] = load(path, question_field="Prompt", label_field="label").questions
    assert (question.text, question.label) == ("Who?", {"cat"})
    path = write("mine.csv", "Bild;Frage\na.jpg;Wer, was?")
    with pytest.raises(InputError, match=r"no `photo` among .*'bild'.* --photo-field"):
        load(path)
    assert load(path, photo_field="Bild", question_field="Frage").questions[0].text == "Wer, was?"
