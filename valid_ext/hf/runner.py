"""Calls the language model."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.masking_utils import create_chunked_causal_mask

from valid_ext.hf import caches, compat
from valid_ext.hf.cpu import sped_up
from valid_ext.hf.exits import with_exits
from valid_ext.vision.architecture import decoder_path, language_model_of


class LanguageModelRunner:
    """Calls the language model, through the model's own preparation of masks and positions."""

    def __init__(self, model: Any, exits: Sequence[tuple[int, bool]] = ()) -> None:
        self.module, self.exits = language_model_of(model), exits
        self.refresh()
        self.config = self.module.config
        caches.require_movable(self.module)
        self._parameters = parameters = inspect.signature(self.module.forward).parameters
        # transformers renamed it.
        self.cache_name = "cache" if "cache" in parameters else "past_key_values"
        self._last_only = {"logits_to_keep": 1 + len(exits)} if "logits_to_keep" in parameters else {}
        self.static_length: int | None = None
        self._compiled_step: Any = None

    def refresh(self) -> None:
        """Take the model as it is now. A copy of its modules sees no hook or adapter that came later."""
        self._forward = sped_up(with_exits(self.module, self.exits) if self.exits else self.module)

    @property
    def compiled(self) -> bool:
        return self._compiled_step is not None

    @functools.cached_property
    def window(self) -> float:
        return caches.shortest_window(self.config)

    @functools.cached_property
    def _chunks_fail(self) -> bool:
        chunked = getattr(self.config.get_text_config(), "attention_chunk_size", None)
        takes = inspect.signature(create_chunked_causal_mask).parameters.keys()
        return bool(chunked) and not takes & {"block_sequence_ids", "kwargs"}

    def use_static_cache(self, length: int, generation_config: Any = None) -> None:
        """Of that length, or the settings' `max_cache_len`. It compiles a step wherever `generate` would."""
        config = generation_config or GenerationConfig()
        self.static_length = max(length, getattr(config, "max_cache_len", None) or 0)
        arguments = {self.cache_name: caches.new_cache(self.config, self.static_length)}
        if not self.exits and compat.would_compile(self.module, arguments, config):
            self._compiled_step = self.module.get_compiled_call(config.compile_config)

    def __call__(self, ids: Tensor, cache: Any, deepstack: Tensor | None = None, **inputs: Any) -> Tensor:
        """The logits at the last position, `[streams, 1 + exits, V]`: the model's own, then each exit's."""
        first = "inputs_embeds" in inputs
        forward = self._compiled_step if self.compiled and not first and ids.shape[1] == 1 else self._forward
        if (positions := inputs.get("position_ids")) is not None and positions.ndim == 3:
            inputs["position_ids"] = positions.movedim(-1, 0)
        extra = {}  # for the decoder, where the model's forward has no such argument
        if "per_layer_inputs" in inputs and "per_layer_inputs" not in self._parameters:
            extra["per_layer_inputs"] = inputs.pop("per_layer_inputs")
        if deepstack is not None:
            extra |= {
                "visual_pos_masks": deepstack.new_ones(deepstack.shape[:2], dtype=torch.bool),
                "deepstack_visual_embeds": deepstack.flatten(0, 1).unbind(1),
            }
        if extra:
            path = decoder_path(self.module)
            forward = compat.copy_sharing_weights(self._forward, [path])
            forward.get_submodule(path).register_forward_pre_hook(
                lambda _, a, named: (a, named | extra), with_kwargs=True
            )
        inputs |= {self.cache_name: cache, **self._last_only}
        # For a static cache, transformers 5.17 prepares masks that overlook `mm_token_type_ids`, and fails on
        # chunked attention. Given the plain mask, the forward makes the right ones.
        plain = self.static_length and ("mm_token_type_ids" in inputs or self._chunks_fail)
        held = {"attention_mask": inputs.pop("attention_mask")} if plain else {}
        prepared = self.module.prepare_inputs_for_generation(
            ids, is_first_iteration=first, use_cache=True, **inputs
        )
        prepared |= held
        if prepared.get("token_type_ids") is not None:  # they were cut to the new columns
            prepared["token_type_ids"] = inputs["token_type_ids"].to(prepared["token_type_ids"])
        logits = forward(**prepared, return_dict=True).logits[:, -1 - len(self.exits) :]
        # A compiled forward reuses its output's memory, and a slice would keep every position's.
        return logits if self._last_only and not self.static_length else logits.clone()
