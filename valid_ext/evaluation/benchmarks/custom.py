"""The user's own data: a table of photos and questions, or a folder of photos to caption."""

import hashlib
import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from valid_ext.errors import InputError
from valid_ext.evaluation.benchmarks.chair import PROMPT
from valid_ext.evaluation.benchmarks.pope import Pope
from valid_ext.evaluation.benchmarks.suite import Answered, Numbers, Question, Suite, Totals, percent
from valid_ext.evaluation.benchmarks.wording import wording_counts, wording_metrics
from valid_ext.evaluation.benchmarks.yes_no import meaning
from valid_ext.evaluation.readers import fields
from valid_ext.evaluation.readers.layouts import column_name
from valid_ext.evaluation.readers.records import Record, as_label, each, read_records
from valid_ext.photos import photos_in
from valid_ext.reasoning import final_answer

_NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_SAME = {"a": "", "an": "", "the": ""} | {word: str(number) for number, word in enumerate(_NUMBERS)}
# Chinese and Japanese are written without spaces, so each character counts as a word.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|\d+(?:[.,:]\d+)+|[^\W_\u3040-\u30ff\u3400-\u9fff]+")


def _plain(text: str) -> str:
    """Its words without case, punctuation or articles, and with digits for small numbers."""
    words = _WORD.findall(text.casefold())
    return " ".join([same for word in words if (same := _SAME.get(word, word))] or words) or text.strip()


class OpenQuestions(Suite):
    """A question's label is the set of its right answers, which is empty if none was given."""

    @cached_property
    def labelled(self) -> int:
        return sum(bool(question.label) for question in self.questions)

    @property
    def headline(self) -> tuple[str, ...]:
        return ("accuracy", "exact", "length", "repetition")

    @property
    def notes(self) -> list[str]:
        rule = "A reply is right if it contains that answer, and exact if it says nothing else."
        return [f"{self.labelled} questions have an answer. {rule}"] if self.labelled else []

    def judge(self, question: Question, reply: str) -> tuple[bool, bool]:
        """Whether the reply is right, and whether it is exact."""
        assert isinstance(question.label, frozenset)
        said = _plain(text := final_answer(reply) or "")

        def holds(truth: str) -> bool:
            if (label := as_label(truth)) is not None and meaning(reply) is not None:
                return meaning(reply) == label
            if truth.upper() == "A":  # a choice's letter, which the article is not
                return bool(re.search(r"^\W*[Aa]\W*$|\bA(?! \w)\b", text))
            return f" {_plain(truth)} " in f" {said} "

        return any(map(holds, question.label)), said in map(_plain, question.label)

    def count(self, answered: Answered) -> Counter[str]:
        counts: Counter[str] = Counter()
        for question, reply in answered:
            right, exact = self.judge(question, reply)
            counts.update(wording_counts(final_answer(reply) or ""))
            counts.update(labelled=int(bool(question.label)), right=int(right), exact=int(exact))
        return counts

    def metrics(self, totals: Totals) -> dict[str, Numbers]:
        judged = {"accuracy": "right", "exact": "exact"} if self.labelled else {}
        scores = {name: percent(totals[count], totals["labelled"]) for name, count in judged.items()}
        return scores | wording_metrics(totals) | {"questions": totals["texts"]}

    def flips(self, question: Question, before: str, after: str) -> dict[str, bool]:
        old, new = (self.judge(question, reply)[0] for reply in (before, after))
        return {"changed": before != after} | (
            {"fixed": new > old, "broken": old > new} if self.labelled else {}
        )


class Captions(OpenQuestions):
    result_names = ("captions.jsonl",)

    def result_files(self, answers: Sequence[str]) -> dict[str, str]:
        pairs = zip(self.questions, answers, strict=True)
        lines = ({"image": question.image, "caption": final_answer(reply) or ""} for question, reply in pairs)
        return {self.result_names[0]: "".join(json.dumps(line) + "\n" for line in lines)}


def load_folder(images: Path, prompt: str = PROMPT) -> list[Suite]:
    """One question about each photo in a folder, or in the folders within it."""
    if not prompt.strip():
        raise InputError("the prompt is empty")
    names = {path.relative_to(images).as_posix(): path for path in photos_in(images)}
    if not names:
        raise InputError(f"{images} holds no photos")
    questions = [Question(name, name, prompt, frozenset(), "", name, path) for name, path in names.items()]
    return [Captions("photos", questions)]


def load(
    questions: Path | str,
    images: Path | None = None,
    photo_field: str | None = None,
    question_field: str | None = None,
    label_field: str | None = None,
) -> list[Suite]:
    """A yes/no suite if every answer is yes or no. Photos are found from `images`, or from the file."""
    source = Path(questions)
    records = read_records(source)
    photo = _field(source, records, "photo", photo_field, fields.PHOTO)
    text = _field(source, records, "question", question_field, (*fields.PROMPT, "text"))
    truth = _field(source, records, "label", label_field, ("answer", "answers", *fields.TRUTH))
    numbered = all(record.fields.get("question_id") not in (None, "") for record in records)
    seen: Counter[str] = Counter()

    def parse(record: Record) -> Question:
        image, asked = record.text(photo).strip().replace("\\", "/"), record.text(text).strip()
        # From the content, so that a row put in or moved changes no other row's id.
        digest = hashlib.sha256(json.dumps([image, asked]).encode()).hexdigest()[:12]
        seen[digest] += 1
        id_ = record.id("question_id") if numbered else f"q{digest}-{seen[digest]}".removesuffix("-1")
        truths = _truths(record, record.fields.get(truth))
        return Question(id_, image, asked, truths, "", record.origin, Path(images or source.parent, image))

    parsed = each(records, parse)
    labels = [set(map(as_label, q.label)) for q in parsed if isinstance(q.label, frozenset)]
    if all(label in ({True}, {False}) for label in labels):
        pairs = zip(parsed, labels, strict=True)
        return [Pope(source.stem, [replace(q, label=label == {True}) for q, label in pairs], lenient=True)]
    return [OpenQuestions(source.stem, parsed)]


def _field(path: Path, records: Sequence[Record], what: str, chosen: str | None, names: Sequence[str]) -> str:
    """The one field that holds `what`. Only the label may be absent."""
    present = list(dict.fromkeys(name for record in records for name in record.fields))
    wanted = (chosen, column_name(chosen)) if chosen else names
    found = [name for name in present if name in wanted or (not chosen and column_name(name) in wanted)]
    if len(found) > 1:
        both = " and ".join(f"`{name}`" for name in found)
        raise InputError(f"{path}: {both} could each hold the {what}; choose one with --{what}-field")
    if not found and (chosen or what != "label"):
        raise InputError(
            f"{path} has no `{chosen or what}` among {present!r:.200}; name it with --{what}-field"
        )
    return found[0] if found else ""


def _truths(record: Record, value: Any) -> frozenset[str]:
    values = value if isinstance(value, list) else [value]
    if any(isinstance(each, dict | list) for each in values):
        raise record.error(f"an answer must be text, a number or a list of those, found {value!r:.60}")
    # pandas saves a column with gaps as floats, and the gaps as NaN.
    given = (
        each for each in values if each is not None and not (isinstance(each, float) and math.isnan(each))
    )
    return frozenset(re.sub(r"^(\d+)\.0$", r"\1", str(each).strip()) for each in given) - {""}
