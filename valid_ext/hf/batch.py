"""Streams that share a KV cache and go through the language model together."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from valid_ext.hf import caches
from valid_ext.hf.prompts import TOKEN_TYPES, Prompt, placed_after, positions_after
from valid_ext.hf.runner import LanguageModelRunner
from valid_ext.hf.transfers import indices

StreamId = tuple[int, int]  # the row, and which of its streams; 0 is the base
_BY_STREAM = ("mask", "position", "encoded", "logits")


class StreamBatch:
    """Streams that have read their prompts, and the same number of the tokens that follow."""

    mask: Tensor  # [streams, columns]: of the cache, or of an encoder's input
    position: Tensor | None = None  # of the last token
    encoded: Tensor | None = None  # an encoder's output
    logits: Tensor  # [streams, 1 + exits, V]; a decoder that has read no token has none

    def __init__(
        self, runner: LanguageModelRunner, ids: list[StreamId], prompt: Prompt, read: int = 0
    ) -> None:
        """`read` counts the tokens that `prompt` already ends with."""
        self.runner, self.ids, self.read = runner, ids, read
        self.cache = caches.new_cache(runner.config, runner.static_length)
        self.mask, self._padded = prompt["attention_mask"][:, :0], False
        if runner.config.is_encoder_decoder:
            self.mask = prompt["attention_mask"]
            encoder = runner.module.get_encoder()
            self.encoded = encoder(inputs_embeds=prompt["inputs_embeds"], attention_mask=self.mask)[0]
        else:
            self.read_prompt(prompt)

    @property
    def rows(self) -> Tensor:
        return indices(tuple(row for row, _ in self.ids), self.mask.device)

    def diverging(self, ids: list[StreamId], sources: list[int], prompt: Prompt, count: int) -> Self:
        """New streams that read `prompt`, but take its first columns from the present streams `sources`."""
        new = copy.copy(self)
        new.ids, new.read, new.position = ids, 0, None
        new.cache = caches.first_columns(self.cache, indices(tuple(sources), self.mask.device), count)
        new.mask = prompt["attention_mask"][:, :count]
        new._padded = not new.mask.all()
        new.read_prompt({name: value[:, count:] for name, value in prompt.items()})
        return new

    def read_prompt(self, prompt: Prompt) -> None:
        """Read a prompt, or a later part of one, which has a row for each stream."""
        mask = prompt["attention_mask"]
        if self.position is not None:
            prompt = placed_after(self.position, prompt)
        if "position_ids" in prompt:
            self.position = prompt["position_ids"][:, -1:]
        inputs = prompt | self._longer_mask(mask, not mask.all())
        for name in prompt.keys() & TOKEN_TYPES:  # Gemma looks them up by the cache's columns
            inputs[name] = torch.nn.functional.pad(prompt[name], (self.mask.shape[1] - mask.shape[1], 0))
        self.logits = self.runner(mask[:, :0].long(), self.cache, **inputs)

    def _longer_mask(self, new: Tensor, padded: bool) -> dict[str, Any]:
        self.mask, self._padded = torch.cat([self.mask, new], 1), self._padded or padded
        # None is the faster path, but only a mask tells flash attention where a static cache's keys end.
        return {"attention_mask": self.mask if self._padded or self.runner.static_length else None}

    def catch_up(self, tokens: Tensor, mask: Tensor, padded: bool) -> None:
        """Read what is new in `tokens`, `[rows, count]`, in one forward."""
        if self.read == tokens.shape[1]:
            return
        rows = self.rows.to(tokens.device)
        tokens, new = tokens[rows, self.read :], mask[rows, self.read :]
        self.read += tokens.shape[1]
        if self.encoded is not None:
            inputs = {"encoder_outputs": BaseModelOutput(self.encoded), "attention_mask": self.mask}
            if padded:
                inputs["decoder_attention_mask"] = mask[rows]
        else:
            inputs = self._longer_mask(new, padded)
        if self.position is not None:
            inputs["position_ids"] = positions_after(self.position, new)
            self.position = inputs["position_ids"][:, -1:]
        self.logits = self.runner(tokens, self.cache, **inputs)

    def forget(self, kept: Tensor) -> None:
        """Hide the tokens that `kept`, `[rows, count]`, does not mark, and drop those past its end.

        The logits are then stale, until the next token is read.
        """
        start, read = self.mask.shape[1] - self.read, min(self.read, kept.shape[1])
        mask = torch.cat([self.mask[:, :start], kept[self.rows, :read].to(self.mask)], 1)
        if self.position is not None:
            lost = self.mask.sum(1) - mask.sum(1)
            self.position = self.position - lost.view(-1, *[1] * (self.position.ndim - 1))
        if read < self.read:
            self.cache.crop(read - self.read)
        self.mask, self.read, self._padded = mask, read, not mask.all()

    def rearrange(self, ids: list[StreamId], sources: list[int]) -> None:
        """Become the streams `ids`, each continuing the present one at that index."""
        if sources != list(range(len(self.ids))):
            self._select(sources)
        self.ids = ids

    def _select(self, sources: list[int]) -> None:
        self._move(indices(tuple(sources), self.mask.device), None)

    def _move(self, sources: Tensor, recent: int | None) -> None:
        """`recent`, if known, counts the last columns, in which alone a stream and its source differ."""
        for name in vars(self).keys() & _BY_STREAM:
            tensor = getattr(self, name)
            setattr(self, name, tensor.index_select(0, sources.to(tensor.device)))
        caches.follow_rows(self.cache, sources, recent)

    def follow(self, rows: Tensor) -> None:
        """Have each row's streams go on from those of the row named for it, which has the same prompt."""
        count, device = len(rows), self.mask.device
        order = tuple(sorted(range(len(self.ids)), key=lambda i: self.ids[i][::-1]))  # by stream, then row
        firsts = {i: place - place % count for place, i in enumerate(order)}
        places = indices(tuple(firsts[i] for i in range(len(order))), device) + rows.to(device)[self.rows]
        self._move(indices(order, device)[places], self.read)

    def branch(self, ids: list[StreamId], sources: list[int]) -> Self:
        """As `rearrange`, but in an independent copy."""
        clone = copy.copy(self)
        clone.cache, clone.ids = caches.share(self.cache), ids
        clone._select(sources)
        return clone

    def absorb(self, others: Sequence[Self]) -> None:
        """Take over the streams of batches that have read as far."""
        if not others:
            return
        batches = [self, *others]
        self.ids = [each for batch in batches for each in batch.ids]
        self._padded = any(batch._padded for batch in batches)
        for name in vars(self).keys() & _BY_STREAM:
            setattr(self, name, torch.cat([getattr(batch, name) for batch in batches]))
        caches.absorb(self.cache, [batch.cache for batch in others])
