"""Qwen-VL as transformers' Qwen2, with a vision tower whose tokens replace the prompt's placeholders."""

import inspect
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from transformers import Qwen2Config, Qwen2ForCausalLM
from transformers.utils import torch_compilable_check

from valid_ext.errors import InputError
from valid_ext.qwen_vl.tower import VisionTower


class QwenVLConfig(Qwen2Config):
    """Qwen2's settings, the ids of the image's tokens, and the original's dictionary `visual`."""

    model_type = "qwen_vl"

    @property
    def vision_config(self) -> SimpleNamespace:
        return SimpleNamespace(**{"n_queries": 256, **getattr(self, "visual", {})})


class QwenVLForConditionalGeneration(Qwen2ForCausalLM):
    config_class = QwenVLConfig
    _no_split_modules = ("Qwen2DecoderLayer", "VisionTower")

    def __init__(self, config: QwenVLConfig) -> None:
        super().__init__(config)
        self.visual = VisionTower(config.vision_config)
        self.post_init()

    def forward(self, input_ids: Any = None, pixel_values: Tensor | None = None, **named: Any) -> Any:
        self._require_room(named["inputs_embeds"] if input_ids is None else input_ids, named)
        if input_ids is not None:
            named["inputs_embeds"] = embeds = self.get_input_embeddings()(input_ids)
            if pixel_values is not None:
                places = (input_ids == self.config.image_token_id).to(embeds.device)
                features = self.visual(pixel_values).flatten(0, 1).to(embeds)
                if (count := int(places.sum())) != len(features):
                    raise InputError(f"the prompts have {count} image tokens, and the photos {len(features)}")
                named["inputs_embeds"] = embeds.masked_scatter(places[..., None], features)
        return super().forward(**named)

    # `generate` and the engine read it, and Qwen2's arguments differ between releases of transformers.
    forward.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        sorted(
            (
                inspect.signature(Qwen2ForCausalLM.forward).parameters
                | {"pixel_values": inspect.Parameter("pixel_values", inspect.Parameter.KEYWORD_ONLY)}
            ).values(),
            key=lambda parameter: parameter.kind,
        )
    )

    def _require_room(self, new: Tensor, named: dict[str, Any]) -> None:
        """Past this length the original rescales its positions and queries, which Qwen2 does not."""
        limit, positions = self.config.max_position_embeddings, named.get("position_ids")
        if positions is None:
            cache = named.get("cache", named.get("past_key_values"))
            fits = new.shape[1] + (0 if cache is None else cache.get_seq_length()) <= limit
        else:
            fits = positions.max() < limit
        message = f"Qwen-VL reads at most {limit} tokens, counting the prompt and the answer"
        torch_compilable_check(fits, message, InputError)

    def prepare_inputs_for_generation(self, input_ids: Tensor, **named: Any) -> Any:
        if named.get("use_cache", True) and not named.get("is_first_iteration"):
            named.pop("pixel_values", None)
        return super().prepare_inputs_for_generation(input_ids, **named)

    prepare_inputs_for_generation.__signature__ = inspect.signature(  # type: ignore[attr-defined]
        Qwen2ForCausalLM.prepare_inputs_for_generation
    )
