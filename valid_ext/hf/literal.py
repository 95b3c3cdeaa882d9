"""Keeps a question text, whatever control tokens it spells.

A mark goes inside each such token, so that no template, processor or tokenizer finds it. A copy of the
processor then drops the marks as it splits the text into words, which leaves the token's plain pieces.
"""

import copy
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tokenizers import pre_tokenizers

from valid_ext.errors import InputError

_MARK = "\ufdd0"  # a noncharacter: Unicode keeps it for a program's own use, and normalisers leave it be
_NOT_TEXT = re.compile(f"[{_MARK}\ud800-\udfff]")
_ORDINARY = re.compile(r"[\w\s▁]*")  # vocabularies also add plain words, and runs of white space
_TOKENIZERS = ("tokenizer", "qformer_tokenizer")


def _can_unmark(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "backend_tokenizer")  # one from the `tokenizers` library


def _control_tokens(tokenizer: Any) -> dict[int, str]:
    if not _can_unmark(tokenizer):
        return {tokenizer.convert_tokens_to_ids(token): token for token in tokenizer.all_special_tokens}
    return {
        number: token.content
        for number, token in tokenizer.added_tokens_decoder.items()
        if token.special or not _ORDINARY.fullmatch(token.content)
    }


class LiteralText:
    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self._controls = {
            name: _control_tokens(getattr(processor, name))
            for name in _TOKENIZERS
            if hasattr(processor, name)
        }

    def escape(self, question: str) -> str:
        """The question with a mark in each control token. Most have none, and come back as they are."""
        if found := _NOT_TEXT.search(question):
            raise InputError(f"a question holds U+{ord(found[0]):04X}, which is not a character")
        while places := {place for name in self._controls for place in self._places(name, question)}:
            question = "".join(c + _MARK * (i in places) for i, c in enumerate(question))
        return question

    def processor_for(self, prompts: Sequence[str]) -> Any:
        """The processor that reads these escaped texts."""
        return self._unmarking if any(_MARK in prompt for prompt in prompts) else self._processor

    def _places(self, name: str, text: str) -> list[int]:
        """Where each control token starts. The tokenizer is asked, as it may fold case and width first."""
        tokenizer, controls = getattr(self.processor_for([text]), name), self._controls[name]
        if not _can_unmark(tokenizer):
            if spelled := [token for token in controls.values() if token in text]:
                raise InputError(f"this model's tokenizer cannot read {spelled[0]} in a question as text")
            return []
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        places = []
        for number, (start, end) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True):
            spelling = text[start:end].strip()
            # A word that is not in the vocabulary also gives the unknown token.
            if number in controls and (number != tokenizer.unk_token_id or spelling == controls[number]):
                if len(spelling) < 2 or _MARK in spelling:
                    raise InputError(f"this model cannot read {controls[number]!r} in a question as text")
                places.append(text.index(spelling, start))
        return places

    @cached_property
    def _unmarking(self) -> Any:
        processor = copy.copy(self._processor)
        for name in self._controls:
            tokenizer = copy.deepcopy(getattr(processor, name))
            setattr(processor, name, tokenizer)
            if not _can_unmark(tokenizer):
                raise InputError("this model's tokenizer cannot read a control token in a question as text")
            core = tokenizer.backend_tokenizer
            own = core.pre_tokenizer or pre_tokenizers.Sequence([])
            # Last, or a space would be put before the second piece. By then the mark may be spelt in bytes.
            mark = "".join(word for word, _ in own.pre_tokenize_str(f"<{_MARK}")).partition("<")[2]
            core.pre_tokenizer = pre_tokenizers.Sequence([own, pre_tokenizers.Split(mark, "removed")])
        return processor
