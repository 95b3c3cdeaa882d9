"""Loads a model and its processor, and makes sure that the model is the checkpoint's."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoProcessor,
    GenerationConfig,
    PreTrainedConfig,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from valid_ext.errors import InputError
from valid_ext.hf import adapters
from valid_ext.hf.compat import has_native_bfloat16
from valid_ext.hf.image_tokens import cap_image_tokens
from valid_ext.hf.templates import require_template
from valid_ext.hf.tiling import set_splitting
from valid_ext.vision.architecture import language_model_of

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def load(
    name: str | os.PathLike[str],
    *,
    device: str | None = None,
    dtype: Any = None,
    image_splitting: bool = True,
    max_image_tokens: int | None = None,
) -> tuple[Any, Any]:
    """A model and its processor, from the hub or a folder, as the commands load them.

    `name` may be a PEFT adapter's, which is put on the model that it names. `device` is by default a GPU if
    there is one, and "auto" spreads the model out. `dtype` is by default the checkpoint's on a GPU, and on a
    CPU bfloat16 if that is native and otherwise float32. `max_image_tokens` lowers the processor's tiles or
    resolution until a photo takes no more tokens than that.

    It runs no remote code, and drops the checkpoint's own decoding settings. It reads only safetensors, and
    Qwen-VL's `.bin` files with torch's weights-only loader.
    """
    name = os.fspath(name)
    if not Path(name).is_dir() and (name.startswith((".", "/", "~")) or Path(name).exists()):
        raise InputError(f"{name} is not a folder that holds a model")
    device = device or str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    try:
        if device != "auto":
            torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"cannot use the device {device!r}: {first_line(error)}") from None
    if dtype is None:  # half precision is slow on a processor that has to emulate it
        native = device != "cpu" or has_native_bfloat16()
        dtype = "float32" if not native else "bfloat16" if device == "cpu" else "auto"
    try:
        base = adapters.base_of(name) or name
        source = name if base == name or adapters.has_processor(name) else base
        model, report, processor = _read(
            base,
            source,
            dtype=dtype,
            device_map=device,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are reported, and refused by name
        )
        _require_every_weight(model, report)
        if base != name:
            model = adapters.adapt(model, name)
    except Exception as error:  # the hub, the file system and each parser have their own types
        raise InputError(f"cannot load the model {name}: {first_line(error)}") from None
    processor.tokenizer.padding_side = "left"
    if processor.tokenizer.pad_token is None:
        processor.tokenizer.pad_token = processor.tokenizer.eos_token
    language_model = language_model_of(model)
    ids = {key: getattr(language_model.generation_config, key, None) for key in _TOKEN_IDS}
    if ids["pad_token_id"] is None or ids["pad_token_id"] < 0:
        ids["pad_token_id"] = processor.tokenizer.pad_token_id
    ends = ids["eos_token_id"] if isinstance(ids["eos_token_id"], list) else [ids["eos_token_id"]]
    if (end := processor.tokenizer.eos_token_id) not in (None, *ends):  # InstructBLIP's have disagreed
        ids["eos_token_id"] = [each for each in (*ends, end) if each is not None]
    language_model.generation_config = GenerationConfig(**ids)
    set_splitting(model, processor, image_splitting)
    if max_image_tokens is not None:
        cap_image_tokens(model, processor, max_image_tokens)
    return model, processor


def _read(name: str, processor_name: str, **loading: Any) -> tuple[Any, dict[str, Any], Any]:
    """The model, transformers' report on its weights, and the processor."""
    stored, _ = PreTrainedConfig.get_config_dict(name)
    if "visual" in stored and stored.get("model_type") in ("qwen", "qwen_vl"):
        from valid_ext.qwen_vl import checkpoint  # which lets the Auto classes read a saved copy

        if stored["model_type"] == "qwen":
            return checkpoint.read(name, stored, **loading)
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        raise ValueError(f"it is a {config.model_type}, not a vision-language model")
    processor = AutoProcessor.from_pretrained(processor_name, trust_remote_code=False)
    require_template(processor, config.model_type)
    model, report = AutoModelForImageTextToText.from_pretrained(
        name, trust_remote_code=False, use_safetensors=True, **loading
    )
    return model, report, processor


def _require_every_weight(model: Any, report: dict[str, Any]) -> None:
    """transformers makes up random values for weights that it does not find, and skips those left over."""
    # A spare head does no harm. A spare weight among the blocks is a lost layer, bias or adapter.
    blocks = tuple(f"{name}." for name, module in model.named_modules() if isinstance(module, nn.ModuleList))
    spare = report["unexpected_keys"]
    faults = {
        "are missing": report["missing_keys"],
        "have another shape than its config gives": [name for name, *_ in report["mismatched_keys"]],
        "have no place in the model that its config describes": [n for n in spare if n.startswith(blocks)],
    }
    for fault, names in faults.items():
        if names:
            hint = f" (the checkpoint has {min(spare)})" if spare and fault == "are missing" else ""
            raise ValueError(f"{len(names)} of its weights {fault}, such as {min(names)}{hint}")
