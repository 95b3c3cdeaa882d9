"""MME's answers where they carry their own questions and truths."""

from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from valid_ext.errors import InputError
from valid_ext.evaluation.answers.replies import Answers, replies_in
from valid_ext.evaluation.benchmarks.mme import TASKS, by_task, line_record, suite_of
from valid_ext.evaluation.readers import fields
from valid_ext.evaluation.readers.records import Record, each, read_lines, read_records

_RESULT_FIELDS = ("image", "question", "answer", "response")


def read_results(path: Path, field: str | None = None, *, lenient: bool = False) -> Answers:
    """Answers that carry their questions and truths: a folder of `<task>.txt` files, or a file of records."""
    prompt_in_text = False
    if path.is_dir():
        lines = [(task, line) for task, file in by_task(path, ".txt") for line in read_lines(file)]
        records = rows = each(lines, lambda item: line_record(*item[1], _RESULT_FIELDS, category=item[0]))
    else:
        records = read_records(path)
        prompt_in_text = field != "text" and all(map(_text_is_prompt, records))
        # `answer` is the truth only if another field holds the reply, or it would be scored against itself.
        replied = [field] if field else [*fields.REPLY, *([] if prompt_in_text else ["text"])]
        truths = (*fields.TRUTH, *(["answer"] if records[0].has(*replied) and field != "answer" else []))
        if not records[0].has(*truths):
            other = ", or if `answer` is the truth, the reply's field with --answer-field"
            raise InputError(
                f"{path} holds no true answers; give MME's folder with --questions"
                + other * records[0].has("answer")
            )
        rows = each(records, lambda record: _result_row(record, truths))
    suite = suite_of([(row, None) for row in rows], lenient)
    return Answers(
        suite, replies_in(path, list(zip(records, suite.questions, strict=True)), field, prompt_in_text), []
    )


def _text_is_prompt(record: Record) -> bool:
    """It is if no other field holds the question, or one holds the same with an instruction added."""
    text = str(record.fields.get("text") or "").strip()
    prompts = [str(record.fields[name]) for name in fields.PROMPT if record.has(name)]
    return not prompts or (len(text.split()) > 2 and any(text in prompt for prompt in prompts))


def _result_row(record: Record, truths: Sequence[str]) -> Record:
    photo = PureWindowsPath(record.text(*fields.PHOTO, *fields.ID).strip())  # which splits at either slash
    tasks = [part for part in photo.parts if part.lower() in TASKS]
    task = tasks[-1] if tasks and not record.has(*fields.CATEGORY) else record.text(*fields.CATEGORY)
    row = {"category": task, "image": photo.name, "question": record.text(*fields.PROMPT, "text")}
    return Record(row | {"answer": record.label(*truths)}, record.origin)
