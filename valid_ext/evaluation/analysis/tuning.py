"""The search of `valid tune`: buckets of adjacent layers, and the rule's settings."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from valid_ext.evaluation.benchmarks.suite import Question, Replies, Suite
from valid_ext.evaluation.comparing.comparison import Comparison
from valid_ext.evaluation.comparing.selection import select, select_bias
from valid_ext.evaluation.runs.progress import progress
from valid_ext.evaluation.runs.runner import BenchmarkRunner
from valid_ext.methods import Method, Tap, VaLiD
from valid_ext.methods.mask import PLAIN
from valid_ext.methods.storage import FORMAT, describe
from valid_ext.vision.architecture import Architecture

BETAS = (0.2, 0.1, 0.5)


@dataclass(frozen=True)
class Taps(Method):
    """Streams for any taps at once, to be looked at rather than decoded."""

    taps: tuple[Tap, ...]

    def references(self) -> tuple[Tap, ...]:
        return self.taps


def buckets(architecture: Architecture, count: int) -> list[tuple[int, ...]]:
    """Layers 1 to the last, in `count` runs of nearly equal length."""
    return [
        tuple(run.tolist())
        for run in torch.arange(1, architecture.vision_depth + 1).tensor_split(
            min(count, architecture.vision_depth)
        )
    ]


def paper(architecture: Architecture) -> VaLiD:
    return replace(VaLiD(paper=True).resolve(architecture), paper=False)  # spelt out, as every candidate is


def candidates(architecture: Architecture, bucket_count: int, full: bool) -> list[VaLiD]:
    """The defaults first, so that they win ties. Without `full`, only the layers and their alignment vary."""
    default = VaLiD().resolve(architecture)
    found = [default, paper(architecture)]
    middle = tuple(sorted({max(1, architecture.vision_depth * sixths // 6) for sixths in (2, 3, 4)}))
    for layers in dict.fromkeys(
        [tuple(default.layers or ()), middle, *buckets(architecture, bucket_count)[::-1]]
    ):
        # Aligned layers have an effect only in logit space.
        found += [replace(default, layers=layers), VaLiD(layers, 5, 1.5, 0.1, "logit", align=True)]
        if not full:
            continue
        ks = sorted({1, (len(layers) + 1) // 2, len(layers)}, reverse=True)
        grid = itertools.product((True, False), ("logit", "prob"), ks, (1.0, 0.5, 2.0), BETAS)
        found += [VaLiD(layers, k, alpha, beta, space, align=align) for align, space, k, alpha, beta in grid]
    return list(dict.fromkeys(found))


def first_answers(
    runner: BenchmarkRunner, methods: Sequence[VaLiD], batches: Iterable[Sequence[Question]]
) -> tuple[list[Replies], Replies]:
    """Each method's greedy first token and margin for each question, and then plain decoding's.

    Every tap runs once, and only on questions that are contested. A batch's logits are searched and dropped.
    """
    taps = tuple(dict.fromkeys(tap for method in methods for tap in method.references()))
    beta = min(method.rule()["beta"] for method in methods)
    text: Callable[[int], str] = functools.cache(
        lambda token: runner.pipeline.processor.tokenizer.decode(token).strip()
    )
    texts: list[list[str]] = [[] for _ in range(len(methods) + 1)]
    margins: list[list[float]] = [[] for _ in texts]
    for batch in batches:
        streams = runner.streams(Taps(taps), batch)
        logits = streams.logits()
        layer_logits = streams.glance(torch.ops.valid.contested(logits, beta))
        stack = functools.cache(lambda own, kept=layer_logits: kept[:, [taps.index(tap) for tap in own]])
        results = (method.contrast(logits, stack(method.references()), 0) for method in methods)
        for i, result in enumerate(itertools.chain(results, [logits])):
            texts[i] += map(text, result.argmax(-1).tolist())
            margins[i] += runner.margins(logits, result) or ()
    *answers, plain = map(Replies, texts, margins)
    return answers, plain


def whole_answers(
    runner: BenchmarkRunner, methods: Sequence[Method], batches: Iterable[Sequence[Question]]
) -> list[Replies]:
    """Each method's greedy answer to each question."""
    texts: list[list[str]] = [[] for _ in methods]
    for batch in batches:
        start = runner.shared_start(methods, batch)
        for own, method in zip(texts, methods, strict=True):
            own += runner.answers(method, batch, start=start).texts
    return list(map(Replies, texts))


class Tuned(NamedTuple):
    method: Method  # the best on all the photos, or plain decoding if no candidate is as good and as safe
    tried: int
    comparison: Comparison  # its last row is the search's, cross-validated
    beats_greedy: bool

    def record(self, model: dict[str, Any], suites: Sequence[Suite]) -> dict[str, Any]:
        """What the settings file holds."""
        data: dict[str, str] = {}
        for number, suite in enumerate(suites, 1):
            data[f"{suite.name} ({number})" if suite.name in data else suite.name] = suite.digest()
        found = {"method": describe(self.method), "beats_greedy": self.beats_greedy, "model": model}
        return {**FORMAT, **found, "held_out": self.comparison.rows, "data": data}


def tune(runner: BenchmarkRunner, suite: Suite, bucket_count: int) -> Tuned:
    """Never chooses a candidate with more false yeses or invented objects than plain decoding has."""
    architecture, batches = runner.pipeline.architecture, runner.batches(suite.questions)
    methods, controls = candidates(architecture, bucket_count, full=suite.yes_no), {}
    if suite.yes_no:
        answers, plain = first_answers(runner, methods, progress(batches, "every layer"))
        controls["yes-bias"] = select_bias(suite, plain.margins or ())[1]
    else:
        plain, *answers = whole_answers(runner, [PLAIN, *methods], progress(batches, "every setting"))
    best, held_out = select(suite, [*answers, plain], safe=len(answers))
    table = {"greedy": plain, **controls, "paper": answers[methods.index(paper(architecture))]}
    table |= {"default": answers[0], "tuned": held_out}
    comparison = Comparison.of(suite, {name: [replies] for name, replies in table.items()}, "greedy")
    return Tuned([*methods, PLAIN][best], len(methods), comparison, _beats_greedy(comparison.rows[-1]))


def _beats_greedy(row: dict[str, Any]) -> bool:
    """Captions that say less must beat greedy ones cut to their recall."""
    found = row.get("cut_short", row)["differences"]
    if "invented" in found:
        return bool(found["invented"]["interval"][1] < 0)
    return bool(found["accuracy"]["interval"][0] > 0 and found["false_yeses"]["value"] <= 0)
