"""Whether an answer's record is about the question that it was matched with.

Every split numbers its questions from 1, so an id proves little. People reword the prompt and move the
photos, so only a record that shows another question or another photo is refused.
"""

import re
from collections.abc import Sequence
from pathlib import PureWindowsPath

from valid_ext.evaluation.benchmark import Question, Suite
from valid_ext.evaluation.records import Record, refuse

PROMPT_FIELDS = ("prompt", "question", "query", "instruction", "input")
PHOTO_FIELDS = ("image", "image_path", "image_name", "image_source", "file_name")

# Words that say nothing of what is asked. "imange" is a misprint in POPE's files, which some copies mend.
_FRAME = re.compile(r"an?|any|the|this|is|are|there|do|does|in|of|show|contain|iman?ge|picture|photo")

Pairs = Sequence[tuple[Record, Question]]


def check_pairing(pairs: Pairs, suite: Suite, prompt_fields: Sequence[str]) -> None:
    problems: dict[int, str] = {}  # one for each record
    for field in PHOTO_FIELDS:
        problems |= _other_photos(pairs, suite, field)
    for field in prompt_fields:
        problems |= _other_questions(pairs, suite, field)
    refuse([problems[position] for position in sorted(problems)])


def _texts(pairs: Pairs, field: str) -> dict[int, str]:
    values = (record.fields.get(field) for record, _ in pairs)
    return {position: value for position, value in enumerate(values) if isinstance(value, str) and value}


def _other_photos(pairs: Pairs, suite: Suite, field: str) -> dict[int, str]:
    def stem(name: str) -> str:
        return PureWindowsPath(name.strip()).stem  # which splits at either kind of slash

    given = _texts(pairs, field)
    if not given or {stem(q.image) for q in suite.questions}.isdisjoint(map(stem, given.values())):
        return {}  # The photos go by other names here.
    return {
        i: f"{pairs[i][0].origin}: is about {name}, but {pairs[i][1].origin} asks about {pairs[i][1].image}"
        for i, name in given.items()
        if stem(name) != stem(pairs[i][1].image)
    }


def _words(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W_]+", text.lower()))


def _topic(text: str) -> tuple[str, ...]:
    """The words that tell a question from others, without any instruction that follows it."""
    return tuple(word for word in _words(text.partition("?")[0]) if not _FRAME.fullmatch(word))


def _other_questions(pairs: Pairs, suite: Suite, field: str) -> dict[int, str]:
    given = _texts(pairs, field)
    if not given:
        return {}
    texts = {question.text for question in suite.questions}
    topics, vocabulary = set(map(_topic, texts)), {word for text in texts for word in _words(text)}
    # An instruction that all records share names no question, and a translation none that can be checked.
    instruction = len(set(given.values())) == 1 and "?" not in next(iter(given.values()))
    if instruction or not any(len(vocabulary.intersection(_words(text))) > 1 for text in given.values()):
        return {}

    def fits(prompt: str, question: Question) -> bool:
        if _topic(prompt) in topics:
            return _topic(prompt) == _topic(question.text)
        words = _words(prompt)
        return all(any(word.startswith(own) for word in words) for own in _topic(question.text))

    return {
        i: f"{pairs[i][0].origin}: answers {text!r:.200}, but {pairs[i][1].origin} asks {pairs[i][1].text!r}"
        for i, text in given.items()
        if not fits(text, pairs[i][1])
    }
