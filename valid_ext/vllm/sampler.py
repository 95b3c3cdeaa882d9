"""Contrasts each group's logits inside vLLM's sampler, and gives all its streams the base's token.

The contrast comes after masks and penalties and before temperature, as in `valid_ext.generate`. Nothing here
waits for the device.
"""

import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.utils import torch_utils
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from valid_ext.methods import VCD, Method, VaLiD
from valid_ext.methods.method import with_same_change
from valid_ext.op.rule import ALPHA, BETA
from valid_ext.vllm.settings import Plan, Role


@dataclass(frozen=True)
class _Seated:
    """A whole group in a batch."""

    plan: Plan
    rows: Sequence[int]  # by stream
    prompt_length: int = 0
    adjusted: bool = False  # whether masks or penalties may change the base's logits


@functools.lru_cache(maxsize=256)
def _shared_part(method: Method) -> tuple[Hashable, tuple[float, float] | None]:
    """What groups must have in common to share a call of the op, and alpha and beta if those may differ."""
    if not isinstance(method, VaLiD | VCD):
        return method, None
    rule = method.rule()
    own = rule.pop("alpha", ALPHA), rule.pop("beta", BETA)
    return tuple(rule.items()), own


class _Call:
    """The groups that one call serves, with their rows on the device."""

    def __init__(self, groups: Sequence[_Seated], device: torch.device) -> None:
        send = functools.partial(torch_utils.async_tensor_h2d, device=device)
        table = [[g.rows[0], g.prompt_length - 1, *(g.rows[n] for n in g.plan.columns)] for g in groups]
        on_device = send(table, dtype=torch.int64)
        self.bases, self.first_position, self.references = on_device[:, 0], on_device[:, 1], on_device[:, 2:]
        self.method, self.adjusted = groups[0].plan.method, any(group.adjusted for group in groups)
        self.rule: dict[str, Any] | None = None
        own = [_shared_part(group.plan.method)[1] for group in groups]
        if own[0] and groups[0].plan.columns:
            alpha, beta = send(list(zip(*own, strict=True)), dtype=torch.float32)
            self.rule = self.method.rule() | {"alpha": alpha, "beta": beta}

    def __call__(self, raw: Tensor, logits: Tensor, positions: Tensor) -> Tensor:
        """Replace the bases' rows of `logits`, once `raw` before the processors. Returns which failed."""
        base, references = logits[self.bases], raw[self.references]
        if self.adjusted:  # a grammar's mask is in `raw` already, and must count as a change too
            references = with_same_change(references, raw[self.bases].nan_to_num(neginf=0), base)
        if self.rule:
            result = torch.ops.valid.contrast.per_row(base, references, **self.rule)
        else:
            steps: Any = positions[self.bases] - self.first_position
            result = self.method.contrast(base, references, steps)
        failed = result[:, 0].isnan()  # a row with no answer is all NaN, and no sampler may see that
        logits[self.bases] = result.nan_to_num_(nan=0, neginf=-torch.inf)
        return failed


class _Seating:
    """Where the whole groups sit in a batch. The rest are prefilling, or the scheduler drops their tokens."""

    def __init__(self, groups: Sequence[_Seated], size: int, device: torch.device) -> None:
        alike, leaders = defaultdict(list), list(range(size))
        for group in groups:
            columns, method = len(group.plan.columns), group.plan.method
            alike[columns, _shared_part(method)[0] if columns else method].append(group)
            for row in group.rows:
                leaders[row] = group.rows[0]
        self.calls = [_Call(each, device) for each in alike.values()]
        self.leaders = torch_utils.async_tensor_h2d(leaders, device=device, dtype=torch.int64)


class _Contrast(LogitsProcessor):
    """The sampler's last processor. `GroupSampler` sets it up for one step at a time."""

    def __init__(self) -> None:
        self.step: tuple[_Seating, Tensor, Tensor] | None = None  # with the raw logits, and failures by row

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        return False

    def apply(self, logits: Tensor, ctx: Any) -> Tensor:
        if self.step:
            seating, raw, failures = self.step
            for call in seating.calls:
                failures[call.bases] = call(raw, logits, ctx.pos).int()
        return logits


class GroupSampler:
    """Stands in for vLLM's sampler. A batch with no group in it goes straight there."""

    def __init__(self, sampler: Any, roles: Mapping[str, Role]) -> None:
        self._sampler, self._roles, self._contrast = sampler, roles, _Contrast()
        sampler.logits_processors.append(self._contrast)
        self._adjusted: dict[int, bool] = {}  # by vLLM's slot
        self._seated: list[str] | None = None  # the batch that `_seating` is for, which rarely changes
        self._seating: _Seating | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def add_request(self, req_idx: int, sampling_params: Any) -> None:
        sampler, self._seated = self._sampler, None
        sampler.add_request(req_idx, sampling_params)
        if Role.of(sampling_params):
            self._adjusted[req_idx] = bool(
                sampler.may_mask_logits[req_idx] or sampling_params.structured_outputs
            )
            sampler.needs_logits_processing[req_idx] = sampler.may_mask_logits[req_idx] = True

    def __call__(self, logits: Tensor, batch: Any) -> Any:
        if self._roles and batch.req_ids != self._seated:
            self._seated, groups = list(batch.req_ids), self._whole_groups(batch)
            self._seating = _Seating(groups, len(logits), logits.device) if groups else None
        if not (self._roles and self._seating):
            return self._sampler(logits, batch)

        failures = logits.new_zeros(len(logits), dtype=torch.int32)
        self._contrast.step = self._seating, logits, failures
        output = self._sampler(logits, batch)
        self._contrast.step = None
        output.sampled_token_ids = output.sampled_token_ids[self._seating.leaders]
        # vLLM's count of NaNs goes back to the scheduler with the tokens.
        output.num_nans = failures if output.num_nans is None else output.num_nans + failures
        return output

    def _whole_groups(self, batch: Any) -> list[_Seated]:
        rows: dict[str, dict[int, int]] = defaultdict(dict)
        for row, request_id in enumerate(batch.req_ids):
            if role := self._roles.get(request_id):
                rows[role.group][role.stream] = row
        groups, lengths = [], self._sampler.req_states.prompt_len.np
        for name, found in rows.items():
            if 0 in found and len(found) == (plan := self._roles[name].plan).streams:
                slot = int(batch.idx_mapping_np[found[0]])
                in_order = [found[stream] for stream in range(plan.streams)]
                groups.append(_Seated(plan, in_order, int(lengths[slot]), self._adjusted[slot]))
        return groups


def rehearse(plan: Plan, logits: Tensor) -> None:
    """Compile the kernels for `plan`, and show vLLM's memory profile what a full batch's contrasts take."""
    processed, positions = logits.float().clone(), logits.new_zeros(len(logits), dtype=torch.int64)
    for each in (plan, Plan(VCD(), columns=(0,))):  # one reference for each base makes the most results
        for adjusted in (False, True):
            group = _Seated(each, [0] * each.streams, adjusted=adjusted)
            _Call([group] * max(1, len(logits) // each.streams), logits.device)(logits, processed, positions)
