"""vLLM's own model classes, with the plug-in's state. They keep the names that vLLM knows them by."""

from typing import Any

from vllm.model_executor.models import idefics3, llava, qwen2_5_vl, qwen3_vl, smolvlm

from valid_ext.vllm.families import architecture_of
from valid_ext.vllm.settings import Settings
from valid_ext.vllm.state import GroupState


class _Served:
    @staticmethod
    def get_model_state_cls() -> type:
        return GroupState


class Idefics3ForConditionalGeneration(_Served, idefics3.Idefics3ForConditionalGeneration):
    pass


class SmolVLMForConditionalGeneration(_Served, smolvlm.SmolVLMForConditionalGeneration):
    pass


class Qwen2_5_VLForConditionalGeneration(_Served, qwen2_5_vl.Qwen2_5_VLForConditionalGeneration):
    pass


class Qwen3VLForConditionalGeneration(_Served, qwen3_vl.Qwen3VLForConditionalGeneration):
    pass


class LlavaForConditionalGeneration(_Served, llava.LlavaForConditionalGeneration):
    """vLLM builds the tower only up to the layer that LLaVA reads, and the paper taps the one after it.

    So this builds every block. The later ones pass their input on, except while layers are recorded.
    """

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        if Settings.of(vllm_config) is None:
            super().__init__(vllm_config=vllm_config, prefix=prefix)
            return
        config, tower = vllm_config.model_config.hf_config, architecture_of(vllm_config.model_config).tower
        read, config.vision_feature_layer = config.vision_feature_layer, -1
        try:
            super().__init__(vllm_config=vllm_config, prefix=prefix)
        finally:
            config.vision_feature_layer = read
        for block in self.get_submodule(tower.blocks)[tower.standard :]:
            block.forward = lambda states: states
