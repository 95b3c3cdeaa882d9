"""vLLM's scheduler, with three rules for a request that has references.

1. Admission. Only the base waits in the queue. It starts when there is room for its whole group, and nothing
   else starts until its hidden requests have. So no two groups can each hold room that the other waits for.
2. The barrier. Every stream stops one token short of its prompt's end until all are there, whatever chunks
   and cache hits each had. From then on they sample in the same steps.
3. Preemption. A group that loses a stream, or is only partly in a step, is preempted whole, and the tokens
   that it has in flight are dropped.
"""

import functools
import time
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.request_queue import FCFSRequestQueue
from vllm.v1.request import RequestStatus

from valid_ext.errors import InputError
from valid_ext.methods.mask import PLAIN
from valid_ext.vision.architecture import image_marks
from valid_ext.vllm.checks import checked_settings
from valid_ext.vllm.families import architecture_of
from valid_ext.vllm.groups import Group, HiddenRequest
from valid_ext.vllm.settings import Plan, requested_method

_logger = init_logger("vllm.valid")  # under vLLM's, for its handlers
_NOT_FINITE = RequestError(
    "internal_error",
    "the logits of the model or of a reference are NaN or infinite: in float16 they have probably "
    "overflowed, so serve in bfloat16 or choose other references",
)


