import itertools

import numpy as np
import pytest
import torch

from tests.models import processors
from valid_ext import VCD, MaskOnly, VaLiD
from valid_ext.evaluation.benchmarks.margins import auroc, method_margins
from valid_ext.evaluation.benchmarks.suite import Question, Replies
from valid_ext.evaluation.comparing.compare import compare
from valid_ext.evaluation.runs.runner import BenchmarkRunner

RANDOM = np.random.default_rng(0)
LABELS = RANDOM.random(60) < 0.5
MARGINS = RANDOM.normal(2.0 * LABELS - 1, 3)


def test_auroc_is_the_share_of_pairs_in_order_under_any_weights():
    margins, photos, weights = MARGINS.round(), np.arange(60) // 3, RANDOM.integers(3, size=(4, 20))
    for found, counts in zip(auroc(margins, LABELS, photos)(weights), weights, strict=True):
        kept = np.repeat(np.arange(60), counts[photos])
        pairs = itertools.product(margins[kept][LABELS[kept]], margins[kept][~LABELS[kept]])
        assert found == pytest.approx(100 * np.mean([(a > b) + (a == b) / 2 for a, b in pairs]))


@pytest.mark.parametrize("push", [0, 2.1, -5])
def test_neither_the_cut_nor_a_push_towards_yes_moves_auroc(make_suite, push):
    model = np.stack([MARGINS, 0 * MARGINS], 1)
    method = np.where(model < model.max(1, keepdims=True) - 1.6, -np.inf, model + np.array([push, 0]))
    assert 10 < np.isinf(method).sum() < 50
    suite, texts = make_suite(LABELS), ["Yes"] * 60
    answers = {
        "plain": [Replies(texts, list(MARGINS))],
        "pushed": [Replies(texts, method_margins(model, method))],
    }
    plain, pushed = compare(suite, answers, "plain")
    assert 60 < plain["scores"]["auroc"] < 90
    assert pushed["differences"]["auroc"] == {"value": 0, "interval": [0, 0]}


def test_no_auroc_without_margins_or_without_both_labels(make_suite):
    assert "auroc" not in make_suite([1, 0]).score(["Yes", "No"])
    assert "auroc" not in make_suite([1, 1]).score(["Yes", "No"], [1, -1])


@pytest.mark.parametrize("method", [MaskOnly(0.0), VaLiD(beta=0.0, space="logit"), VCD(beta=0.0), VaLiD()])
def test_the_margin_is_the_methods_own_and_costs_no_forward(method, tmp_path):
    pipeline, forwards = processors.pipeline("llava"), []
    processors.photo(0).save(tmp_path / "a.png")
    asked = [
        Question(i, "a", text, True, photo=tmp_path / "a.png") for i, text in enumerate(["dog", "a cat"])
    ]
    runner = BenchmarkRunner(pipeline, yes_no=True, max_new_tokens=2)
    with pipeline.model.get_output_embeddings().register_forward_hook(lambda *_: forwards.append(1)):
        margins = runner.answers(method, asked).margins
        with_margins = len(forwards)
        pipeline.answers(runner.streams(method, asked), max_new_tokens=2)
    assert len(forwards) == 2 * with_margins > 0
    if method.beta == 0:
        streams = runner.streams(method, asked)
        yes, no = runner.yes_and_no(streams.method.contrast(*streams.step(), 0)).unbind(-1)
        torch.testing.assert_close(torch.tensor(margins), yes - no)
