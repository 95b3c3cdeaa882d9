"""Names, ids and a model's answers are shown, never obeyed."""

import re

# Control characters other than tab and newline, marks that reorder a line, and halves of a surrogate pair.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    r"""The text with those characters spelt out, as in `\x1b`."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def one_line(text: str) -> str:
    return " ".join(printable(text).split())
