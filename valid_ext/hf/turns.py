"""Finds what is new in the inputs for a whole conversation, given what the streams have read of it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from valid_ext.hf.inputs import Sources
from valid_ext.hf.prompts import TOKEN_TYPES
from valid_ext.hf.transcript import Transcript, common_start, real_tokens


class NextTurn(NamedTuple):
    kept: Tensor  # how many of each row's tokens, after its prompt, stay
    tokens: Tensor  # the text after those, padded on the left
    mask: Tensor
    images: dict[str, Any]  # the other arguments of `Streams.append`, if that text holds images


def next_turn(
    read: Transcript, seen: dict[str, Any] | None, inputs: dict[str, Any], sources: Sources, image_token: int
) -> NextTurn | None:
    """None if the inputs do not go on from the prompts that were `read` and the images that were `seen`."""
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    new = _new_images(seen, images_of(inputs), len(ids))
    if new is None or len(ids) != len(read.origins):
        return None
    shared = mask.new_tensor(
        list(map(common_start, real_tokens(*read.whole().values()), real_tokens(ids, mask)))
    )
    kept = shared - read.prompts()["attention_mask"].sum(1)
    rest = mask * (mask.cumsum(1) > shared[:, None])
    if (kept < 0).any() or (not new and ((ids == image_token) * rest).any()):
        return None
    end = slice(-int(rest.sum(1).max()), None)
    if new:
        rows, second = new["pixel_values"].shape[:2]

        def preprocess(photos: Any) -> dict[str, Tensor]:
            return {"pixel_values": sources.preprocess(photos)["pixel_values"][-rows:, -second:]}

        new |= {name: (inputs[name] * rest)[:, end] for name in TOKEN_TYPES if name in inputs}
        new |= {"images": sources.images, "preprocess": sources.preprocess and preprocess}
    return NextTurn(kept, ids.masked_fill(rest == 0, read.pad)[:, end], rest[:, end], new)


def images_of(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs that describe images: all but the text's, or none if there is no image."""
    text = {"input_ids", "attention_mask", *TOKEN_TYPES}
    rest = {name: value for name, value in inputs.items() if name not in text and value is not None}
    return (
        rest if any(torch.is_tensor(value) and value.is_floating_point() for value in rest.values()) else {}
    )


def _new_images(seen: dict[str, Any] | None, every: dict[str, Any], rows: int) -> dict[str, Any] | None:
    """What `every` has after the images `seen`, or None if it cannot be told to start with them."""
    if not seen:
        return None if seen is None else dict(every)
    if seen.keys() != every.keys():
        return None
    # Idefics3 has a row for each conversation, and its images along the second dimension.
    dim = int("pixel_attention_mask" in seen and seen["pixel_values"].ndim == 5)
    new = {}
    for name, old in seen.items():
        if not torch.is_tensor(old):
            new[name] = every[name]
            if old != every[name]:
                return None
            continue
        start, new[name] = every[name].tensor_split([old.shape[dim]], dim)
        if not torch.equal(start, old):
            return None
    if not new["pixel_values"].numel():
        return {}
    return new if dim or rows == 1 else None  # otherwise nothing says whose images they are
