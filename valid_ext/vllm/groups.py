"""A client's request, and the hidden requests that run its references."""

import copy
from collections.abc import Collection
from dataclasses import replace
from typing import Any
from uuid import uuid4

from vllm import SamplingParams
from vllm.utils.math_utils import cdiv
from vllm.v1.request import Request, RequestStatus

from valid_ext.errors import InputError
from valid_ext.vllm.settings import ROLE_KEY, Plan, Role


class HiddenRequest(Request):
    """One reference's stream. It takes the base's tokens, and nothing of it goes to the client."""


class Group:
    """Hidden requests exist only while the base runs. After a preemption they start anew from its tokens."""

    def __init__(self, base: Any, plan: Plan, image_marks: Collection[int]) -> None:
        self.base, self.plan, self.image_marks = base, plan, image_marks
        self.role = Role(base.request_id, 0, plan, tuple(image.identifier for image in base.mm_features))
        self.members: list[Any] = [base]
        self.ids = {base.request_id}
        base.sampling_params = params = copy.copy(base.sampling_params)  # the caller may share its own
        params.extra_args = (params.extra_args or {}) | {ROLE_KEY: self.role}

    def check_prompt(self) -> None:
        """Each stream waits for the others before its last token, so that must be text, and not its first."""
        if any(image.modality != "image" for image in self.base.mm_features):
            raise InputError('video is supported only with "valid_method": "plain"')
        place = self.base.mm_features[-1].mm_position
        if place.offset + place.length >= self.base.num_tokens:
            raise InputError("the prompt must end with text, not with an image")
        if any(each.drops_images() for each in self.plan.references) and len(self._text()) < 2:
            raise InputError("a reference without the image needs at least two tokens of text in the prompt")

    def blocks_to_start(self, block_size: int) -> int:
        """An upper bound, since streams may share a cached prefix and one may lack the images."""
        return self.plan.streams * cdiv(self.base.num_tokens, block_size)

    def start(self, max_model_len: int) -> list[Any]:
        """Make the hidden requests, and return them."""
        base = self.base
        left = min(base.max_tokens - base.num_output_tokens, max_model_len - base.num_tokens)
        hidden = [self._hidden(stream, left) for stream in range(1, self.plan.streams)]
        self.members = [base, *hidden]
        self.ids = {member.request_id for member in self.members}
        return hidden

    def stop(self) -> set[str]:
        """Forget the hidden requests, and return their ids."""
        hidden = self.ids - {self.base.request_id}
        self.members, self.ids = [self.base], {self.base.request_id}
        return hidden

    def is_level(self) -> bool:
        """Whether every stream is running and lacks only its last token."""
        return all(
            member.status == RequestStatus.RUNNING and member.num_tokens - member.num_computed_tokens == 1
            for member in self.members
        )

    def _text(self) -> list[int]:
        prompt = [token for token in self.base.prompt_token_ids if token not in self.image_marks]
        return [*prompt, *self.base.output_token_ids]

    def _hidden(self, stream: int, max_tokens: int) -> Any:
        base, own = self.base, self.base.sampling_params
        if self.plan.references[stream - 1].drops_images():
            tokens, images = self._text(), []
        else:
            tokens = base.prefill_token_ids
            images = [
                replace(image, identifier=self.role.identifier(n, stream))
                for n, image in enumerate(base.mm_features)
            ]
        params = SamplingParams(
            temperature=float(own.temperature > 0),  # one greedy row would cost a batch its fused sampler
            max_tokens=max_tokens,
            skip_reading_prefix_cache=own.skip_reading_prefix_cache,
            extra_args={ROLE_KEY: replace(self.role, stream=stream)},
        )
        return HiddenRequest(
            f"reference-{uuid4().hex}",  # new each time, since an earlier one's step may still be in flight
            tokens,
            params,
            None,
            client_index=base.client_index,
            arrival_time=base.arrival_time,
            mm_features=images,
            cache_salt=base.cache_salt,
            priority=base.priority,
            block_hasher=base._block_hasher,
        )
