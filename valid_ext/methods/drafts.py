"""Verify's rule for one answer, free of any engine: when a sentence is checked, kept and written again."""

import re
from collections.abc import Callable, Collection, Sequence

from valid_ext.things import Thing, find_things, singulars

Rival = tuple[float, int]  # how many nats less likely than the chosen token, and the token

_SENTENCE_END = re.compile(r"""(?<!\d)[.!?]["')*]*$|[\u3002\uff01\uff1f]$|\S\s*\n$""")
_YES_OR_NO = re.compile(r"\b(yes|no|not)\b|n['\u2019]t\b", re.IGNORECASE)
# In a later sentence a "no" mostly describes, as in "No cars are near". Only one that stands alone answers.
_LATE_YES_OR_NO = re.compile(r"(^|\banswer( is)?)\W*\b(yes|no)[\s*\"']*([,.!]|$)", re.IGNORECASE)
_NEAR = 4  # tokens among which a try looks for a rival
_NEAR_TRIES = 2  # those that change the words before the thing; later ones start the sentence otherwise


class Draft:
    """An answer's tokens. The first `released` are final, and the rest are the sentence in hand.

    The first sentence holds any answer to a question, so its yes or no stays as it is, and so do the things
    that the prompt asks about. A later sentence stays as it is if it gives a yes or no of its own.
    """

    def __init__(self, decode: Callable[[list[int]], str], prompt: str, tries: int) -> None:
        self._decode, self._most_tries = decode, tries
        self._asked = singulars(prompt)
        self.tokens: list[int] = []
        self.released = 0
        self._rivals: list[list[Rival]] = []  # for each token in hand, the untried ones, the likeliest first
        self._first_try: list[int] = []
        self._tries = 0

    def add(self, token: int, rivals: Sequence[Rival]) -> None:
        self.tokens.append(token)
        self._rivals.append(list(rivals))

    @property
    def _sentence(self) -> str:
        return self._decode(self.tokens[self.released :])

    @property
    def at_sentence_end(self) -> bool:
        return bool(_SENTENCE_END.search(self._sentence))

    @property
    def _says_yes_or_no(self) -> bool:
        return bool((_LATE_YES_OR_NO if self.released else _YES_OR_NO).search(self._sentence))

    def things(self) -> list[Thing]:
        """Those of the sentence in hand that must be confirmed. Models deny many true parts and materials."""
        things = [] if self._says_yes_or_no else find_things(self._sentence)
        things = [thing for thing in things if thing.kind == "object"]
        if self.released:
            return things
        return [thing for thing in things if not singulars(thing.name.split()[-1]) & self._asked]

    def judge(self, denied: Collection[Thing]) -> bool:
        """Release the sentence, or put a rival in it and drop what follows. False if every try has failed."""
        hand = self.tokens[self.released :]
        if not self._tries:
            self._first_try = hand
        # A rewrite must add no yes or no that the model did not give, and must not empty the answer.
        spoilt = self._tries and (self._says_yes_or_no or not (self.released or self._sentence.strip()))
        if not denied and not spoilt:
            self._release(hand)
            return True
        start = min((thing.start for thing in denied), default=0)
        at = next((i for i in range(len(hand)) if len(self._decode(hand[: i + 1])) > start), 0)
        near, opening = range(max(0, at + 1 - _NEAR), at + 1), range(min(at + 1, _NEAR))
        for places in (near, opening) if self._tries < _NEAR_TRIES else (opening,):
            if self._tries < self._most_tries and (places_left := [i for i in places if self._rivals[i]]):
                place = min(places_left, key=lambda i: self._rivals[i][0])
                self.tokens[self.released + place :] = [self._rivals[place].pop(0)[1]]
                del self._rivals[place + 1 :]
                self._tries += 1
                return True
        self._release([] if self.released else self._first_try)  # never an empty answer
        return False

    def finish(self, end: list[int]) -> None:
        """Close an answer whose tries have failed."""
        self._release(end)

    def _release(self, sentence: list[int]) -> None:
        self.tokens[self.released :] = sentence
        self.released, self._rivals, self._tries = len(self.tokens), [], 0
