"""lmms-eval's model `valid`: any supported model, decoding with any method."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from lmms_eval.api.model import lmms
from lmms_eval.protocol import ChatMessages

from valid_ext.errors import InputError
from valid_ext.hf.pipeline import Pipeline
from valid_ext.hf.streams import Streams
from valid_ext.methods import parse_method
from valid_ext.photos import open_photo
from valid_ext.seeds import seed_from

_MAX_NEW_TOKENS = 1024
_PASSED_ON = ("num_beams", "repetition_penalty", "length_penalty", "min_new_tokens", "no_repeat_ngram_size")


class ValidModel(lmms):
    """Its arguments are those of `--model_args`. That splits at commas, so `method` may use `;` for them."""

    is_simple = False

    def __init__(
        self,
        pretrained: str,
        method: str = "valid",
        batch_size: int | str = 1,
        max_batch_size: int | None = None,
        device: str | None = None,
        dtype: str | None = None,
        image_splitting: bool = True,
        max_image_tokens: int | None = None,
        system_prompt: str | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise InputError("the model `valid` runs in one process; use device=auto to spread it over GPUs")
        if not str(batch_size).isdigit() or int(batch_size) < 1:
            raise InputError(f"batch_size must be a whole number of at least 1, not {batch_size}")
        self.method = parse_method(method.replace(";", ","), allow_import=True).seeded(seed)
        if self.method.row_counts():
            raise InputError("the method takes one alpha and one beta here, not a list")
        self.pipeline = Pipeline.load(
            pretrained,
            device=device,
            dtype=dtype,
            image_splitting=image_splitting,
            max_image_tokens=max_image_tokens,
        )
        self.batch_size, self.system_prompt, self.seed = int(batch_size), system_prompt, seed
        self._asked: Counter[Any] = Counter()
        self.device = self.pipeline.model.device

    def generate_until(self, requests: list[Any]) -> list[str]:
        alike: dict[str, list[int]] = defaultdict(list)  # by generation settings
        for i, request in enumerate(requests):
            alike[repr(request.args[2])].append(i)
        answers: dict[int, str] = {}
        for group in alike.values():
            for start in range(0, len(group), self.batch_size):
                batch = group[start : start + self.batch_size]
                answers.update(zip(batch, self._answer([requests[i] for i in batch]), strict=True))
        return [answers[i] for i in range(len(requests))]

    def _answer(self, requests: list[Any]) -> list[str]:
        pipeline, given = self.pipeline, requests[0].args[2]
        photos, prompts = map(list, zip(*map(self._read, requests), strict=True))
        streams = Streams(
            pipeline.model,
            self.method,
            processor=pipeline.processor,
            images=photos,
            preprocess=lambda changed: pipeline.encode(changed, prompts),
            **pipeline.encode(photos, prompts),
        )
        until = given.get("until") or []
        ends = [end for end in ([until] if isinstance(until, str) else until) if end]
        settings = {name: given[name] for name in _PASSED_ON if given.get(name) is not None}
        settings["max_new_tokens"] = int(given.get("max_new_tokens") or _MAX_NEW_TOKENS)
        if given.get("temperature") and given.get("do_sample") is not False:
            settings |= {"do_sample": True, "temperature": float(given["temperature"])}
            settings |= {"top_k": given.get("top_k") or 0, "top_p": given.get("top_p")}
            if settings.get("num_beams", 1) == 1:
                keys = (f"{self.seed} {request.args[3:]} {n}" for n, request in self._repeats(requests))
                settings["seeds"] = [seed_from(key.encode()) for key in keys]
        answers = pipeline.answers(streams, **settings)
        for end in ends:
            answers = [answer.partition(end)[0] for answer in answers]
        for request, answer in zip(requests, answers, strict=True):
            self.cache_hook.add_partial("generate_until", (request.args[0], given), answer)
        return answers

    def _repeats(self, requests: list[Any]) -> Iterator[tuple[int, Any]]:
        """Each request with the count of times that it was asked, so that a repeat is a new draw."""
        for request in requests:
            self._asked[request.args[3:]] += 1
            yield self._asked[request.args[3:]], request

    def _read(self, request: Any) -> tuple[list[Any], str]:
        """A request's photos and prompt."""
        _, to_messages, _, document, task, split = request.args
        messages = ChatMessages(messages=to_messages(self.task_dict[task][split][document])).to_hf_messages()
        if self.system_prompt:
            system = {"role": "system", "content": [{"type": "text", "text": self.system_prompt}]}
            messages = [system, *(each for each in messages if each["role"] != "system")]
        parts = [part for message in messages for part in message["content"]]
        if others := {part["type"] for part in parts} - {"text", "image"}:
            raise InputError(f"{task} holds {min(others)}, and the model `valid` takes text and still images")
        photos = [part.pop("image") for part in parts if part["type"] == "image"]
        photos = [open_photo(Path(each)) if isinstance(each, str) else each.convert("RGB") for each in photos]
        return photos, self.pipeline.render(messages)

    def loglikelihood(self, requests: list[Any]) -> NoReturn:
        raise InputError("the model `valid` runs tasks that generate; a cut gives most texts no likelihood")

    def generate_until_multi_round(self, requests: list[Any]) -> NoReturn:
        raise InputError("the model `valid` does not run tasks of several rounds")
