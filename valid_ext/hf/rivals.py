"""Chooses next tokens for `Verify`, each with its rivals: those to try in its place if its sentence fails.

Rows go back on their own, so they stand at different steps, and the method and processors get one at a time.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from valid_ext.errors import InputError
from valid_ext.hf.contrasting import unless_settled
from valid_ext.hf.sampling import draw
from valid_ext.hf.streams import Streams
from valid_ext.methods.drafts import Rival
from valid_ext.methods.method import with_same_change

_RIVALS = 3  # kept for each token


class Row(NamedTuple):
    number: int  # in the caller's batch
    text: Tensor  # [1, columns]: its prompt and its draft
    length: int  # of its draft


class Chooser:
    """`before` and `after` are the logits processors on each side of the contrast.

    `numbers` gives each step's random numbers for all rows of `streams`, or is None for greedy decoding.
    """

    def __init__(self, streams: Streams, before: Any, after: Any, numbers: Iterator[Tensor] | None) -> None:
        self._batch_size, self._first_step = len(streams), streams.steps
        self._before, self._after, self._numbers = before, after, numbers
        self._drawn: list[Tensor] = []  # by place in the answer

    def choose(self, streams: Streams, rows: list[Row]) -> list[tuple[int, list[Rival]]]:
        """For each of these rows, which are those of `streams`."""
        own = logits = streams.logits().to(streams.device)
        if self._before:
            logits = torch.stack(list(map(self._processed, rows, own)))
        tokens = draw(self._scores(streams, rows, own, logits), self._uniform(rows))
        if self._before:
            tokens = unless_settled(tokens, own, logits)
        if (tokens < 0).any():
            raise InputError("a logits processor or the method left no token to choose")
        return list(zip(tokens.tolist(), _rivals(logits, tokens), strict=True))

    def _processed(self, row: Row, logits: Tensor) -> Tensor:
        """Bans and penalties may hold something for each row, so the row stands in for its whole batch."""
        count = self._batch_size
        return self._before(row.text.expand(count, -1), logits.float().repeat(count, 1))[row.number]

    def _scores(self, streams: Streams, rows: list[Row], own: Tensor, logits: Tensor) -> Tensor:
        """What tokens are drawn from. `own` is the base's logits as they came, and `logits` as processed."""
        whole = streams.method
        methods = (
            [whole.for_rows([i]) for i in range(len(rows))] if whole.row_counts() else [whole] * len(rows)
        )
        steps = [self._first_step + row.length for row in rows]
        contested = None
        if streams.sleeping:
            contested = torch.cat(
                [each.contested(logits[i, None], steps[i]) for i, each in enumerate(methods)]
            )
        layer_logits = streams.layer_logits(contested).to(logits.device)
        streams.require_finite(own, layer_logits)
        if self._before:
            layer_logits = with_same_change(layer_logits, own, logits)
        results = (
            each.contrast(logits[i, None], layer_logits[i, None], steps[i]) for i, each in enumerate(methods)
        )
        return torch.cat([self._after(row.text, result) for row, result in zip(rows, results, strict=True)])

    def _uniform(self, rows: list[Row]) -> Tensor | None:
        """With seeds, a place in a row gets the number that it has without Verify."""
        if self._numbers is None:
            return None
        while len(self._drawn) <= max(row.length for row in rows):
            self._drawn.append(next(self._numbers))
        return torch.stack([self._drawn[row.length][row.number] for row in rows])


def _rivals(logits: Tensor, tokens: Tensor) -> Iterator[list[Rival]]:
    """They come from the model's logits, since a method's cut may leave none."""
    values, ids = logits.topk(min(_RIVALS + 1, logits.shape[1]))
    gaps = logits.gather(1, tokens[:, None]).float() - values.float()
    for token, *likeliest in zip(tokens.tolist(), gaps.tolist(), ids.tolist(), strict=True):
        others = [(gap, rival) for gap, rival in zip(*likeliest, strict=True) if rival != token]
        yield [(gap, rival) for gap, rival in others if gap < torch.inf][:_RIVALS]
