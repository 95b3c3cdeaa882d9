"""The work on a batch that every method would repeat: its photos, the vision pass and the base's prompt."""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch

from valid_ext.hf.streams import Streams
from valid_ext.methods import Method, Reference


@dataclass(frozen=True)
class _Together(Method):
    """Only for its references, so that the vision pass keeps every layer that one of them reads."""

    methods: tuple[Method, ...]

    def references(self) -> tuple[Reference, ...]:
        return tuple(each for method in self.methods for each in method.references())


class SharedStart:
    """Gives each of these resolved methods the streams that `start` would, to the last bit."""

    def __init__(self, start: Callable[[Method], Streams], methods: Sequence[Method]) -> None:
        self._start, self._methods = start, tuple(methods)
        self._done: dict[Hashable, tuple[Streams, float]] = {}  # with the seconds that it took
        self.saved = 0.0  # the seconds of all the work that was handed out again

    def streams(self, method: Method) -> Streams:
        if len(self._methods) == 1:
            return self._start(method)
        seen = self._once("photos", lambda: self._start(_Together(self._methods)))

        def read() -> Streams:
            streams = seen.with_method(method)
            streams.logits()
            return streams

        # An instruction pads the base's prompt, and an early exit adds to its logits.
        references = method.references()
        texts = frozenset(filter(None, (each.instruction() for each in references)))
        exits = tuple(filter(None, (each.early_exit() for each in references)))
        return self._once((texts, exits), read).with_method(method)

    def _once(self, key: Hashable, work: Callable[[], Streams]) -> Streams:
        if key in self._done:
            self.saved += self._done[key][1]
        else:
            start, streams = time.perf_counter(), work()
            if (device := streams.model.device).type != "cpu":
                torch.accelerator.synchronize(device)
            self._done[key] = streams, time.perf_counter() - start
        return self._done[key][0]
