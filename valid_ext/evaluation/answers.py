"""Matching a file of answers to a suite's questions, and finding the model's reply in each record."""

import re
from collections import Counter
from pathlib import Path

from valid_ext.errors import InputError
from valid_ext.evaluation.benchmark import Question, Replies, Suite
from valid_ext.evaluation.pairing import PHOTO_FIELDS, PROMPT_FIELDS, Pairs, check_pairing
from valid_ext.evaluation.reasoning import final_answer
from valid_ext.evaluation.records import Record, by_id, each, read_records, refuse
from valid_ext.evaluation.yes_no import meaning

# These always hold a reply. `text` may hold the question, and `answer` the truth.
_REPLY_FIELDS = (
    *("response", "caption", "prediction", "pred", "output", "reply", "completion"),
    *("generated_text", "model_answer", "model_output", "model_response"),
)
_TRUTH_FIELDS = ("label", "truth", "gt", "gt_answer", "gt_ans", "ground_truth", "target")
_CHOOSE = "name the field that holds the model's reply with --answer-field"
_MODELS_TURN = re.compile(r"\bassistant(?::|\n)|\[/INST\]", re.IGNORECASE)


def read_answers(
    path: Path, suite: Suite, partial: bool = False, field: str | None = None
) -> tuple[Suite, Replies]:
    """The suite and its answers in question order. With `partial`, the suite keeps only those answered."""
    pairs = _match(path, read_records(path), suite, partial)
    prompt_in_text = field != "text" and _text_is_prompt(pairs, suite)
    if suite.yes_no:  # A caption's id is that of its photo, and any prompt may have asked for it.
        check_pairing(pairs, suite, [*PROMPT_FIELDS, *(["text"] if prompt_in_text else [])])
    fields = [[field]] * len(pairs) if field else _reply_fields(path, pairs, prompt_in_text)

    def reply(item: tuple[tuple[Record, Question], list[str]]) -> str:
        (record, question), names = item
        return _without_prompt(record.text(*names, blank=True), question)

    answers = each(zip(pairs, fields, strict=True), reply)
    margins = [record.number("margin") for record, _ in pairs]
    return suite.subset(question for _, question in pairs), Replies.of(answers, margins)


def _match(path: Path, records: list[Record], suite: Suite, partial: bool) -> Pairs:
    if not any(record.has(*suite.id_fields) for record in records):
        if len(records) != len(suite.questions):
            raise InputError(
                f"{path} has no `{suite.id_fields[0]}` field, so it is matched by position, "
                f"but it has {len(records)} answers for {len(suite.questions)} questions"
            )
        return list(zip(records, suite.questions, strict=True))
    given = by_id(records, lambda record: record.id(*suite.id_fields))
    asked = {question.key for question in suite.questions}
    unknown = [key for key in given if key not in asked and not suite.ignores(key)]
    refuse([f"{given[key].origin}: id {key} is not a question of {suite.name}" for key in unknown])
    if not partial:
        refuse(
            [f"{path} has no answer to id {q.id} ({q.origin})" for q in suite.questions if q.key not in given]
        )
    return [(given[question.key], question) for question in suite.questions if question.key in given]


def _text_is_prompt(pairs: Pairs, suite: Suite) -> bool:
    """A script that adds its reply to the question's own record leaves the question in `text`."""
    texts = [(text, q) for record, q in pairs if isinstance(text := record.fields.get("text"), str)]
    if not suite.yes_no and len(texts) > 1 and len({text for text, _ in texts}) == 1:
        return pairs[0][0].has("answer") or texts[0][0] == texts[0][1].text

    def asks(text: str, question: Question) -> bool:
        _, mark, rest = (final_answer(text) or "").lower().rpartition("?")
        rest = re.sub(r"yes\W+(or\W+)?no", "", rest)  # An instruction may follow, but no answer.
        return text == question.text or (bool(mark) and not re.search(r"\b(yes|no|not)\b", rest))

    return 2 * sum(asks(*each) for each in texts) > len(texts)


def _reply_fields(path: Path, pairs: Pairs, prompt_in_text: bool) -> list[list[str]]:
    """For each record, the fields that hold its reply. A file that leaves a doubt is refused."""
    fields = []
    for record, question in pairs:
        named = [name for name in _REPLY_FIELDS if record.has(name)]
        if any(record.fields[name] != record.fields[named[0]] for name in named):
            raise record.error(f"{' and '.join(f'`{name}`' for name in named)} differ; {_CHOOSE}")
        asks = prompt_in_text or record.fields.get("text") == question.text
        fields.append(
            named or [name for name in (["answer"] if asks else ["text", "answer"]) if record.has(name)]
        )
        if not fields[-1]:
            raise record.error(f"no reply among the fields {list(record.fields)!r:.200}; {_CHOOSE}")
    rest = [record for (record, _), names in zip(pairs, fields, strict=True) if names == ["answer"]]
    known = {"answer", "text", *_TRUTH_FIELDS, *PROMPT_FIELDS, *PHOTO_FIELDS}
    rivals = Counter(
        name
        for record in rest
        for name, value in record.fields.items()
        if name not in known and isinstance(value, str | list | dict) and meaning(str(value)) is not None
    )
    for name, count in rivals.items():
        if 2 * count >= len(rest):
            raise InputError(f"{path}: both `answer` and `{name}` say yes or no; {_CHOOSE}")
    return fields


def _without_prompt(reply: str, question: Question) -> str:
    """A script that decodes the whole sequence saves the prompt in front of the reply."""
    *before, after = _MODELS_TURN.split(reply)
    return after.strip() if any(question.text in part for part in before) else reply
