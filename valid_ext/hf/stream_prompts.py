"""Each stream's prompt, through the turns of a conversation."""

import copy
from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor

from valid_ext.errors import InputError
from valid_ext.hf.prompt_builder import PromptBuilder, embed_text
from valid_ext.hf.prompts import Prompt, extend, gather, join, widen, without_last
from valid_ext.hf.transcript import Transcript
from valid_ext.methods import Reference


class TurnPrompts:
    """What one batch of inputs gives each stream, all as wide. Stream 0 is the base.

    The references' are made when first needed, and the recorded vision layers are then let go.
    """

    def __init__(self, builder: PromptBuilder) -> None:
        self.builder: PromptBuilder | None = builder
        self.width = builder.width
        self._made = [widen(builder.base, self.width)]

    def __getitem__(self, stream: int) -> Prompt:
        if stream and (builder := self.builder) is not None:
            self._made = [self._made[0], *(widen(builder.prompt(r), self.width) for r in builder.references)]
            self.builder = None
        return self._made[stream]


class StreamPrompts:
    """Whole prompts: the first turn's, and any later turn that brought images, with the text between."""

    def __init__(self, first: TurnPrompts, model: Any, text_type: int) -> None:
        self._last: TurnPrompts | list[Prompt] = first  # by stream
        self.width = first.width
        self._earlier: tuple[StreamPrompts, Transcript] | None = None
        self._model, self._text_type = model, text_type

    def followed_by(self, transcript: Transcript, turn: TurnPrompts) -> Self:
        """With a prompt for each of the transcript's rows: all its text, and then `turn`."""
        longer = copy.copy(self)
        longer._earlier, longer._last = (self, copy.copy(transcript)), turn
        longer.width = self.width + len(transcript) + turn.width
        return longer

    def for_references(self, references: Sequence[Reference]) -> "StreamPrompts":
        builder = self._last.builder if isinstance(self._last, TurnPrompts) else None
        if builder is None or self._earlier is not None:
            raise InputError(
                "the method cannot change once references have run or images were added: start new streams"
            )
        return StreamPrompts(TurnPrompts(builder.for_references(references)), self._model, self._text_type)

    def base_alone(self, origins: Sequence[int], counts: Tensor) -> Self:
        """With only the base's prompts of these numbers, each less so many of its last tokens."""
        prompt, alone = without_last(self.of([(origin, 0) for origin in origins]), counts), copy.copy(self)
        alone._last, alone._earlier, alone.width = [prompt], None, prompt["attention_mask"].shape[1]
        return alone

    def of(self, keys: Sequence[tuple[int, int]]) -> Prompt:
        """A row for each prompt's number and stream."""
        last = gather([(self._last[stream], origin) for origin, stream in keys])
        if self._earlier is None:
            return last
        prompts, transcript = self._earlier
        return join(prompts.with_text(keys, transcript, len(transcript)), last)

    def with_text(self, ids: Sequence[tuple[int, int]], transcript: Transcript, count: int) -> Prompt:
        """For each row and stream, its prompt and then its first `count` tokens."""
        prompt = self.of([(transcript.origins[row], stream) for row, stream in ids])
        text = [row for row, _ in ids], slice(count)
        return extend(
            prompt, embed_text(self._model, transcript.tokens[text]), transcript.mask[text], self._text_type
        )
