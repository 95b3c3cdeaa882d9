"""Checks a processor's output, and pads it as decoding needs."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from valid_ext.errors import InputError
from valid_ext.hf.literal import LiteralText
from valid_ext.hf.prompts import TOKEN_TYPES, pad_left
from valid_ext.vision.architecture import language_model_of

_REFUSED = (
    "cache",
    "decoder_input_ids",
    "image_hidden_states",
    "inputs_embeds",
    "mm_encoder_outputs",
    "past_key_values",
    "pixel_values_videos",
    "position_ids",
)


@dataclass(frozen=True)
class Sources:
    """What the inputs were made from, for references that make them again with a change."""

    images: Any = None
    preprocess: Any = None
    processor: Any = None

    def require_photos(self) -> None:
        if self.images is None or self.preprocess is None:
            raise InputError("this method changes the raw photos: pass `images=` and `preprocess=` too")

    def changed_pixels(self, change: Callable[[Any], Any], original: Tensor) -> Tensor:
        def each(photos: Any) -> Any:
            return list(map(each, photos)) if isinstance(photos, list | tuple) else change(copy.copy(photos))

        pixels = self.preprocess(each(self.images))["pixel_values"]
        if pixels.shape != original.shape:
            raise InputError(
                f"`preprocess` makes pixels of shape {list(pixels.shape)} from `images`, but the inputs have "
                f"{list(original.shape)}: it must call the processor as you did"
            )
        return pixels.to(original)


def with_instruction(inputs: dict[str, Any], text: str, processor: Any) -> dict[str, Any]:
    """Tidy inputs with `text` after each row's start token, or first. A Q-Former gets it, if there is one."""
    if processor is None:
        raise InputError("this method adds text to the prompt: pass `processor=` too")
    literal = LiteralText(processor)
    text = literal.escape(text)
    prefix = "qformer_" if "qformer_input_ids" in inputs else ""
    tokenizer = getattr(literal.processor_for([text]), f"{prefix}tokenizer")
    ids = inputs[f"{prefix}input_ids"]
    mask = inputs.get(f"{prefix}attention_mask", torch.ones_like(ids)).bool()
    added = ids.new_tensor(tokenizer.encode(text, add_special_tokens=False))
    start = tokenizer.cls_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    rows = [row[kept].tolist() for row, kept in zip(ids, mask, strict=True)]
    places = [row.index(start) + 1 if start in row else 0 for row in rows]

    def insert(columns: Tensor, new: Tensor, padding: int = 0) -> Tensor:
        parts = (row[kept].tensor_split([at]) for row, kept, at in zip(columns, mask, places, strict=True))
        rows = [torch.cat([before, new.to(columns), after]) for before, after in parts]
        return pad_sequence(rows, True, padding, "right" if prefix else "left")

    types = {name: insert(inputs[name], 0 * added) for name in TOKEN_TYPES if name in inputs and not prefix}
    return (
        inputs
        | types
        | {
            f"{prefix}input_ids": insert(ids, added, tokenizer.pad_token_id or 0),
            f"{prefix}attention_mask": insert(mask.long(), torch.ones_like(added)),
        }
    )


def tidy_inputs(model: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs, with an attention mask and with the language model's padding on the left."""
    tidy = {name: value for name, value in inputs.items() if value is not None and name != "labels"}
    for name in _REFUSED:
        if name in tidy:
            raise InputError(f"`{name}` is not supported: pass the processor's token ids and still images")
    others = [name for name, value in tidy.items() if torch.is_tensor(value) and value.is_floating_point()]
    if others and "pixel_values" not in others:
        raise InputError(f"`{others[0]}` is not supported: images must come as `pixel_values`")
    if "input_ids" not in tidy:
        raise InputError("`input_ids` is missing: pass the processor's output, as in `**inputs`")
    if "attention_mask" not in tidy:  # as `generate` infers it
        config = language_model_of(model).generation_config
        ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        pad = -1 if config.pad_token_id in (None, *ends) else config.pad_token_id
        tidy["attention_mask"] = (tidy["input_ids"] != pad).long()
    if (
        "qformer_attention_mask" in tidy
    ):  # a Q-Former counts positions from its first column, so it pads right
        asked = {name: tidy[name] for name in ("qformer_input_ids", "qformer_attention_mask")}
        tidy |= pad_left(asked, tidy["qformer_attention_mask"] == 0)
    columns = {name: tidy[name] for name in ("input_ids", "attention_mask", *TOKEN_TYPES) if name in tidy}
    return tidy | pad_left(columns, tidy["attention_mask"])
