"""Turns off the cutting of a photo into tiles, for which each family has its own switch."""

from typing import Any

from PIL import Image

from valid_ext.errors import InputError
from valid_ext.vision.architecture import FAMILIES

_SWITCHES = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")


def set_splitting(model: Any, processor: Any, wanted: bool) -> None:
    images, config = processor.image_processor, model.config
    if wanted:
        if hasattr(images, "crop_to_patches"):  # InternVL's processor tiles regardless
            images.crop_to_patches = True
        return
    for switch in _SWITCHES:
        if getattr(images, switch, None):
            setattr(images, switch, False)
    if config.model_type == "llama4":
        images.max_patches = 1
    elif hasattr(config, "image_grid_pinpoints") and hasattr(images, "image_grid_pinpoints"):
        # LLaVA-NeXT always reads an overview and a grid of tiles. A grid of one holds the whole photo.
        images.image_grid_pinpoints = config.image_grid_pinpoints = [[config.vision_config.image_size] * 2]
    elif config.model_type not in FAMILIES:
        pixels = images([Image.new("RGB", (1600, 800))], return_tensors="pt").get("pixel_values")
        if pixels is not None and pixels.ndim > 2 and pixels.shape[: max(pixels.ndim - 3, 1)].numel() > 1:
            raise InputError(f"image splitting cannot be turned off for {config.model_type}")


def splitting_options(processor: Any) -> dict[str, Any]:
    """What to call the processor with, since InternVL's overrides its image processor's switch."""
    images = processor.image_processor
    return {"crop_to_patches": images.crop_to_patches} if hasattr(images, "crop_to_patches") else {}
