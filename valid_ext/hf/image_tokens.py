"""Caps the tokens that a photo takes, for which each family that tiles or resizes has its own setting."""

import math
from typing import Any

from PIL import Image
from transformers.image_utils import SizeDict

from valid_ext.errors import InputError
from valid_ext.hf.templates import question_messages, render
from valid_ext.hf.tiling import set_splitting, splitting_options

_TRIAL_SIZE = (1600, 1600)
_GEMMA_BUDGETS = (70, 140, 280, 560, 1120)  # the only ones that Gemma 4's processor takes


def cap_image_tokens(model: Any, processor: Any, cap: int) -> None:
    """Lower the processor's settings so that a photo fits, and refuse a cap that they cannot meet."""
    if isinstance(cap, bool) or not isinstance(cap, int) or cap < 1:
        raise InputError(f"max_image_tokens must be a whole number of at least 1, not {cap!r}")
    _lower_settings(model, processor, cap)
    photo, prompt = Image.new("RGB", _TRIAL_SIZE), render(processor, question_messages("?"))
    trial = processor(images=[photo], text=[prompt], return_tensors="pt", **splitting_options(processor))
    require_within_cap(model.config, trial["input_ids"], [1], cap)


def _lower_settings(model: Any, processor: Any, cap: int) -> None:
    images, config = processor.image_processor, model.config
    if hasattr(images, "merge_size") and hasattr(images, "temporal_patch_size"):  # Qwen and GLM: by area
        frames = images.temporal_patch_size if config.model_type.startswith("glm") else 1
        most = min(images.size.longest_edge, cap * frames * (images.patch_size * images.merge_size) ** 2)
        # A small photo's sides are rounded up, so it must be enlarged to well under the cap.
        least = images.size.shortest_edge if most == images.size.longest_edge else most // 4
        images.size = SizeDict(shortest_edge=min(images.size.shortest_edge, least), longest_edge=most)
    elif config.model_type == "mistral3":
        _cap_edge(images, math.isqrt(cap) * processor.patch_size * processor.spatial_merge_size)
    elif hasattr(images, "max_soft_tokens"):
        fitting = max((each for each in _GEMMA_BUDGETS if each <= cap), default=_GEMMA_BUDGETS[0])
        images.max_soft_tokens = min(images.max_soft_tokens, fitting)
    elif not _cap_tiles(config, processor, cap):
        set_splitting(model, processor, False)


def _cap_edge(images: Any, pixels: int) -> None:
    images.size = SizeDict(longest_edge=min(images.size.longest_edge, pixels))


def _cap_tiles(config: Any, processor: Any, cap: int) -> bool:
    """False if there is no room for tiles. They always come with a view of the whole photo."""
    images = processor.image_processor
    if hasattr(images, "max_image_size"):  # Idefics3 and SmolVLM
        side = math.isqrt(max(cap // processor.image_seq_len - 1, 0))
        if side > 1:
            _cap_edge(images, side * images.max_image_size["longest_edge"])
        return side > 1
    if hasattr(config, "image_grid_pinpoints"):  # each row of the grid's patches ends with a token
        patch = config.vision_config.patch_size
        room = cap - (config.vision_config.image_size // patch) ** 2
        grids = [[h, w] for h, w in config.image_grid_pinpoints if h // patch * (w // patch + 1) <= room]
        images.image_grid_pinpoints = config.image_grid_pinpoints = grids
        return bool(grids)
    if config.model_type == "lfm2_vl":
        if cap < images.max_image_tokens:
            images.max_image_tokens, images.min_image_tokens = cap, min(images.min_image_tokens, cap // 4)
        tile = (images.tile_size // images.encoder_patch_size // images.downsample_factor) ** 2
        images.max_tiles = min(images.max_tiles, max((cap - images.max_image_tokens) // tile, 1))
        return images.max_tiles >= images.min_tiles
    if config.model_type in ("internvl", "llama4"):
        tile = getattr(processor, "image_seq_length", None) or (
            (images.size.height // processor.patch_size) ** 2 // processor.downsample_ratio
        )
        images.max_patches = min(images.max_patches, max(cap // tile - 1, 1))
        return images.max_patches > 1
    return False


def require_within_cap(config: Any, input_ids: Any, photos: list[int], cap: int) -> None:
    """A family may have no setting, or none so low, and a very thin photo is never less than a token high."""
    if (token := getattr(config, "image_token_id", None)) is None:
        raise InputError("max_image_tokens needs a model whose config has an `image_token_id`")
    for count, number in zip((input_ids == token).sum(1).tolist(), photos, strict=True):
        if count > cap * number:
            raise InputError(
                f"this model cannot read a photo in {cap} tokens: it takes {math.ceil(count / number)}"
            )
