"""AMBER's yes/no part: existence, attributes and relations."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from valid_ext.errors import InputError
from valid_ext.evaluation.benchmarks.suite import Numbers, Question, Suite, Totals
from valid_ext.evaluation.benchmarks.yes_no import YesNoSuite, classification, meaning
from valid_ext.evaluation.readers.records import Record, by_id, each, read_records

_CAPTION = "generative"
_GROUPS = {
    "discriminative-hallucination": "existence",
    "discriminative-attribute-state": "state",
    "discriminative-attribute-number": "number",
    "discriminative-attribute-action": "action",
    "discriminative-relation": "relation",
    "relation": "relation",
}
_REPORTED = {
    "existence": ("existence",),
    "attribute": ("state", "number", "action"),
    "state": ("state",),
    "number": ("number",),
    "action": ("action",),
    "relation": ("relation",),
}


@dataclass(frozen=True)
class Amber(YesNoSuite):
    positive: str = "no"
    caption_ids: frozenset[str] = frozenset()

    result_names = ("responses.json",)

    @staticmethod
    def official(answer: str) -> bool | None:
        return {"Yes": True, "No": False}.get(answer)

    @cached_property
    def types(self) -> list[str]:
        """The reported types that have questions here."""
        present = {question.group for question in self.questions}
        return [name for name, groups in _REPORTED.items() if present.intersection(groups)]

    @property
    def notes(self) -> list[str]:
        return [*super().notes, f'The positive class is "{self.positive}".']

    def ignores(self, key: str) -> bool:
        return key in self.caption_ids

    def hand_in(self, reply: str) -> str:
        return {True: "Yes", False: "No", None: reply}[meaning(reply)]

    def result_files(self, answers: Sequence[str]) -> dict[str, str]:
        pairs = zip(self.questions, answers, strict=True)
        responses = [{"id": question.id, "response": self.hand_in(answer)} for question, answer in pairs]
        return {self.result_names[0]: json.dumps(responses, indent=1) + "\n"}

    def metrics(self, totals: Totals) -> dict[str, Numbers]:
        positive = self.positive == "yes"
        by_type = {
            f"{name}/{metric}": value
            for name in self.types
            for metric, value in classification(totals, *_REPORTED[name], positive=positive).items()
        }
        return classification(totals, positive=positive) | super().metrics(totals) | by_type


def load(
    questions: Path | str,
    annotations: Path | None = None,
    images: Path | None = None,
    positive: str = "no",
    *,
    lenient: bool = False,
) -> list[Suite]:
    """Official queries with their annotations, or one file whose records hold `label` and `type` too."""
    if positive not in ("yes", "no"):
        raise InputError(f"the positive class must be yes or no, not {positive!r}")
    source = Path(questions)
    records = read_records(source)
    if annotations is None and not any(record.has("label", "truth") for record in records):
        raise InputError(f"{source} holds no labels, so AMBER's annotations file is needed too")
    labelled = records if annotations is None else read_records(Path(annotations))
    truths = by_id(labelled, lambda record: record.id(*Amber.id_fields))
    caption_ids = frozenset(key for key, truth in truths.items() if truth.fields.get("type") == _CAPTION)

    def parse(record: Record) -> Question | None:
        id_ = record.id(*Amber.id_fields)
        if str(id_) in caption_ids:
            return None
        if (truth := truths.get(str(id_))) is None:
            raise record.error(f"id {id_} is not in {annotations}")
        if (group := _GROUPS.get(truth.text("type").strip().lower())) is None:
            raise truth.error(f"`type` must be one of {', '.join(_GROUPS)}, found {truth.text('type')!r}")
        image, text = record.text("image").strip(), record.text("query", "text")
        photo = Path(images, image) if images else None
        return Question(id_, image, text, truth.label("truth", "label"), group, record.origin, photo)

    parsed = [question for question in each(records, parse) if question is not None]
    if not parsed:
        raise InputError(f"{source} holds only AMBER's caption queries; give a file of its yes/no queries")
    return [Amber(source.stem, parsed, lenient, positive, caption_ids)]