class GroupScheduler(AsyncScheduler):
    """Without async scheduling no step is ever in flight, and the parent then acts as the plain scheduler."""

    def __init__(self, *, kv_cache_config: Any, **named: Any) -> None:
        kv_cache_config.needs_kv_cache_zeroing = True  # see `ClearingWorker`
        super().__init__(kv_cache_config=kv_cache_config, **named)
        self._settings, model = checked_settings(self.vllm_config), self.vllm_config.model_config
        if len(kv_cache_config.kv_cache_groups) != 1:
            raise InputError("VaLiD on vLLM does not support a model with several kinds of KV cache")
        plan = functools.partial(self._settings.plan, architecture=architecture_of(model))
        self._plan = functools.lru_cache(maxsize=256)(plan)
        self._image_marks = frozenset(image_marks(model.hf_config))
        self._closed = FCFSRequestQueue()  # always empty

        self._groups: dict[str, Group] = {}  # by the id of each member
        self._offered: Group | None = None  # whose base vLLM is trying to admit
        self._entering: Group | None = None  # the last to start
        self._held: dict[Group, None] = {}  # at the barrier, or on their way to it
        self._decoding: dict[Group, None] = {}
        self._broken: dict[Group, None] = {}

    # Arrival

    def add_request(self, request: Any) -> None:
        if request.request_id in self.grammar_compile_error_reqs:  # more streamed input for a refused request
            return
        if request.sampling_params is not None and request.request_id not in self.requests:
            try:
                self._form_group(request)
            except InputError as error:
                self.requests[request.request_id] = request
                self._fail(request.request_id, RequestError("validation_error", str(error)))
                return
        super().add_request(request)

    def _form_group(self, request: Any) -> None:
        method = requested_method(request.sampling_params.extra_args) or self._settings.method
        if method == PLAIN:
            return
        if request.resumable:
            raise InputError('streamed input is supported only with "valid_method": "plain"')
        plan = self._plan(method)
        if not (request.mm_features and plan.references):
            plan = Plan(plan.method)  # every reference is the base, so only the cut is left
        group = Group(request, plan, self._image_marks)
        if plan.references:
            group.check_prompt()
            self._fit(request, plan.streams)
        self._groups[request.request_id] = group

    def _fit(self, request: Any, streams: int) -> None:
        """Refuse a request that could not finish even alone, since it would wait for ever."""
        if streams > self.max_num_active_reqs:
            raise InputError(
                f"this method needs {streams} streams at once, and the server's --max-num-seqs allows "
                f"{self.max_num_active_reqs}"
            )
        reserved = 1 + self.kv_cache_manager.watermark_blocks  # the first is vLLM's null block
        blocks = self.kv_cache_config.num_blocks - reserved
        length, prompt = blocks // streams * self.block_size, request.num_tokens
        if prompt + request.max_tokens >= self.max_model_len:  # as when the client sets no limit
            room = max(length - prompt, request.sampling_params.min_tokens, 1)
            request.max_tokens = min(request.max_tokens, room)
        if prompt + request.max_tokens > length:
            raise InputError(
                f"this request needs {prompt + request.max_tokens} tokens in each of {streams} streams, and "
                f"the KV cache holds {length}: lower max_tokens, shorten the prompt or name fewer layers"
            )

    def _fail(self, request_id: str, error: Any) -> None:
        """Its name aside, this is vLLM's one way to end a single request with a message."""
        self.grammar_compile_error_reqs[request_id] = error
        _logger.warning("Request %r failed: %s", request_id, error.message)

    def has_requests(self) -> bool:
        return super().has_requests() or bool(self.grammar_compile_error_reqs)

    # Admission

    def _next_waiting_queue(self, take_async_kv: bool) -> Any:
        """vLLM asks this before each admission, once `kv_holding_waiting` is empty."""
        if self._start_offered():
            return self.kv_holding_waiting
        if self._entering and any(m.status == RequestStatus.WAITING for m in self._entering.members[1:]):
            return self._closed
        self._entering = None
        queue = super()._next_waiting_queue(take_async_kv)
        group = self._groups.get(queue.peek_request().request_id) if queue else None
        if group and group.plan.references:
            if not self._has_room(group):
                return self._closed
            self._offered = group
        return queue

    def _has_room(self, group: Group) -> bool:
        cache = self.kv_cache_manager
        blocks = cache.block_pool.get_num_free_blocks() - cache.watermark_blocks
        slots = self.max_num_active_reqs - len(self.running) - self.num_waiting_for_streaming_input
        return group.plan.streams <= slots and group.blocks_to_start(self.block_size) <= blocks

    def _start_offered(self) -> bool:
        """If the base on offer was admitted, put its hidden requests next in line."""
        group, self._offered = self._offered, None
        if group is None or group.base.status != RequestStatus.RUNNING:
            return False
        self._entering, self._held[group] = group, None
        for request in group.start(self.max_model_len):
            self._groups[request.request_id] = group
            super().add_request(request)
        return True

    @staticmethod
    def _holds_kv_blocks(request: Any) -> bool:
        """Such requests wait in `kv_holding_waiting`, which goes first, even when admission is paused."""
        return type(request) is HiddenRequest or AsyncScheduler._holds_kv_blocks(request)

    # The barrier

    def _is_held(self, request: Any) -> bool:
        group = self._groups.get(request.request_id)
        return group is not None and group not in self._decoding and bool(group.plan.references)

    def _get_local_prefix_cache_hit(self, request: Any, max_cache_hit_length: int | None = None) -> Any:
        """One token is held back, and vLLM admits no request that has no other to compute."""
        if self._is_held(request):
            longest = request.get_max_cache_hit_length(max_cache_hit_length)
            max_cache_hit_length = min(longest, request.num_tokens - 2)
        return super()._get_local_prefix_cache_hit(request, max_cache_hit_length)

    def _clip_prefill_chunk_end(self, request: Any, num_computed_tokens: int, num_new_tokens: int) -> int:
        if self._is_held(request):
            last = request.num_tokens + request.num_output_placeholders - 1
            num_new_tokens = min(num_new_tokens, last - num_computed_tokens)
        return super()._clip_prefill_chunk_end(request, num_computed_tokens, num_new_tokens)

    def schedule(self, *arguments: Any, **named: Any) -> Any:
        self._preempt_broken()  # a reset of the prefix cache preempts between steps
        for group in [group for group in self._held if group.is_level()]:
            self._decoding[group] = self._held.pop(group)
            for member in group.members:
                member.is_prefill_chunk = False
        if self._decoding:  # decoders go first, so that no prefill uses up the budget within a group
            self.running.sort(key=attrgetter("is_prefill_chunk"))

        output = super().schedule(*arguments, **named)
        self._start_offered()
        scheduled = output.num_scheduled_tokens.keys()
        for group in self._decoding:
            if not (scheduled >= group.ids or scheduled.isdisjoint(group.ids)):
                self._broken[group] = None
        self._preempt_broken()
        return output

    # Preemption

    def _preempt_request(self, request: Any, timestamp: float, drop_stale_output: bool = False) -> None:
        group = self._groups.get(request.request_id)
        if group and group.plan.references:
            self._decoding.pop(group, None)
            self._broken[group], drop_stale_output = None, True
        super()._preempt_request(request, timestamp, drop_stale_output)

    def _preempt_broken(self) -> None:
        for group in list(self._broken):
            if group.base.status == RequestStatus.RUNNING:
                self.running.remove(group.base)
                self._preempt_request(group.base, time.monotonic())
            self._stop(group)

    def _stop(self, group: Group) -> None:
        for state in (self._held, self._decoding, self._broken):
            state.pop(group, None)
        hidden = group.stop()
        for request_id in hidden:
            del self._groups[request_id]
        super().finish_requests(hidden, RequestStatus.FINISHED_ABORTED)

    # Output

    def _update_request_with_output(
        self, request: Any, new_token_ids: list[int], is_stale: bool = False
    ) -> tuple[list[int], bool]:
        if type(request) is not HiddenRequest:
            return super()._update_request_with_output(request, new_token_ids, is_stale)
        request.append_output_token_ids(new_token_ids)
        request.num_output_placeholders -= len(new_token_ids)
        return [], False

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        if any((model_runner_output.num_nans_in_logits or {}).values()):
            self._fail_unanswered(model_runner_output)
        failing = bool(self.grammar_compile_error_reqs)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        if failing:  # `vllm.LLM` drops an output's error, and keeps its stop reason
            for output in (each for client in outputs.values() for each in client.outputs if each.error):
                output.stop_reason = output.error.message
        self._end_finished()
        return outputs

    def _fail_unanswered(self, step: Any) -> None:
        for request_id, tokens in zip(step.req_ids, step.sampled_token_ids, strict=True):
            group = self._groups.get(request_id)
            if (
                tokens
                and step.num_nans_in_logits[request_id]
                and group
                and group.base.request_id == request_id
            ):
                tokens.clear()
                self._fail(request_id, _NOT_FINITE)

    def finish_requests(self, request_ids: str | Iterable[str] | None, finished_status: Any) -> list[Any]:
        """When vLLM fails a hidden request, it is the base that must end and be reported."""
        if isinstance(request_ids, str):
            request_ids = [request_ids]
        ids = self.requests if request_ids is None else request_ids
        bases = {self._groups[each].base.request_id if each in self._groups else each for each in ids}
        finished = super().finish_requests(bases, finished_status)
        self._end_finished()
        return finished

    def _end_finished(self) -> None:
        for request_id in self.finished_req_ids & self._groups.keys():
            if self._groups[request_id].base.is_finished():  # or else the id has been used again
                self._stop(self._groups.pop(request_id))
