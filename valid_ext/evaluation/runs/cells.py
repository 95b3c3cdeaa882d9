"""The files that hold one method's answers to one suite under one seed.

Each writer appends to a part file of its own, so appends need no lock. A line says which question and
photo it answers, and counts only while the suite still has both.
"""

import json
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import BaseFileLock

from valid_ext.errors import InputError
from valid_ext.evaluation.benchmarks.suite import Answer, Question, Suite
from valid_ext.evaluation.files import append_lines, write_whole

Line = dict[str, Any]
Subject = tuple[str, ...]

_SUBJECT_FIELDS = ("question_id", "image", "question", "photo_sha256")


class Cell:
    def __init__(self, folder: Path, suite: Suite, lock: BaseFileLock) -> None:
        self.path = folder / "answers.jsonl"
        self.suite = suite
        self._lock = lock
        self._superseded = folder / "superseded.jsonl"
        self._part = self._new_part()

    def pending(self) -> set[str]:
        """The keys of the questions that have no answer."""
        with self._lock:
            stored = self._stored()
        return {q.key for q in self.suite.questions if subject(self.suite, q) not in stored}

    def answers(self) -> list[Answer]:
        """Those that there are, in question order. It takes no lock, and changes nothing."""
        stored = self._stored()
        # A line of format 1 has only its question's id.
        keys = (
            (q, (subject(self.suite, q), _subject_of({"question_id": q.id}))) for q in self.suite.questions
        )
        lines = ((question, stored.get(new) or stored.get(old)) for question, (new, old) in keys)
        return [answer_in(line, question) for question, line in lines if line]

    def append(self, answers: Iterable[Answer]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        append_lines(self._part, json_lines(map(self._line, answers)))

    def finish(self) -> list[Answer]:
        """Merge the parts into answers.jsonl, and return the answers in question order."""
        with self._lock:
            stored = self._stored()
            subjects = [(question, subject(self.suite, question)) for question in self.suite.questions]
            if missing := [question.id for question, key in subjects if key not in stored]:
                raise InputError(
                    f"{self.path.parent} lacks {len(missing)} answers, from id {missing[0]}; "
                    "run the same command again to resume"
                )
            lines = [(question, stored.pop(key)) for question, key in subjects]
            answers = [answer_in(line, question) for question, line in lines]
            if stored:  # answers to what the suite no longer asks
                write_whole(self._superseded, json_lines((self._read([self._superseded]) | stored).values()))
            self.replace(answers)
        return answers

    def replace(self, answers: Sequence[Answer]) -> None:
        """Make these, in question order, the cell's answers."""
        with self._lock:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(self.path, json_lines(map(self._handed_in, answers)))
            for name, text in self.suite.result_files([answer.text for answer in answers]).items():
                write_whole(self.path.with_name(name), text)
            for part in self._parts():
                part.unlink(missing_ok=True)

    def reopen(self) -> None:
        """Turn the merged answers back into a part, so that no file passes for a whole set of them."""
        for name in self.suite.result_names:
            self.path.with_name(name).unlink(missing_ok=True)
        if self.path.exists():
            self.path.replace(self._new_part())

    def files(self) -> list[Path]:
        """The merged answers, if there are any, and the parts."""
        return [*filter(Path.exists, [self.path]), *self._parts()]

    def answered(self) -> set[Subject]:
        """What those files answer, whether or not the suite still asks it."""
        return set(self._read(self.files()))

    def _line(self, answer: Answer) -> Line:
        line = subject_fields(self.suite, answer.question) | {"text": answer.text, "seconds": answer.seconds}
        return line if answer.margin is None else line | {"margin": answer.margin}

    def _handed_in(self, answer: Answer) -> Line:
        text = self.suite.hand_in(answer.text)
        return self._line(answer) | ({} if text == answer.text else {"text": text, "verbatim": answer.text})

    def _new_part(self) -> Path:
        return self.path.with_name(f"part-{uuid.uuid4().hex}.jsonl")

    def _parts(self) -> list[Path]:
        return sorted(self.path.parent.glob("part-*.jsonl"))

    def _stored(self) -> dict[Subject, Line]:
        return self._read([*self.files(), self._superseded])

    @staticmethod
    def _read(paths: Iterable[Path]) -> dict[Subject, Line]:
        """The first answer on each subject, so that a merged one wins over any that came later."""
        found: dict[Subject, Line] = {}
        for path in filter(Path.exists, paths):
            for line in whole_lines(path):
                found.setdefault(_subject_of(line), line)
        return found


def answer_in(line: Line, question: Question) -> Answer:
    return Answer(question, line.get("verbatim") or line["text"], line["seconds"], line.get("margin"))


def subject_fields(suite: Suite, question: Question) -> Line:
    """All of a question that can change its answer. The label cannot."""
    values = (question.id, question.image, question.text, suite.photo_hashes[question.image])
    return dict(zip(_SUBJECT_FIELDS, values, strict=True))


def subject(suite: Suite, question: Question) -> Subject:
    return _subject_of(subject_fields(suite, question))


def _subject_of(line: Line) -> Subject:
    return tuple(str(line.get(name)) for name in _SUBJECT_FIELDS)


def whole_lines(path: Path) -> Iterator[Line]:
    for text in path.read_bytes().splitlines():
        with suppress(ValueError):  # A line cut short is no JSON; it is asked again.
            line = json.loads(text)
            if isinstance(line, dict) and line.keys() >= {"question_id", "text", "seconds"}:
                yield line


def json_lines(lines: Iterable[Line]) -> str:
    return "".join(json.dumps(line) + "\n" for line in lines)
