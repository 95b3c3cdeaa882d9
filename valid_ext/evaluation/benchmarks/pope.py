"""POPE: is this object in the photo?"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from valid_ext.errors import InputError
from valid_ext.evaluation.benchmarks.suite import Numbers, Photo, Question, Suite, Totals
from valid_ext.evaluation.benchmarks.yes_no import YesNoSuite, classification
from valid_ext.evaluation.readers import hub
from valid_ext.evaluation.readers.records import Record, each, read_records


class Pope(YesNoSuite):
    @staticmethod
    def official(answer: str) -> bool:
        return {"No", "no", "not"}.isdisjoint(answer.partition(".")[0].replace(",", "").split(" "))

    def metrics(self, totals: Totals) -> dict[str, Numbers]:
        return classification(totals) | super().metrics(totals)


def load(questions: Path | str, images: Path | None = None, *, lenient: bool = False) -> list[Suite]:
    """One suite from an official file, or one for each category of a Hugging Face copy."""
    source = Path(questions)
    if not hub.is_copy(source):
        parsed = each(read_records(source), lambda record: _from_file(record, images))
        return [Pope(source.stem, parsed, lenient)]
    categories = defaultdict(list)
    for question in each(hub.read_rows(source), lambda row: _from_copy(*row)):
        categories[question.group].append(question)
    if not categories:
        raise InputError(f"{source} holds no records")
    return [Pope(category, members, lenient) for category, members in categories.items()]


def pool(suites: Sequence[Suite]) -> Suite:
    """Any yes/no suites as one, with each photo's questions together and answers read as they are meant.

    Each suite becomes a group.
    A photo is known by its bytes, since two folders may use one name for two photos, or two names for one.
    """
    names: dict[str, str] = {}
    taken: set[str] = set()
    questions = []
    for number, suite in enumerate(suites):
        for question in suite.questions:
            photo = suite.photo_hashes[question.image] or question.image
            if photo not in names:
                names[photo] = f"{question.image} ({photo})" if question.image in taken else question.image
                taken.add(question.image)
            questions.append(replace(question, image=names[photo], group=str(number)))
    questions.sort(key=lambda question: question.image)
    name = " + ".join(suite.name for suite in suites)
    return Pope(name, [replace(question, id=i) for i, question in enumerate(questions)], lenient=True)


def _from_file(record: Record, images: Path | None) -> Question:
    image = record.text("image").strip()
    return Question(
        id=record.id("question_id"),
        image=image,
        text=record.text("text"),
        label=record.label("label"),
        origin=record.origin,
        photo=Path(images, image) if images else None,
    )


def _from_copy(record: Record, photo: Photo) -> Question:
    return Question(
        id=record.id("question_id"),
        image=record.text("image_source"),
        text=record.text("question"),
        label=record.label("answer"),
        group=record.text("category"),
        origin=record.origin,
        photo=photo,
    )
