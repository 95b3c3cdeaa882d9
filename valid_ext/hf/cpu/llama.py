"""Llama's decoder layer in half the calls. In a model as small as SmolVLM they take a third of a step."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaDecoderLayer, LlamaMLP, LlamaRMSNorm

from valid_ext.hf import compat
from valid_ext.hf.cpu import attention, products

_KINDS = {
    "self_attn": LlamaAttention,
    "mlp": LlamaMLP,
    "input_layernorm": LlamaRMSNorm,
    "post_attention_layernorm": LlamaRMSNorm,
}
_PRODUCTS = (
    *(f"self_attn.{name}_proj" for name in "qkvo"),
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
)


def suits(layer: Any) -> bool:
    """Whether it is transformers' own all through, with no adapter and no hook on a part."""
    if type(layer) is not LlamaDecoderLayer or layer.training:
        return False
    parts = {name: part for name, part in layer.named_modules() if name}
    return (
        all(type(parts[name]) is kind for name, kind in _KINDS.items())
        and all(products.suits(parts[name]) for name in _PRODUCTS)
        and len({weight.dtype for weight in layer.parameters()}) == 1
        and type(parts["mlp.act_fn"]).__name__ in ("SiLU", "SiLUActivation")
        and attention.suits(parts["self_attn"])
        and not any(map(compat.is_watched, parts.values()))
    )


def install(layer: Any) -> None:
    layer.__class__ = _Layer
    layer.linears = [(each.weight, each.bias) for each in map(layer.get_submodule, _PRODUCTS)]
    norms = (layer.input_layernorm, layer.post_attention_layernorm)
    layer.norms = [(each.weight.shape, each.weight, each.variance_epsilon) for each in norms]


class _Layer(LlamaDecoderLayer):
    linears: list[tuple[Tensor, Tensor | None]]  # the modules' own weights, which are slow to look up
    norms: list[tuple[torch.Size, Tensor, float]]

    def forward(self, hidden_states: Any, *others: Any, **named: Any) -> Any:
        if others or hidden_states.dtype is not self.norms[0][1].dtype or torch.is_autocast_enabled("cpu"):
            return super().forward(hidden_states, *others, **named)
        with compat.below_autograd():
            return self._fused(hidden_states, named)

    def _fused(self, hidden_states: Tensor, named: dict[str, Any]) -> Tensor:
        (q, k, v, o, gate, up, down), own = self.linears, self.self_attn
        linear, shape = compat.onednn_linear, (*hidden_states.shape[:2], -1, own.head_dim)

        states = nn.functional.rms_norm(hidden_states, *self.norms[0])
        both = torch.cat([linear(states, *q), linear(states, *k)], -1).view(shape)
        cos, sin = named["position_embeddings"]
        turned = both.roll(own.head_dim // 2, -1), (sin * _signs(own.head_dim, sin.dtype)).unsqueeze(2)
        both = (both * cos.unsqueeze(2)).addcmul_(*turned).transpose(1, 2)
        query, key = both.tensor_split([len(q[0]) // own.head_dim], 1)
        value = linear(states, *v).view(shape).transpose(1, 2)
        if (cache := named.get("cache", named.get("past_key_values"))) is not None:
            key, value = cache.update(key, value, own.layer_idx)
        states, _ = attention.attend(own, query, key, value, named.get("attention_mask"), scaling=own.scaling)
        hidden_states = compat.onednn_linear_then("add", hidden_states, states.flatten(2), *o)

        states = nn.functional.rms_norm(hidden_states, *self.norms[1])
        states = compat.onednn_linear_then("mul", linear(states, *gate, "silu"), states, *up)
        return compat.onednn_linear_then("add", hidden_states, states, *down)


@functools.cache
def _signs(width: int, dtype: torch.dtype) -> Tensor:
    """Of a head's two halves, once the rotary embedding has swapped them."""
    return torch.tensor([-1, 1], dtype=dtype, device="cpu").repeat_interleave(width // 2)
