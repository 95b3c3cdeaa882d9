"""Decodes with `Verify`: rows write on together, and each goes back on its own when a sentence fails."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import LogitsProcessorList, StoppingCriteriaList

from valid_ext.errors import InputError
from valid_ext.hf import compat
from valid_ext.hf.adapter import Adapter, unless_settled
from valid_ext.hf.questioning import AfterImages, Questioner, pipeline_to_ask
from valid_ext.hf.sampling import draw
from valid_ext.hf.streams import Streams
from valid_ext.methods import Verify
from valid_ext.methods.drafts import Draft, Rival
from valid_ext.methods.method import with_same_change
from valid_ext.methods.verify import NEEDS_PHOTO_FIRST
from valid_ext.things import Thing

_RIVALS = 3  # kept for each token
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
        prompts = streams.prompt_ids()
        self._has_photo = (prompts == streams.model.config.image_token_id).any(1).tolist()
        self._questioner = Questioner(pipeline, ask, prompts.shape[1])
        self._drawn: list[Tensor] = []  # each place's random numbers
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
        self._after = LogitsProcessorList(each for each in logits_processor[1:] if each is not self.sampler)
        pad = int(compat.pad_token(generation_config) or 0)
        answers = self._write(input_ids, StoppingCriteriaList(stopping_criteria), pad)
        tokens = pad_sequence([input_ids.new_tensor(each) for each in answers], True, pad)
        if tokens.shape[1] > 1:
            self.streams.advance(tokens[:, :-1])
        self.advanced, self.pads = tokens.shape[1] - 1, True
        self.lengths = input_ids.new_tensor(list(map(len, answers)))
        return self.as_output(torch.cat([input_ids, tokens], 1))

    def _write(self, prompts: Tensor, stops: Any, pad: int) -> list[list[int]]:
        method = self.streams.method
        assert isinstance(method, Verify)
        decode = functools.partial(self.streams.processor.tokenizer.decode, skip_special_tokens=True)
        drafts = [Draft(decode, decode(prompt), method.tries) for prompt in prompts.tolist()]
        end: list[int] = next(
            (each.eos_token_id[:1].tolist() for each in stops if hasattr(each, "eos_token_id")), []
        )

        def text(row: int) -> Tensor:
            return torch.cat([prompts[row], prompts.new_tensor(drafts[row].tokens)])[None]

        work, rows, shown = self.streams.fork(), list(range(len(prompts))), 0
        while rows:
            read = [len(drafts[row].tokens) for row in rows]
            for row, choice in zip(rows, self._choose(work, rows, list(map(text, rows)), read), strict=True):
                drafts[row].add(*choice)

            over, unchecked = set(), rows
            while unchecked:  # a rival token may itself end the sentence
                stopped = {row for row in unchecked if stops(text(row), None)}
                due = [row for row in unchecked if row in stopped or drafts[row].at_sentence_end]
                unchecked = []
                for row, denied in zip(due, self._denied(due, drafts, method.threshold), strict=True):
                    draft = drafts[row]
                    if not draft.judge(denied):
                        draft.finish([] if stops(text(row), None) else end)
                        over.add(row)
                    elif draft.released < len(draft.tokens):
                        unchecked.append(row)
                    elif row in stopped:
                        over.add(row)

            going = [i for i, row in enumerate(rows) if row not in over]
            if going and over:
                work.select(going)
            rows = [rows[i] for i in going]
            if rows:
                back = [read[i] + 1 - len(drafts[row].tokens) for i, row in zip(going, rows, strict=True)]
                work.revise(back, prompts.new_tensor([drafts[row].tokens[-1] for row in rows]))
            shown = self._show(drafts, rows, shown, pad)
        return [draft.tokens for draft in drafts]

    def _choose(
        self, work: Streams, rows: list[int], texts: list[Tensor], steps: list[int]
    ) -> list[tuple[int, list[Rival]]]:
        """Each row's next token, and its rivals: the model's own, since a method's cut may leave none."""
        own = work.logits().to(texts[0].device)
        logits = own
        if self.before:
            logits = torch.stack([self._processed(*each) for each in zip(rows, texts, own, strict=True)])
        by_row = work.method.row_counts()
        each = [
            (work.method.for_rows([i]) if by_row else work.method, slice(i, i + 1), self.streams.steps + step)
            for i, step in enumerate(steps)
        ]
        contested = None
        if work.sleeping:
            contested = torch.cat([method.contested(logits[i], step) for method, i, step in each])
        layer_logits = work.layer_logits(contested).to(logits.device)
        work.require_finite(own, layer_logits)
        if self.before:
            layer_logits = with_same_change(layer_logits, own, logits)
        results = (method.contrast(logits[i], layer_logits[i], step) for method, i, step in each)
        scores = torch.cat([self._after(text, result) for text, result in zip(texts, results, strict=True)])
        tokens = draw(scores, self._uniform(rows, steps))
        if self.before:
            tokens = unless_settled(tokens, own, logits)
        if (tokens < 0).any():
            raise InputError("a logits processor or the method left no token to choose")
        values, ids = logits.topk(min(_RIVALS + 1, logits.shape[1]))
        gaps = logits.gather(1, tokens[:, None]).float() - values.float()
        return [
            (
                token,
                [rival for rival in zip(*rivals, strict=True) if rival[1] != token and rival[0] < torch.inf][
                    :_RIVALS
                ],
            )
            for token, *rivals in zip(tokens.tolist(), gaps.tolist(), ids.tolist(), strict=True)
        ]

    def _processed(self, row: int, text: Tensor, logits: Tensor) -> Tensor:
        """Bans and penalties may hold something for each row, so the row stands in for its whole batch."""
        count = len(self.streams)
        return self.before(text.expand(count, -1), logits.float().repeat(count, 1))[row]

    def _uniform(self, rows: list[int], steps: list[int]) -> Tensor | None:
        """With seeds, a place in a row gets the number that it has without Verify."""
        if not self.config.do_sample:
            return None
        while len(self._drawn) <= max(steps):
            fresh = next(self.numbers) if self.numbers else torch.rand(len(self.streams), dtype=torch.float32)
            self._drawn.append(fresh.to(self.streams.latest(0).device))
        return torch.stack([self._drawn[step][row] for row, step in zip(rows, steps, strict=True)])

    def _denied(self, rows: Sequence[int], drafts: list[Draft], threshold: float) -> list[list[Thing]]:
        things = [(row, thing) for row in rows if self._has_photo[row] for thing in drafts[row].things()]
        denied = [
            pair
            for pair, score in zip(things, self._questioner.distrust(things), strict=True)
            if score > threshold
        ]
        return [[thing for its_row, thing in denied if its_row == row] for row in rows]

    def _show(self, drafts: list[Draft], going: list[int], shown: int, pad: int) -> int:
        """Stream the columns that are final in every row. Returns how many have been shown."""
        final = min((drafts[row].released for row in going), default=max(draft.released for draft in drafts))
        for column in range(shown, final) if self.streamer is not None else ():
            self.streamer.put(
                torch.tensor([d.tokens[column] if column < d.released else pad for d in drafts])
            )
        return final
