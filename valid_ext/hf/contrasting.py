"""One step of `generate`: bans and penalties on the base, then the references, then the method's rule."""

from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from valid_ext.hf.stopping import Stopping
from valid_ext.hf.streams import Streams
from valid_ext.hf.trace import Step, describe_step
from valid_ext.methods.method import with_same_change


class Contrast:
    """A logits processor, which also runs those that `generate` has put `before` it."""

    def __init__(self, streams: Streams, stopping: Stopping, config: Any, trace: list[Step] | None) -> None:
        self._streams, self._stopping, self._trace = streams, stopping, trace
        self._beams, self._samples = (config.num_beams or 1) > 1, config.do_sample
        self.before = LogitsProcessorList()
        self.surplus = False  # whether `generate` is going to undo this step
        self._paused: set[int] = set()  # stopped rows whose references no longer run

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self.surplus:
            return torch.zeros_like(scores)
        method = self._streams.method
        logits, layer_logits, own = self._operands(input_ids, scores)
        result = method.contrast(logits, layer_logits, self._streams.steps)
        if self._trace is not None:
            self._trace.append(describe_step(method, logits, layer_logits, result))
        if self.before:
            # Beams are ranked with what bans and penalties took from them, which the op normalises away.
            level = logits.logsumexp(-1, keepdim=True) if self._beams else logits.amax(-1, keepdim=True)
            settled = _settled(level[:, 0], scores)[:, None]
            result = torch.where(settled, logits, result + level if self._beams else result)
        broken = result.amax(-1).isnan()
        self._stopping.note_step(broken, scores, own)
        # A sampler would fail on them.
        return result.masked_fill(broken[:, None], 0) if self._samples or self._beams else result

    def sample(self, input_ids: Tensor, scores: Tensor, uniform: Tensor | None, temperature: float) -> Tensor:
        """Each row's token, from the one op that writes no result."""
        logits, layer_logits, own = self._operands(input_ids, scores)
        tokens = self._streams.method.sample(logits, layer_logits, self._streams.steps, uniform, temperature)
        if self.before:
            tokens = unless_settled(tokens, scores, logits)
        self._stopping.note_step(tokens < 0, scores, own)
        return tokens.clamp_min(0)

    def pause_stopped_rows(self) -> None:
        streams, stopping = self._streams, self._stopping
        needed = len(streams) == 1 or streams.policy == "joint" or self._trace is not None
        if stopping.pads and not needed and (stopped := stopping.stopped_rows()) != self._paused:
            self._paused = stopped
            streams.pause_references(stopped)

    def _operands(self, input_ids: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The op's two inputs, and the references' logits as they came."""
        streams = self._streams
        logits = self.before(input_ids, scores.to(torch.float32, copy=True)) if self.before else scores
        contested: Any = [row for row in range(len(streams)) if row not in self._paused]
        if self._trace is None and streams.sleeping - self._paused:
            contested = streams.method.contested(logits, streams.steps)
            if (padded := self._stopping.padded) is not None:
                contested &= ~padded
        layer_logits = own = streams.layer_logits(contested).to(logits.device)
        if self.before:
            layer_logits = with_same_change(own, scores, logits)
        return logits, layer_logits, own


def unless_settled(tokens: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """`tokens`, or the processors' own choice in a row where they left nothing to contrast."""
    level, likeliest = after.max(-1)
    return torch.where(_settled(level, before), likeliest, tokens)


def _settled(level: Tensor, scores: Tensor) -> Tensor:
    """The rows in which a processor banned every token, or forced one with +inf: nothing to contrast."""
    return level.isinf() & scores.amax(-1).isfinite()
