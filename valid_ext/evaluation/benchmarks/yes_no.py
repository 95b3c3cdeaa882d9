"""Yes/no benchmarks: how a person reads an answer, and the counts behind accuracy and F1."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from valid_ext.evaluation.benchmarks.margins import auroc
from valid_ext.evaluation.benchmarks.suite import Answered, Numbers, Question, Scorer, Suite, Totals, percent
from valid_ext.reasoning import final_answer

_FIRST_SENTENCE = re.compile(r"[^\W_][^.!?]*")
_WORD = re.compile(r"[^\W_]+(?:'[^\W_]+)?")

# Tried in order on the first sentence's words; the first that matches decides.
_MEANINGS = [
    (re.compile(pattern), meaning)
    for pattern, meaning in [
        (r"^(yes (or |and )?no|no (or |and )?yes)$|\b(yes or no|no idea)\b", None),
        (r"^(yes|yeah|yep)\b", True),
        (r"^(no|nope)\b", False),
        (r"\b(maybe|perhaps|possibly|unclear|unsure|uncertain|whether)\b", None),
        (r"(not|n't) (be )?(sure|certain|clear|know|tell|say|answer|determined?)\b", None),
        (r"\b(unable|impossible|hard|difficult|not possible) to\b", None),
        (r"\byes\b", True),
        (r"\b(no|not|cannot|none|never|neither)\b|n't\b", False),
        (r"\b(there (is|are)|there's|i (can )?see)\b|^(it is|it does|they are)$", True),
    ]
]


@lru_cache(maxsize=4096)
def meaning(answer: str) -> bool | None:
    """What a person takes an answer to say: yes, no, or None where it plainly says neither."""
    sentence = _FIRST_SENTENCE.search(
        (final_answer(answer) or "").lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    )
    words = " ".join(_WORD.findall(sentence[0])) if sentence else ""
    return next((meant for pattern, meant in _MEANINGS if pattern.search(words)), None)


@dataclass(frozen=True)
class YesNoSuite(Suite):
    """With `lenient`, answers are scored by their `meaning` and not by the official rule."""

    lenient: bool = False

    yes_no = True

    @staticmethod
    @abstractmethod
    def official(answer: str) -> bool | None:
        """The official scorer's reading. None is wrong under either label."""

    def read(self, answer: str) -> bool | None:
        if self.lenient:
            return meaning(answer)
        return None if (final := final_answer(answer)) is None else self.official(final)

    def gist(self, answer: str) -> object:
        return self.read(answer)

    @property
    def headline(self) -> tuple[str, ...]:
        return ("accuracy", "f1", "false_yeses", "misses", "auroc")

    @property
    def notes(self) -> list[str]:
        return ["Answers are read as a person would, not by the official rule."] if self.lenient else []

    def count(self, answered: Answered) -> Counter[str]:
        counts: Counter[str] = Counter()
        for question, answer in answered:
            said, meant = self.read(answer), meaning(answer)
            counts["unreadable"] += meant is None
            counts["misread"] += meant is not None and meant != said
            for scope in {"", question.group}:
                counts[f"{scope}/asked"] += 1
                counts[f"{scope}/is {question.label}"] += 1
                counts[f"{scope}/said {said}"] += 1
                counts[f"{scope}/right {said}"] += said == question.label
        return counts

    def metrics(self, totals: Totals) -> dict[str, Numbers]:
        return {
            "false_yeses": _false_yeses(totals, ""),
            "misses": totals["/is True"] - totals["/right True"],
            "yes_ratio": percent(totals["/said True"], totals["/asked"]),
            "unreadable": totals["unreadable"],
            "misread": totals["misread"],
            "questions": totals["/asked"],
        }

    def scorer(self, answers: Sequence[str], margins: Sequence[float] | None = None) -> Scorer:
        counted, labels = super().scorer(answers), [bool(question.label) for question in self.questions]
        if margins is None or len(set(labels)) < 2:
            return counted
        ranked = auroc(margins, labels, self.photo_of)
        return lambda weights: {**counted(weights), "auroc": ranked(weights)}

    def hallucinations(self, totals: Totals) -> list[Numbers]:
        return [_false_yeses(totals, group) for group in sorted({q.group for q in self.questions})]

    def flips(self, question: Question, before: str, after: str) -> dict[str, bool]:
        old, new = self.read(before), self.read(after)
        return {
            "fixed": old != new and new == question.label,
            "broken": old != new and old == question.label,
            "to_yes": old != new and new is True,
            "to_no": old != new and new is False,
        }


def _false_yeses(totals: Totals, group: str) -> Numbers:
    return totals[f"{group}/said True"] - totals[f"{group}/right True"]


def classification(totals: Totals, *groups: str, positive: bool = True) -> dict[str, Numbers]:
    """Accuracy, precision, recall and F1 over some groups of questions, or over all if none is named."""

    def total(name: str) -> Numbers:
        return sum(totals[f"{group}/{name}"] for group in groups or [""])

    hits, claimed, present = (total(f"{kind} {positive}") for kind in ("right", "said", "is"))
    return {
        "accuracy": percent(total("right True") + total("right False"), total("asked")),
        "precision": percent(hits, claimed),
        "recall": percent(hits, present),
        "f1": percent(2 * hits, claimed + present),
    }
