import json

import pytest

from valid_ext.evaluation.benchmarks.suite import Replies
from valid_ext.evaluation.comparing import compare as comparing


def compare(suite, texts, baseline):
    return comparing.compare(
        suite, {name: list(map(Replies, seeds)) for name, seeds in texts.items()}, baseline
    )


def test_flips_and_means_over_seeds(make_suite):
    plain = ["No", "No", "Yes", "No"]
    answers = {"plain": [plain], "other": [["Yes", "Yes", "No", "Yes"], plain]}
    rows = compare(make_suite([1, 1, 0, 0]), answers, "plain")
    assert [row["scores"]["accuracy"] for row in rows] == [25, 50]
    assert rows[0]["flips"] == rows[0]["differences"] == {}
    assert rows[1]["flips"] == {"fixed": 1.5, "broken": 0.5, "to_yes": 1.5, "to_no": 0.5}
    assert rows[1]["differences"]["accuracy"]["value"] == 25
    assert json.loads(json.dumps(rows)) == rows == compare(make_suite([1, 1, 0, 0]), answers, "plain")


def test_intervals_are_paired(make_suite):
    answers = [["Yes", "No", "No"] * 10]
    row = compare(make_suite([1] * 30), {"a": answers, "b": answers}, "a")[1]
    assert row["differences"]["f1"] == {"value": 0, "interval": [0, 0]}


@pytest.mark.parametrize("per_photo", [1, 4])
def test_intervals_have_the_binomial_width_for_the_number_of_photos(make_suite, per_photo):
    answers = {"a": [["No"] * 800], "b": [["Yes"] * 400 + ["No"] * 400]}
    row = compare(make_suite([1] * 800, per_photo), answers, "a")[1]
    half = 1.96 * 50 / (800 / per_photo) ** 0.5
    assert row["differences"]["accuracy"]["interval"] == pytest.approx([50 - half, 50 + half], abs=0.5)


def test_one_photo_has_no_interval(make_suite):
    row = compare(make_suite([1]), {"a": [["No"]], "b": [["Yes"]]}, "a")[1]
    assert row["differences"]["accuracy"] == {"value": 100, "interval": None}


def test_a_class_that_never_occurs_has_an_interval_of_zero(make_suite):
    rows = compare(make_suite([0] * 4), {"plain": [["No"] * 4], "other": [["No"] * 4]}, "plain")
    assert rows[1]["differences"]["f1"] == {"value": 0, "interval": [0, 0]}
