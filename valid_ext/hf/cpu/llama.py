"""Llama's decoder layer in half the calls. In a model as small as SmolVLM they take a third of a step."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from valid_ext.hf import compat
from valid_ext.hf.cpu import attention, products, stock

_HOME = modeling_llama.__name__
_NORMS = ("input_layernorm", "post_attention_layernorm")
_CLASSES = {
    "": "LlamaDecoderLayer",
    "self_attn": "LlamaAttention",
    "mlp": "LlamaMLP",
    **dict.fromkeys(_NORMS, "LlamaRMSNorm"),
}
_FUNCTIONS = ("apply_rotary_pos_emb", "rotate_half")
_PRODUCTS = (
    *(f"self_attn.{name}_proj" for name in "qkvo"),
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
)


def suits(layer: Any) -> bool:
    """Whether it is transformers' own all through, with no adapter, hook or replaced code."""
    if type(layer) is not LlamaDecoderLayer or layer.training:
        return False
    parts = dict(layer.named_modules(remove_duplicate=False))
    activation = type(parts.get("mlp.act_fn"))
    return (
        all(_is_llamas(type(parts.get(path)), name) for path, name in _CLASSES.items())
        and all(stock.is_from(getattr(modeling_llama, name), _HOME) for name in _FUNCTIONS)
        and all(products.suits(parts.get(path)) for path in _PRODUCTS)
        and activation.__name__ in ("SiLU", "SiLUActivation")
        and stock.has_own_forward(activation)
        and attention.suits(parts["self_attn"])
        and len({parts[path].weight.dtype for path in (*_PRODUCTS, *_NORMS)}) == 1
        and not any(map(compat.is_watched, parts.values()))
    )


def _is_llamas(kind: type, name: str) -> bool:
    return (kind.__module__, kind.__name__) == (_HOME, name) and stock.has_own_forward(kind)


def install(layer: Any) -> None:
    layer.__class__ = _Layer
    layer.linears = [(each.weight, each.bias) for each in map(layer.get_submodule, _PRODUCTS)]
    norms = map(layer.get_submodule, _NORMS)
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
        mask, causal = named.get("attention_mask"), named.get("is_causal")
        states, _ = attention.attend(own, query, key, value, mask, scaling=own.scaling, is_causal=causal)
        hidden_states = compat.onednn_linear_then("add", hidden_states, states.flatten(2), *o)

        states = nn.functional.rms_norm(hidden_states, *self.norms[1])
        states = compat.onednn_linear_then("mul", linear(states, *gate, "silu"), states, *up)
        return compat.onednn_linear_then("add", hidden_states, states, *down)


@functools.cache
def _signs(width: int, dtype: torch.dtype) -> Tensor:
    """Of a head's two halves, once the rotary embedding has swapped them."""
    return torch.tensor([-1, 1], dtype=dtype, device="cpu").repeat_interleave(width // 2)
