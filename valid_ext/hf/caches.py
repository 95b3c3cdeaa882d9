"""Moves the rows and columns of transformers' KV caches, a layer at a time, so that memory never doubles."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache, StaticCache

from valid_ext.errors import InputError

_HALVES = ("self_attention_cache", "cross_attention_cache")


def new_cache(config: Any, static_length: int | None) -> Any:
    text = config.get_text_config(decoder=True)
    cache = (
        StaticCache(config=text, max_cache_len=static_length) if static_length else DynamicCache(config=text)
    )
    strange = {type(each).__name__ for each in cache.layers if not _holds_only_keys_and_values(each)}
    if strange:
        raise InputError(f"a language model whose cache has a {', '.join(strange)} is not supported")
    return EncoderDecoderCache(cache, DynamicCache(config=text)) if config.is_encoder_decoder else cache


def _holds_only_keys_and_values(layer: Any) -> bool:
    return hasattr(layer, "keys") and not hasattr(layer, "recurrent_states")


def shortest_window(config: Any) -> float:
    """The fewest columns that any layer attends to: infinite without a sliding window."""
    layers = DynamicCache(config=config.get_text_config(decoder=True)).layers
    return min((getattr(layer, "sliding_window", math.inf) for layer in layers), default=math.inf)


def _layers(cache: Any) -> list[Any]:
    parts = [getattr(cache, half) for half in _HALVES] if isinstance(cache, EncoderDecoderCache) else [cache]
    return [layer for part in parts for layer in part.layers if layer.is_initialized]


def _put(layer: Any, keys: Tensor, values: Tensor) -> None:
    layer.keys, layer.values = keys, values
    for size in ("batch_size", "max_batch_size"):  # of static layers
        if size in vars(layer):
            setattr(layer, size, len(keys))


def select_rows(cache: Any, rows: Tensor) -> None:
    for layer in _layers(cache):
        layer.reorder_cache(rows)
        _put(layer, layer.keys, layer.values)


def select_columns(cache: Any, columns: Tensor) -> None:
    """Keep each row's own `columns`, in a dynamic cache that has not filled a sliding window."""
    for layer in _layers(cache):
        index = columns[:, None, :, None].to(layer.keys.device)
        _put(layer, layer.keys.take_along_dim(index, 2), layer.values.take_along_dim(index, 2))
        if hasattr(layer, "cumulative_length"):
            layer.cumulative_length = columns.shape[1]


def absorb(cache: Any, others: Sequence[Any]) -> None:
    """Append the rows of `others`, which are as long as `cache` and are left empty."""
    for layers in zip(*map(_layers, (cache, *others)), strict=True):
        _put(
            layers[0], torch.cat([each.keys for each in layers]), torch.cat([each.values for each in layers])
        )
        for spent in layers[1:]:
            spent.keys = spent.values = None


def share(cache: Any) -> Any:
    """A cache with the same keys and values, which becomes independent on `select_rows`."""
    return copy.deepcopy(cache, {id(t): t for layer in _layers(cache) for t in (layer.keys, layer.values)})
