"""Moves the rows and columns of transformers' KV caches, a layer at a time, so that memory never doubles."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer, EncoderDecoderCache, StaticCache

from valid_ext.errors import InputError
from valid_ext.hf import compat

_HALVES = ("self_attention_cache", "cross_attention_cache")
# By exact name, since a subclass may hold more, such as an index or compressed keys.
_PLAIN = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")
_RECURRENT = "LinearAttentionLayer"
_ROOM = 16  # spare columns: a cache is then copied at one step in 17


class _RoomyLayer(DynamicLayer):
    """Writes new columns into spare room, where transformers' layer copies all the others at each step."""

    keys: Any
    values: Any

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if torch.compiler.is_compiling():  # a graph cannot write past the end of a view
            return super().update(key_states, value_states)
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        self.keys, self.values = _extended(self.keys, key_states), _extended(self.values, value_states)
        return self.keys, self.values


def _extended(old: Any, new: Tensor) -> Tensor:
    """`old` and then `new`, `[rows, heads, columns, width]`. The room is what `old`'s strides step over."""
    rows, heads, count, width = new.shape
    held = old.shape[2] if old.ndim == 4 else 0
    fits = held and old.stride(1) >= (held + count) * width and old.dtype is new.dtype
    if fits and (torch.is_inference_mode_enabled() or not old.is_inference()):
        whole = old.as_strided((rows, heads, held + count, width), old.stride())
    else:
        whole = new.new_empty(rows, heads, held + count + _ROOM, width).narrow(2, 0, held + count)
        if held:
            whole[:, :, :held] = old
    whole.narrow(2, held, count).copy_(new)
    return whole


def _recast(cache: Any, old: type, new: type) -> Any:
    for layer in getattr(cache, _HALVES[0], cache).layers:
        if type(layer) is old:
            layer.__class__ = new
    return cache


def as_stock(cache: Any) -> Any:
    """`cache`, now made only of transformers' own classes."""
    return _recast(cache, _RoomyLayer, DynamicLayer)


def new_cache(config: Any, static_length: int | None) -> Any:
    text = config.get_text_config(decoder=True)
    cache = (
        StaticCache(config=text, max_cache_len=static_length)
        if static_length
        else _recast(DynamicCache(config=text), DynamicLayer, _RoomyLayer)
    )
    return EncoderDecoderCache(cache, DynamicCache(config=text)) if config.is_encoder_decoder else cache


def _kinds_of_layer(config: Any) -> list[Any]:
    return DynamicCache(config=config.get_text_config(decoder=True)).layers


def require_movable(model: Any) -> None:
    """Refuse a language model with state that would stay behind when rows move."""
    try:
        kinds = {type(layer).__name__ for layer in _kinds_of_layer(model.config)}
    except KeyError as error:
        kinds = {f"{error.args[0]} layer"}
    if strange := kinds - {*_PLAIN, _RECURRENT}:
        raise InputError(f"a language model whose cache has a {', '.join(sorted(strange))} is not supported")
    parts = (model, model.get_decoder())
    if any(compat.has_own_cache(p) or (compat.is_stateful(p) and _RECURRENT not in kinds) for p in parts):
        raise InputError("a language model that keeps state outside transformers' cache is not supported")


def shortest_window(config: Any) -> float:
    """How many columns can be cached before padding among them matters, or any can no longer be taken back.

    That is the shortest sliding window. It is 0 with a recurrent layer, whose state sums up every column.
    """
    windows = (
        0 if _is_recurrent(layer) else getattr(layer, "sliding_window", math.inf)
        for layer in _kinds_of_layer(config)
    )
    return min(windows, default=math.inf)


def _is_recurrent(layer: Any) -> bool:
    return type(layer).__name__ == _RECURRENT


def _layers(cache: Any) -> list[Any]:
    """Those that hold keys and values."""
    parts = [getattr(cache, half) for half in _HALVES] if isinstance(cache, EncoderDecoderCache) else [cache]
    return [layer for part in parts for layer in part.layers if getattr(layer, "keys", None) is not None]


def _states(cache: Any) -> list[tuple[dict[int, Tensor], int]]:
    """Where each tensor of the recurrent layers is kept: a dictionary, and its key."""
    layers = filter(_is_recurrent, getattr(cache, "layers", ()))
    kept = (states for layer in layers for states in (layer.conv_states, layer.recurrent_states))
    return [(states, key) for states in kept for key in states if states[key] is not None]


def _put(layer: Any, keys: Tensor, values: Tensor) -> None:
    layer.keys, layer.values = keys, values
    for size in ("batch_size", "max_batch_size"):  # of static layers
        if size in vars(layer):
            setattr(layer, size, len(keys))


def select_rows(cache: Any, rows: Tensor) -> None:
    follow_rows(cache, rows, None)


def follow_rows(cache: Any, rows: Tensor, recent: int | None) -> None:
    """As `select_rows`, where a row and its source differ only in so many of the last columns."""
    for layer in _layers(cache):
        if recent is not None and type(layer) is _RoomyLayer:
            for whole in (layer.keys, layer.values):
                last = whole[:, :, max(0, whole.shape[2] - recent) :]
                last.copy_(last.index_select(0, rows.to(whole.device)))
        else:
            layer.reorder_cache(rows)
            _put(layer, layer.keys, layer.values)
    for states, key in _states(cache):
        states[key] = states[key][rows.to(states[key].device)]


def first_columns(cache: Any, rows: Tensor, count: int) -> Any:
    """A copy of so much of these rows of a dynamic cache that has not filled a sliding window."""
    part = share(cache)
    part.crop(count - part.get_seq_length())
    select_rows(part, rows)
    return part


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
    for places in zip(*map(_states, (cache, *others)), strict=True):
        states, key = places[0]
        states[key] = torch.cat([each.pop(key) for each, _ in places])


def share(cache: Any) -> Any:
    """A cache with the same tensors, which becomes independent on `select_rows`."""
    tensors = [t for layer in _layers(cache) for t in (layer.keys, layer.values)]
    return copy.deepcopy(cache, {id(t): t for t in (*tensors, *(each[key] for each, key in _states(cache)))})
