"""One suite's comparison, with what a reader must know about it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

from valid_ext.evaluation.benchmark import Replies, Suite
from valid_ext.evaluation.compare import Row, Seeds, compare
from valid_ext.evaluation.tables import Table, comparison_notes, comparison_tables


@dataclass(frozen=True)
class Comparison:
    """`rows` has a dictionary for each method: its `scores`, `flips` and `differences`."""

    title: str
    rows: list[Row]
    notes: list[str]
    suite: Suite | None = field(default=None, repr=False)
    answers: Mapping[str, Seeds] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, suite: Suite, answers: Mapping[str, Seeds], baseline: str, notes: Iterable[str] = ()) -> Self:
        rows = compare(suite, answers, baseline)
        warnings = [
            f"{method}: {warning}"
            for method, seeds in answers.items()
            for warning in suite.warnings([text for replies in seeds for text in replies.texts])
        ]
        title = f"{suite.name}: {len(suite.questions)} questions about {len(suite.by_photo)} photos"
        return cls(title, rows, [*suite.notes, *notes, *comparison_notes(rows), *warnings], suite, answers)

    @classmethod
    def of_files(cls, read: Mapping[str, tuple[Suite, Replies]]) -> Self:
        """On the questions that all of them answer. The first is the baseline."""
        keys = set.intersection(*({q.key for q in suite.questions} for suite, _ in read.values()))
        baseline, (first, _) = next(iter(read.items()))
        shared, answers, notes = first.subset(q for q in first.questions if q.key in keys), {}, []
        for name, (suite, (texts, margins)) in read.items():
            place = {question.key: i for i, question in enumerate(suite.questions)}
            kept = [place[question.key] for question in shared.questions]
            answers[name] = [Replies([texts[i] for i in kept], margins and [margins[i] for i in kept])]
            if len(kept) < len(texts):
                notes.append(
                    f"{name}: {len(texts) - len(kept)} answers are left out, as another file lacks them."
                )
        return cls.of(shared, answers, baseline, notes)

    def tables(self) -> list[Table]:
        return comparison_tables(self.title, self.rows)
