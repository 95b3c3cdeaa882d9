"""One suite's comparison, with what a reader must know about it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, Self

from valid_ext.errors import InputError
from valid_ext.evaluation.answers.replies import Answers
from valid_ext.evaluation.benchmarks.chair import Chair
from valid_ext.evaluation.benchmarks.suite import Answer, Replies, Suite
from valid_ext.evaluation.comparing.compare import Row, Seeds, compare
from valid_ext.evaluation.comparing.tables import Table, comparison_notes, comparison_tables

_LONGEST_NAME = 22


def baseline_among(methods: Mapping[str, object]) -> str:
    return "plain" if "plain" in methods else next(iter(methods))


@dataclass(frozen=True)
class Comparison:
    """`rows` has a dictionary for each method: its `scores`, `flips` and `differences`."""

    title: str
    rows: list[Row]
    notes: list[str]
    suite: Suite | None = field(default=None, repr=False)
    answers: Mapping[str, Seeds] = field(default_factory=dict, repr=False)
    metrics: Sequence[str] = ()  # those that the tables show, if not all

    @classmethod
    def of(
        cls,
        suite: Suite,
        answers: Mapping[str, Seeds],
        baseline: str | Mapping[str, str],
        notes: Iterable[str] = (),
    ) -> Self:
        rows = compare(suite, answers, baseline)
        warnings = [
            f"{method}: {warning}"
            for method, seeds in answers.items()
            for warning in suite.warnings([text for replies in seeds for text in replies.texts])
        ]
        title = f"{suite.name}: {len(suite.questions)} questions about {len(suite.by_photo)} photos"
        return cls(title, rows, [*suite.notes, *notes, *comparison_notes(rows), *warnings], suite, answers)

    @classmethod
    def of_run(
        cls,
        suite: Suite,
        answers: Mapping[str, Sequence[Sequence[Answer]]],
        baseline: str | Mapping[str, str],
        notes: Iterable[str],
    ) -> Self:
        """From each method's stored answers for each seed. The rows gain `seconds` per question."""
        replies = {
            name: [Replies.of([a.text for a in seed], [a.margin for a in seed]) for seed in seeds]
            for name, seeds in answers.items()
        }
        found = cls.of(suite, replies, baseline, notes)
        for row in found.rows:
            row["seconds"] = fmean(answer.seconds for seed in answers[row["method"]] for answer in seed)
        return found

    @classmethod
    def of_files(cls, read: Mapping[str, Answers]) -> Self:
        """On the questions that all of them answer. The first is the baseline."""
        keys = set.intersection(*({q.key for q in suite.questions} for suite, *_ in read.values()))
        baseline, (first, *_) = next(iter(read.items()))
        shared, answers = first.subset(q for q in first.questions if q.key in keys), {}
        notes: list[str] = []
        for name, (suite, (texts, margins), left_out, _) in read.items():
            notes += (f"{name}: {note}" for note in left_out)
            place = {question.key: i for i, question in enumerate(suite.questions)}
            kept = [place[question.key] for question in shared.questions]
            answers[name] = [Replies([texts[i] for i in kept], margins and [margins[i] for i in kept])]
            if len(kept) < len(texts):
                notes.append(
                    f"{name}: {len(texts) - len(kept)} answers are left out, as another file lacks them."
                )
        return cls.of(shared, answers, baseline, notes)

    def mentions(self, method: str) -> list[dict[str, Any]]:
        """For CHAIR: each of a method's captions, with its photo's objects and every mention of one."""
        if not isinstance(self.suite, Chair):
            raise InputError("only a comparison on CHAIR that holds its captions has mentions")
        seeds = (zip(self.suite.questions, replies.texts, strict=True) for replies in self.answers[method])
        return [self.suite.mentions(*pair) for pairs in seeds for pair in pairs]

    def abbreviated(self) -> Self:
        """For a narrow page: each long name is a short one in the tables, and a note spells it out."""
        long = [row["method"] for row in self.rows if len(row["method"]) > _LONGEST_NAME]
        short = {
            name: f"{name.partition('(')[0][-_LONGEST_NAME + 4 :]} #{number}"
            for number, name in enumerate(long, 1)
        }
        rows = [
            row | {key: short.get(row[key], row[key]) for key in ("method", "baseline")} for row in self.rows
        ]
        return replace(self, rows=rows, notes=[*(f"{short[name]} is {name}." for name in long), *self.notes])

    def tables(self) -> list[Table]:
        return comparison_tables(self.title, self.rows, self.metrics)
