"""Runs transformers' `generate` with the stream engine in place of the model."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList, TemperatureLogitsWarper
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput

from valid_ext.errors import InputError
from valid_ext.hf import beams, compat
from valid_ext.hf.sampling import SeededSampler, uniforms
from valid_ext.hf.streams import Streams
from valid_ext.hf.trace import Step, describe_step
from valid_ext.hf.transfers import HostCopy
from valid_ext.methods.method import with_same_change
from valid_ext.op.rule import MAX_ALPHA


class Adapter:
    """Stands in for the model's forward and its logits processors up to the sampling ones, for one call."""

    def __init__(
        self, streams: Streams, config: Any, trace: list[Step] | None, seeds: Sequence[int] | None
    ) -> None:
        self.streams, self.config, self.trace = streams, config, trace
        self.beams = (config.num_beams or 1) > 1
        self.copies = max(config.num_beams or 1, config.num_return_sequences or 1)
        self.numbers = self.sampler = None
        if seeds is not None and config.do_sample:
            self.numbers = uniforms(seeds, streams.latest(0).device)
            self.sampler = SeededSampler(
                self.numbers, bool(config.output_scores and config.return_dict_in_generate)
            )
        self.streamer: Any = None
        self.tokenizer: Any = None
        self.beam_scores = torch.empty(0)  # of the finished ones
        self.before = LogitsProcessorList()
        self.started = False
        self.advanced = 0  # generated tokens that the streams hold
        self.pads = False  # whether `generate` pads a row that has stopped
        self.stopped: Tensor | None = None  # by row; never set in a beam search
        self._stopped_on_host: HostCopy | None = None
        self.paused: set[int] = set()  # stopped rows whose references no longer run
        self.lengths: Any = 0  # each row's count of tokens before its padding
        self.surplus = False  # whether `generate` is going to undo this step
        # A NaN result stops the search through the flag that `generate` reads anyway, and is looked into
        # afterwards, so that no step waits for the device. That flag may be read a step late.
        self.failed: Any = False
        self._failed_on_host: deque[HostCopy] = deque()  # at each step whose tokens are yet to be streamed
        self.recent: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=2)

    def run(self, **arguments: Any) -> Any:
        streams, config = self.streams, self.config
        start = streams.answer_start
        arguments |= streams.text() | {
            "use_cache": True,
            "cache_implementation": None,
            "compile_config": None,
        }
        if streams.runner.config.is_encoder_decoder:  # the streams hold the real ones
            arguments["encoder_outputs"] = BaseModelOutput(arguments["attention_mask"][..., None].float())
        if self.beams:  # for `beam_indices`, which tell each sequence's length
            arguments["return_dict_in_generate"] = True
        if (streamer := arguments.get("streamer")) is not None:
            put = functools.partial(self._put_unless_failed, streamer)
            self.streamer = arguments["streamer"] = SimpleNamespace(put=put, end=streamer.end)
        self.tokenizer = arguments.get("tokenizer")
        if self._needs_only_tokens():
            arguments["custom_generate"] = self.decode
        output = compat.proxy_model(
            streams.runner.module,
            forward=self.forward,  # it takes no `position_ids`, so `generate` works out none
            processors=self.processors,
            criteria=self.criteria,
            follow_beams=streams.follow_beams,
            compiled=streams.runner.compiled,
            note_beam_scores=lambda scores: setattr(self, "beam_scores", scores),
        ).generate(**arguments)
        if self.failed:
            self._explain()

        if self.beams:
            beams.repeat_real_results(output, self.beam_scores, config.length_penalty)
        sequences = output if torch.is_tensor(output) else output.sequences
        if config.return_dict_in_generate:
            if config.use_cache is not False:
                output[streams.runner.cache_name] = streams.base_cache()
            if self.sampler is not None and config.output_scores:
                output["scores"] = tuple(self.sampler.scores[: len(output.scores)])
        self._finish(sequences[:, start:], output.beam_indices if self.beams else None)
        return output if config.return_dict_in_generate else sequences

    def _put_unless_failed(self, streamer: Any, tokens: Tensor) -> None:
        if not (self._failed_on_host and self._failed_on_host.popleft().read()):
            streamer.put(tokens)

    def _stopped_rows(self) -> set[int]:
        flags = self._stopped_on_host.read() if self._stopped_on_host else ()
        return {row for row, stopped in enumerate(flags) if stopped}

    def _needs_only_tokens(self) -> bool:
        """Not with a compiled forward, for which `generate`'s own loop may never wait for the device."""
        config = self.config
        shown = config.return_dict_in_generate and (config.output_scores or config.output_logits)
        drawn = not config.do_sample or self.numbers is not None
        return (
            drawn
            and not (shown or self.beams or self.streams.runner.compiled)
            and self.trace is None
            and self.streams.method.is_one_call
        )

    def decode(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **rest: Any,
    ) -> Any:
        """`generate`'s loop with `torch.ops.valid.sample`, unless a processor needs the contrast's result."""
        after = [each for each in logits_processor[1:] if each is not self.sampler]
        temperature = after.pop().temperature if list(map(type, after)) == [TemperatureLogitsWarper] else 1.0
        if after or temperature > MAX_ALPHA:
            parts = {"logits_processor": logits_processor, "stopping_criteria": stopping_criteria}
            parts |= {"generation_config": generation_config, "streamer": self.streamer}
            return compat.stock_sampling(model, input_ids, **parts, **rest)
        while len(self._stopped_rows()) < len(input_ids):
            tokens = self._sample(input_ids, self._next_logits(input_ids).to(input_ids.device), temperature)
            if self.pads and self.stopped is not None:
                tokens = torch.where(self.stopped, compat.pad_token(generation_config), tokens)
            input_ids = torch.cat([input_ids, tokens[:, None]], 1)
            stopping_criteria(input_ids, None)
            if self.streamer is not None:
                self.streamer.put(tokens.cpu())
        return self.as_output(input_ids)

    def as_output(self, sequences: Tensor) -> Any:
        """Ends a loop of our own as `generate`'s ends."""
        if self.streamer is not None:
            self.streamer.end()
        seq2seq = self.streams.runner.config.is_encoder_decoder
        kind = GenerateEncoderDecoderOutput if seq2seq else GenerateDecoderOnlyOutput
        return kind(sequences=sequences) if self.config.return_dict_in_generate else sequences

    def _sample(self, input_ids: Tensor, scores: Tensor, temperature: float) -> Tensor:
        logits, layer_logits, own = self._operands(input_ids, scores)
        uniform = next(self.numbers) if self.numbers else None
        tokens = self.streams.method.sample(logits, layer_logits, self.streams.steps, uniform, temperature)
        if self.before:
            tokens = unless_settled(tokens, scores, logits)
        self._note_broken(tokens < 0, scores, own)
        return tokens.clamp_min(0)

    def _explain(self) -> None:
        for rows, logits, layer_logits in self.recent:
            self.streams.require_finite(logits[rows], layer_logits[rows])
        raise InputError("the next token's scores are NaN: a logits processor or the method made them so")

    def _finish(self, tokens: Tensor, beam_indices: Tensor | None) -> None:
        """Leave the streams after `tokens`, the returned ones."""
        streams = self.streams
        if beam_indices is not None:  # the live beams are not the sequences that won
            kept = beam_indices >= 0
            kept[:, 0] = True  # a processor may have ruled out every sequence
            beams.follow_results(streams, self.advanced, tokens, kept, self.copies)
        elif self.pads and (self.lengths < tokens.shape[1]).any():
            kept = torch.arange(tokens.shape[1], device=tokens.device) < self.lengths[:, None]
            streams.rewrite(self.advanced, tokens, kept)
        else:
            streams.advance(tokens[:, self.advanced :])

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Any = None,
        encoder_outputs: Any = None,
        return_dict: bool = True,
    ) -> Any:
        """`generate` reads this signature to see what it may pass."""
        # On MPS, or with a compiled forward, `generate` learns a step late that all rows have stopped. That
        # step must not be taken where it would show, in a trace or a returned cache.
        if self.trace is not None or self.config.return_dict_in_generate:
            self.surplus = len(self._stopped_rows()) == len(input_ids)
        return CausalLMOutput(logits=self._next_logits(input_ids)[:, None])

    def _next_logits(self, input_ids: Tensor) -> Tensor:
        streams = self.streams
        if not self.started:
            if self.copies > 1:
                streams.select([row for row in range(len(streams)) for _ in range(self.copies)])
        elif not self.surplus:
            streams.advance(input_ids[:, -1])
            self.advanced += 1
            self._pause_stopped()
        self.started = True
        return streams.logits()

    def _pause_stopped(self) -> None:
        needed = len(self.streams) == 1 or self.streams.policy == "joint" or self.trace is not None
        if self.pads and not needed and (stopped := self._stopped_rows()) != self.paused:
            self.paused = stopped
            self.streams.pause_references(stopped)

    def criteria(self, **named: Any) -> Any:
        every = compat.stopping_criteria(self.streams.runner.module, **named | {"tokenizer": self.tokenizer})
        self.pads = not self.beams and any(hasattr(each, "eos_token_id") for each in every)
        return _Criteria(every, self.stop)

    def stop(self, criteria: Any, input_ids: Tensor, scores: Any, **named: Any) -> Tensor:
        if self.sampler is not None and scores is not None:
            scores = tuple(self.sampler.scores)
        done = criteria(input_ids, scores, **named) | self.failed
        if not self.beams:
            earlier = torch.zeros_like(done) if self.stopped is None else self.stopped
            self.stopped, self.lengths = earlier | done, self.lengths + ~earlier
            self._stopped_on_host = HostCopy(self.stopped)
        return done

    def processors(self, generation_config: Any, logits_processor: Any = None, **named: Any) -> Any:
        contrast = self.contrast
        every = compat.logits_processors(
            self.streams.runner.module,
            generation_config=generation_config,
            logits_processor=LogitsProcessorList([*(logits_processor or ()), contrast]),
            **named,
        )
        place = every.index(contrast)
        self.before = LogitsProcessorList(every[:place])
        return LogitsProcessorList([*every[place:], *([self.sampler] if self.sampler else [])])

    def _operands(self, input_ids: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The op's two inputs, and the references' logits as they came."""
        streams, method = self.streams, self.streams.method
        logits = self.before(input_ids, scores.to(torch.float32, copy=True)) if self.before else scores
        contested: Any = [row for row in range(len(streams)) if row not in self.paused]
        if self.trace is None and streams.sleeping - self.paused:
            contested = method.contested(logits, streams.steps)
            if self.pads and self.stopped is not None:
                contested &= ~self.stopped
        layer_logits = own = streams.layer_logits(contested).to(logits.device)
        if self.before:
            layer_logits = with_same_change(own, scores, logits)
        return logits, layer_logits, own

    def contrast(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self.surplus:
            return torch.zeros_like(scores)
        streams, method = self.streams, self.streams.method
        logits, layer_logits, own = self._operands(input_ids, scores)
        result = method.contrast(logits, layer_logits, streams.steps)
        if self.trace is not None:
            self.trace.append(describe_step(method, logits, layer_logits, result))
        if self.before:
            # Beams are ranked with what bans and penalties took from them, which the op normalises away.
            level = logits.logsumexp(-1, keepdim=True) if self.beams else logits.amax(-1, keepdim=True)
            settled = _settled(level[:, 0], scores)[:, None]
            result = torch.where(settled, logits, result + level if self.beams else result)
        broken = result.amax(-1).isnan()
        self._note_broken(broken, scores, own)
        # A sampler would fail on them.
        return result.masked_fill(broken[:, None], 0) if self.config.do_sample or self.beams else result

    def _note_broken(self, broken: Tensor, logits: Tensor, layer_logits: Tensor) -> None:
        rows = broken
        if self.stopped is not None:  # only tokens that are kept count
            rows = broken & ~(self.stopped if self.pads else self.stopped.all())
        self.failed = rows.any() | self.failed
        if self.streamer is not None:
            self._failed_on_host.append(HostCopy(self.failed))
        self.recent.append((rows, logits, layer_logits))


def unless_settled(tokens: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """`tokens`, or the processors' own choice in a row where they left nothing to contrast."""
    level, likeliest = after.max(-1)
    return torch.where(_settled(level, before), likeliest, tokens)


def _settled(level: Tensor, scores: Tensor) -> Tensor:
    """The rows in which a processor banned every token, or forced one with +inf: nothing to contrast."""
    return level.isinf() & scores.amax(-1).isfinite()


class _Criteria(StoppingCriteriaList):
    """Stopping criteria that are called through `stop`."""

    def __init__(self, criteria: Any, stop: Callable[..., Tensor]) -> None:
        super().__init__(criteria)
        self.stop = stop

    def __call__(self, input_ids: Tensor, scores: Any, **named: Any) -> Tensor:
        return self.stop(super().__call__, input_ids, scores, **named)
