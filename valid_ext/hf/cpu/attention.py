"""Attention on CPUs, where torch's kernel makes two small MKL products for each head of each row.

With few queries their overhead is most of the cost, so heads that share keys are passed as one head with more
queries. With many queries MKL's speed is, so the products go to oneDNN where that is faster.
"""

from inspect import isbuiltin
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from valid_ext.hf import compat
from valid_ext.hf.cpu import products, stock

_NAME = "valid_cpu_sdpa"
_SCORES = 1 << 20  # of one product: 4 MB, which stay in the cache
_LEAST_SCORES = 1 << 18  # of a head, below which torch's one call is the faster
_MOST_THREADS = 8  # more gain little from one product, while torch's kernel gives each its own heads


def suits(module: Any) -> bool:
    state = vars(module)
    return (
        "is_causal" in state
        and "config" in state
        and compat.attention_of(module.config) == "sdpa"
        and stock.has_own_forward(type(module))
        and stock.is_from(ALL_ATTENTION_FUNCTIONS["sdpa"], "transformers.integrations.sdpa_attention")
        and isbuiltin(torch.nn.functional.scaled_dot_product_attention)
    )


def install(module: Any) -> None:
    module.config = compat.with_attention(module.config, _NAME)


def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **named: Any) -> Any:
    rows, heads, length, width = query.shape
    mask, scale, sharing = attention_mask, named.get("scaling"), heads // key.shape[1]
    unusual = any(named.get(name) is not None for name in ("position_bias", "softcap", "s_aux"))
    unusual = unusual or named.get("dropout") or len(key) != rows or not query.is_cpu
    if not unusual and (mask is None or (mask.shape[1] == 1 and mask.dtype is torch.bool)):
        causal = module.is_causal if named.get("is_causal") is None else named["is_causal"]
        causal = causal and length > 1 and mask is None
        if (
            length * key.shape[2] >= _LEAST_SCORES
            and query.dtype is not torch.float64
            and _onednn_is_faster()
        ):
            if causal:
                mask = torch.ones(1, 1, length, key.shape[2], dtype=torch.bool).tril_()
            return _in_blocks(query, key, value, mask, width**-0.5 if scale is None else scale), None
        if not causal:
            if mask is not None and length > 1:
                mask = mask.expand(-1, -1, length, -1).repeat(1, 1, sharing, 1)
            grouped, count = query.reshape(rows, key.shape[1], -1, width), length * sharing
            if count == 1 and query.dtype is torch.bfloat16 and products.dtypes():
                grouped = grouped.expand(-1, -1, 2, -1)  # MKL takes twice as long for one as for two
            output = torch.nn.functional.scaled_dot_product_attention(grouped, key, value, mask, scale=scale)
            return output[:, :, :count].reshape(rows, heads, length, -1).transpose(1, 2).contiguous(), None
    return sdpa_attention_forward(module, query, key, value, attention_mask, **named)


def _onednn_is_faster() -> bool:
    return bool(products.dtypes()) and torch.get_num_threads() <= _MOST_THREADS


def _in_blocks(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """`[rows, length, heads, width]`. Scores are float32, and a block skips the keys past its last."""
    rows, heads, length, _ = query.shape
    groups, columns = key.shape[1:3]
    output = query.new_empty(rows, length, groups, heads // groups, value.shape[3])
    most = max(1, _SCORES * groups // (heads * columns) // (1 if mask is None else 2))
    for row in range(rows):
        queries = query[row].unflatten(0, (groups, -1)).transpose(1, 2).float().contiguous() * scale
        keys, values = key[row].float().contiguous(), value[row].float().contiguous()
        for start in range(0, length, most):
            block, seen, bias = slice(start, start + most), columns, None
            if mask is not None:
                allowed = mask.expand(rows, 1, length, columns)[row, 0, block]
                seen = columns - int(allowed.any(0).flip(0).byte().argmax())
                first = int(allowed[:, :seen].all(0).byte().argmin())
                bias = torch.where(allowed[:, None, first:seen], 0.0, torch.finfo(torch.float32).min)
            for group in range(groups):
                scores = compat.onednn_linear(queries[group, block], keys[group, :seen])
                if bias is not None:
                    scores[..., first:] += bias
                output[row, block, group] = compat.onednn_linear(scores.softmax(-1), values[group, :seen].T)
    return output.flatten(2, 3)


AttentionInterface.register(_NAME, attend)
