"""Decodes with `Verify`: rows write on together, and each goes back on its own when a sentence fails."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import LogitsProcessorList, StoppingCriteriaList

from valid_ext.errors import InputError
from valid_ext.hf import compat
from valid_ext.hf.adapter import Adapter
from valid_ext.hf.questioning import AfterImages, Questioner, pipeline_to_ask
from valid_ext.hf.rivals import Chooser, Row
from valid_ext.hf.streams import Streams
from valid_ext.methods.drafts import Draft
from valid_ext.methods.verify import NEEDS_PHOTO_FIRST
from valid_ext.things import Thing

# These keep state or count on the batch's rows, and a row is here seen alone and may go back.
_REFUSED = (
    "logits_processor",
    "stopping_criteria",
    "prefix_allowed_tokens_fn",
    "watermarking_config",
    "output_scores",
    "output_logits",
)


class VerifyingAdapter(Adapter):
    """Stock `generate` still builds the processors and stopping criteria, but they get one row at a time."""

    def run(self, **arguments: Any) -> Any:
        streams, config = self.streams, self.config
        refused = [name for name in _REFUSED if arguments.get(name) or getattr(config, name, None)]
        refused += ["num_beams"] * self.beams + ["num_return_sequences"] * (self.copies > 1)
        refused += ["cache_implementation"] * bool(streams.runner.static_length)
        if refused:
            raise InputError(f"`{refused[0]}` is not supported with Verify")
        if self.trace is not None:
            raise InputError(
                "`trace` is not supported with Verify, which takes steps back: use the method that it wraps"
            )
        pipeline = pipeline_to_ask(streams.model, streams.processor, streams.architecture.tower)
        ask = AfterImages(pipeline, streams)
        if not ask.sound:
            raise InputError(NEEDS_PHOTO_FIRST)
        self._questioner = Questioner(pipeline, ask, streams.prompt_ids().shape[1])
        return super().run(**arguments)

    def _needs_only_tokens(self) -> bool:
        return True

    def decode(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **rest: Any,
    ) -> Any:
        after = LogitsProcessorList(each for each in logits_processor[1:] if each is not self.sampler)
        chooser = Chooser(self.streams, self.contrast.before, after, self._random_numbers())
        pad = int(compat.pad_token(generation_config) or 0)
        writer = _Writer(self.streams, input_ids, self._questioner, StoppingCriteriaList(stopping_criteria))
        for column in writer.write(chooser, pad):
            if self.streamer is not None:
                self.streamer.put(torch.tensor(column))

        answers = [input_ids.new_tensor(draft.tokens) for draft in writer.drafts]
        tokens = pad_sequence(answers, True, pad)
        if tokens.shape[1] > 1:  # as the usual loop leaves things
            self.streams.advance(tokens[:, :-1])
        self.advanced, self.stopping.pads = tokens.shape[1] - 1, True
        self.stopping.lengths = input_ids.new_tensor(list(map(len, answers)))
        return self.as_output(torch.cat([input_ids, tokens], 1))

    def _random_numbers(self) -> Iterator[Tensor] | None:
        if not self.config.do_sample:
            return None
        count, device = len(self.streams), self.streams.device
        return self.numbers or (torch.rand(count, dtype=torch.float32).to(device) for _ in itertools.count())


class _Writer:
    """Writes a draft for each row, on a fork of the streams from which a row is dropped when it has ended."""

    def __init__(self, streams: Streams, prompts: Tensor, questioner: Questioner, stops: Any) -> None:
        method: Any = streams.method  # a Verify
        decode = functools.partial(streams.processor.tokenizer.decode, skip_special_tokens=True)
        self.drafts = [Draft(decode, decode(prompt), method.tries) for prompt in prompts.tolist()]
        self._streams, self._prompts, self._stops = streams.fork(), prompts, stops
        self._questioner, self._threshold = questioner, method.threshold
        self._has_photo = (streams.prompt_ids() == streams.model.config.image_token_id).any(1).tolist()
        ends = (each.eos_token_id[:1].tolist() for each in stops if hasattr(each, "eos_token_id"))
        self._end: list[int] = next(ends, [])

    def write(self, chooser: Chooser, pad: int) -> Iterator[list[int]]:
        """Yields each column of the answers once it is final in every row."""
        drafts, going, shown = self.drafts, list(range(len(self.drafts))), 0
        while going:
            rows = [Row(n, self._text(n), len(drafts[n].tokens)) for n in going]
            for n, choice in zip(going, chooser.choose(self._streams, rows), strict=True):
                drafts[n].add(*choice)
            ended = self._check(going)
            going = [n for n in going if n not in ended]
            if going:
                self._follow_drafts(rows, ended)
            final = min((drafts[n].released for n in going), default=max(each.released for each in drafts))
            for column in range(shown, final):
                yield [each.tokens[column] if column < each.released else pad for each in drafts]
            shown = final

    def _text(self, n: int) -> Tensor:
        return torch.cat([self._prompts[n], self._prompts.new_tensor(self.drafts[n].tokens)])[None]

    def _check(self, unchecked: list[int]) -> set[int]:
        """Judge each of these rows' sentences that is complete. Returns the rows whose answers have ended."""
        ended = set()
        while unchecked:
            stopped = {n for n in unchecked if self._stops(self._text(n), None)}
            due = [n for n in unchecked if n in stopped or self.drafts[n].at_sentence_end]
            unchecked = []
            for n, denied in zip(due, self._denied(due), strict=True):
                draft = self.drafts[n]
                if not draft.judge(denied):
                    draft.finish([] if self._stops(self._text(n), None) else self._end)
                    ended.add(n)
                elif draft.released < len(draft.tokens):  # its new last token may itself end the sentence
                    unchecked.append(n)
                elif n in stopped:
                    ended.add(n)
        return ended

    def _denied(self, due: list[int]) -> list[list[Thing]]:
        things = [(n, thing) for n in due if self._has_photo[n] for thing in self.drafts[n].things()]
        scores = self._questioner.distrust(things)
        denied = [pair for pair, score in zip(things, scores, strict=True) if score > self._threshold]
        return [[thing for owner, thing in denied if owner == n] for n in due]

    def _follow_drafts(self, rows: list[Row], ended: set[int]) -> None:
        """Bring the streams, which have read `rows`, to where the drafts that go on now stand."""
        if ended:
            self._streams.select([i for i, row in enumerate(rows) if row.number not in ended])
        going = [(row.length, self.drafts[row.number].tokens) for row in rows if row.number not in ended]
        taken_back = [read + 1 - len(tokens) for read, tokens in going]
        self._streams.revise(taken_back, self._prompts.new_tensor([tokens[-1] for _, tokens in going]))
