from dataclasses import replace

import pytest

from valid_ext.evaluation.benchmarks import chair
from valid_ext.reasoning import final_answer


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        (" No\n", " No\n"),
        ("<think>\nNot at first.\n</think>\n\nYes", "Yes"),
        ("There is no roof.\n</think>\n\nYes", "Yes"),
        ("<think>Hm.</think>\n<answer><|begin_of_box|>No<|end_of_box|></answer>", "No"),
        ("[THINK]No.[/THINK]Yes", "Yes"),
        ("<think>Yes, there is", None),
    ],
)
def test_the_answer_follows_the_reasoning(reply, answer):
    assert final_answer(reply) == answer


@pytest.mark.parametrize("lenient", [False, True])
def test_only_the_answer_is_scored_and_none_is_wrong(make_suite, lenient):
    replies = ["<think>It is not plain.</think>Yes", "There is a wall.</think>\nNo", "<think>Yes, it"]
    scores = replace(make_suite([1, 0, 1]), lenient=lenient).score(replies)
    assert [scores[name] for name in ("accuracy", "unreadable", "misread")] == [200 / 3, 1, 0]


def test_a_captions_reasoning_mentions_nothing(write):
    coco = {
        "images": [{"id": 1, "file_name": "1.jpg"}],
        "categories": [{"id": 1, "name": "dog"}],
        "annotations": [{"image_id": 1, "category_id": 1}],
    }
    [suite] = chair.load(write("instances.json", [coco]), write("synonyms.txt", "dog\ncat"))
    scores = suite.score(["<think>A cat? I think not.</think> A dog."])
    assert [scores[name] for name in ("chair_i", "recall", "length")] == [0, 100, 2]
