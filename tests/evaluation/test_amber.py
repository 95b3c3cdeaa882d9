import json

import pytest

from valid_ext.errors import InputError
from valid_ext.evaluation.answers.replies import read_answers
from valid_ext.evaluation.benchmarks import amber

TRUTHS = [
    ("generative", ["sky"]),
    ("discriminative-hallucination", "no"),
    ("discriminative-attribute-state", "no"),
    ("discriminative-relation", "yes"),
    ("relation", "yes"),
]
ANSWERS = ["No", "No", "Yes", "No"]


@pytest.fixture
def files(write):
    queries = [{"id": i, "image": "a.jpg", "query": "Is it?"} for i in range(1, 6)]
    truths = [{"id": i, "type": kind, "truth": truth} for i, (kind, truth) in enumerate(TRUTHS, 1)]
    return write("query.json", json.dumps(queries)), write("annotations.json", json.dumps(truths))


def test_the_positive_class_is_no_unless_chosen(files):
    scores = amber.load(*files)[0].score(ANSWERS)
    assert scores["f1"] == 80
    assert [scores[f"{kind}/accuracy"] for kind in ("existence", "attribute", "relation")] == [100, 100, 50]
    assert "number/accuracy" not in scores
    assert amber.load(*files, positive="yes")[0].score(ANSWERS)["f1"] == pytest.approx(200 / 3)


def test_an_inexact_answer_is_wrong_and_claims_nothing(files):
    scores = amber.load(*files)[0].score(["No", "no", "Yes", "no"])
    assert [scores[name] for name in ("accuracy", "precision", "recall", "misread")] == [50, 100, 50, 2]


def test_responses_to_caption_queries_are_skipped(files, write):
    responses = [{"id": i, "response": text} for i, text in enumerate(["A sky.", *ANSWERS], 1)]
    assert read_answers(write("responses.json", responses), amber.load(*files)[0])[1].texts == ANSWERS


def test_inline_labels_score_the_same(files, write):
    rows = [
        {"question_id": i, "image": "a.jpg", "text": "Is it?", "label": truth, "type": kind}
        for i, (kind, truth) in enumerate(TRUTHS, 1)
    ]
    assert amber.load(write("inline.jsonl", rows))[0].score(ANSWERS) == amber.load(*files)[0].score(ANSWERS)


def test_missing_and_doubled_annotations_are_reported(files, write):
    queries, annotations = files
    with pytest.raises(InputError, match="annotations file is needed"):
        amber.load(queries)
    with pytest.raises(InputError, match=r"other:1: id 9 is not in .*annotations"):
        amber.load(write("other", [{"id": 9}]), annotations)
    with pytest.raises(InputError, match="twice:2: id 2 is doubled"):
        amber.load(queries, write("twice", [{"id": 2}, {"id": 2}]))
