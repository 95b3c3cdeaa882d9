"""Models that reason before they answer: the reasoning is no part of what is scored."""

import re
from collections.abc import Iterable

OPENING = "<think>"

# The opening mark is often the prompt's last token, and so missing from the reply.
_PAIRS = {OPENING: "</think>", "<thinking>": "</thinking>", "[THINK]": "[/THINK]", "◁think▷": "◁/think▷"}
MARKS = (*_PAIRS, *_PAIRS.values())
_OPENS = re.compile("|".join(map(re.escape, _PAIRS)), re.IGNORECASE)
_CLOSES = re.compile("|".join(map(re.escape, _PAIRS.values())), re.IGNORECASE)
_WRAPPERS = re.compile(r"</?answer>|<\|(?:begin|end)_of_box\|>")


def final_answer(reply: str) -> str | None:
    """What follows the reasoning, or None if the reply ends inside it. Any other reply is unchanged."""
    *thoughts, answer = _CLOSES.split(reply)
    if _OPENS.search(answer):
        return None
    bare = _WRAPPERS.sub("", answer)
    return bare.strip() if thoughts or bare != answer else reply


def unfinished_notes(replies: Iterable[str]) -> list[str]:
    """A note for the reader of the scores, if any reply was cut off."""
    count = sum(final_answer(reply) is None for reply in replies)
    return (
        [f"{count} replies end inside their reasoning and count as no answer; allow more new tokens."]
        if count
        else []
    )
