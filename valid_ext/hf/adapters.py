"""A PEFT adapter's folder or repository, given in place of a model."""

import json
from pathlib import Path
from typing import Any

from transformers.utils import cached_file, find_adapter_config_file

from valid_ext.hf.wrappers import unwrap


def base_of(name: str) -> str | None:
    """The model that an adapter was trained on, or None if `name` is no adapter."""
    if (path := find_adapter_config_file(name)) is None:
        return None
    if _has(name, "config.json") and (
        _has(name, "model.safetensors") or _has(name, "model.safetensors.index.json")
    ):
        raise ValueError("it holds both a whole model and an adapter; move one to another folder")
    base = json.loads(Path(path).read_bytes()).get("base_model_name_or_path")
    if not base or base == name or (base.startswith((".", "/", "~")) and not Path(base).is_dir()):
        raise ValueError(f"it is an adapter for {base!r}; set base_model_name_or_path in adapter_config.json")
    return base


def has_processor(name: str) -> bool:
    return _has(name, "processor_config.json") or _has(name, "preprocessor_config.json")


def _has(name: str, file: str) -> bool:
    try:
        return cached_file(name, file) is not None
    except OSError:
        return False


def adapt(model: Any, name: str) -> Any:
    """`model` with the adapter in its modules. Every weight of the adapter must find its place."""
    import peft

    if not _has(name, "adapter_model.safetensors"):
        raise ValueError("its adapter has no adapter_model.safetensors, and only safetensors are read")
    wrapper = peft.PeftModel(model, peft.PeftConfig.from_pretrained(name, inference_mode=True))
    report = wrapper.load_adapter(name, wrapper.active_adapter)
    if wrong := [*report.missing_keys, *report.unexpected_keys]:
        raise ValueError(
            f"{len(wrong)} of its adapter's weights are missing or have no place, such as {wrong[0]}"
        )
    return unwrap(wrapper).eval()
