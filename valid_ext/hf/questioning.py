"""Asks a model whether things are in its photos."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from PIL import Image

from valid_ext.errors import InputError
from valid_ext.hf.pipeline import Pipeline
from valid_ext.hf.streams import Streams
from valid_ext.hf.transcript import as_batch, common_start
from valid_ext.hf.yes_no import YesOrNo
from valid_ext.reasoning import final_answer
from valid_ext.things import Thing
from valid_ext.vision.architecture import Tower

Ask = Callable[[list[int], list[str]], Streams]  # streams that have read a question about each of these rows

# Each question has its own copy of the photos' cache, so a forward takes as many as have this many tokens.
_CACHED_TOKENS = 4096


def pipeline_to_ask(model: Any, processor: Any, tower: Tower | None) -> Pipeline:
    """Refuses a model that cannot be asked, as far as that is known before it runs."""
    if not hasattr(processor, "tokenizer"):
        raise InputError("checking things asks the model questions: pass `processor=`, and not its tokenizer")
    pipeline = Pipeline(model, processor, tower)
    YesOrNo(pipeline).require("checking things")
    return pipeline


class Questioner:
    """A thing's distrust is the chance of no, out of yes and no, when the model is asked if it is there."""

    def __init__(self, pipeline: Pipeline, ask: Ask, prompt_tokens: int) -> None:
        self._first_token, self._tokenizer = YesOrNo(pipeline), pipeline.processor.tokenizer
        self._ask, self._batch = ask, max(1, _CACHED_TOKENS // prompt_tokens)
        self._known: dict[tuple[int, str], float] = {}

    def distrust(self, things: Sequence[tuple[int, Thing]]) -> list[float]:
        """For each row and thing."""
        keys = [(row, thing.question) for row, thing in things]
        new = [key for key in dict.fromkeys(keys) if key not in self._known]
        for part in (new[i : i + self._batch] for i in range(0, len(new), self._batch)):
            logits, _ = self._ask([row for row, _ in part], [question for _, question in part]).step()
            # Some models open their reasoning themselves, which no template shows.
            if any(final_answer(self._tokenizer.decode(t)) is None for t in logits.argmax(-1).tolist()):
                raise InputError("checking things needs a yes or no at once, but this model reasons first")
            yes, no = self._first_token.likeliest(logits).double().unbind(-1)
            self._known.update(zip(part, (no - yes).sigmoid().tolist(), strict=True))
        return [self._known[key] for key in keys]


class AfterImages:
    """Asks on forks of each row's prompt as far as its last image, which needs no new vision pass."""

    def __init__(self, pipeline: Pipeline, streams: Streams) -> None:
        self._pipeline, self._streams = pipeline, streams
        self._image_token: int = getattr(pipeline.model.config, "image_token_id", -1)

    @cached_property
    def sound(self) -> bool:
        """Whether the template puts the question after the images, and their tokens are blind to it."""
        if not self._streams.architecture.family.causal or self._image_token < 0:
            return False
        ending = self._usual[common_start(self._usual, self._tokens("Is it?")) :]
        return self._tail[-len(ending) :] == ending

    @cached_property
    def _usual(self) -> list[int]:
        return self._tokens("A")

    @cached_property
    def _tail(self) -> list[int]:
        """What follows the last image token, with the marks that only the processor knows."""
        whole = self._pipeline.inputs([Image.new("RGB", (224, 224))], ["A"])["input_ids"][0].tolist()
        return whole[len(whole) - whole[::-1].index(self._image_token) :]

    @cached_property
    def _start(self) -> tuple[Streams, int]:
        """The streams to fork, and how many of the tail's tokens they hold."""
        ids = self._streams.prompt_ids()
        image = ids.eq(self._image_token)
        has_photo = image.any(1)
        after = image.flip(1).cumsum(1).eq(0).sum(1)
        # With a closing mark, as Qwen's positions go on from that and not from an image token.
        marks = ids.gather(1, (ids.shape[1] - after[:, None]).clamp_max(ids.shape[1] - 1))
        held = int((marks[has_photo] == self._tail[0]).all())
        return self._streams.shortened((after - held) * has_photo), held

    def _tokens(self, question: str) -> list[int]:
        prompt = self._pipeline.prompt(question)
        return list(self._pipeline.processor.tokenizer(prompt, add_special_tokens=False).input_ids)

    def __call__(self, rows: list[int], questions: list[str]) -> Streams:
        start, held = self._start
        texts = []
        for tokens in map(self._tokens, questions):
            same = common_start(self._usual, tokens)
            texts.append(torch.tensor((self._tail[: same - len(self._usual)] + tokens[same:])[held:]))
        fork = start.fork(rows)
        fork.append(*as_batch(texts))
        return fork
