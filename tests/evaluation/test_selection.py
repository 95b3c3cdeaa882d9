from dataclasses import replace

import pytest
import torch

from valid_ext.evaluation.analysis.layers import summarise
from valid_ext.evaluation.benchmarks.pope import Pope
from valid_ext.evaluation.benchmarks.suite import Question, Replies
from valid_ext.evaluation.comparing.selection import select, select_bias

SUITE = Pope("toy", [Question(i, f"{i // 2}.jpg", "?", i % 2 == 0) for i in range(20)])
TRUTH, FALSE = ["Yes", "No"] * 10, ["No", "Yes"] * 10


def test_a_candidate_that_helps_one_photo_gets_no_credit_for_it():
    lucky = [FALSE[:i] + TRUTH[i : i + 2] + FALSE[i + 2 :] for i in range(0, 20, 2)]
    assert select(SUITE, list(map(Replies, [FALSE, *lucky]))) == (1, Replies(FALSE))
    assert select(SUITE, list(map(Replies, [FALSE, *lucky, TRUTH]))) == (11, Replies(TRUTH))


def test_a_gain_that_adds_a_false_yes_is_not_chosen():
    plain, pushed, modest = ["No"] * 20, ["Yes"] * 4 + TRUTH[4:], TRUTH[:4] + ["No"] * 16
    candidates = list(map(Replies, [pushed, modest, plain]))
    assert select(SUITE, candidates).best == 0
    assert select(SUITE, candidates, safe=2).best == 1
    assert select(SUITE, [candidates[0], candidates[2]], safe=1).best == 1


def test_one_files_false_yeses_are_not_paid_for_by_anothers():
    files = SUITE.subset(replace(q, group=str(q.id // 10)) for q in SUITE.questions)
    candidates = [Replies(["Yes"] * 2 + TRUTH[2:]), Replies(TRUTH[:10] + ["Yes"] * 10)]
    assert [select(suite, candidates, safe=1).best for suite in (SUITE, files)] == [0, 1]


def test_the_yes_bias_is_the_smallest_that_does_best():
    for margins, bias in (([-0.95, -3] * 10, 1.0), ([2, -2] * 10, 0.0)):
        assert select_bias(SUITE, margins) == (bias, Replies(TRUTH, margins))


def test_the_distortion_rate_counts_the_standard_layers_mistakes():
    yes = torch.tensor(
        [[0.9, 0.4, 0.2], [0.6, 0.1, 0.3], [0.1, 0.1, 0.8], [0.9, 0.9, 0.1]]
    )  # questions x layers
    chances = torch.stack([yes, 1 - yes], -1)[:, None].expand(-1, 2, -1, -1)
    found = summarise(
        torch.ones(4, 2, 3), chances, torch.tensor([True, True, True, False]), 3, [(1, 2), (3,)]
    )
    assert found["wrong"] == 2
    assert found["raw"]["accuracy"] == pytest.approx([50, 0, 50])
    assert found["raw"]["distortion_rate"] == pytest.approx([50, 0])
