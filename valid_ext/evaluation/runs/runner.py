"""Puts a benchmark's questions to a model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

import torch
from PIL import Image
from torch import Tensor

from valid_ext import reasoning
from valid_ext.evaluation.benchmarks.margins import method_margins
from valid_ext.evaluation.benchmarks.suite import Question, Replies
from valid_ext.evaluation.runs.protocol import Protocol
from valid_ext.evaluation.runs.sharing import SharedStart
from valid_ext.hf.pipeline import Pipeline
from valid_ext.hf.streams import Streams
from valid_ext.hf.yes_no import YesOrNo
from valid_ext.methods import Method
from valid_ext.photos import Size
from valid_ext.seeds import seed_from

SUFFIX = "Answer yes or no."

_REASONING_TOKENS = 2048
_LEAST_EDGE = 1024  # No photo is reduced to a shorter side than this,
_LEAST_REDUCTION = 1.5  # nor by less than this factor.


@dataclass(frozen=True)
class BenchmarkRunner:
    pipeline: Pipeline
    yes_no: bool
    suffix: str | None = None  # by default, yes/no questions that do not ask for a yes or no get SUFFIX
    max_new_tokens: int | None = None
    batch_size: int = 32
    protocol: Protocol = field(default_factory=Protocol)
    _reduced: dict[Size, Size | None] = field(default_factory=dict, init=False, repr=False, compare=False)

    @cached_property
    def first_token(self) -> YesOrNo:
        return YesOrNo(self.pipeline)

    @property
    def new_tokens(self) -> int:
        usual = (self.protocol.max_new_tokens or 8) if self.yes_no else 256
        return self.max_new_tokens or usual + _REASONING_TOKENS * self.first_token.reasons

    def batches(self, questions: Sequence[Question]) -> list[list[Question]]:
        """In order, splitting no photo's run of questions that fits in one."""
        size = self.batch_size if self.yes_no else max(1, self.batch_size // 2)
        batches: list[list[Question]] = []
        for _, group in groupby(questions, lambda question: question.image):
            run = list(group)
            for part in (run[i : i + size] for i in range(0, len(run), size)):
                if not batches or len(batches[-1]) + len(part) > size:
                    batches.append([])
                batches[-1] += part
        return batches

    def text(self, question: Question) -> str:
        text = self.protocol.question(question.text.strip())
        usual = SUFFIX if self.yes_no and "yes or no" not in text.lower() else ""
        return f"{text} {usual if self.suffix is None else self.suffix}".strip()

    def trial(self, size: Size, text: str | None = None) -> dict[str, torch.Size]:
        """The shapes of the model's inputs for a blank photo. `InputError` if it cannot take them."""
        text = text or self.text(Question(0, "", "What is this?", False))
        inputs = self.pipeline.inputs([self.protocol.photo(Image.new("RGB", size))], [text])
        return {name: value.shape for name, value in inputs.items() if isinstance(value, Tensor)}

    def reduced(self, size: Size) -> Size | None:
        """The size at which a batch holds a photo, if the model reads far fewer pixels than it has.

        A square on its shorter side still has all the pixels read, however the processor crops or tiles.
        """
        if self.protocol.squash:
            return None
        if min(size) >= _LEAST_REDUCTION * _LEAST_EDGE and size not in self._reduced:
            shapes = self.trial(size)
            factor = min(size) / max(_LEAST_EDGE, math.sqrt(shapes["pixel_values"].numel() / 3))
            kept, whole = 1 / factor, math.gcd(*size)
            if whole * kept > 10:  # Exactly the same shape, as a processor may round up from it.
                kept = math.ceil(whole * kept) / whole
            smaller = (round(size[0] * kept), round(size[1] * kept))
            self._reduced[size] = (
                smaller if factor >= _LEAST_REDUCTION and self.trial(smaller) == shapes else None
            )
        return self._reduced.get(size)

    def streams(self, method: Method, questions: Sequence[Question]) -> Streams:
        photos = {
            image: self.protocol.photo(q.open(self.reduced(q.size())))
            for image, q in {q.image: q for q in questions}.items()
        }
        texts = [self.text(question) for question in questions]
        return self.pipeline.streams(method, [photos[q.image] for q in questions], texts, self.new_tokens)

    def shared_start(self, methods: Sequence[Method], questions: Sequence[Question]) -> SharedStart:
        """For `answers`, when each of these methods is to answer these questions once."""
        resolved = [method.resolve(self.pipeline.architecture) for method in methods]
        return SharedStart(lambda method: self.streams(method, questions), resolved)

    def answers(
        self,
        method: Method,
        questions: Sequence[Question],
        seed: int = 0,
        sample: bool = False,
        start: SharedStart | None = None,
    ) -> Replies:
        keys = (f"{seed}\0{q.key}\0{q.image}\0{q.text}".encode(errors="replace") for q in questions)
        seeds = [seed_from(key) for key in keys]
        settings = {"max_new_tokens": self.new_tokens, "seeds": seeds, **self.protocol.settings(sample)}
        method, margins = method.seeded(seed).resolve(self.pipeline.architecture), None
        streams = (start or self.shared_start([method], questions)).streams(method)
        if self.yes_no and not self.first_token.reasons:  # decoding does not repeat this step
            logits, layer_logits = streams.step()
            margins = self.margins(logits, streams.method.contrast(logits, layer_logits, streams.steps))
        replies = self.pipeline.answers(streams, keep=reasoning.MARKS, **settings)
        if self.first_token.reasons:  # without this mark, reasoning that was cut off passes for an answer
            replies = [reasoning.OPENING + reply for reply in replies]
        return Replies(replies, margins if all(reasoning.final_answer(r) == r for r in replies) else None)

    def yes_and_no(self, logits: Tensor) -> Tensor:
        """`[..., 2]`: the log-probabilities of yes and of no."""
        return self.first_token.likeliest(logits.float().log_softmax(-1))

    def margins(self, logits: Tensor, result: Tensor) -> list[float] | None:
        """Each row's lead of yes over no, in the `result` that a method made of the model's `logits`."""
        if not all(self.first_token.tokens):  # a vocabulary in which yes or no is no single token
            return None
        return method_margins(
            self.first_token.likeliest(logits).numpy(), self.first_token.likeliest(result).numpy()
        )
