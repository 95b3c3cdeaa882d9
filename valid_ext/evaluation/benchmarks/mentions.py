"""Which of COCO's classes a caption mentions, by CHAIR's synonym list and special cases."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Self

from valid_ext.evaluation.readers.records import read_lines

# Punctuation is a token, so that "it is hot. Dogs ..." holds no hot dog.
_TOKEN = re.compile(r"[^\W_]+(?:-[^\W_]+)*|\S")

# A word's ending, and what a plural may have in its place.
_PLURALS = [
    *[("", "s"), ("(s|x|ch|sh|o)", r"\1es"), ("y", "ies"), ("fe?", "ves")],
    *[("man", "men"), ("child", "children"), ("goose", "geese"), ("mouse", "mice")],
]
_ANIMALS = (
    *("bird", "cat", "dog", "horse", "sheep", "cow"),
    *("elephant", "bear", "zebra", "giraffe", "animal", "cub"),
)
# Pairs of words that would otherwise name a wrong class, and what each stands for.
_SPECIAL_PAIRS = {
    **{f"{age} {animal}": animal for age in ("baby", "adult") for animal in _ANIMALS},
    "passenger jet": "jet",
    "passenger train": "train",
    "toilet seat": "toilet",
    "home plate": "",
    "train track": "",
}


class Mention(NamedTuple):
    name: str  # the class
    start: int  # where in the caption its words are
    end: int


class Vocabulary:
    def __init__(self, classes: Mapping[str, str]) -> None:
        """`classes` gives the class that each word or pair of words names."""
        self.classes = dict(classes)
        self._pairs = {name: name for name in self.classes if name.count(" ") == 1} | _SPECIAL_PAIRS
        # Pluralising the known words is safe; singularising unknown ones turns "bus" into "bu".
        words = sorted({word for name in (*self.classes, *self._pairs) for word in name.split()})
        self._singular = {
            re.sub(f"{end}$", plural, word, count=1): word for word in words for end, plural in _PLURALS
        }
        self._singular |= {word: word for word in words}

    @classmethod
    def read(cls, path: Path) -> Self:
        """From a synonym list: a line for each class, with its name first and commas between."""
        rows = [[name.strip() for name in line.lower().split(",")] for _, line in read_lines(path)]
        return cls({name: row[0] for row in rows for name in row if name})

    def find(self, caption: str) -> list[Mention]:
        """In order, and with repeats."""
        tokens = list(_TOKEN.finditer(caption))
        words = [self._singular.get(word := token[0].lower(), word) for token in tokens]
        found, first = [], 0
        while first < len(words):
            pair = self._pairs.get(" ".join(words[first : first + 2]))
            name, last = (words[first], first) if pair is None else (pair, first + 1)
            if name in self.classes:
                found.append((name, tokens[first].start(), tokens[last].end()))
            first = last + 1
        toilet = any(name == "toilet" for name, *_ in found)  # A seat anywhere near one is no chair.
        return [
            Mention(self.classes[name], *span) for name, *span in found if not (toilet and name == "seat")
        ]

    def mentions(self, caption: str) -> list[str]:
        """The class of each mention."""
        return [mention.name for mention in self.find(caption)]
