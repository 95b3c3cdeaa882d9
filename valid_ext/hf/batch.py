"""The language model's passes. A lane is one stream of one row; a pack of them shares a forward."""

import copy
import functools
import inspect
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.modeling_outputs import BaseModelOutput

from valid_ext.hf import caches
from valid_ext.hf.attention import with_grouped_attention
from valid_ext.hf.compat import copy_sharing_weights
from valid_ext.hf.prompts import Prompt, positions_after
from valid_ext.vision.architecture import decoder_path, language_model_of

StreamId = tuple[int, int]  # row and stream; stream 0 is the base


class LanguageModelRunner:
    """Calls the language model, through the model's own preparation of masks and positions."""

    def __init__(self, model: Any) -> None:
        self.module = language_model_of(model)
        self.config = self.module.config
        parameters = inspect.signature(self.module.forward).parameters
        # transformers renamed it.
        self.cache_name = "cache" if "cache" in parameters else "past_key_values"
        self._last_only = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
        self.static_length: int | None = None
        self.one_token_forward = with_grouped_attention(self.module)

    @functools.cached_property
    def window(self) -> float:
        return caches.shortest_window(self.config)

    def use_static_cache(self, length: int, generation_config: Any = None) -> None:
        """And compile the one-token forward wherever `generate` would."""
        self.static_length, config = length, generation_config or GenerationConfig()
        if self.module._valid_auto_compile_criteria(
            {self.cache_name: caches.new_cache(self.config, length)}, config
        ):
            self.one_token_forward = self.module.get_compiled_call(config.compile_config)

    def __call__(self, ids: Tensor, cache: Any, deepstack: Tensor | None = None, **inputs: Any) -> Tensor:
        """The logits at the last position."""
        first = "inputs_embeds" in inputs
        forward = self.module if first or ids.shape[1] > 1 else self.one_token_forward
        if (positions := inputs.get("position_ids")) is not None and positions.ndim == 3:
            inputs["position_ids"] = positions.movedim(-1, 0)
        if deepstack is not None:
            path = decoder_path(self.module)
            extra = {
                "visual_pos_masks": deepstack.new_ones(deepstack.shape[:2], dtype=torch.bool),
                "deepstack_visual_embeds": deepstack.flatten(0, 1).unbind(1),
            }
            forward = copy_sharing_weights(self.module, [path])
            forward.get_submodule(path).register_forward_pre_hook(
                lambda _, a, named: (a, named | extra), with_kwargs=True
            )
        inputs |= {self.cache_name: cache, **self._last_only}
        prepared = self.module.prepare_inputs_for_generation(
            ids, is_first_iteration=first, use_cache=True, **inputs
        )
        logits = forward(**prepared, return_dict=True).logits[:, -1]
        # A compiled forward reuses its output's memory, and a slice would keep every position's.
        return logits if self._last_only and not self.static_length else logits.clone()


class StreamBatch:
    """Lanes that have read their prompts, and the same number of the tokens that follow."""

    def __init__(
        self, speaker: LanguageModelRunner, lanes: list[StreamId], prompt: Prompt, read: int = 0
    ) -> None:
        """`read` counts the tokens that `prompt` already ends with."""
        self.runner, self.lanes, self.read = speaker, lanes, read
        self.cache = caches.new_cache(speaker.config, speaker.static_length)
        mask = prompt["attention_mask"]
        self.padded = not mask.all()
        self.state = {"mask": mask}  # every entry has a row for each lane
        if speaker.config.is_encoder_decoder:
            encoder = speaker.module.get_encoder()
            self.state["encoded"] = encoder(inputs_embeds=prompt["inputs_embeds"], attention_mask=mask)[0]
            return
        if "position_ids" in prompt:
            self.state["position"] = prompt["position_ids"][:, -1:]
        self.state["logits"] = speaker(mask[:, :0].long(), self.cache, **prompt | self._mask())

    def _mask(self) -> dict[str, Any]:
        # None is the faster path, but only a mask tells flash attention where a static cache's keys end.
        return {"attention_mask": self.state["mask"] if self.padded or self.runner.static_length else None}

    def catch_up(self, tokens: Tensor, mask: Tensor, padded: bool) -> None:
        """Read what is new in `tokens`, `[rows, count]`, in one forward."""
        if self.read == tokens.shape[1]:
            return
        state, rows = self.state, [row for row, _ in self.lanes]
        tokens, new = tokens[rows, self.read :], mask[rows, self.read :]
        self.read += tokens.shape[1]
        if "encoded" in state:
            inputs = {"encoder_outputs": BaseModelOutput(state["encoded"]), "attention_mask": state["mask"]}
            if padded:
                inputs["decoder_attention_mask"] = mask[rows]
        else:
            self.padded |= padded
            state["mask"] = torch.cat([state["mask"], new], 1)
            inputs = self._mask()
        if "position" in state:
            inputs["position_ids"] = positions_after(state["position"], new)
            state["position"] = inputs["position_ids"][:, -1:]
        state["logits"] = self.runner(tokens, self.cache, **inputs)

    def rearrange(self, lanes: list[StreamId], sources: list[int]) -> None:
        """Become `lanes`, each continuing the present lane at that index."""
        if sources != list(range(len(self.lanes))):
            self._select(sources)
        self.lanes = lanes

    def _select(self, sources: list[int]) -> None:
        self.state = {name: value[sources] for name, value in self.state.items()}
        caches.select_rows(self.cache, torch.tensor(sources))

    def branch(self, lanes: list[StreamId], sources: list[int]) -> Self:
        """As `rearrange`, but in an independent copy."""
        twin = copy.copy(self)
        twin.cache, twin.lanes = caches.share(self.cache), lanes
        twin._select(sources)
        return twin

    def absorb(self, others: Sequence[Self]) -> None:
        """Take over the lanes of packs that have read as far."""
        if not others:
            return
        packs = [self, *others]
        self.lanes = [lane for pack in packs for lane in pack.lanes]
        self.padded = any(pack.padded for pack in packs)
        self.state = {name: torch.cat([pack.state[name] for pack in packs]) for name in self.state}
        caches.absorb(self.cache, [pack.cache for pack in others])
