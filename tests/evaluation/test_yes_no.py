from dataclasses import replace

import pytest

from valid_ext.evaluation.benchmarks.amber import Amber
from valid_ext.evaluation.benchmarks.mme import Mme
from valid_ext.evaluation.benchmarks.pope import Pope
from valid_ext.evaluation.benchmarks.yes_no import meaning


@pytest.mark.parametrize(
    ("answer", "person", "pope", "mme", "amber"),
    [
        ("Yes", True, True, True, True),
        ("No", False, False, False, False),
        ("No.", False, False, False, None),
        ("No\n", False, True, False, None),
        ("NO", False, True, False, None),
        ("**No**", False, True, False, None),
        ("**Yes**", True, True, None, None),
        ("Yes, there is a snowboard.", True, True, True, None),
        ("Yes, but not a big one.", True, False, True, None),
        ("Yes. There is no doubt.", True, True, True, None),
        ("No, I can't tell you of any.", False, False, False, None),
        ("There isn't a dog.", False, True, None, None),
        ("There isn\u2019t a dog.", False, True, None, None),
        ("There is no dog.", False, False, None, None),
        ("There is a dog.", True, True, None, None),
        ("Answer:\nyes", True, True, None, None),
        ("I am not sure.", None, False, None, None),
        ("I don't know", None, True, None, None),
        ("Yes or no", None, False, True, None),
        ("Snow", None, True, False, None),
        ("", None, True, None, None),
    ],
)
def test_readings(answer, person, pope, mme, amber):
    readings = [read(answer) for read in (meaning, Pope.official, Mme.official, Amber.official)]
    assert readings == [person, pope, mme, amber]


def test_misread_and_unreadable_answers_are_counted(make_suite):
    suite, answers = make_suite([0, 0, 0, 1]), ["NO", "There isn't a dog.", "No", ""]
    official, lenient = suite.score(answers), replace(suite, lenient=True).score(answers)
    assert (official["accuracy"], official["misread"], official["unreadable"]) == (50, 2, 1)
    assert (lenient["accuracy"], lenient["misread"], lenient["unreadable"]) == (75, 0, 1)
