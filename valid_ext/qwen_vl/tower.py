"""Qwen-VL's vision encoder, and the resampler that makes a fixed number of tokens of its patches."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, interpolate, scaled_dot_product_attention

_EPSILON = 1e-6
_STORED_POSITIONS = 256


def _resized(positions: Tensor, count: int) -> Tensor:
    """A square grid of embeddings, `[positions, width]`, stretched to one of `count`."""
    stored, side = math.isqrt(len(positions)), math.isqrt(count)
    grid = positions.float().T.reshape(1, -1, stored, stored)
    return interpolate(grid, (side, side), mode="bicubic").flatten(2)[0].T.to(positions.dtype)


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """From `[images, tokens, heads, channels]` to `[images, tokens, width]`."""
    mixed = scaled_dot_product_attention(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2))
    return mixed.transpose(1, 2).flatten(2)


class VisionBlock(nn.Module):
    def __init__(self, width: int, heads: int, mlp_ratio: float) -> None:
        super().__init__()
        self.heads, inner = heads, int(width * mlp_ratio)
        self.ln_1, self.ln_2 = nn.LayerNorm(width, _EPSILON), nn.LayerNorm(width, _EPSILON)
        self.in_proj, self.out_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.c_fc, self.c_proj = nn.Linear(width, inner), nn.Linear(inner, width)

    def forward(self, states: Tensor) -> Tensor:
        by_head = self.in_proj(self.ln_1(states)).unflatten(-1, (self.heads, 3, -1))
        states = states + self.out_proj(_attend(*by_head.unbind(-2)))
        return states + self.c_proj(gelu(self.c_fc(self.ln_2(states))))


class Resampler(nn.Module):
    """Learned queries attend to the patches."""

    def __init__(self, patch_width: int, width: int, queries: int) -> None:
        super().__init__()
        self.heads = max(width // 128, 1)
        self.query, self.pos_embed = (nn.Parameter(torch.zeros(queries, width)) for _ in range(2))
        self.kv_proj = nn.Linear(patch_width, width, bias=False)
        self.ln_q, self.ln_kv = nn.LayerNorm(width, _EPSILON), nn.LayerNorm(width, _EPSILON)
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(width, width) for _ in range(4))

    def forward(self, patches: Tensor) -> Tensor:
        values = self.ln_kv(self.kv_proj(patches))
        queries = self.q_proj(self.ln_q(self.query) + self.pos_embed).expand(len(values), -1, -1)
        keys = self.k_proj(values + _resized(self.pos_embed, values.shape[1]))
        parts = (each.unflatten(-1, (self.heads, -1)) for each in (queries, keys, self.v_proj(values)))
        return self.out_proj(_attend(*parts))


class VisionTower(nn.Module):
    """From pixels to `[images, queries, output_dim]`."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        width, output, patch = config.width, config.output_dim, config.patch_size
        self.conv1 = nn.Conv2d(3, width, patch, patch, bias=False)
        self.positional_embedding = nn.Parameter(torch.zeros(_STORED_POSITIONS, width))
        self.ln_pre, self.ln_post = nn.LayerNorm(width, _EPSILON), nn.LayerNorm(output, _EPSILON)
        self.blocks = nn.ModuleList(
            VisionBlock(width, config.heads, config.mlp_ratio) for _ in range(config.layers)
        )
        self.attn_pool = Resampler(width, output, config.n_queries)
        self.proj = nn.Parameter(torch.zeros(output, output))

    def forward(self, pixels: Tensor) -> Tensor:
        states = self.conv1(pixels.to(self.proj.dtype)).flatten(2).transpose(1, 2)
        states = self.ln_pre(states + _resized(self.positional_embedding, states.shape[1]))
        for block in self.blocks:
            states = block(states)
        return self.ln_post(self.attn_pool(states)).to(self.proj.device) @ self.proj
