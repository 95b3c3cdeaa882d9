"""Which streams run, and in which forward. Caches can always be computed again from prompts and text."""

import copy
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, Self, TypeVar, cast

import torch
from torch import Tensor

from valid_ext.hf import caches
from valid_ext.hf.batch import StreamBatch, StreamId
from valid_ext.hf.prompts import gather, pad_left, shared_start, widen, without_last
from valid_ext.hf.runner import LanguageModelRunner
from valid_ext.hf.stream_prompts import StreamPrompts, TurnPrompts
from valid_ext.hf.transcript import Transcript, as_batch, common_start, real_tokens

# References prefill in groups of this many tokens, or of the batch if that is more, to bound the activations.
_PREFILL_TOKENS = 1024
# A prompt read in two parts needs an attention mask, which costs more than a smaller share of it saves.
_LEAST_SHARED = 1 / 20

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _recovering(function: _Function) -> _Function:
    """An interrupt or a lack of memory can leave caches half written. Drop them, to be computed again."""

    @functools.wraps(function)
    def guarded(self: "Schedule", *arguments: Any, **named: Any) -> Any:
        try:
            return function(self, *arguments, **named)
        except BaseException:
            self.drop_caches()
            raise

    return cast(_Function, guarded)


class Schedule:
    """The first batch starts with every row's base, in order, and reads each token. Any others hold
    references, and fall behind until they are woken. A stream in no batch has not started."""

    def __init__(
        self,
        runner: LanguageModelRunner,
        prompts: StreamPrompts,
        transcript: Transcript,
        causal: bool = False,
    ) -> None:
        """`causal` says that a prompt's text is blind to what follows it."""
        self.runner, self.prompts, self.transcript, self._causal = runner, prompts, transcript, causal
        self.drop_caches()

    def drop_caches(self) -> None:
        self.batches: list[StreamBatch] = []
        self._folded = 0  # how many tokens are read as part of the prompt, with their padding before it
        self._gaps = False  # whether an earlier turn left padding among the cached columns

    @property
    def rows(self) -> range:
        return range(len(self.transcript.origins))

    @property
    def _width(self) -> int:
        return self.prompts.width + len(self.transcript)

    def add(self, tokens: Tensor, mask: Tensor | None) -> int:
        """Add tokens for the streams to read when they next run. Returns how many columns that is."""
        tokens, mask = self.transcript.tidy(tokens, mask)
        self.transcript.add(tokens, mask)
        if self.transcript.close_gaps():
            self.drop_caches()
        return tokens.shape[1]

    @_recovering
    def run_base(self, beside: Sequence[int] = ()) -> Tensor:
        """Bring the base up to date, starting it `beside` these streams. Returns the first batch's logits."""
        padded = self.transcript.padded
        if self._width > self.runner.window and (self._gaps or self._folded < padded):
            self.drop_caches()  # a sliding window or a recurrent layer would count the padding
            self._folded = padded
        if self.runner.static_length and self._width > self.runner.static_length:
            self.use_cache(None)
            return self.run_base(beside)
        if not self.batches:
            together = (0,) if self._can_share_text else (0, *beside)
            self.batches = [self.start([(row, stream) for stream in together for row in self.rows])]
            self.wake([(row, stream) for stream in beside for row in self.rows], apart=False)
        self._catch_up(self.batches[0])
        return self.batches[0].logits

    @_recovering
    def wake(self, wanted: list[StreamId], apart: bool) -> None:
        """Bring these references up to date. They then run with the base, unless they are kept `apart`."""
        base, *others = self.batches
        missing = set(wanted).difference(base.ids)
        if not missing:
            return
        woken = [batch for batch in others if not missing.isdisjoint(batch.ids)]
        resting = [batch for batch in others if batch not in woken]
        for batch in woken:
            self._catch_up(batch)
            missing.difference_update(batch.ids)
        if missing:
            woken.append(self.start([each for each in wanted if each in missing]))
        host = woken.pop(0) if apart else base
        host.absorb(woken)
        self.batches = [base, *resting, *[host] * apart]

    @_recovering
    def pause(self, rows: Collection[int]) -> None:
        """Set these rows' references aside, with their caches."""
        for batch in list(self.batches):
            paused = [i for i, (row, stream) in enumerate(batch.ids) if stream and row in rows]
            if 0 < len(paused) < len(batch.ids):
                self.batches.append(batch.branch([batch.ids[i] for i in paused], paused))
                kept = sorted(set(range(len(batch.ids))).difference(paused))
                batch.rearrange([batch.ids[i] for i in kept], kept)

    def current(self) -> tuple[Tensor, dict[StreamId, int]]:
        """The logits of the streams that are up to date, and each one's place among them."""
        batches = [batch for batch in self.batches if batch.read == len(self.transcript)]
        place = {each: i for i, each in enumerate(each for batch in batches for each in batch.ids)}
        return torch.cat([batch.logits for batch in batches]) if batches[1:] else batches[0].logits, place

    def start(self, ids: list[StreamId]) -> StreamBatch:
        """Prefill streams, once for each prompt among them, and bring them up to date."""
        text, folded = self.transcript, self._folded
        keys = [(row if folded else text.origins[row], stream) for row, stream in ids]
        place = {key: i for i, key in enumerate(dict.fromkeys(keys))}
        distinct = list(place)
        size = max(len(text.prompt_ids), _PREFILL_TOKENS // self.prompts.width)
        if self.runner.static_length:  # its memory is to stay where it is
            size = len(distinct)
        batch, *more = (self._prefill(distinct[i : i + size]) for i in range(0, len(distinct), size))
        batch.absorb(more)
        batch.rearrange(ids, [place[key] for key in keys])
        self._catch_up(batch)
        return batch

    def _prefill(self, keys: list[StreamId]) -> StreamBatch:
        """Text before the first image is the same in a reference as in its base, which has read it."""
        if self._folded:
            prompt = self.prompts.with_text(keys, self.transcript, self._folded)
            return StreamBatch(self.runner, keys, prompt, self._folded)
        prompt = self.prompts.of(keys)
        if self.batches and self._can_share_text:
            count = shared_start(prompt, self.prompts.of([(origin, 0) for origin, _ in keys]))
            if count >= _LEAST_SHARED * self.prompts.width:
                rows = [self.transcript.origins.index(origin) for origin, _ in keys]
                return self.batches[0].diverging(keys, rows, prompt, count)
        return StreamBatch(self.runner, keys, prompt)

    def _catch_up(self, batch: StreamBatch) -> None:
        batch.catch_up(self.transcript.tokens, self.transcript.mask, self.transcript.padded > 0)

    @_recovering
    def selected(self, rows: list[int], share: bool) -> Self:
        """For these rows. It takes over this one's caches, unless the two are to `share` the work done."""
        new = copy.copy(self)
        new.transcript, new.batches = copy.copy(self.transcript), []
        new.transcript.select(rows)
        for batch in self.batches:
            place = {each: i for i, each in enumerate(batch.ids)}
            moves = {
                (row, stream): place[old, stream]
                for stream in sorted({stream for _, stream in batch.ids})
                for row, old in enumerate(rows)
                if (old, stream) in place
            }
            if moves and share:
                new.batches.append(batch.branch(list(moves), list(moves.values())))
            elif moves:
                batch.rearrange(list(moves), list(moves.values()))
                new.batches.append(batch)
        return new

    @_recovering
    def follow(self, rows: Tensor) -> None:
        """Have each row go on from another with the same prompt and streams, all in the one batch."""
        self.transcript.follow(rows)
        self.batches[0].follow(rows)

    def with_prompts(self, runner: LanguageModelRunner, prompts: StreamPrompts) -> Self:
        """A copy with other references. It keeps what the base has read, if that would be the same."""
        same = runner is self.runner and prompts.width == self.prompts.width
        new = self.selected(list(self.rows), share=True)
        new.runner, new.prompts = runner, prompts
        if not same:
            new.drop_caches()
        return new

    def shortened(self, counts: Tensor) -> "Schedule":
        """For each row's base alone, with its prompt less so many of its last tokens and no text."""
        text = self.transcript
        kept = without_last(text.prompts(), counts)
        return Schedule(
            LanguageModelRunner(self.runner.module) if self.runner.exits else self.runner,
            self.prompts.base_alone(text.origins, counts),
            Transcript(kept["input_ids"], kept["attention_mask"], text.pad),
        )

    @property
    def _can_move_columns(self) -> bool:
        """A full sliding window or a recurrent state has lost columns, and a T5 takes distances from them."""
        fixed = self.runner.static_length or self.runner.config.is_encoder_decoder
        return not fixed and not self._folded and self._width < self.runner.window

    @property
    def _can_share_text(self) -> bool:
        return self._causal and self._can_move_columns and not self._gaps

    @_recovering
    def keep(self, counts: Tensor) -> None:
        """Keep the first so many tokens of each row. A token must be added to each before the next run."""
        if (self.transcript.mask.sum(1) <= counts).all():
            return
        if not self._can_move_columns:
            self.drop_caches()
        self.transcript.keep(counts)
        for batch in self.batches:
            batch.forget(self.transcript.mask)

    def rewrite(self, count: int, tokens: Tensor, mask: Tensor) -> None:
        """Replace the last `count` columns, which hold no padding. What agrees stays in the caches."""
        text = self.transcript
        start, end = len(text) - count, text.answer_start - count + tokens.shape[1]
        wanted = real_tokens(tokens, mask)
        kept = list(map(common_start, text.tokens[:, start:].tolist(), wanted))
        self.keep(text.mask[:, :start].sum(1) + text.mask.new_tensor(kept))
        self.add(*as_batch([tokens.new_tensor(row[n:]) for row, n in zip(wanted, kept, strict=True)]))
        text.start_answer_at(end)

    @_recovering
    def read_turn(self, turn: TurnPrompts, inputs: dict[str, Any]) -> None:
        """Add a turn with images. All the text up to its end becomes the rows' prompts."""
        text = self.transcript.whole()
        text = {name: torch.cat([value, inputs[name].to(value)], 1) for name, value in text.items()}
        ids, mask = pad_left(text, text["attention_mask"]).values()
        prompts = self.prompts.followed_by(self.transcript, turn)
        parts = [gather([(turn[stream], row) for row, stream in batch.ids]) for batch in self.batches]
        gaps = self._gaps or self._folded < self.transcript.padded
        gaps = gaps or not all(part["attention_mask"].all() for part in parts)
        if self.runner.static_length or (gaps and prompts.width > self.runner.window):
            self.drop_caches()
        for batch, part in zip(self.batches, parts, strict=False):
            self._catch_up(batch)
            batch.read_prompt(part)
            batch.read = 0
        self.prompts, self.transcript = prompts, Transcript(ids, mask, self.transcript.pad)
        self._folded, self._gaps = 0, gaps and bool(self.batches)

    def use_cache(self, new_tokens: int | None, generation_config: Any = None) -> None:
        """A static cache with room for so many more tokens, or with None a dynamic one."""
        self.drop_caches()
        self.runner = LanguageModelRunner(self.runner.module, self.runner.exits)  # forks keep the shared one
        if new_tokens is not None:
            self.runner.use_static_cache(self._width + new_tokens, generation_config)

    def base_cache(self) -> Any:
        """A copy of the base's KV cache, whose columns are those of the transcript as a whole."""
        ids = [(row, 0) for row in self.rows]
        batch, mask = self.batches[0].branch(ids, list(self.rows)), self.transcript.whole()["attention_mask"]
        if batch.encoded is not None or torch.equal(batch.mask, mask):
            return batch.cache
        columns = batch.mask.long().argsort(dim=1, stable=True)
        columns = torch.nn.functional.pad(columns, (mask.shape[1] - columns.shape[1], 0))
        if self._can_move_columns and mask.shape[1] < self.runner.window:
            caches.select_columns(batch.cache, columns)
            return batch.cache
        prompt = widen(
            self.prompts.with_text(ids, self.transcript, len(self.transcript)),
            max(self._width, mask.shape[1]),
        )
        return StreamBatch(
            self.runner, ids, {name: t[:, -mask.shape[1] :] for name, t in prompt.items()}
        ).cache
