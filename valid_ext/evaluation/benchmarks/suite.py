"""What all benchmarks share: questions about photos, and scores made from counts that add up by photo."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
from PIL import Image

from valid_ext.errors import InputError
from valid_ext.evaluation.readers import fields
from valid_ext.evaluation.readers.records import Parsed, Record, by_id, each
from valid_ext.photos import Size, open_photo, photo_size
from valid_ext.reasoning import unfinished_notes

# A count or a metric: one number, or an array with one for each resample of the photos.
Numbers = Any
Totals = Mapping[str, Numbers]
# Gives counts or metrics when each photo counts `weights[..., photo]` times.
Scorer = Callable[[np.ndarray], Totals]


class Photo(Protocol):
    """A `Path`, or anything else that fetches a photo's bytes when asked."""

    def read_bytes(self) -> bytes: ...


@dataclass(frozen=True)
class Question:
    id: int | str
    image: str
    text: str
    label: bool | frozenset[str]
    group: str = ""
    origin: str = ""
    photo: Photo | None = None
    sha256: str = ""  # of the photo, where a run folder gives it

    @property
    def key(self) -> str:
        """The id as files are matched on it: 7 and "7" are the same question."""
        return str(self.id)

    def open(self, size: Size | None = None) -> Image.Image:
        return self._read(lambda source: open_photo(source, size))

    def hash_photo(self) -> str:
        return hashlib.sha256(self.photo.read_bytes()).hexdigest() if self.photo else ""

    def size(self) -> Size:
        return self._read(photo_size)

    def _read(self, read: Callable[[Path | bytes], Parsed]) -> Parsed:
        try:
            if self.photo is None:
                raise InputError(f"give --images, the folder in which to find {self.image}")
            return read(self.photo if isinstance(self.photo, Path) else self.photo.read_bytes())
        except InputError as error:
            raise InputError(f"{self.origin}: {error}") from None


Answered = Sequence[tuple[Question, str]]


class Answer(NamedTuple):
    """One reply, as a run keeps it."""

    question: Question
    text: str
    seconds: float
    margin: float | None = None


class Replies(NamedTuple):
    """One method's answers, in question order."""

    texts: Sequence[str]
    margins: Sequence[float] | None = None  # yes's lead over no at each first token, where it is known

    @classmethod
    def of(cls, texts: Sequence[str], margins: Sequence[float | None]) -> Self:
        """Without margins unless all are known."""
        known = [margin for margin in margins if margin is not None]
        return cls(texts, known if len(known) == len(texts) else None)


