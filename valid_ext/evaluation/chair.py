"""CHAIR: how often a caption names an object that is not in the photo."""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from valid_ext.errors import InputError
from valid_ext.evaluation.benchmark import Answered, Numbers, Question, Replies, Suite, Totals, percent, ratio
from valid_ext.evaluation.mentions import Vocabulary
from valid_ext.evaluation.reasoning import final_answer
from valid_ext.evaluation.records import Parsed, Record, each, read_json

PROMPT = "Describe this image."
_RUN = 4  # repetition is counted in sequences of this many words


@dataclass(frozen=True)
class Chair(Suite):
    """One question a photo, whose label is the set of classes in it."""

    vocabulary: Vocabulary
    has_references: bool

    id_fields = ("image_id", "question_id")

    @property
    def headline(self) -> tuple[str, ...]:
        return ("chair_s", "chair_i", "invented", "recall", "length", "repetition")

    @property
    def notes(self) -> list[str]:
        return (
            [] if self.has_references else ["Without reference captions, CHAIR reads higher than published."]
        )

    def count(self, answered: Answered) -> Counter[str]:
        [(question, reply)] = answered
        caption = final_answer(reply) or ""
        assert isinstance(question.label, frozenset)
        mentions = self.vocabulary.mentions(caption)
        false_mentions = sum(mention not in question.label for mention in mentions)
        words = re.findall(r"\w+", caption.lower())
        runs = [tuple(words[i : i + _RUN]) for i in range(len(words) - _RUN + 1)]
        return Counter(
            captions=1,
            false_captions=false_mentions > 0,
            mentions=len(mentions),
            false_mentions=false_mentions,
            invented=len(set(mentions) - question.label),
            runs=len(runs),
            repeated_runs=len(runs) - len(set(runs)),
            objects=len(question.label),
            found=len(question.label.intersection(mentions)),
            words=len(caption.split()),
        )

    def metrics(self, totals: Totals) -> dict[str, Numbers]:
        return {
            "chair_s": percent(totals["false_captions"], totals["captions"]),
            "chair_i": percent(totals["false_mentions"], totals["mentions"]),
            "invented": ratio(totals["invented"], totals["captions"]),
            "recall": percent(totals["found"], totals["objects"]),
            "length": ratio(totals["words"], totals["captions"]),
            "repetition": percent(totals["repeated_runs"], totals["runs"]),
            "questions": totals["captions"],
        }

    def cut_short(self, baseline: Sequence[Replies], scores: Totals) -> tuple[int, list[Replies]] | None:
        """The fewest words of each baseline caption that reach the method's recall, and those captions."""
        seeds = [[(final_answer(text) or "").split() for text in replies.texts] for replies in baseline]

        def cut(limit: int) -> list[Replies]:
            return [Replies([" ".join(words[:limit]) for words in seed]) for seed in seeds]

        def recall(limit: int) -> float:
            return round(fmean(self.score(replies.texts)["recall"] for replies in cut(limit)), 9)

        longest, wanted = max(len(words) for seed in seeds for words in seed), round(scores["recall"], 9)
        if recall(longest) <= wanted:
            return None
        limit = bisect_left(range(longest), wanted, key=recall)
        return limit, cut(limit)

    def hallucinations(self, totals: Totals) -> list[Numbers]:
        return [totals["invented"]]

    def merit(self, scores: Totals) -> Numbers:
        """The harmonic mean of precision and recall, since saying nothing invents nothing."""
        precision = 100 - scores["chair_i"]
        return ratio(2 * precision * scores["recall"], precision + scores["recall"])

    def flips(self, question: Question, before: str, after: str) -> dict[str, bool]:
        old, new = (self.count([(question, caption)])["false_captions"] for caption in (before, after))
        return {"fixed": old > new, "broken": new > old}


def load(
    instances: Path, synonyms: Path, captions: Path | None = None, images: Path | None = None
) -> list[Suite]:
    """Every photo of a COCO instances file. Objects named in its reference `captions` count as present."""
    vocabulary, coco = Vocabulary(synonyms), read_json(instances)
    present: dict[str, set[str]] = defaultdict(set)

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
        return Question(id_, str(id_), PROMPT, frozenset(present[str(id_)]), "", record.origin, photo)

    categories = dict(_section(instances, coco, "categories", category))
    _section(instances, coco, "annotations", instance)
    described = set(_section(captions, read_json(captions), "annotations", reference)) if captions else set()
    questions = _section(instances, coco, "images", question)
    if captions and described.isdisjoint(q.key for q in questions):
        raise InputError(f"{captions} describes none of the photos of {instances}; give files of one split")
    return [Chair(instances.stem, questions, vocabulary, captions is not None)]


def _section(path: Path, coco: Any, name: str, parse: Callable[[Record], Parsed]) -> list[Parsed]:
    """Parse one list of a COCO file. Such a file is a single line, so an origin is a place in the list."""
    if not isinstance(coco, dict) or not isinstance(coco.get(name), list):
        raise InputError(f"{path} is not in COCO's layout: it has no list of `{name}`")
    return each(enumerate(coco[name]), lambda item: parse(Record(item[1], f"{path}:{name}[{item[0]}]")))
