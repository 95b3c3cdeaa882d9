"""Methods against a baseline on the same questions: scores, flips and paired intervals."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from statistics import fmean
from typing import Any

import numpy as np

from valid_ext.evaluation.benchmarks.suite import Numbers, Replies, Scorer, Suite
from valid_ext.evaluation.readers.records import Item

RESAMPLES = 9999
_WEIGHTS_PER_BATCH = 1 << 21  # resamples x questions held at once

Seeds = Sequence[Replies]  # for each seed
Row = dict[str, Any]


def compare(suite: Suite, answers: Mapping[str, Seeds], baseline: str | Mapping[str, str]) -> list[Row]:
    """A JSON-able row for each method. Scores and flips are means over seeds.

    `baseline` is the method that all are set against, or gives one for each.

    `differences[metric]` has the `value` of method minus baseline and its 95% `interval`, which is None
    for a single photo. The baseline's own `flips` and `differences` are empty. Captions of a lower recall
    than the baseline's also have `cut_short`: the `scores` of the baseline's, cut after so many `words` as
    give that recall, and the method's `differences` from those.
    """
    scorers = {method: _mean_scorer(suite, seeds) for method, seeds in answers.items()}
    rows: list[Row] = []
    pairs: list[tuple[Row, Scorer, Scorer]] = []  # where each set of differences goes, and its two sides
    for method, seeds in answers.items():
        against = baseline if isinstance(baseline, str) else baseline[method]
        row: Row = {"method": method, "baseline": against, "seeds": len(seeds)}
        row |= {"scores": suite.whole(scorers[method]), "flips": {}, "differences": {}}
        rows.append(row)
        if method == against:
            continue
        row["flips"] = _flips(suite, answers[against], seeds)
        pairs.append((row, scorers[against], scorers[method]))
        if found := suite.cut_short(answers[against], row["scores"]):
            control = _mean_scorer(suite, found[1])
            row["cut_short"] = {"words": found[0], "scores": suite.whole(control)}
            pairs.append((row["cut_short"], control, scorers[method]))
    resampled = _resample(suite, {scorer for _, *sides in pairs for scorer in sides})
    for holder, before, after in pairs:
        old, new = suite.whole(before), suite.whole(after)
        holder["differences"] = {
            name: {
                "value": new[name] - old[name],
                "interval": _interval(resampled[after][name] - resampled[before][name])
                if resampled
                else None,
            }
            for name in suite.headline
            if name in old and name in new
        }
    return rows


def paired(before: Sequence[Item], after: Sequence[Item]) -> Iterable[tuple[Item, Item]]:
    """A greedy baseline has one list of answers, which meets each seed of a sampled method."""
    return zip(before, after, strict=True) if len(before) == len(after) else product(before, after)


def _mean_scorer(suite: Suite, seeds: Seeds) -> Scorer:
    scorers = [suite.scorer(*replies) for replies in seeds]

    def mean(weights: np.ndarray) -> dict[str, Numbers]:
        each = [scorer(weights) for scorer in scorers]
        shared = [name for name in each[0] if all(name in scores for scores in each)]
        return {name: np.mean([scores[name] for scores in each], axis=0) for name in shared}

    return mean


def _flips(suite: Suite, before: Seeds, after: Seeds) -> dict[str, float]:
    totals = []
    for old, new in paired(before, after):
        total: Counter[str] = Counter()
        for change in zip(suite.questions, old.texts, new.texts, strict=True):
            total.update(suite.flips(*change))
        totals.append(total)
    return {name: fmean(total[name] for total in totals) for name in totals[0]}


def _interval(differences: np.ndarray) -> list[float]:
    return np.percentile(differences, [2.5, 97.5]).tolist()


def _resample(suite: Suite, scorers: set[Scorer]) -> dict[Scorer, dict[str, np.ndarray]]:
    """The headline metrics on the same resamples of the photos, as answers about one are not independent."""
    photos = len(suite.by_photo)
    strata = defaultdict(list)
    for photo, question in enumerate(suite.firsts):
        strata[suite.stratum(question)].append(photo)
    if not scorers or len(strata) == photos:  # A stratum's only photo is in every resample.
        return {}
    random, size = np.random.default_rng(0), max(1, _WEIGHTS_PER_BATCH // len(suite.questions))
    found: dict[Scorer, dict[str, list[np.ndarray]]] = {scorer: defaultdict(list) for scorer in scorers}
    for done in range(0, RESAMPLES, size):
        count = min(size, RESAMPLES - done)
        drawn = np.hstack([random.choice(members, (count, len(members))) for members in strata.values()])
        weights = np.apply_along_axis(np.bincount, 1, drawn, minlength=photos).astype(float)
        for scorer, parts in found.items():
            for name, values in scorer(weights).items():
                parts[name] += [values] if name in suite.headline else []
    return {
        scorer: {name: np.concatenate(values) for name, values in parts.items() if values}
        for scorer, parts in found.items()
    }
