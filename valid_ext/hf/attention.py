"""Faster one-token attention on CPUs, for models whose query heads share keys and values.

torch's CPU kernel makes two matrix products for each head of each lane, and with a single query their
overhead is most of the cost. Heads that share keys can be passed as several queries of one head.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from valid_ext.hf.compat import attention_of, copy_sharing_weights, with_attention

_NAME = "valid_grouped_sdpa"


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **named: Any) -> Any:
    lanes, heads, length, width = query.shape
    unusual = any(named.get(name) is not None for name in ("position_bias", "softcap", "s_aux"))
    if (
        length > 1
        or unusual
        or named.get("dropout")
        or (attention_mask is not None and attention_mask.shape[1] > 1)
    ):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **named)
    grouped = query.reshape(lanes, key.shape[1], -1, width)
    output = torch.nn.functional.scaled_dot_product_attention(
        grouped, key, value, attention_mask, scale=named.get("scaling")
    )
    return output.reshape(lanes, 1, heads, -1), None


AttentionInterface.register(_NAME, _attend)


def with_grouped_attention(model: Any) -> Any:
    """A copy of `model` that attends this way, or the model itself if it would gain nothing."""
    config = model.config.get_text_config(decoder=True)
    if model.device.type != "cpu" or attention_of(config) != "sdpa" or "forward" in vars(model):
        return model
    paths = [
        name
        for name, module in model.named_modules()
        if vars(module).get("num_key_value_groups", 1) > 1 and vars(module).get("config") is config
    ]
    if not paths:
        return model
    clone, own = copy_sharing_weights(model, paths), with_attention(config, _NAME)
    for path in paths:
        clone.get_submodule(path).config = own
    return clone
