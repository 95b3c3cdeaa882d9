"""CHAIR: how often a caption names an object that is not in the photo."""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PureWindowsPath
from statistics import fmean
from typing import Any

from valid_ext.errors import InputError
from valid_ext.evaluation.benchmarks.mentions import Vocabulary
from valid_ext.evaluation.benchmarks.suite import (
    Answered,
    Numbers,
    Question,
    Replies,
    Suite,
    Totals,
    percent,
    ratio,
)
from valid_ext.evaluation.benchmarks.wording import wording_counts, wording_metrics
from valid_ext.evaluation.readers import fields
from valid_ext.evaluation.readers.records import Parsed, Record, each, read_json, read_records
from valid_ext.reasoning import final_answer

PROMPT = "Describe this image."
# A photo's number, alone or as COCO writes it into a file's name
_NUMBERED = re.compile(r"(\d{1,18})|(?:COCO_[a-z]+\d+_)?(\d{12})(?:\.\w+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Chair(Suite):
    """One question a photo, whose label is the set of classes in it."""

    vocabulary: Vocabulary
    has_references: bool
    keys: Mapping[str, str] = field(default_factory=dict)  # of all the file's photos, by file name's stem

    asks_several = False
    id_fields = ("image_id", "question_id", "id")

    @property
    def headline(self) -> tuple[str, ...]:
        return ("chair_s", "chair_i", "invented", "recall", "length", "repetition")

    @property
    def notes(self) -> list[str]:
        return (
            [] if self.has_references else ["Without reference captions, CHAIR reads higher than published."]
        )

    def key_in(self, record: Record) -> str | None:
        """The photo decides, since `question_id` is often just a running number."""
        named = {
            name: self._key(record, name)
            for name in ("image_id", *fields.PHOTO)
            if isinstance(value := record.fields.get(name), str | int | float) and value != ""
        }
        known = {name: key for name, key in named.items() if key in self.by_key}
        if len(set(known.values())) > 1:
            raise record.error(f"{' and '.join(f'`{name}`' for name in known)} name different photos")
        ids = [self._key(record, name) for name in self.id_fields if not named and record.has(name)]
        return next(iter([*known.values(), *named.values(), *ids]), None)

    def _key(self, record: Record, name: str) -> str:
        if (given := str(record.id(name))) in self.by_key:
            return given
        file = PureWindowsPath(given)  # which splits at either kind of slash
        if file.stem in self.keys and (file.suffix or not given.isdecimal() or given.startswith("0")):
            return self.keys[file.stem]
        number = _NUMBERED.fullmatch(file.name)
        return str(int(number[1] or number[2])) if number else given

    def ignores(self, key: str) -> bool:
        return key in self._all_keys

    @cached_property
    def _all_keys(self) -> frozenset[str]:
        return frozenset(self.keys.values())

    def mentions(self, question: Question, reply: str) -> dict[str, Any]:
        """A caption with the objects in its photo, and each mention with its place in the caption."""
        assert isinstance(question.label, frozenset)
        caption = final_answer(reply) or ""
        found = [
            {"text": caption[start:end], "object": name, "start": start, "end": end}
            | {"invented": name not in question.label}
            for name, start, end in self.vocabulary.find(caption)
        ]
        return {
            "image_id": question.id,
            "caption": caption,
            "objects": sorted(question.label),
            "mentions": found,
        }

    def count(self, answered: Answered) -> Counter[str]:
        [(question, reply)] = answered
        caption = final_answer(reply) or ""
        assert isinstance(question.label, frozenset)
        mentions = self.vocabulary.mentions(caption)
        false_mentions = sum(mention not in question.label for mention in mentions)
        return Counter(
            captions=1,
            false_captions=false_mentions > 0,
            mentions=len(mentions),
            false_mentions=false_mentions,
            invented=len(set(mentions) - question.label),
            objects=len(question.label),
            found=len(question.label.intersection(mentions)),
            **wording_counts(caption),
        )

    def metrics(self, totals: Totals) -> dict[str, Numbers]:
        return {
            "chair_s": percent(totals["false_captions"], totals["captions"]),
            "chair_i": percent(totals["false_mentions"], totals["mentions"]),
            "invented": ratio(totals["invented"], totals["captions"]),
            "recall": percent(totals["found"], totals["objects"]),
            **wording_metrics(totals),
            "questions": totals["captions"],
        }

    def cut_short(self, baseline: Sequence[Replies], scores: Totals) -> tuple[int, list[Replies]] | None:
        """The fewest words of each baseline caption that reach the method's recall, and those captions."""

        def recall(limit: int) -> float:
            return round(
                fmean(self.score(*replies)["recall"] for replies in cut_captions(baseline, limit)), 9
            )

        longest = max(len(text.split()) for replies in baseline for text in replies.texts)
        wanted = round(scores["recall"], 9)
        if recall(longest) <= wanted:
            return None
        limit = bisect_left(range(longest), wanted, key=recall)
        return limit, cut_captions(baseline, limit)

    def hallucinations(self, totals: Totals) -> list[Numbers]:
        return [totals["invented"]]

    def merit(self, scores: Totals) -> Numbers:
        """The harmonic mean of precision and recall, since saying nothing invents nothing."""
        precision = 100 - scores["chair_i"]
        return ratio(2 * precision * scores["recall"], precision + scores["recall"])

    def flips(self, question: Question, before: str, after: str) -> dict[str, bool]:
        old, new = (self.count([(question, caption)])["false_captions"] for caption in (before, after))
        return {"fixed": old > new, "broken": new > old}


def cut_captions(seeds: Sequence[Replies], words: int) -> list[Replies]:
    return [
        Replies([" ".join((final_answer(t) or "").split()[:words]) for t in each.texts]) for each in seeds
    ]


def load(
    instances: Path,
    synonyms: Path,
    captions: Path | None = None,
    images: Path | None = None,
    photos: Path | None = None,
) -> list[Suite]:
    """The photos of a COCO instances file, or those that `photos` lists.

    Objects named in the reference `captions` count as present.
    """
    vocabulary, coco = Vocabulary.read(synonyms), read_json(instances)
    present: dict[str, set[str]] = defaultdict(set)
    keys: dict[str, str] = {}

    def category(record: Record) -> tuple[str, str]:
        name = record.text("name").strip().lower()
        if name not in vocabulary.classes:
            raise record.error(f"{name!r} is not in the synonym list {synonyms}")
        return str(record.id("id")), vocabulary.classes[name]

    def instance(record: Record) -> None:
        key = str(record.id("category_id"))
        if key not in categories:
            raise record.error(f"category {key} is not among the file's categories")
        present[str(record.id("image_id"))].add(categories[key])

    def reference(record: Record) -> str:
        key = str(record.id("image_id"))
        present[key].update(vocabulary.mentions(record.text("caption", blank=True)))
        return key

    def question(record: Record) -> Question:
        id_, name = record.id("id"), record.text("file_name").strip()
        photo = Path(images, name) if images else None
        keys[PureWindowsPath(name).stem] = str(id_)
        return Question(id_, str(id_), PROMPT, frozenset(present[str(id_)]), "", record.origin, photo)

    categories = dict(_section(instances, coco, "categories", category))
    _section(instances, coco, "annotations", instance)
    described = set(_section(captions, read_json(captions), "annotations", reference)) if captions else set()
    questions = _section(instances, coco, "images", question)
    if captions and described.isdisjoint(q.key for q in questions):
        raise InputError(f"{captions} describes none of the photos of {instances}; give files of one split")
    suite = Chair(instances.stem, questions, vocabulary, captions is not None, keys)
    return [_listed(suite, photos) if photos else suite]


def _listed(suite: Chair, path: Path) -> Chair:
    def question(record: Record) -> Question:
        if (key := suite.key_in(record)) not in suite.by_key:
            raise record.error(f"{key or 'this'} is not a photo of {suite.name}")
        return suite.by_key[key]

    return replace(suite, questions=list(dict.fromkeys(each(read_records(path, "image_id"), question))))


def _section(path: Path, coco: Any, name: str, parse: Callable[[Record], Parsed]) -> list[Parsed]:
    """Parse one list of a COCO file. Such a file is a single line, so an origin is a place in the list."""
    if not isinstance(coco, dict) or not isinstance(coco.get(name), list):
        raise InputError(f"{path} is not in COCO's layout: it has no list of `{name}`")
    return each(enumerate(coco[name]), lambda item: parse(Record(item[1], f"{path}:{name}[{item[0]}]")))
