"""A prompt as the language model gets it: tensors that all start `[rows, columns]`, padded on the left."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# Always `inputs_embeds` and `attention_mask`. In some families also `position_ids` ([rows, columns, axes] if
# there are several), token types, and `deepstack` or `per_layer_inputs` ([rows, columns, layers, width]).
Prompt = dict[str, Tensor]

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


def pad_left(tensors: dict[str, Any], keep: Tensor) -> dict[str, Any]:
    """Move the columns that `keep` marks to the end of each row, in order."""
    order = keep.long().argsort(dim=1, stable=True)
    rows = torch.arange(len(order), device=order.device)[:, None]
    return {name: value[rows.to(value.device), order.to(value.device)] for name, value in tensors.items()}


def without_last(prompt: Prompt, counts: Tensor) -> Prompt:
    """Less each row's last so many tokens."""
    mask = prompt["attention_mask"]
    mask = mask * (torch.arange(mask.shape[1], 0, -1, device=mask.device) > counts[:, None].to(mask))
    width = max(1, int(mask.sum(1).max()))
    return {
        name: value[:, -width:] for name, value in pad_left(prompt | {"attention_mask": mask}, mask).items()
    }


def shared_start(first: Prompt, second: Prompt) -> int:
    """How many columns begin every row of both alike. That leaves the last, and any marked as an image's."""
    differs = [first[name] != second[name] for name in first]
    differs += [first[name] != 0 for name in TOKEN_TYPES if name in first]
    columns = torch.stack([each.transpose(0, 1).flatten(1).any(1).to(differs[0].device) for each in differs])
    return int((columns.any(0)[:-1].cumsum(0) == 0).sum())


def gather(rows: Sequence[tuple[Prompt, int]]) -> Prompt:
    return {name: torch.stack([prompt[name][row] for prompt, row in rows]) for name in rows[0][0]}


def widen(prompt: Prompt, width: int) -> Prompt:
    """With more padding on the left, up to `width` columns."""
    more = width - prompt["attention_mask"].shape[1]
    if not more:
        return prompt
    return {name: torch.cat([t.new_zeros(len(t), more, *t.shape[2:]), t], 1) for name, t in prompt.items()}


def placed_after(last: Tensor, prompt: Prompt) -> Prompt:
    """A prompt whose positions count from 0, moved to follow the positions `last`."""
    return prompt | {"position_ids": prompt["position_ids"] + last + 1}


def join(first: Prompt, second: Prompt) -> Prompt:
    """One and then the other, with all the padding moved to the left. What one of them lacks is 0 there."""
    if "position_ids" in first:
        second = placed_after(first["position_ids"][:, -1:], second)
    whole = {}
    for name, like in (second | first).items():
        shapes = ((*part["attention_mask"].shape, *like.shape[2:]) for part in (first, second))
        parts = zip((first, second), shapes, strict=True)
        whole[name] = torch.cat([p[name].to(like) if name in p else like.new_zeros(s) for p, s in parts], 1)
    return pad_left(whole, whole["attention_mask"])


def positions_after(last: Tensor, mask: Tensor) -> Tensor:
    """The positions of text that follows the positions `last`, `[rows, 1]` or `[rows, 1, axes]`."""
    counts = mask.cumsum(1)
    return last + (counts[..., None] if last.ndim == 3 else counts)


def extend(prompt: Prompt, embedded: Prompt, mask: Tensor, token_type: int) -> Prompt:
    """The prompt and then this text, with all the padding moved to the left."""
    text = embedded | {"attention_mask": mask}
    if "position_ids" in prompt:
        text["position_ids"] = positions_after(torch.full_like(prompt["position_ids"][:, -1:], -1), mask)
    if "token_type_ids" in prompt:
        text["token_type_ids"] = torch.full_like(mask, token_type)
    return join(prompt, text)
