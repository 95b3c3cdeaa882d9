"""What a record itself says of its question and its photo.

Every split numbers its questions from 1, so an id proves little. People reword the prompt and move the
photos, so only a record that shows another question or another photo is refused.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from pathlib import PureWindowsPath

from valid_ext.evaluation.benchmarks.suite import Question, Suite
from valid_ext.evaluation.readers import fields
from valid_ext.evaluation.readers.records import Record
from valid_ext.reasoning import final_answer

# Words that say nothing of what is asked. "imange" is a misprint in POPE's files, which some copies mend.
_FRAME = re.compile(r"an?|any|the|this|is|are|there|do|does|in|of|show|contain|iman?ge|picture|photo")
_END = re.compile(r"\?|(?<=\S)\s+(?:please )?answer (?:yes or no|th\w+ question)", re.IGNORECASE)

Pairs = Sequence[tuple[Record, Question]]


@lru_cache(maxsize=1 << 15)
def _words(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W_]+", text.lower()))


@lru_cache(maxsize=1 << 15)
def _topic(text: str) -> tuple[str, ...]:
    """The words that tell a question from others, without any instruction that follows it."""
    return tuple(word for word in _words(_END.split(text)[0]) if not _FRAME.fullmatch(word))


def _path(name: str) -> PureWindowsPath:
    return PureWindowsPath(name.strip())  # which splits at either kind of slash


def _text(record: Record, name: str) -> str:
    return value if isinstance(value := record.fields.get(name), str) else ""


class Evidence:
    """The fields of a file's records that can be held against a suite's questions."""

    def __init__(self, records: Sequence[Record], suite: Suite, reply_field: str | None = None) -> None:
        self._texts = {question.text for question in suite.questions}
        self._topics = set(map(_topic, self._texts))
        self._by_stem: dict[str, list[Question]] = defaultdict(list)
        self._by_topic: dict[tuple[str, ...], list[Question]] = defaultdict(list)
        for question in suite.questions:
            self._by_stem[_path(question.image).stem].append(question)
            self._by_topic[_topic(question.text)].append(question)

        def values(name: str) -> set[str]:
            return {_text(record, name) for record in records} - {""}

        self.prompt_in_text = reply_field != "text" and self._text_is_prompt(records, suite)
        prompts = [*fields.PROMPT, *(["text"] if self.prompt_in_text else [])]
        vocabulary = {word for text in self._texts for word in _words(text)}
        # An instruction that all records share names no question, and a translation none that can be checked.
        self.prompt_fields = [
            name
            for name in prompts
            if len(given := values(name)) > 1 or "?" in "".join(given) or given & self._texts
            if any(len(vocabulary.intersection(_words(text))) > 1 or text in self._texts for text in given)
        ]
        # MME's files give a photo's name as the id. Photos that go by other names cannot be checked.
        named_ids = [name for name in fields.ID if any(map(_is_file, values(name)))]
        self.photo_fields = [
            name
            for name in (*fields.PHOTO, *named_ids)
            if any(_path(value).stem in self._by_stem for value in values(name))
        ]

    def _text_is_prompt(self, records: Sequence[Record], suite: Suite) -> bool:
        """A script that adds its reply to the question's own record leaves the question in `text`."""
        texts = [record.fields["text"] for record in records if isinstance(record.fields.get("text"), str)]
        if not suite.yes_no and len(texts) > 1 and len(set(texts)) == 1:
            return records[0].has("answer") or texts[0] in self._texts

        def asks(text: str) -> bool:
            _, mark, rest = (final_answer(text) or "").lower().rpartition("?")
            rest = re.sub(r"yes\W+(or\W+)?no", "", rest)  # An instruction may follow, but no answer.
            orders = re.search(r"\banswer\W+$", rest)  # "Answer yes or no.", after no question mark
            return text in self._texts or (bool(mark or orders) and not re.search(r"\b(yes|no|not)\b", rest))

        return 2 * sum(map(asks, texts)) > len(texts)

    def _fits(self, prompt: str, question: Question) -> bool:
        if _topic(prompt) in self._topics:
            return _topic(prompt) == _topic(question.text)
        return all(any(word.startswith(own) for word in _words(prompt)) for own in _topic(question.text))

    def conflict(self, record: Record, question: Question) -> str | None:
        """How the record shows that it is not about this question, if it does."""
        for prompt in filter(None, (_text(record, name) for name in self.prompt_fields)):
            if not self._fits(prompt, question):
                return (
                    f"{record.origin}: answers {prompt!r:.200}, but {question.origin} asks {question.text!r}"
                )
        for photo in filter(None, (_text(record, name) for name in self.photo_fields)):
            if _path(photo).stem != _path(question.image).stem:
                return f"{record.origin}: is about {photo}, but {question.origin} asks about {question.image}"
        return None

    def questions_of(self, record: Record) -> list[Question]:
        """The questions that the record could answer, going by its photo and its prompt alone."""
        photo, prompt = (
            next(filter(None, (_text(record, name) for name in names)), "")
            for names in (self.photo_fields, self.prompt_fields)
        )
        found = self._by_stem.get(_path(photo).stem, []) if photo else self._by_topic.get(_topic(prompt), [])
        if folders := {*_path(photo).parts[:-1], *(_text(record, name) for name in fields.CATEGORY)} - {""}:
            # Photos of one name in several folders, as in MME's tasks
            inside = [question for question in found if folders & set(_path(question.image).parts[:-1])]
            found = inside or [question for question in found if len(_path(question.image).parts) == 1]
        found = [question for question in found if not self.conflict(record, question)]
        return [question for question in found if _words(question.text) == _words(prompt)] or found


def _is_file(name: str) -> bool:
    return bool(re.search(r"\.(jpe?g|png)$", name, re.IGNORECASE))