@dataclass(frozen=True)
class Suite(ABC):
    """One table's worth of questions. A benchmark says what to `count` in a photo, and its `metrics`."""

    name: str
    questions: Sequence[Question]

    yes_no: ClassVar[bool] = False
    asks_several: ClassVar[bool] = True  # False where a photo has one question, and its id is the photo's
    id_fields: ClassVar[tuple[str, ...]] = fields.ID
    result_names: ClassVar[tuple[str, ...]] = ()  # all that `result_files` can give

    def __post_init__(self) -> None:
        if not self.questions:
            raise InputError(f"{self.name} has no questions to score")
        by_id(self.questions, lambda question: question.id)

    @property
    @abstractmethod
    def headline(self) -> tuple[str, ...]:
        """The metrics on which methods are compared."""

    @abstractmethod
    def count(self, answered: Answered) -> Counter[str]:
        """Counts for one photo's questions and answers."""

    @abstractmethod
    def metrics(self, totals: Totals) -> dict[str, Numbers]:
        """The scores, from counts summed over photos."""

    def merit(self, scores: Totals) -> Numbers:
        """The one number that tuning raises."""
        return scores["accuracy"]

    def hallucinations(self, totals: Totals) -> list[Numbers]:
        """The counts that tuning may not raise, one for each group of questions."""
        raise NotImplementedError

    @abstractmethod
    def flips(self, question: Question, before: str, after: str) -> dict[str, bool]:
        """Whether the change from one answer to another is a flip of each kind."""

    @property
    def notes(self) -> list[str]:
        """What a reader must know before comparing the scores with published ones."""
        return []

    def warnings(self, answers: Sequence[str]) -> list[str]:
        """What about these answers makes their scores misleading."""
        same = len(answers) > 1 and len(set(map(self.gist, answers))) == 1
        return [*unfinished_notes(answers), *(["Warning: every answer is the same."] if same else [])]

    def gist(self, answer: str) -> object:
        """What is the same in two answers that say the same."""
        return answer

    def cut_short(self, baseline: Sequence[Replies], scores: Totals) -> tuple[int, list[Replies]] | None:
        """The control for a method with these scores, if it may have won them only by saying less."""
        return None

    def stratum(self, question: Question) -> str:
        """Photos are resampled within their stratum."""
        return ""

    def key_in(self, record: Record) -> str | None:
        """The key of the question that a record of answers names, if it names one."""
        return str(record.id(*self.id_fields)) if record.has(*self.id_fields) else None

    def ignores(self, key: str) -> bool:
        """Whether an answer file may hold this id although no question has it."""
        return False

    def hand_in(self, reply: str) -> str:
        """A model's reply in the form that the benchmark asks of whoever submits it."""
        return reply

    def result_files(self, answers: Sequence[str]) -> dict[str, str]:
        """The files that the benchmark's own scorer reads, by name, where it cannot read answers.jsonl."""
        return {}

    @cached_property
    def by_key(self) -> dict[str, Question]:
        return {question.key: question for question in self.questions}

    @cached_property
    def by_photo(self) -> list[list[int]]:
        """The positions of each photo's questions, with photos in order of first appearance."""
        positions = defaultdict(list)
        for position, question in enumerate(self.questions):
            positions[question.image].append(position)
        return list(positions.values())

    @cached_property
    def firsts(self) -> list[Question]:
        """The first question about each photo."""
        return [self.questions[first] for first, *_ in self.by_photo]

    @cached_property
    def photo_of(self) -> list[int]:
        """For each question, its photo's place in `by_photo`."""
        places = {question.image: place for place, question in enumerate(self.firsts)}
        return [places[question.image] for question in self.questions]

    @cached_property
    def photo_hashes(self) -> dict[str, str]:
        """By each photo's name, the SHA-256 of its bytes, or nothing if it was not given."""
        return {question.image: question.sha256 or question.hash_photo() for question in self.firsts}

    def subset(self, questions: Iterable[Question]) -> Self:
        return replace(self, questions=list(questions))

    def first_photos(self, count: int) -> Self:
        """The questions about the first `count` photos of each stratum."""
        seen: Counter[str] = Counter()
        kept = []
        for photo in self.by_photo:
            seen[stratum := self.stratum(self.questions[photo[0]])] += 1
            kept += photo if seen[stratum] <= count else []
        return self.subset(self.questions[i] for i in sorted(kept))

    def totals(self, answers: Sequence[str]) -> Scorer:
        answered = list(zip(self.questions, answers, strict=True))
        rows = [self.count([answered[position] for position in photo]) for photo in self.by_photo]
        names = sorted(set[str]().union(*rows))
        values = np.array([[row[name] for name in names] for row in rows], dtype=float)
        return lambda weights: defaultdict(
            lambda: np.zeros(weights.shape[:-1]), zip(names, (weights @ values).T, strict=True)
        )

    def scorer(self, answers: Sequence[str], margins: Sequence[float] | None = None) -> Scorer:
        totals = self.totals(answers)
        return lambda weights: self.metrics(totals(weights))

    def whole(self, scorer: Scorer) -> dict[str, float]:
        """Its metrics with each photo counted once."""
        return {name: float(value) for name, value in scorer(np.ones(len(self.by_photo))).items()}

    def score(self, answers: Sequence[str], margins: Sequence[float] | None = None) -> dict[str, float]:
        """Score answers that are in the order of the questions."""
        return self.whole(self.scorer(answers, margins))

    def digest(self) -> str:
        """SHA-256 of the questions, labels and photos' bytes; where the files lie does not enter."""
        digest = hashlib.sha256()
        for question in self.questions:
            parts = [question.key, question.image, question.text, question.label, question.group]
            digest.update(json.dumps(parts, default=sorted).encode())
        for photo in self.photo_hashes.values():
            digest.update(bytes.fromhex(photo))
        return digest.hexdigest()


def ratio(part: Numbers, whole: Numbers) -> Numbers:
    """A quotient of counts. With nothing to count, both are 0 and so is the result."""
    return part / np.maximum(whole, 1)


def percent(part: Numbers, whole: Numbers) -> Numbers:
    return ratio(100 * part, whole)


def check_photos(suites: Iterable[Suite]) -> None:
    """Decode each photo once, and report all that are missing or broken by the line that first names them."""
    firsts: dict[Photo | None, Question] = {}
    for suite in suites:
        for question in suite.firsts:
            firsts.setdefault(question.photo, question)
    each(firsts.values(), lambda question: question.open((8, 8)))
