"""Runs transformers' `generate` with the stream engine in place of the model."""

from collections import deque
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList
from transformers.modeling_outputs import CausalLMOutput

from valid_ext.errors import InputError
from valid_ext.hf.compat import copy_sharing_weights
from valid_ext.hf.streams import Streams
from valid_ext.hf.trace import Step, describe_step


class Driver:
    """Stands in for the model's forward and its logits processors up to the sampling ones, for one call."""

    def __init__(
        self, streams: Streams, config: Any, trace: list[Step] | None, seeds: Sequence[int] | None
    ) -> None:
        self.streams, self.config, self.trace = streams, config, trace
        self.beams = (config.num_beams or 1) > 1
        self.copies = max(config.num_beams or 1, config.num_return_sequences or 1)
        self.sampler = None
        if seeds is not None and config.do_sample:
            self.sampler = _Sampler(seeds, bool(config.output_scores and config.return_dict_in_generate))
        self.before = LogitsProcessorList()
        self.started = False
        self.advanced = 0  # generated tokens that the streams hold
        self.pads = False  # whether `generate` pads a row that has stopped
        self.stopped: Tensor | None = None  # by row; never set in a beam search
        self.lengths: Any = 0  # each row's count of tokens before its padding
        self.surplus = False  # whether `generate` is going to undo this step
        # A NaN result stops the search through the flag that `generate` reads anyway, and is looked into
        # afterwards, so that no step waits for the device. That flag may be read a step late.
        self.failed: Any = False
        self.recent: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=2)

    def run(self, **arguments: Any) -> Any:
        streams, config = self.streams, self.config
        start = 1 if streams.runner.config.is_encoder_decoder else arguments["input_ids"].shape[1]
        arguments |= {"use_cache": True, "cache_implementation": None, "compile_config": None}
        if self.beams:  # for `beam_indices`, which tell each sequence's length
            arguments["return_dict_in_generate"] = True
        if (streamer := arguments.get("streamer")) is not None:
            arguments["streamer"] = SimpleNamespace(
                put=lambda tokens: None if self.failed else streamer.put(tokens), end=streamer.end
            )
        output = self.puppet().generate(**arguments)
        if self.failed:
            self._explain()

        sequences = output if torch.is_tensor(output) else output.sequences
        if config.return_dict_in_generate:
            if config.use_cache is not False:
                output[streams.runner.cache_name] = streams.base_cache()
            if self.sampler is not None and config.output_scores:
                output["scores"] = tuple(self.sampler.scores[: len(output.scores)])
        self._finish(sequences[:, start:], output.beam_indices if self.beams else None)
        return output if config.return_dict_in_generate else sequences

    def _explain(self) -> None:
        for rows, logits, layer_logits in self.recent:
            self.streams.require_finite(logits[rows], layer_logits[rows])
        raise InputError("the next token's scores are NaN: a logits processor or the method made them so")

    def _finish(self, tokens: Tensor, beam_indices: Tensor | None) -> None:
        """Leave the streams after `tokens`, the returned ones."""
        streams = self.streams
        if beam_indices is not None:  # the live beams are not the sequences that won
            each = self.config.num_return_sequences or 1
            streams.retract(self.advanced)
            streams.select([row // each * self.copies for row in range(len(tokens))])
            kept = beam_indices >= 0
            kept[:, 0] = True  # a cut may leave fewer sequences than were asked for; the rest are padding
            streams.advance(tokens, kept)
        elif self.pads and (self.lengths < tokens.shape[1]).any():
            streams.retract(self.advanced)
            streams.advance(
                tokens, torch.arange(tokens.shape[1], device=tokens.device) < self.lengths[:, None]
            )
        else:
            streams.advance(tokens[:, self.advanced :])

    def puppet(self) -> Any:
        """The model as `generate` sees it."""
        twin = copy_sharing_weights(self.streams.runner.module)
        vars(twin).update(
            forward=self.forward,  # it takes no `position_ids`, so `generate` works out none
            prepare_inputs_for_generation=lambda input_ids, **kwargs: {"input_ids": input_ids},
            _get_logits_processor=self.processors,
            _get_stopping_criteria=self.criteria,
            _reorder_cache=self.reorder,
            _forward_hooks={},
            _forward_pre_hooks={},
        )
        return twin

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Any = None,
        encoder_outputs: Any = None,
        return_dict: bool = True,
    ) -> Any:
        """`generate` reads this signature to see what it may pass."""
        streams = self.streams
        # On MPS `generate` learns a step late that all rows have stopped. That step must not be taken where
        # it would show, in a trace or a returned cache.
        if self.stopped is not None and (self.trace is not None or self.config.return_dict_in_generate):
            self.surplus = bool(self.stopped.all())
        if not self.started:
            if self.copies > 1:
                streams.select([row for row in range(len(streams)) for _ in range(self.copies)])
        elif not self.surplus:
            streams.advance(input_ids[:, -1])
            self.advanced += 1
            self._rest_stopped()
        self.started = True
        return CausalLMOutput(logits=streams.logits()[:, None])

    def _rest_stopped(self) -> None:
        needed = len(self.streams) == 1 or self.streams.policy == "joint" or self.trace is not None
        if self.pads and self.stopped is not None and not needed:
            self.streams.drop_references(self.stopped.nonzero().flatten().tolist())

    def reorder(self, cache: Any, beams: Tensor) -> Any:
        self.streams.select(beams)
        return cache

    def criteria(self, **named: Any) -> Any:
        every = self.streams.runner.module._get_stopping_criteria(**named)
        self.pads = not self.beams and any(hasattr(each, "eos_token_id") for each in every)
        return _Criteria(every, self.stop)

    def stop(self, criteria: Any, input_ids: Tensor, scores: Any, **named: Any) -> Tensor:
        if self.sampler is not None and scores is not None:
            scores = tuple(self.sampler.scores)
        done = criteria(input_ids, scores, **named) | self.failed
        if not self.beams:
            earlier = torch.zeros_like(done) if self.stopped is None else self.stopped
            self.stopped, self.lengths = earlier | done, self.lengths + ~earlier
        return done

    def processors(self, generation_config: Any, logits_processor: Any = None, **named: Any) -> Any:
        contrast = self.contrast
        every = self.streams.runner.module._get_logits_processor(
            generation_config=generation_config,
            logits_processor=LogitsProcessorList([*(logits_processor or ()), contrast]),
            **named,
        )
        place = every.index(contrast)
        self.before = LogitsProcessorList(every[:place])
        return LogitsProcessorList([*every[place:], *([self.sampler] if self.sampler else [])])

    def contrast(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self.surplus:
            return torch.zeros_like(scores)
        streams, method = self.streams, self.streams.method
        logits = self.before(input_ids, scores.clone()) if self.before else scores
        contested = None
        if self.trace is None and streams.can_skip_references:
            contested = method.contested(logits, streams.steps)
            if self.pads and self.stopped is not None:
                contested &= ~self.stopped
        layer_logits = own = streams.layer_logits(contested).to(logits.device)
        if self.before:
            # References get the base's masks and penalties, or the contrast would amplify them.
            layer_logits = own + (logits - scores).nan_to_num(0, 0, -torch.inf)[:, None]
        result = method.contrast(logits, layer_logits, streams.steps)
        if self.trace is not None:
            self.trace.append(describe_step(method, logits, layer_logits, result))
        if self.before:
            # Beams are ranked with what bans and penalties took from them, which the op normalises away.
            level = logits.logsumexp(-1, keepdim=True) if self.beams else logits.amax(-1, keepdim=True)
            # A processor that bans every token, or forces one with +inf, leaves nothing to contrast.
            settled = level.isinf() & scores.amax(-1, keepdim=True).isfinite()
            result = torch.where(settled, logits, result + level if self.beams else result)
        return self._watch(result, scores, own)

    def _watch(self, result: Tensor, logits: Tensor, layer_logits: Tensor) -> Tensor:
        """Note the rows whose result is NaN, and make them harmless to a sampler."""
        broken = result.amax(-1).isnan()
        rows = broken
        if self.stopped is not None:  # only tokens that are kept count
            rows = broken & ~(self.stopped if self.pads else self.stopped.all())
        self.failed = rows.any() | self.failed
        self.recent.append((rows, logits, layer_logits))
        return result.masked_fill(broken[:, None], 0) if self.config.do_sample or self.beams else result


class _Criteria(StoppingCriteriaList):
    """Stopping criteria that are called through `stop`."""

    def __init__(self, criteria: Any, stop: Callable[..., Tensor]) -> None:
        super().__init__(criteria)
        self.stop = stop

    def __call__(self, input_ids: Tensor, scores: Any, **named: Any) -> Tensor:
        return self.stop(super().__call__, input_ids, scores, **named)


class _Sampler:
    """Draws each row's token with that row's generator, and leaves `generate` no other to draw."""

    def __init__(self, seeds: Sequence[int], keep_scores: bool) -> None:
        self.generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        self.keep_scores = keep_scores
        self.scores: list[Tensor] = []  # what each step drew from

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self.keep_scores:
            self.scores.append(scores)
        draws = torch.stack(
            [torch.rand(1, generator=g, dtype=torch.float64, device="cpu") for g in self.generators]
        )
        totals = scores.softmax(-1).cpu().double().cumsum(-1)
        tokens = torch.searchsorted(totals, draws * totals[:, -1:], right=True)
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens.to(scores.device), 0.0)
