"""A tiny random Qwen-VL in its original layout, and its logits worked out from those weights alone."""

import base64
import json

import torch
from torch.nn import functional

SHARDS = [f"pytorch_model-0000{i}-of-00002.bin" for i in (1, 2)]
_TOKENS = [*(bytes([i]) for i in range(256)), b"Ye", b"Yes", b"No"]
_START = len(_TOKENS) + 214
_VISUAL = {"heads": 2, "image_size": 56, "layers": 3, "mlp_ratio": 1.55, "patch_size": 14, "width": 16}
_CONFIG = {
    "model_type": "qwen",
    "auto_map": {"AutoConfig": "configuration_qwen.QWenConfig"},
    "visual": _VISUAL | {"image_start_id": _START, "output_dim": 128},
    **{"hidden_size": 128, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 1},
    **{"layer_norm_epsilon": 1e-6, "rotary_emb_base": 10000, "seq_length": 2048, "vocab_size": 480},
    "torch_dtype": "bfloat16",
}


def _shapes():
    def biased(prefix, **shapes):
        for name, shape in shapes.items():
            yield f"{prefix}{name}.weight", shape
            yield f"{prefix}{name}.bias", shape[:1]

    plain = {"wte": (480, 128), "ln_f": (128,), "h.0.ln_1": (128,), "h.0.ln_2": (128,)}
    plain |= {"h.0.mlp.w1": (24, 128), "h.0.mlp.w2": (24, 128), "h.0.mlp.c_proj": (128, 24)}
    plain |= {"h.0.attn.c_proj": (128, 128), "visual.conv1": (16, 3, 14, 14)}
    yield from ((f"{name}.weight", shape) for name, shape in plain.items())
    yield from biased("h.0.attn.", c_attn=(384, 128))
    yield from {"visual.positional_embedding": (256, 16), "visual.proj": (128, 128)}.items()
    yield from biased("visual.", ln_pre=(16,), ln_post=(128,))
    yield from biased("visual.attn_pool.", **{"ln_q": (128,), "ln_kv": (128,), "attn.out_proj": (128, 128)})
    pool = {"query": (256, 128), "pos_embed": (256, 128), "kv_proj.weight": (128, 16)}
    pool |= {"attn.in_proj_weight": (384, 128), "attn.in_proj_bias": (384,)}
    yield from ((f"visual.attn_pool.{name}", shape) for name, shape in pool.items())
    for block in (f"visual.transformer.resblocks.{i}." for i in range(3)):
        yield from biased(block, ln_1=(16,), ln_2=(16,))
        yield from biased(f"{block}attn.", in_proj=(48, 16), out_proj=(16, 16))
        yield from biased(f"{block}mlp.", c_fc=(24, 16), c_proj=(16, 24))


def save(folder, chat_format="raw", **config):
    """Returns the weights."""
    random = torch.Generator().manual_seed(0)
    shapes = {f"transformer.{name}": shape for name, shape in _shapes()} | {"lm_head.weight": (480, 128)}
    weights = {
        name: (0.15 * torch.randn(shape, generator=random) + ("ln_" in name and "weight" in name)).bfloat16()
        for name, shape in shapes.items()
    }
    places = {name: SHARDS[i % 2] for i, name in enumerate(weights)}
    folder.mkdir(exist_ok=True)
    for shard in SHARDS:
        torch.save({name: weights[name] for name in weights if places[name] == shard}, folder / shard)
    for name, content in {
        "config": _CONFIG | config,
        "generation_config": {"chat_format": chat_format, "do_sample": True, "top_k": 0, "top_p": 0.5},
        "pytorch_model.bin.index": {"weight_map": places},
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(_TOKENS))
    (folder / "qwen.tiktoken").write_text("".join(lines))
    return weights


def logits(weights, input_ids, pixel_values, blocks, **_):
    """Of one row's last position, with the tower stopped after so many blocks."""
    w = {name.removeprefix("transformer."): weight.float() for name, weight in weights.items()}

    def linear(x, name):
        return functional.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))

    def norm(x, name):
        if f"{name}.bias" not in w:
            return functional.rms_norm(x, x.shape[-1:], w[f"{name}.weight"], 1e-6)
        return functional.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"], 1e-6)

    def shrunk(name):
        grid = w[name].view(1, 16, 16, -1).permute(0, 3, 1, 2)
        return functional.interpolate(grid, (4, 4), mode="bicubic")[0].flatten(1).T

    attend, pool = functional.scaled_dot_product_attention, "visual.attn_pool."
    x = functional.conv2d(pixel_values, w["visual.conv1.weight"], stride=14)[0].flatten(1).T
    x = norm(x + shrunk("visual.positional_embedding"), "visual.ln_pre")
    for block in (f"visual.transformer.resblocks.{i}." for i in range(blocks)):
        parts = linear(norm(x, f"{block}ln_1"), f"{block}attn.in_proj").view(16, 2, 3, 8).permute(2, 1, 0, 3)
        x = x + linear(attend(*parts).transpose(0, 1).flatten(1), f"{block}attn.out_proj")
        inner = functional.gelu(linear(norm(x, f"{block}ln_2"), f"{block}mlp.c_fc"))
        x = x + linear(inner, f"{block}mlp.c_proj")
    x = norm(linear(x, f"{pool}kv_proj"), f"{pool}ln_kv")
    attention = torch.nn.MultiheadAttention(128, 1).requires_grad_(False)
    attention.load_state_dict({name: w[f"{pool}attn.{name}"] for name in attention.state_dict()})
    queries = norm(w[f"{pool}query"], f"{pool}ln_q") + w[f"{pool}pos_embed"]
    image = norm(attention(queries, x + shrunk(f"{pool}pos_embed"), x)[0], "visual.ln_post")

    x, start = w["wte.weight"][input_ids[0]], input_ids[0].tolist().index(_START) + 1
    x[start : start + 256] = image @ w["visual.proj"]
    q, k, v = linear(norm(x, "h.0.ln_1"), "h.0.attn.c_attn").view(-1, 3, 4, 32).permute(1, 2, 0, 3)
    turns = torch.exp(1j * torch.arange(len(x))[:, None] * 10000 ** (-torch.arange(16) / 16))
    q, k = (torch.view_as_real(torch.complex(*t.chunk(2, -1)) * turns).flatten(-2) for t in (q, k))
    x = (x + linear(attend(q, k, v, is_causal=True).transpose(0, 1).flatten(1), "h.0.attn.c_proj"))[-1]
    normed = norm(x, "h.0.ln_2")
    inner = linear(normed, "h.0.mlp.w1") * functional.silu(linear(normed, "h.0.mlp.w2"))
    return linear(norm(x + linear(inner, "h.0.mlp.c_proj"), "ln_f"), "lm_head")
