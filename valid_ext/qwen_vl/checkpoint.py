"""Reads Qwen-VL's original checkpoints, and none of the code that comes with them."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import GenerationConfig
from transformers.utils import cached_file

from valid_ext.qwen_vl.model import QwenVLConfig, QwenVLForConditionalGeneration
from valid_ext.qwen_vl.processor import END, IMAGE_MARKS, TURN_MARKS, build_processor

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_SHARD = re.compile(r"[\w-]+\.safetensors|pytorch_model[\w-]*\.bin")  # what a run folder's hash covers
# In order. A name that is left with {} is three weights, one after the other.
_RENAMES = {
    r"^transformer\.visual\.transformer\.resblocks\.(\d+)\.(attn\.|mlp\.)?": r"visual.blocks.\1.",
    r"^transformer\.visual\.attn_pool\.attn\.in_proj_": "visual.attn_pool.{}_proj.",
    r"^transformer\.visual\.attn_pool\.attn\.": "visual.attn_pool.",
    r"^transformer\.visual\.": "visual.",
    r"^transformer\.wte\.": "model.embed_tokens.",
    r"^transformer\.ln_f\.": "model.norm.",
    **{
        rf"^transformer\.h\.(\d+)\.{old}\.": rf"model.layers.\1.{new}."
        for old, new in {
            "ln_1": "input_layernorm",
            "ln_2": "post_attention_layernorm",
            "attn.c_attn": "self_attn.{}_proj",
            "attn.c_proj": "self_attn.o_proj",
            "mlp.w1": "mlp.up_proj",
            "mlp.w2": "mlp.gate_proj",
            "mlp.c_proj": "mlp.down_proj",
        }.items()
    },
}


def read(name: str, original: dict[str, Any], **loading: Any) -> tuple[Any, dict[str, Any], Any]:
    """The model, transformers' report on its weights, and the processor. `original` is config.json."""
    config, generation = _config(original), GenerationConfig.from_pretrained(name)
    chat = getattr(generation, "chat_format", "raw") == "chatml"
    processor = build_processor(Path(cached_file(name, "qwen.tiktoken")), config.vision_config, chat)
    number = processor.tokenizer.convert_tokens_to_ids
    if number("<img>") != config.vision_config.image_start_id:
        raise ValueError("its qwen.tiktoken does not give <img> the id that its config does")
    config.update({f"{role}_id": number(mark) for role, mark in IMAGE_MARKS.items()})
    weights = {key: each for path in _shards(name) for key, each in _renamed(_tensors(path))}
    model, report = QwenVLForConditionalGeneration.from_pretrained(
        None, config=config, state_dict=weights, **loading
    )
    ends = number([END, *TURN_MARKS] if chat else [END])
    model.generation_config = GenerationConfig(eos_token_id=ends, pad_token_id=ends[0])
    return model, report, processor


def _config(original: dict[str, Any]) -> QwenVLConfig:
    heads = original["num_attention_heads"]
    usual = {"no_bias": True, "rotary_pct": 1, "kv_channels": original["hidden_size"] // heads}
    for key, value in (usual | {"quantization_config": None}).items():
        if original.get(key, value) != value:
            raise ValueError(f"its config's {key} is not that of Qwen-VL, and is not supported")
    return QwenVLConfig(
        **{key: original[key] for key in ("vocab_size", "hidden_size", "num_hidden_layers", "visual")},
        num_attention_heads=heads,
        num_key_value_heads=heads,
        intermediate_size=original["intermediate_size"] // 2,
        max_position_embeddings=original["seq_length"],
        rms_norm_eps=original["layer_norm_epsilon"],
        rope_parameters={"rope_type": "default", "rope_theta": float(original["rotary_emb_base"])},
        tie_word_embeddings=False,
        dtype=original.get("dtype", original.get("torch_dtype")),
    )


def _shards(name: str) -> list[Path]:
    for file in (each + end for each in _WEIGHTS for end in (".index.json", "")):
        try:
            path = Path(cached_file(name, file) or "")
        except OSError:
            continue
        if path.name in _WEIGHTS:
            return [path]
        if path.name:
            files = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
            if strange := [each for each in files if not _SHARD.fullmatch(each)]:
                raise ValueError(f"its {file} names {strange[0]}, which is not the name of a shard")
            return [Path(cached_file(name, each)) for each in files]
    raise ValueError(f"it has no {' or '.join(_WEIGHTS)}, whole or in shards")


def _tensors(path: Path) -> dict[str, Tensor]:
    if path.name.endswith(".safetensors"):
        return load_file(path)
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=True)
    except Exception:  # torch's own message suggests turning the protection off
        raise ValueError(f"its {path.name} is damaged, or holds more than tensors") from None


def _renamed(weights: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    for key, weight in weights.items():
        for old, new in _RENAMES.items():
            key = re.sub(old, new, key)
        if "{}" in key:
            yield from zip(map(key.format, "qkv"), (each.clone() for each in weight.chunk(3)), strict=True)
        else:
            yield key, weight
