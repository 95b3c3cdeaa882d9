"""MME: fourteen tasks, with a pair of yes/no questions about each photo."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from valid_ext.errors import InputError
from valid_ext.evaluation.benchmarks.suite import Answered, Numbers, Photo, Question, Suite, Totals, percent
from valid_ext.evaluation.benchmarks.yes_no import YesNoSuite, classification
from valid_ext.evaluation.readers import hub
from valid_ext.evaluation.readers.records import Record, each, read_lines, refuse
from valid_ext.reasoning import final_answer

PARTS = {
    "perception": (
        *("existence", "count", "position", "color", "posters"),
        *("celebrity", "scene", "landmark", "artwork", "OCR"),
    ),
    "cognition": ("commonsense_reasoning", "numerical_calculation", "text_translation", "code_reasoning"),
}
TASKS = {task.lower(): task for tasks in PARTS.values() for task in tasks}

_PHOTO_SUFFIXES = (".jpg", ".jpeg", ".png")


class Mme(YesNoSuite):
    result_names = tuple(f"{task}.txt" for task in TASKS.values())

    @staticmethod
    def official(answer: str) -> bool | None:
        start = answer.lower()[:4]
        return True if "yes" in start else False if "no" in start else None

    @cached_property
    def tasks(self) -> dict[str, list[str]]:
        """The tasks of each part that have questions here."""
        present = {question.group for question in self.questions}
        return {part: [task for task in tasks if task in present] for part, tasks in PARTS.items()}

    @property
    def headline(self) -> tuple[str, ...]:
        return (*(part for part, tasks in self.tasks.items() if tasks), *super().headline)

    @property
    def notes(self) -> list[str]:
        return super().notes + [
            f"{part.capitalize()} covers {len(tasks)} of its {len(PARTS[part])} tasks."
            for part, tasks in self.tasks.items()
            if len(tasks) < len(PARTS[part])
        ]

    def stratum(self, question: Question) -> str:
        return question.group

    def count(self, answered: Answered) -> Counter[str]:
        counts, task = super().count(answered), answered[0][0].group
        counts[f"{task}/photos"] = 1
        counts[f"{task}/both right"] = all(self.read(answer) == q.label for q, answer in answered)
        return counts

    def metrics(self, totals: Totals) -> dict[str, Numbers]:
        scores = {
            task: classification(totals, task)["accuracy"]
            + percent(totals[f"{task}/both right"], totals[f"{task}/photos"])
            for tasks in self.tasks.values()
            for task in tasks
        }
        parts = {part: sum(scores[task] for task in tasks) for part, tasks in self.tasks.items()}
        return scores | parts | classification(totals) | super().metrics(totals)

    def result_files(self, answers: Sequence[str]) -> dict[str, str]:
        files: dict[str, str] = defaultdict(str)
        for positions in self.by_photo:  # The official scorer pairs neighbouring lines.
            for position in positions:
                question = self.questions[position]
                image, truth = question.image.partition("/")[2], "Yes" if question.label else "No"
                # One space for one character keeps the first four, which are all that is scored.
                answer = final_answer(answers[position]) or ""
                fields = [re.sub(r"\s", " ", text) for text in (image, question.text, truth, answer)]
                files[f"{question.group}.txt"] += "\t".join(fields) + "\n"
        return files


def load(source: Path | str, *, lenient: bool = False) -> list[Suite]:
    """The official release, with whichever tasks it has, or a Hugging Face copy."""
    source = Path(source)
    if hub.is_copy(source):
        return [suite_of(hub.read_rows(source), lenient)]
    folders = [(task, path) for task, path in by_task(source, "") if path.is_dir()]
    lines = [(task, photo, line) for task, folder in folders for photo, line in _question_lines(folder)]

    def row(item: tuple[str, Path, tuple[str, str]]) -> tuple[Record, Path]:
        task, photo, line = item
        return line_record(*line, ("question", "answer"), category=task, image=photo.name), photo

    return [suite_of(each(lines, row), lenient)]


def by_task(folder: Path, suffix: str) -> list[tuple[str, Path]]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    names = {name + suffix: task for name, task in TASKS.items()}
    entries = {path.name.lower(): path for path in folder.iterdir()}
    if found := [(task, entries[name]) for name, task in names.items() if name in entries]:
        return found
    deeper = {
        path.parent for depth in (1, 2) for path in folder.glob("*/" * depth + "*") if path.name in names
    }
    hint = f"; try {' or '.join(map(str, sorted(deeper)))}" if deeper else ""
    raise InputError(f"{folder} holds none of MME's tasks, such as existence{suffix}{hint}")


def _question_lines(folder: Path) -> Iterator[tuple[Path, tuple[str, str]]]:
    texts, images = folder / "questions_answers_YN", folder / "images"
    if not texts.is_dir():
        texts = images = folder
    photos: dict[str, Path] = {}
    for path in sorted(images.glob("[!.]*")):
        if path.suffix.lower() in _PHOTO_SUFFIXES:
            first = photos.setdefault(path.stem, path)
            if first != path and first.read_bytes() != path.read_bytes():
                raise InputError(
                    f"{first} and {path.name} could both be the photo of {path.stem}.txt; remove one"
                )
    # macOS leaves a hidden, binary `._x.txt` beside each file that it archives.
    paths = sorted(texts.glob("[!.]*.txt"))
    if not paths:
        raise InputError(f"{texts} holds no question files")
    for path in paths:
        for line in read_lines(path):
            yield photos.get(path.stem, images / f"{path.stem}.jpg"), line


def line_record(origin: str, line: str, names: Sequence[str], **known: str) -> Record:
    values = line.split("\t", len(names) - 1)
    if len(values) < len(names):
        raise InputError(f"{origin}: expected {', '.join(names)} with tabs between, found {line!r:.100}")
    return Record(dict(zip(names, values, strict=True)) | known, origin)


def suite_of(rows: Sequence[tuple[Record, Photo | None]], lenient: bool) -> Mme:
    asked: Counter[str] = Counter()

    def parse(row: tuple[Record, Photo | None]) -> Question:
        record, photo = row
        task = TASKS.get(record.text("category").strip().lower())
        if task is None:
            raise record.error(f"{record.text('category')!r} is not one of MME's tasks")
        image = f"{task}/{record.text('image', 'question_id').strip().removeprefix(f'{task}/')}"
        asked[image] += 1
        text, label = record.text("question"), record.label("answer")
        return Question(f"{image}/{asked[image]}", image, text, label, task, record.origin, photo)

    questions = each(rows, parse)
    unpaired = {question.image: question.origin for question in questions if asked[question.image] != 2}
    refuse([f"{at}: {image} needs a pair of questions, not {asked[image]}" for image, at in unpaired.items()])
    return Mme("mme", questions, lenient)
