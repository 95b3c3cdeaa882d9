"""The model families that are served, and where vLLM's own classes keep their vision blocks."""

from dataclasses import replace
from typing import Any

from valid_ext.errors import InputError
from valid_ext.vision.architecture import FAMILIES, Architecture, Tower

_IDEFICS3 = Tower("model.vision_model.encoder.layers", norm="model.vision_model.post_layernorm")
_TOWERS = {
    "Idefics3ForConditionalGeneration": _IDEFICS3,
    "LlavaForConditionalGeneration": Tower("vision_tower.vision_model.encoder.layers"),
    "Qwen2_5_VLForConditionalGeneration": Tower("visual.blocks", norm="visual.merger.ln_q"),
    "Qwen3VLForConditionalGeneration": Tower("visual.blocks", norm="visual.merger.norm"),
    "SmolVLMForConditionalGeneration": _IDEFICS3,
}
MODEL_CLASSES = {name: f"valid_ext.vllm.models:{name}" for name in _TOWERS}


def architecture_of(model_config: Any) -> Architecture:
    """From vLLM's `ModelConfig` alone, since the scheduler has no model."""
    name, config = model_config.architecture, model_config.hf_config
    if name not in _TOWERS:
        raise InputError(f"VaLiD on vLLM does not support {name}; it serves {', '.join(_TOWERS)}")
    vision, read = config.vision_config, -1
    if config.model_type == "llava":
        read = config.vision_feature_layer
        if vision.model_type != "clip_vision_model" or not isinstance(read, int):
            raise InputError(
                "VaLiD on vLLM serves only a LLaVA that reads one layer of CLIP, as LLaVA-1.5 does"
            )
    depth = getattr(vision, "depth", None) or vision.num_hidden_layers
    also = tuple(index + 1 for index in getattr(vision, "deepstack_visual_indexes", ()))
    tower = replace(_TOWERS[name], standard=read % (depth + 1), also=also)
    return Architecture(tower, depth, FAMILIES[config.model_type])
