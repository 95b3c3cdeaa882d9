"""One evaluation: every arm's answers to every suite, kept in a run folder and then compared."""

import datetime
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from valid_ext.errors import InputError
from valid_ext.evaluation.benchmarks.suite import Answer, Question, Replies, Suite
from valid_ext.evaluation.comparing.comparison import Comparison
from valid_ext.evaluation.runs import results
from valid_ext.evaluation.runs.cells import Cell
from valid_ext.evaluation.runs.folder import MARGINS, Run
from valid_ext.evaluation.runs.migration import migrate
from valid_ext.evaluation.runs.preflight import check_items
from valid_ext.evaluation.runs.processes import place
from valid_ext.evaluation.runs.progress import progress
from valid_ext.evaluation.runs.runner import SUFFIX, BenchmarkRunner
from valid_ext.evaluation.runs.sharing import SharedStart
from valid_ext.methods import MaskOnly, Method
from valid_ext.methods.mask import PLAIN
from valid_ext.methods.reference import check_exits
from valid_ext.methods.storage import describe


@dataclass(frozen=True)
class Arm:
    """A row of the table."""

    method: Method
    sample: bool = False
    yes_bias: bool = False  # plain decoding's first token, with a cross-validated push towards yes or no

    @property
    def random(self) -> bool:
        return self.sample or self.method.seeded(0) != self.method.seeded(1)


def arms_for(
    methods: Mapping[str, Method], runner: BenchmarkRunner, sample: bool, controls: bool
) -> dict[str, Arm]:
    """Plain decoding comes first. The controls show whether a gain needs the contrast."""
    first = {"plain": methods.get("plain", PLAIN)} if controls or "plain" in methods else {}
    arms = {name: Arm(method, sample) for name, method in {**first, **methods}.items()}
    if not controls:
        return arms
    valid = (
        method for name, method in methods.items() if name.partition("(")[0] == "valid" and "+" not in name
    )
    beta = next(valid, MaskOnly()).resolve(runner.pipeline.architecture).rule()["beta"]
    arms |= {
        "greedy" if sample else "sampling": Arm(PLAIN, not sample),
        "mask-sampling": Arm(MaskOnly(beta), True),  # The mask cannot move a maximum.
    }
    return arms | ({"yes-bias": Arm(PLAIN, yes_bias=True)} if runner.yes_no else {})


class _Job(NamedTuple):
    """One arm under one seed, with the keys of the questions that it has yet to answer."""

    name: str
    arm: Arm
    seed: int
    cell: Cell
    pending: set[str]

    def lacks(self, batch: Sequence[Question]) -> bool:
        return any(question.key in self.pending for question in batch)


class Experiment:
    def __init__(
        self,
        folder: Path,
        model: Mapping[str, Any],
        runner: BenchmarkRunner,
        suites: Sequence[Suite],
        arms: Mapping[str, Arm],
        seeds: Sequence[int],
    ) -> None:
        if len({suite.yes_no for suite in suites}) > 1:
            raise InputError("some files have only yes/no questions and some have open ones; run them apart")
        self.runner, self.suites = runner, suites
        self.arms = {
            name: replace(arm, method=arm.method.resolve(runner.pipeline.architecture))
            for name, arm in arms.items()
        }
        suffix = SUFFIX if runner.suffix is None and runner.yes_no else runner.suffix
        asking = {"suffix": suffix, "max_new_tokens": runner.new_tokens, **runner.protocol.record()}
        self.run = Run(folder, {**model, **asking}, suites, seeds)
        self._asked: set[str] = set()
        methods = {}
        for name, arm in self.arms.items():
            check_exits(arm.method.references(), runner.pipeline.architecture)
            if arm.yes_bias:
                runner.first_token.require("the yes-bias of --controls")
            for each in (MARGINS, name) if arm.yes_bias else (name,):
                methods[each] = {
                    "method": describe(arm.method),
                    "sample": arm.sample,
                    "yes_bias": arm.yes_bias,
                    "seeds": self.run.seeds if arm.random else self.run.seeds[:1],
                }
        migrate(self.run, runner.pipeline.model)  # first, as it needs the data from before any item is mended
        check_items(runner, suites)
        self.run.open(methods)

    def answer(self) -> bool:
        """Do this process's share, and wait for the others. True in the one that is to report.

        Rounding depends on a question's batch. So the batches are those of the whole suite, whatever is
        answered already and however many processes there are, and one that lacks an answer runs whole.
        """
        rank, ranks = place()
        if ranks > 1:  # a resumed run can leave one process far more to do
            dist.init_process_group("gloo", timeout=datetime.timedelta(days=7))
        for suite in self.suites:
            batches = self.runner.batches([suite.questions[i] for photo in suite.by_photo for i in photo])
            self._answer_batches(suite, batches[rank::ranks])
        if ranks > 1:
            dist.barrier()
            dist.destroy_process_group()
        return rank == 0

    def _answer_batches(self, suite: Suite, batches: Sequence[Sequence[Question]]) -> None:
        """Every arm answers a batch before the next is read, so that they can share their start."""
        jobs = [
            _Job(name, arm, seed, cell, cell.pending())
            for name, arm in self.arms.items()
            for seed, cell in self.run.cells(MARGINS if arm.yes_bias else name, suite).items()
        ]
        self._asked |= {job.name for job in jobs if job.pending}
        for batch in progress([b for b in batches if any(job.lacks(b) for job in jobs)], suite.name):
            due = [job for job in jobs if job.lacks(batch)]
            start = self.runner.shared_start([job.arm.method.seeded(job.seed) for job in due], batch)
            for job in due:
                answers = self._ask(job.arm, batch, job.seed, start)
                job.cell.append(answer for answer in answers if answer.question.key in job.pending)

    def _ask(self, arm: Arm, batch: Sequence[Question], seed: int, start: SharedStart) -> list[Answer]:
        """An answer's seconds count shared work in full, as if its arm had run alone."""
        began = time.perf_counter() + start.saved
        try:
            if arm.yes_bias:
                logits = start.streams(arm.method).logits()
                replies = Replies(list(map(repr, self.runner.margins(logits, logits) or ())))
            else:
                replies = self.runner.answers(arm.method, batch, seed, arm.sample, start)
        except InputError as error:
            raise InputError(f"in the batch from {batch[0].origin} to {batch[-1].origin}: {error}") from None
        seconds = (time.perf_counter() + start.saved - began) / len(batch)
        margins: Sequence[float | None] = replies.margins or [None] * len(batch)
        return [Answer(q, text, seconds, m) for q, text, m in zip(batch, replies.texts, margins, strict=True)]

    def report(self) -> list[Comparison]:
        conditions = {
            "versions": {name: version(name) for name in ("valid-ext", "torch", "transformers")},
            "device": str(self.runner.pipeline.model.device),
            "batch_size": self.runner.batch_size,
        }
        return results.report(self.run, self.arms, self._asked, conditions)
