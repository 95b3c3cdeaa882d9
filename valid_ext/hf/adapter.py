"""Runs transformers' `generate` with the stream engine in place of the model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, TemperatureLogitsWarper
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput

from valid_ext.hf import beams, compat
from valid_ext.hf.contrasting import Contrast
from valid_ext.hf.sampling import SeededSampler, uniforms
from valid_ext.hf.stopping import Stopping
from valid_ext.hf.streams import Streams
from valid_ext.hf.trace import Step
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
            self.numbers = uniforms(seeds, streams.device)
            self.sampler = SeededSampler(
                self.numbers, bool(config.output_scores and config.return_dict_in_generate)
            )
        self.stopping = Stopping(self.beams, self.sampler)
        self.contrast = Contrast(streams, self.stopping, config, trace)
        self.streamer: Any = None
        self.tokenizer: Any = None
        self.beam_scores = torch.empty(0)  # of the finished ones
        self.started = False
        self.advanced = 0  # generated tokens that the streams hold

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
            self.streamer = arguments["streamer"] = self.stopping.guard(streamer)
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
        self.stopping.raise_if_failed(streams)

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
        while len(self.stopping.stopped_rows()) < len(input_ids):
            logits = self._next_logits(input_ids).to(input_ids.device)
            uniform = next(self.numbers) if self.numbers else None
            tokens = self.contrast.sample(input_ids, logits, uniform, temperature)
            if (padded := self.stopping.padded) is not None:
                tokens = torch.where(padded, compat.pad_token(generation_config), tokens)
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

    def _finish(self, tokens: Tensor, beam_indices: Tensor | None) -> None:
        """Leave the streams after `tokens`, the returned ones."""
        streams, lengths = self.streams, self.stopping.lengths
        if beam_indices is not None:  # the live beams are not the sequences that won
            kept = beam_indices >= 0
            kept[:, 0] = True  # a processor may have ruled out every sequence
            beams.follow_results(streams, self.advanced, tokens, kept, self.copies)
        elif self.stopping.pads and (lengths < tokens.shape[1]).any():
            kept = torch.arange(tokens.shape[1], device=tokens.device) < lengths[:, None]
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
            self.contrast.surplus = len(self.stopping.stopped_rows()) == len(input_ids)
        return CausalLMOutput(logits=self._next_logits(input_ids)[:, None])

    def _next_logits(self, input_ids: Tensor) -> Tensor:
        streams = self.streams
        if not self.started:
            if self.copies > 1:
                streams.select([row for row in range(len(streams)) for _ in range(self.copies)])
        elif not self.contrast.surplus:
            streams.advance(input_ids[:, -1])
            self.advanced += 1
            self.contrast.pause_stopped_rows()
        self.started = True
        return streams.logits()

    def criteria(self, **named: Any) -> Any:
        every = compat.stopping_criteria(self.streams.runner.module, **named | {"tokenizer": self.tokenizer})
        return self.stopping.watch(every)

    def processors(self, generation_config: Any, logits_processor: Any = None, **named: Any) -> Any:
        contrast = self.contrast
        every = compat.logits_processors(
            self.streams.runner.module,
            generation_config=generation_config,
            logits_processor=LogitsProcessorList([*(logits_processor or ()), contrast]),
            **named,
        )
        place = every.index(contrast)
        contrast.before = LogitsProcessorList(every[:place])
        return LogitsProcessorList([*every[place:], *([self.sampler] if self.sampler else [])])
