"""The stream engine: a model, its inputs and a method become `(logits, layer_logits)`, step by step."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar, cast

import torch
from torch import Tensor
from transformers import PreTrainedModel

from valid_ext.errors import InputError
from valid_ext.hf import faults
from valid_ext.hf.batch import LanguageModelRunner, StreamBatch, StreamId
from valid_ext.hf.inputs import Sources
from valid_ext.hf.prompt_builder import PromptBuilder
from valid_ext.hf.prompts import Prompt, extend, gather, pad_left
from valid_ext.methods import Method, VaLiD
from valid_ext.vision.architecture import Tower, find_architecture

POLICIES = ("wake", "joint", "lazy")
# References prefill in groups of this many tokens, or of the batch if that is more, to bound the activations.
_PREFILL_TOKENS = 1024

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _recovering(function: _Function) -> _Function:
    """An interrupt or a lack of memory can leave caches half written. Drop them, to be computed again."""

    @functools.wraps(function)
    def guarded(self: "Streams", *arguments: Any, **named: Any) -> Any:
        try:
            return function(self, *arguments, **named)
        except BaseException:
            self._packs = []
            raise

    return cast(_Function, guarded)


class Streams:
    """A base stream and a method's references for each row of a batch, each with its own KV cache.

    `policy` says when references run, and changes results only by rounding:
    - "joint": always, in one forward with the base;
    - "wake": a row's sleep until its first contested step, and are joint from then on;
    - "lazy": only on contested steps, catching up in a forward of their own.
    """

    @torch.no_grad()
    def __init__(
        self,
        model: Any,
        method: Method | None = None,
        *,
        policy: str = "wake",
        tower: Tower | None = None,
        images: Any = None,
        preprocess: Any = None,
        **inputs: Any,
    ) -> None:
        model = unwrap(model)
        if policy not in POLICIES:
            raise InputError(f"policy must be one of {', '.join(POLICIES)}, not {policy!r}")
        if not isinstance(method, Method | None):
            raise InputError(f"method must be an object such as valid_ext.VaLiD(), not {method!r}")
        self.policy, self.architecture = (
            policy,
            find_architecture(model, tower, inputs.get("vision_feature_layer")),
        )
        self.method = (method or VaLiD()).resolve(self.architecture)
        self.references = references = self.method.references()
        has_images = inputs.get("pixel_values") is not None

        # Stream i + 1 is `_distinct[i]`. The standard layer, or any reference with no image, is the base.
        self._distinct = [
            r for r in dict.fromkeys(references) if r.has_own_stream(self.architecture.tower, has_images)
        ]
        self._slots = [self._distinct.index(r) + 1 if r in self._distinct else 0 for r in references]
        encoder = PromptBuilder(model, self.architecture, inputs, self._distinct, Sources(images, preprocess))
        self._prompts = _Prompts(encoder, self._distinct)
        self.runner = LanguageModelRunner(model)

        self._prompt_ids, self._prompt_mask = encoder.inputs["input_ids"], encoder.inputs["attention_mask"]
        self._origins = list(range(len(self._prompt_ids)))  # each row's prompt
        self._tokens, self._mask = self._prompt_ids[:, :0], self._prompt_mask[:, :0]  # the text after it
        self._padded = 0  # the count of those tokens when some were last padding
        self._folded = 0  # how many of them are read as part of the prompt, with their padding before it
        self._branched = False  # whether rows were copied before any text was added
        self._interrupted = False  # whether `step` took a token and never returned
        self.steps = 0  # tokens generated so far
        self._packs: list[StreamBatch] = []  # the base's first; under "lazy", then the references'
        if self.runner.config.is_encoder_decoder:
            start = self.runner.module.generation_config.decoder_start_token_id
            start = self.runner.config.decoder_start_token_id if start is None else start
            self._add(self._prompt_ids.new_full((len(self),), start), None)

    def __len__(self) -> int:
        return len(self._origins)

    def text(self) -> dict[str, Tensor]:
        """`input_ids` and `attention_mask` of each row so far, the prompt's padding on the left."""
        ids, mask = self._prompt_ids[self._origins], self._prompt_mask[self._origins]
        if not self.runner.config.is_encoder_decoder:
            ids, mask = torch.cat([ids, self._tokens], 1), torch.cat([mask, self._mask], 1)
        return {"input_ids": ids, "attention_mask": mask}

    def step(self, tokens: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Take each row's generated token, if given, and return the next `logits` and `layer_logits`.

        Where a row is decided and its references sleep, they repeat the base's logits.
        """
        if tokens is not None:
            self.advance(tokens)
        try:
            logits = self.logits()
            contested = self.method.contested(logits, self.steps) if self.can_skip_references else None
            layer_logits = self.layer_logits(contested)
            self.require_finite(logits, layer_logits)
        except BaseException:
            self._interrupted = self.steps > 0
            raise
        return logits, layer_logits

    def require_finite(self, logits: Tensor, layer_logits: Tensor) -> None:
        """Raise, naming the stream, if these logits of the base or of a reference have no softmax."""
        faults.require_finite(logits, layer_logits, self.references, self.runner.module.dtype)

    def advance(self, tokens: Tensor, mask: Tensor | None = None) -> None:
        """Add the answer's next tokens, `[rows]` or `[rows, count]`. Each column counts as a step."""
        if self._interrupted:
            raise InputError("the step that failed has taken its token: go on with `step()`, passing none")
        self.steps += self._add(tokens, mask)

    def append(self, tokens: Tensor, mask: Tensor | None = None) -> None:
        """Add text, `[rows]` or `[rows, count]`. Unequal rows are padded, with `mask`."""
        two_way = self.architecture.family.causal is False or self.runner.config.is_encoder_decoder
        if two_way and self._branched and not self.steps:
            raise InputError(
                "this model reads its prompt in both directions, so rows cannot share part of one: give each "
                "question its own row of the inputs, or add the start of an answer with `advance`"
            )
        self._add(tokens, mask)

    def _add(self, tokens: Tensor, mask: Tensor | None) -> int:
        tokens = (tokens[:, None] if tokens.ndim == 1 else tokens).to(self._tokens)
        if len(tokens) != len(self):
            raise InputError(f"tokens must have {len(self)} rows, not {len(tokens)}")
        if mask is None or mask.all():
            mask = torch.ones_like(tokens)
        else:
            mask = mask.reshape(tokens.shape).to(self._mask)
            if not mask.any(1).all():
                raise InputError("`mask` must keep at least one token in each row")
            tokens, mask = pad_left({"tokens": tokens, "mask": mask}, mask).values()
            self._padded = self._tokens.shape[1] + tokens.shape[1]
        tokens, mask = torch.cat([self._tokens, tokens], 1), torch.cat([self._mask, mask.to(self._mask)], 1)
        if self.runner.config.is_encoder_decoder and self._padded == tokens.shape[1]:
            # A T5 takes distances from columns, so its padding goes before all that it has read.
            self._packs = []
            tokens, mask = pad_left({"tokens": tokens, "mask": mask}, mask).values()
        count = tokens.shape[1] - self._tokens.shape[1]
        self._tokens, self._mask = tokens, mask
        return count

    def retract(self, count: int) -> None:
        """Take back the last `count` steps. The caches are computed again when next needed."""
        kept = self._tokens.shape[1] - count
        self._packs, self.steps = [], self.steps - count
        self._tokens, self._mask = self._tokens[:, :kept], self._mask[:, :kept]
        self._padded, self._folded = min(self._padded, kept), min(self._folded, kept)

    @_recovering
    @torch.no_grad()
    def logits(self) -> Tensor:
        """The base's next-token logits, `[rows, V]`."""
        self._drop_unfit_caches()
        if not self._packs:
            streams = range(len(self._distinct) + 1 if self.policy == "joint" else 1)
            self._packs.append(self._start([(row, stream) for stream in streams for row in range(len(self))]))
        pack = self._packs[0]
        self._catch_up(pack)
        self._interrupted = False
        return pack.state["logits"][: len(self)]  # the base's lanes come first, in order

    def _drop_unfit_caches(self) -> None:
        width = self._prompt_ids.shape[1] + self._tokens.shape[1]
        if self._folded < self._padded and width > self.runner.window:  # which would count the padding
            self._packs, self._folded = [], self._padded
        if self.runner.static_length and width > self.runner.static_length:
            self._packs, self.runner = [], LanguageModelRunner(self.runner.module)

    def _catch_up(self, pack: StreamBatch) -> None:
        pack.catch_up(self._tokens, self._mask, self._padded > 0)

    @property
    def can_skip_references(self) -> bool:
        """Whether `layer_logits` can save work by being told which rows are contested."""
        lanes = sum(len(pack.lanes) for pack in self._packs[:1])
        return self.policy != "joint" and lanes < len(self) * (len(self._distinct) + 1)

    @_recovering
    @torch.no_grad()
    def layer_logits(self, contested: Tensor | None = None) -> Tensor:
        """The references' next-token logits, `[rows, L, V]`: right for the rows marked, by default all."""
        self.logits()
        rows = self._rows(contested)
        wanted = [(row, stream) for stream in range(1, len(self._distinct) + 1) for row in rows]
        awake = {lane for pack in self._packs for lane in pack.lanes}
        if wanted:
            self._catch_up(self._packs[-1])
        if asleep := [lane for lane in wanted if lane not in awake]:
            woken = self._start(asleep)
            if self.policy == "lazy" and len(self._packs) == 1:
                self._packs.append(woken)
            else:
                self._packs[-1].absorb([woken])

        current = [pack for pack in self._packs if pack.read == self._tokens.shape[1]]
        place = {lane: i for i, lane in enumerate(lane for pack in current for lane in pack.lanes)}
        index = [place.get((row, slot), row) for row in range(len(self)) for slot in self._slots]
        logits = functools.reduce(lambda a, b: torch.cat([a, b]), (pack.state["logits"] for pack in current))
        if index == list(range(len(self), len(logits))):
            return logits[len(self) :].view(len(self), len(self._slots), logits.shape[1])
        return logits[index].view(len(self), len(self._slots), logits.shape[1])

    @torch.no_grad()
    def glance(self, contested: Tensor | None = None) -> Tensor:
        """As `layer_logits`, but a reference at a time and keeping no cache: for one step of many layers."""
        logits = self.logits()
        rows = self._rows(contested)
        result = logits[:, None].repeat(1, len(self._slots), 1)
        for slot, stream in enumerate(self._slots):
            if stream and rows:
                result[rows, slot] = self._start([(row, stream) for row in rows]).state["logits"]
        self.require_finite(logits, result)
        return result

    @property
    def _at_prompt_end(self) -> bool:
        return self._tokens.shape[1] == int(self.runner.config.is_encoder_decoder)  # its start token

    def _rows(self, contested: Tensor | None) -> list[int]:
        return list(range(len(self))) if contested is None else contested.nonzero().flatten().tolist()

    @_recovering
    def select(self, rows: Sequence[int] | Tensor) -> None:
        """Keep these rows, in this order and with any repeats: to drop finished rows, or follow beams."""
        plans = self._move(rows)
        for pack, plan in plans:
            pack.rearrange(*plan)
        self._packs = [pack for pack, _ in plans]

    def fork(self, rows: Sequence[int] | Tensor | None = None) -> Self:
        """An independent copy of these rows, by default all. What they have read is not computed again."""
        self.logits()
        self._branched |= self._at_prompt_end
        twin = copy.copy(self)
        twin._packs = [
            pack.branch(*plan) for pack, plan in twin._move(range(len(self)) if rows is None else rows)
        ]
        return twin

    @_recovering
    def drop_references(self, rows: Sequence[int]) -> None:
        """Drop these rows' references, as when the rows have ended. They would start over if needed."""
        for pack in self._packs:
            kept = [i for i, (row, stream) in enumerate(pack.lanes) if not stream or row not in rows]
            pack.rearrange([pack.lanes[i] for i in kept], kept)
        self._packs = [pack for pack in self._packs if pack.lanes]

    def use_static_cache(self, length: int, generation_config: Any = None) -> None:
        """Keep every shape fixed, for up to `length` tokens a row. The policy becomes "joint"."""
        self._packs, self.runner = (
            [],
            LanguageModelRunner(self.runner.module),
        )  # forks keep the one that they share
        self.runner.use_static_cache(length, generation_config)
        self.policy = "joint"

    def base_cache(self) -> Any:
        """A copy of the base's KV cache."""
        self.logits()
        pack = self._packs[0]
        return pack.branch(pack.lanes[: len(self)], list(range(len(self)))).cache

    def _move(
        self, rows: Sequence[int] | Tensor
    ) -> list[tuple[StreamBatch, tuple[list[StreamId], list[int]]]]:
        """Select the rows' text, and return each surviving pack with its new lanes and their sources."""
        chosen = (
            torch.arange(len(self), device="cpu")[torch.as_tensor(rows, device="cpu")].tolist()
            if len(rows)
            else []
        )
        if not chosen:
            raise InputError("at least one row must be kept")
        self._branched |= self._at_prompt_end and len(set(chosen)) < len(chosen)
        origins = [self._origins[row] for row in chosen]
        self._origins, self._tokens, self._mask = origins, self._tokens[chosen], self._mask[chosen]
        plans = []
        for pack in self._packs:
            place = {lane: i for i, lane in enumerate(pack.lanes)}
            moves = {
                (new, stream): place[old, stream]
                for stream in range(len(self._distinct) + 1)
                for new, old in enumerate(chosen)
                if (old, stream) in place
            }
            if moves:
                plans.append((pack, (list(moves), list(moves.values()))))
        return plans

    def _start(self, lanes: list[StreamId]) -> StreamBatch:
        """Prefill lanes, once for each prompt among them, and bring them up to date."""
        keys = [(row if self._folded else self._origins[row], stream) for row, stream in lanes]
        place = {key: i for i, key in enumerate(dict.fromkeys(keys))}
        distinct = list(place)
        size = max(len(self._prompt_ids), _PREFILL_TOKENS // self._prompt_ids.shape[1])
        if self.runner.static_length:  # its memory is to stay where it is
            size = len(distinct)
        groups = [distinct[i : i + size] for i in range(0, len(distinct), size)]
        pack, *more = (StreamBatch(self.runner, group, self._prompt(group), self._folded) for group in groups)
        pack.absorb(more)
        pack.rearrange(lanes, [place[key] for key in keys])
        self._catch_up(pack)
        return pack

    def _prompt(self, keys: list[StreamId]) -> Prompt:
        """Each key is a prompt's number, or a row once text is folded in, and a stream."""
        if not self._folded:
            return gather([(self._prompts[stream], origin) for origin, stream in keys])
        prompt = gather([(self._prompts[stream], self._origins[row]) for row, stream in keys])
        text = [row for row, _ in keys], slice(self._folded)
        embeds = self.runner.module.get_input_embeddings()(self._tokens[text])
        # PaliGemma marks causal text with 1, and Gemma 3 its images.
        return extend(prompt, embeds, self._mask[text], int(self.architecture.family.causal is False))


class _Prompts:
    """Each stream's prompt. The references' are made when first needed, and the vision layers then let go."""

    def __init__(self, encoder: PromptBuilder, references: list[Any]) -> None:
        self._encoder: PromptBuilder | None = encoder
        self._references, self._made = references, [encoder.base]

    def __getitem__(self, stream: int) -> Prompt:
        if stream and self._encoder is not None:
            self._made += [self._encoder.prompt(reference) for reference in self._references]
            self._encoder = None
        return self._made[stream]


def unwrap(model: Any) -> Any:
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    if not isinstance(model, PreTrainedModel):
        raise InputError(
            f"model must be a transformers model, not a {type(model).__name__}; "
            "for a LoRA wrapper, pass its `get_base_model()`"
        )
    return model
