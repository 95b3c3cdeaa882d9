"""Finds the transformers model inside torch.compile's and PEFT's wrappers."""

from typing import Any

from transformers import PreTrainedModel

from valid_ext.errors import InputError
from valid_ext.hf.compat import uncompiled


def unwrap(model: Any) -> Any:
    """PEFT puts its adapters into the model's own modules, so that the model inside is the adapted one."""
    model = uncompiled(model)
    if not isinstance(model, PreTrainedModel) and hasattr(model, "peft_config"):
        for config in map(model.peft_config.get, model.active_adapters):
            in_wrapper = config.is_prompt_learning or config.peft_type in ("XLORA", "POLY")
            if in_wrapper or getattr(config, "alora_invocation_tokens", None):
                raise InputError(
                    f"this {config.peft_type.value} adapter changes the model's inputs as it generates, "
                    "which is not supported; adapters that change its modules, such as LoRA, are"
                )
        model = uncompiled(
            model.get_base_model() if hasattr(model, "get_base_model") else model.base_model.model
        )
    if not isinstance(model, PreTrainedModel):
        raise InputError(f"model must be a transformers or PEFT model, not a {type(model).__name__}")
    return model
