"""The stream engine: a model, its inputs and a method become `(logits, layer_logits)`, step by step."""

import copy
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from valid_ext.errors import InputError
from valid_ext.hf import caches, faults
from valid_ext.hf.inputs import Sources, tidy_inputs
from valid_ext.hf.plan import StreamPlan
from valid_ext.hf.prompt_builder import PromptBuilder
from valid_ext.hf.runner import LanguageModelRunner
from valid_ext.hf.schedule import Schedule
from valid_ext.hf.stream_prompts import StreamPrompts, TurnPrompts
from valid_ext.hf.transcript import Transcript, new_transcript
from valid_ext.hf.turns import images_of, next_turn
from valid_ext.hf.wrappers import unwrap
from valid_ext.methods import Method, Reference
from valid_ext.methods.mask import PLAIN
from valid_ext.methods.syntax import as_method
from valid_ext.vision.architecture import Tower, find_architecture

POLICIES = ("wake", "joint", "lazy")


class Streams:
    """A base stream and a method's references for each row of a batch, each with its own KV cache.

    `policy` says when references run, and changes results only by rounding:
    - "joint": always, in one forward with the base;
    - "wake": a row's sleep until its first contested step, and are joint from then on;
    - "lazy": only on contested steps, catching up in a forward of their own.

    `tower` describes an unlisted architecture. A reference that changes the raw photos needs them as
    `images`, and `preprocess`, which makes inputs from such photos. One that adds text needs `processor`.
    """

    @torch.no_grad()
    def __init__(
        self,
        model: Any,
        method: Method | str | None = None,
        *,
        policy: str = "wake",
        tower: Tower | None = None,
        images: Any = None,
        preprocess: Any = None,
        processor: Any = None,
        **inputs: Any,
    ) -> None:
        if policy not in POLICIES:
            raise InputError(f"policy must be one of {', '.join(POLICIES)}, not {policy!r}")
        self.model, self.policy = unwrap(model), policy
        self.architecture = find_architecture(self.model, tower, inputs.get("vision_feature_layer"))
        self.method, self.processor = as_method(method), processor
        self._begin(tidy_inputs(self.model, inputs), Sources(images, preprocess, processor))

    def _use(self, method: Method, rows: int, has_images: bool) -> None:
        self.method = method.resolve(self.architecture)
        self._plan = StreamPlan(self.method, self.architecture, has_images)
        if wrong := self.method.row_counts() - {rows}:
            raise InputError(f"the method has settings for {min(wrong)} rows, and the inputs {rows}")

    def _begin(self, inputs: dict[str, Any], sources: Sources) -> None:
        self._use(self.method, len(inputs["input_ids"]), "pixel_values" in inputs)
        runner = LanguageModelRunner(self.model, self._plan.exits)
        builder = PromptBuilder(self.model, self.architecture, inputs, self._plan.distinct, sources)
        # PaliGemma marks causal text with 1, and Gemma 3 its images.
        text_type = int(self.architecture.family.causal is False)
        prompts = StreamPrompts(TurnPrompts(builder), runner.module, text_type)
        transcript = new_transcript(runner.module, inputs["input_ids"], inputs["attention_mask"])
        self._schedule = Schedule(runner, prompts, transcript, bool(self.architecture.family.causal))
        self._images: dict[str, Any] | None = images_of(inputs)  # all that the rows have seen, if known
        self._branched = False  # whether rows were copied at the prompt's end, and have not answered since
        self._interrupted = False  # whether `step` took a token and never returned
        self.steps = 0  # tokens of the present answer
        self._two_way = self.architecture.family.causal is False or runner.config.is_encoder_decoder

    @property
    def references(self) -> tuple[Reference, ...]:
        return self.method.references()

    @property
    def runner(self) -> LanguageModelRunner:
        return self._schedule.runner

    @property
    def _transcript(self) -> Transcript:
        return self._schedule.transcript

    @property
    def device(self) -> torch.device:
        """Where the rows' tokens are."""
        return self._transcript.tokens.device

    def __len__(self) -> int:
        return len(self._transcript.origins)

    def text(self) -> dict[str, Tensor]:
        """`input_ids` and `attention_mask` of each row so far, with the padding on the left."""
        return self._transcript.for_generate()

    def prompt_ids(self) -> Tensor:
        """Each row's prompt, which ends with the last turn that brought images."""
        return self._transcript.prompts()["input_ids"]

    @property
    def answer_start(self) -> int:
        """The column at which `generate_from`'s new tokens would start."""
        return self._transcript.answer_start

    def step(self, tokens: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Take each row's generated token, if given, and return the next `logits` and `layer_logits`.

        Where a row is decided and its references sleep, they repeat the base's logits.
        """
        if tokens is not None:
            self.advance(tokens)
        try:
            logits = self.logits()
            contested = self.method.contested(logits, self.steps) if self.sleeping else None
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
        self.steps += self._schedule.add(tokens, mask)
        self._branched = False

    def append(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        *,
        images: Any = None,
        preprocess: Any = None,
        **more: Any,
    ) -> None:
        """Add text, `[rows]` or `[rows, count]`, after which a new answer starts.

        Unequal rows are padded, with `mask`. If the text holds images, `more` is the rest of the processor's
        output for it, such as `pixel_values`.
        """
        if self._two_way and self._branched:
            raise InputError(
                "this model reads its prompt in both directions, so rows cannot share part of one: give each "
                "question its own row of the inputs, or add the start of an answer with `advance`"
            )
        if images_of(more):
            self._add_turn(tokens, mask, more, Sources(images, preprocess))
        else:
            self._schedule.add(tokens, mask)
        self.steps = 0

    @torch.no_grad()
    def _add_turn(self, tokens: Tensor, mask: Tensor | None, more: dict[str, Any], sources: Sources) -> None:
        if self._two_way:
            raise InputError("this model reads its prompt in both directions, so no image can follow it")
        self._transcript.tidy(tokens, mask)
        mask = torch.ones_like(tokens) if mask is None else mask
        inputs = tidy_inputs(self.model, more | {"input_ids": tokens, "attention_mask": mask})
        builder = PromptBuilder(
            self.model, self.architecture, inputs, self._plan.distinct, sources, opening=False
        )
        self._schedule.read_turn(TurnPrompts(builder), inputs)
        self._use(self.method, len(self), True)
        self._images = None

    @torch.no_grad()
    def resume(self, *, images: Any = None, preprocess: Any = None, **inputs: Any) -> None:
        """Go on to a conversation's next turn, given the processor's output for the whole conversation.

        What the caches already hold of it is not computed again.
        """
        inputs, text = tidy_inputs(self.model, inputs), self._transcript
        sources = Sources(images, preprocess, self.processor)
        # The images that were seen are laid out by prompt, which is by row unless rows have been moved.
        moved = text.origins != list(range(len(text.prompt_ids)))
        seen = None if moved and self._images else self._images
        if not images_of(inputs):  # as transformers has it, cached images need not be passed again
            if seen is None:
                raise InputError("pass the inputs of every image in the conversation")
            inputs |= seen
        image_token = getattr(self.model.config, "image_token_id", -1)
        if self._two_way or not (turn := next_turn(text, seen, inputs, sources, image_token)):
            self._begin(inputs, sources)
            return
        self.runner.refresh()
        self._schedule.keep(turn.kept)
        self.append(turn.tokens, turn.mask, **turn.images)
        self._transcript.start_answer_at(inputs["input_ids"].shape[1])
        self._images, self._interrupted = images_of(inputs), False

    def rewrite(self, count: int, tokens: Tensor, mask: Tensor) -> None:
        """Replace the last `count` steps, which hold no padding. What agrees stays in the caches."""
        self._schedule.rewrite(count, tokens, mask)
        self.steps, self._branched = self.steps + tokens.shape[1] - count, False

    def revise(self, counts: Sequence[int], tokens: Tensor) -> None:
        """Take back each row's last so many tokens, and then add one. `steps` goes on counting columns."""
        if any(counts):
            self._schedule.keep(self._transcript.mask.sum(1) - tokens.new_tensor(counts))
        self.advance(tokens)

    def latest(self, count: int) -> Tensor:
        """The tokens of the last `count` steps."""
        return self._transcript.tokens[:, len(self._transcript) - count :]

    def logits(self) -> Tensor:
        """The base's next-token logits, `[rows, V]`."""
        return self._run_base()[: len(self), 0].clone()  # the caller may write on them

    @torch.no_grad()
    def _run_base(self) -> Tensor:
        logits = self._schedule.run_base(self._plan.streams if self.policy == "joint" else ())
        self._interrupted = False
        return logits

    @property
    def sleeping(self) -> set[int]:
        """The rows with a reference that runs only if `layer_logits` is told that they are contested."""
        if self.policy == "joint":
            return set()
        running = Counter(row for batch in self._schedule.batches[:1] for row, stream in batch.ids if stream)
        return {row for row in range(len(self)) if running[row] < len(self._plan.streams)}

    @torch.no_grad()
    def layer_logits(self, contested: Tensor | list[int] | None = None) -> Tensor:
        """The references' next-token logits, `[rows, L, V]`.

        They are right for the rows that `contested` marks or lists, by default all.
        """
        self._run_base()
        rows = self._rows(contested)
        wanted = [(row, stream) for stream in self._plan.streams for row in rows]
        self._schedule.wake(wanted, apart=self.policy == "lazy")
        return self._plan.layer_logits(*self._schedule.current(), len(self))

    @torch.no_grad()
    def glance(self, contested: Tensor | None = None) -> Tensor:
        """As `layer_logits`, but a reference at a time and keeping no cache: for one step of many layers."""
        logits, rows = self.logits(), self._rows(contested)
        result = self._schedule.batches[0].logits[: len(self), [i for _, i in self._plan.slots]]
        for slot, (stream, i) in enumerate(self._plan.slots):
            if stream and rows:
                result[rows, slot] = self._schedule.start([(row, stream) for row in rows]).logits[:, i]
        self.require_finite(logits, result)
        return result

    def _rows(self, contested: Tensor | list[int] | None) -> list[int]:
        if isinstance(contested, Tensor):
            return [row for row, marked in enumerate(contested.tolist()) if marked]
        return list(range(len(self))) if contested is None else contested

    def select(self, rows: Sequence[int] | Tensor) -> None:
        """Keep these rows, in this order and with any repeats: to drop finished rows, or follow beams."""
        self._select(rows, share=False)

    def follow_beams(self, rows: Tensor) -> None:
        """As `select`, where each row goes on from a beam of its own prompt."""
        if len(self._schedule.batches) != 1 or self.sleeping:
            self._select(rows, share=False)
        else:  # no stream comes or goes, so the host need not know the rows
            self._schedule.follow(rows)

    def with_method(self, method: Method | str) -> Self:
        """An independent copy for another method, of streams whose references have not yet run.

        The vision pass is not repeated, so this one's method must read every layer that the other does.
        """
        clone = copy.copy(self)
        clone._use(as_method(method), len(self), self._plan.has_images)
        same = clone._plan.exits == self._plan.exits
        runner = self.runner if same else LanguageModelRunner(self.model, clone._plan.exits)
        prompts = self._schedule.prompts.for_references(clone._plan.distinct)
        clone._schedule = self._schedule.with_prompts(runner, prompts)
        return clone

    def fork(self, rows: Sequence[int] | Tensor | None = None) -> Self:
        """An independent copy of these rows, by default all. What they have read is not computed again."""
        self._run_base()
        self._branched |= self._transcript.at_prompt_end
        clone = copy.copy(self)
        clone._select(range(len(self)) if rows is None else rows, share=True)
        return clone

    def shortened(self, counts: Tensor) -> Self:
        """A base stream alone for each row, with its prompt less so many of its last tokens and no text."""
        clone = copy.copy(self)
        clone._schedule = self._schedule.shortened(counts)
        clone._use(PLAIN, len(self), True)
        return clone

    def _select(self, rows: Sequence[int] | Tensor, share: bool) -> None:
        if not len(rows):
            raise InputError("at least one row must be kept")
        chosen = torch.arange(len(self), device="cpu")[torch.as_tensor(rows, device="cpu")].tolist()
        self._branched |= self._transcript.at_prompt_end and len(set(chosen)) < len(chosen)
        self._schedule = self._schedule.selected(chosen, share)
        if self.method.row_counts():
            self.method = self.method.for_rows(chosen)

    def pause_references(self, rows: Collection[int]) -> None:
        """Stop running these rows' references, as when the rows have ended. They catch up if needed."""
        self._schedule.pause(rows)

    def use_static_cache(self, new_tokens: int, generation_config: Any = None) -> None:
        """Keep every shape fixed, for at least so many more tokens a row. The policy becomes "joint"."""
        self._schedule.use_cache(new_tokens, generation_config)
        self.policy = "joint"

    @torch.no_grad()
    def base_cache(self) -> Any:
        """A copy of the base's KV cache."""
        self._run_base()
        return caches.as_stock(self._schedule.base_cache())
