"""Gives a vision layer the standard layer's channel statistics."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from valid_ext.vision.pixels import patches_in


def align(features: Tensor, target: Tensor, inputs: Mapping[str, Any], vision_config: Any) -> Tensor:
    """Give each channel the mean and deviation that it has in `target`, over each image's patches."""
    result = features.clone(memory_format=torch.contiguous_format)
    pairs = zip(
        *(patches_in(t, inputs, vision_config) for t in (result, target.to(result.device))), strict=True
    )
    for (tokens, real), (wanted, _) in pairs:
        deviation, mean = torch.std_mean(tokens[real].float(), 0, correction=0)
        wanted_deviation, wanted_mean = torch.std_mean(wanted[real].float(), 0, correction=0)
        tokens.copy_((tokens - mean) * (wanted_deviation / deviation.clamp_min(1e-6)) + wanted_mean)
    return result
