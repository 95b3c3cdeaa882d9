"""Chooses among candidate settings on some photos, and scores the choice on the others."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from valid_ext.evaluation.benchmarks.suite import Replies, Suite

FOLDS = 5
BIASES = sorted(np.arange(-32, 33) / 8, key=abs)


class Selection(NamedTuple):
    best: int  # on all the photos
    held_out: Replies  # each question's answer under the candidate that did best without its photo


def select(suite: Suite, candidates: Sequence[Replies], safe: int | None = None) -> Selection:
    """Cross-validate by photo. The earlier candidate wins a tie.

    None wins that hallucinates more than the candidate at `safe`, in any group of the questions.
    """
    names = [question.image.encode(errors="replace") for question in suite.firsts]
    folds = np.argsort(np.argsort([hashlib.sha256(name).hexdigest() for name in names])) % FOLDS
    weights = np.array([folds != fold for fold in range(FOLDS + 1)], dtype=float)  # the last leaves none out
    distinct = {texts: suite.totals(texts)(weights) for texts in {tuple(each.texts) for each in candidates}}
    totals = [distinct[tuple(each.texts)] for each in candidates]
    merits = np.array([suite.merit(suite.metrics(each)) for each in totals])
    if safe is not None:
        harms = np.array([suite.hallucinations(each) for each in totals])  # [candidates, groups, folds]
        merits[(harms > harms[safe]).any(1)] = -np.inf
    winners = merits.argmax(0)
    chosen = [candidates[winners[folds[photo]]] for photo in suite.photo_of]
    margins = [each.margins[i] if each.margins else None for i, each in enumerate(chosen)]
    return Selection(int(winners[-1]), Replies.of([each.texts[i] for i, each in enumerate(chosen)], margins))


def biased(margins: Sequence[float], bias: float) -> Replies:
    """Plain decoding's first answers with `bias` added to yes's lead over no, in nats. It moves no rank."""
    return Replies(["Yes" if margin + bias > 0 else "No" for margin in margins], margins)


def select_bias(suite: Suite, margins: Sequence[float]) -> tuple[float, Replies]:
    best, held_out = select(suite, [biased(margins, bias) for bias in BIASES])
    return float(BIASES[best]), held_out
