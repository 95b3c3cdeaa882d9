"""Reading a file of answers to a suite's questions, and finding the model's reply in each record."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from valid_ext.errors import InputError
from valid_ext.evaluation.answers.matching import match
from valid_ext.evaluation.answers.pairing import Evidence, Pairs
from valid_ext.evaluation.benchmarks.suite import Question, Replies, Suite
from valid_ext.evaluation.benchmarks.yes_no import meaning
from valid_ext.evaluation.readers import fields
from valid_ext.evaluation.readers.layouts import column_name
from valid_ext.evaluation.readers.records import Record, each, read_records

_CHOOSE = "name the field that holds the model's reply with --answer-field"
_MODELS_TURN = re.compile(r"\bassistant(?::|\n)|\[/INST\]", re.IGNORECASE)


class Answers(NamedTuple):
    """A file's answers, with the part of the suite that they answer."""

    suite: Suite
    replies: Replies
    notes: list[str]  # what was left out, and why
    confirmed: bool = True  # whether the records showed which questions they answer


def read_answers(
    path: Path, suite: Suite, partial: bool = False, field: str | None = None, id_offset: int | None = None
) -> Answers:
    """With `partial`, only what both the file and the suite have is kept. `field` holds the replies."""
    records = read_records(path)
    evidence = Evidence(records, suite, field)
    pairs, notes = match(path, records, suite, evidence, partial, id_offset)
    replies = replies_in(path, pairs, field, evidence.prompt_in_text)
    return Answers(
        suite.subset(question for _, question in pairs), replies, notes, bool(evidence.prompt_fields)
    )


def replies_in(path: Path, pairs: Pairs, field: str | None, prompt_in_text: bool) -> Replies:
    named = (
        [[field, column_name(field)]] * len(pairs) if field else _reply_fields(path, pairs, prompt_in_text)
    )

    def reply(item: tuple[tuple[Record, Question], list[str]]) -> str:
        (record, question), names = item
        return _without_prompt(record.text(*dict.fromkeys(names), blank=True), question)

    texts = each(zip(pairs, named, strict=True), reply)
    return Replies.of(texts, [record.number("margin") for record, _ in pairs])


def _reply_fields(path: Path, pairs: Pairs, prompt_in_text: bool) -> list[list[str]]:
    """For each record, the fields that hold its reply. A file that leaves a doubt is refused."""
    found = []
    for record, question in pairs:
        named = [name for name in fields.REPLY if record.has(name)]
        if any(record.fields[name] != record.fields[named[0]] for name in named):
            raise record.error(f"{' and '.join(f'`{name}`' for name in named)} differ; {_CHOOSE}")
        asks = prompt_in_text or record.fields.get("text") == question.text
        found.append(
            named or [name for name in (["answer"] if asks else ["text", "answer"]) if record.has(name)]
        )
        if not found[-1]:
            raise record.error(f"no reply among the fields {list(record.fields)!r:.200}; {_CHOOSE}")
    rest = [record for (record, _), names in zip(pairs, found, strict=True) if names == ["answer"]]
    rivals = Counter(
        name
        for record in rest
        for name, value in record.fields.items()
        if name not in fields.KNOWN
        and isinstance(value, str | list | dict)
        and meaning(str(value)) is not None
    )
    for name, count in rivals.items():
        if 2 * count >= len(rest):
            raise InputError(f"{path}: both `answer` and `{name}` say yes or no; {_CHOOSE}")
    return found


def _without_prompt(reply: str, question: Question) -> str:
    """A script that decodes the whole sequence saves the prompt in front of the reply."""
    *before, after = _MODELS_TURN.split(reply)
    return after.strip() if any(question.text in part for part in before) else reply
