"""Which rows of one call have ended, and whether a step has failed. No step waits for a GPU to know."""

from collections import deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList

from valid_ext.errors import InputError
from valid_ext.hf.sampling import SeededSampler
from valid_ext.hf.streams import Streams
from valid_ext.hf.transfers import HostCopy


class Stopping:
    """A NaN result stops the search through the flag that `generate` reads anyway, perhaps a step late.

    Its cause is looked for afterwards.
    """

    def __init__(self, beams: bool, sampler: SeededSampler | None) -> None:
        self._beams, self._sampler = beams, sampler
        self.pads = False  # whether `generate` pads a row that has stopped
        self.stopped: Tensor | None = None  # by row; never set in a beam search
        self.lengths: Any = 0  # each row's count of tokens before its padding
        self._stopped_on_host: HostCopy | None = None
        self._failed: Any = False
        self._unstreamed: deque[HostCopy] | None = None  # `_failed` at each step that is yet to be streamed
        self._last_steps: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=2)

    @property
    def padded(self) -> Tensor | None:
        """The rows whose next token is padding, whatever is chosen for them."""
        return self.stopped if self.pads else None

    def stopped_rows(self) -> set[int]:
        flags = self._stopped_on_host.read() if self._stopped_on_host else ()
        return {row for row, stopped in enumerate(flags) if stopped}

    def watch(self, criteria: Any) -> StoppingCriteriaList:
        """The criteria to give `generate` in place of these."""
        self.pads = not self._beams and any(hasattr(each, "eos_token_id") for each in criteria)
        return _Criteria(criteria, self._stop)

    def _stop(self, criteria: Any, input_ids: Tensor, scores: Any, **named: Any) -> Tensor:
        if self._sampler is not None and scores is not None:
            scores = tuple(self._sampler.scores)
        done = criteria(input_ids, scores, **named) | self._failed
        if not self._beams:
            earlier = torch.zeros_like(done) if self.stopped is None else self.stopped
            self.stopped, self.lengths = earlier | done, self.lengths + ~earlier
            self._stopped_on_host = HostCopy(self.stopped)
        return done

    def guard(self, streamer: Any) -> Any:
        """A streamer that passes on no token of a step that failed."""
        unstreamed = self._unstreamed = deque()

        def put(tokens: Tensor) -> None:
            if not (unstreamed and unstreamed.popleft().read()):
                streamer.put(tokens)

        return SimpleNamespace(put=put, end=streamer.end)

    def note_step(self, broken: Tensor, logits: Tensor, layer_logits: Tensor) -> None:
        """`broken` marks the rows for which these logits gave no result."""
        if self.stopped is not None:  # only tokens that are kept count
            broken = broken & ~(self.stopped if self.pads else self.stopped.all())
        self._failed = broken.any() | self._failed
        if self._unstreamed is not None:
            self._unstreamed.append(HostCopy(self._failed))
        self._last_steps.append((broken, logits, layer_logits))

    def raise_if_failed(self, streams: Streams) -> None:
        if not self._failed:
            return
        for rows, logits, layer_logits in self._last_steps:
            streams.require_finite(logits[rows], layer_logits[rows])
        raise InputError("the next token's scores are NaN: a logits processor or the method made them so")


class _Criteria(StoppingCriteriaList):
    """Stopping criteria that are called through `stop`."""

    def __init__(self, criteria: Any, stop: Callable[..., Tensor]) -> None:
        super().__init__(criteria)
        self.stop = stop

    def __call__(self, input_ids: Tensor, scores: Any, **named: Any) -> Tensor:
        return self.stop(super().__call__, input_ids, scores, **named)
