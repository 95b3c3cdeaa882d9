"""Finds the single images in a processor's output, however its family packs and pads them."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from valid_ext.errors import InputError


def _patch_grids(inputs: Mapping[str, Any]) -> list[list[int]] | None:
    """Each image's rows and columns, where pixels come as `[images, patches and padding, values]`."""
    if (positions := inputs.get("image_position_ids")) is not None:
        return (positions.amax(1).flip(1) + 1).tolist()
    return shapes.tolist() if (shapes := inputs.get("spatial_shapes")) is not None else None


def images_in(pixels: Tensor, inputs: Mapping[str, Any]) -> list[Tensor]:
    """Views of `pixels`, which is laid out as `inputs["pixel_values"]`: each image or tile, less padding."""
    if (grids := inputs.get("image_grid_thw")) is not None:
        return list(pixels.split(grids.prod(-1).tolist()))
    if shapes := _patch_grids(inputs):
        return [image[: rows * columns] for image, (rows, columns) in zip(pixels, shapes, strict=True)]
    if pixels.ndim == 5:  # [rows, tiles, channels, height, width], padded with tiles of zeros
        tiles, masks = pixels.flatten(0, 1), inputs.get("pixel_attention_mask")
        real = tiles.flatten(1).any(1).nonzero().flatten().tolist()
        if masks is None:
            return [tiles[i] for i in real]
        heights, widths = (masks.flatten(0, 1).any(dim).sum(1).tolist() for dim in (2, 1))
        return [tiles[i, :, : heights[i], : widths[i]] for i in real]
    if (sizes := inputs.get("image_sizes")) is not None:
        return [image[:, :height, :width] for image, (height, width) in zip(pixels, sizes, strict=True)]
    return list(pixels)


def change_images(inputs: Mapping[str, Any], change: Callable[[Tensor], Tensor], config: Any) -> Tensor:
    """New pixel values, in which `change` has had each image as `[..., channels, height, width]`."""
    pixels = inputs["pixel_values"].clone(memory_format=torch.contiguous_format)
    grids, shapes = inputs.get("image_grid_thw"), _patch_grids(inputs)
    for i, stored in enumerate(images_in(pixels, inputs)):
        shape = stored.shape
        if grids is not None:  # a row for each patch, in squares that are merged later, with repeated frames
            patch, merge = config.vision_config.patch_size, config.vision_config.spatial_merge_size
            _, rows, columns = grids[i].tolist()
            stored = stored.view(rows // merge, columns // merge, merge, merge, 3, -1, patch, patch)
            stored = stored.permute(5, 4, 0, 2, 6, 1, 3, 7)
            shape = torch.Size((len(stored), 3, rows * patch, columns * patch))
        elif shapes:
            (rows, columns), patch = shapes[i], config.vision_config.patch_size
            stored = stored.view(rows, columns, patch, patch, 3).permute(4, 0, 2, 1, 3)
            shape = torch.Size((3, rows * patch, columns * patch))
        changed = change(stored.reshape(shape))
        if changed.shape != shape:
            raise InputError(f"`change_pixels` must return {list(shape)}, not {list(changed.shape)}")
        stored.copy_(changed.reshape(stored.shape))
    return pixels


def patches_in(features: Tensor, inputs: Mapping[str, Any], config: Any) -> list[tuple[Tensor, Tensor]]:
    """For each image or tile in a vision layer's output: a view of its tokens, and which are real patches."""

    def every(tokens: Tensor) -> Tensor:
        return torch.ones(len(tokens), dtype=torch.bool, device=tokens.device)

    if features.ndim == 4:  # a convolutional stage's [images, channels, height, width]
        return [(tokens, every(tokens)) for tokens in features.flatten(2).transpose(1, 2)]
    pixels, patch = inputs["pixel_values"], config.patch_size
    patch = patch if isinstance(patch, int) else patch[0]
    if "image_grid_thw" in inputs or (pixels.ndim == 4 and "image_sizes" in inputs):  # one packed sequence
        images = images_in(pixels, inputs)
        counts = [len(i) if i.ndim == 2 else (i.shape[1] // patch) * (i.shape[2] // patch) for i in images]
        if sum(counts) == features.shape[:-1].numel():
            return [(tokens, every(tokens)) for tokens in features.flatten(0, -2).split(counts)]

    found = [(tokens, every(tokens)) for tokens in features]
    if shapes := _patch_grids(inputs):
        for (_, real), (rows, columns) in zip(found, shapes, strict=True):
            real[rows * columns :] = False
    elif inputs.get("pixel_attention_mask") is not None:
        for (_, real), image in zip(found, images_in(pixels, inputs), strict=True):
            grid = real.view(pixels.shape[-2] // patch, -1)
            grid[math.ceil(image.shape[1] / patch) :] = grid[:, math.ceil(image.shape[2] / patch) :] = False
    elif features.shape[1] == (pixels.shape[-2] // patch) * (pixels.shape[-1] // patch) + 1:
        for _, real in found:
            real[-1 if config.model_type == "llama4_vision_model" else 0] = False  # the class token
    return found
