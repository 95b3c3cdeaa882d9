"""Applies references to vLLM's own vision tower, on copies of its modules that share the weights."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.image_processing_backends import TorchvisionBackend
from vllm.model_executor.layers.fusion.mm_input_norm import IdentityInputNorm, _load_norm_params
from vllm.multimodal.utils import group_and_batch_mm_kwargs
from vllm.utils.torch_utils import PIN_MEMORY

from valid_ext.methods import Reference, Tap
from valid_ext.vision.alignment import align
from valid_ext.vision.architecture import Architecture
from valid_ext.vision.compat import copy_sharing_weights
from valid_ext.vision.pixels import change_images
from valid_ext.vision.taps import Recording, rewired_paths


class TappedTower:
    def __init__(self, model: Any, model_config: Any, architecture: Architecture, device: Any) -> None:
        self._model, self._model_config, self._device = model, model_config, device
        self._tower, self.depth = architecture.tower, architecture.vision_depth
        self._input_norm = next(name for name, _ in model.named_modules() if name.endswith("input_norm"))

    @torch.inference_mode()
    def embed(self, item: Any, references: Sequence[Reference]) -> list[Tensor]:
        """One photo's embeddings for each reference. The bare `Reference()` gives the model's own."""
        changing = [each for each in references if each.overrides("change_pixels")]
        made = {each: self._with_changed_pixels(item, each) for each in changing}
        if others := [each for each in references if each not in changing]:
            made.update(self._from_one_pass(_inputs(item, self._device), others))
        return [made[each] for each in references]

    def _from_one_pass(
        self, inputs: dict[str, Any], references: Sequence[Reference]
    ) -> Iterator[tuple[Reference, Tensor]]:
        standard, model = self._tower.standard, self._copy()
        recording = Recording(model, self._tower, {n for each in references for n in each.vision_layers()})
        from_last = model.embed_multimodal(**inputs)[0]
        vision_config = self._model_config.hf_config.vision_config
        aligning = functools.partial(align, inputs=inputs, vision_config=vision_config)
        for reference in references:
            if not reference.vision_layers() and standard == self.depth:
                yield reference, from_last
                continue
            tap, model = reference if reference.vision_layers() else Tap(standard), self._copy()
            recording.replay(model, max(tap.vision_layers()), tap.change_features, aligning)
            yield reference, model.embed_multimodal(**inputs)[0]

    def _with_changed_pixels(self, item: Any, reference: Reference) -> Tensor:
        inputs = _inputs(item, torch.device("cpu"))
        given = inputs["pixel_values"]  # bytes, where vLLM normalises on the device

        def change(image: Tensor) -> Tensor:
            image = self._normalize(image) if given.dtype == torch.uint8 else image
            return reference.change_pixels(image.to(self._model_config.dtype))

        pixels = change_images(inputs | {"pixel_values": given.float()}, change, self._model_config.hf_config)
        inputs = _inputs(item, self._device) | {"pixel_values": pixels.to(self._device)}
        model = copy_sharing_weights(self._model, [self._input_norm])
        model.set_submodule(self._input_norm, IdentityInputNorm())
        return model.embed_multimodal(**inputs)[0]

    @functools.cached_property
    def _normalize(self) -> Any:
        """As transformers does it. vLLM rounds differently, and a photo's noise is seeded by its bits."""
        own = _load_norm_params(self._model_config)
        return functools.partial(
            TorchvisionBackend().rescale_and_normalize,
            do_rescale=True,
            rescale_factor=own.rescale_factor,
            do_normalize=True,
            image_mean=tuple(own.image_mean),
            image_std=tuple(own.image_std),
        )

    def _copy(self) -> Any:
        model = copy_sharing_weights(self._model, rewired_paths(self._model, self._tower))
        blocks = model.get_submodule(self._tower.blocks)
        model.set_submodule(self._tower.blocks, nn.ModuleList(map(_Block, blocks)))
        return model


class _Block(nn.Module):
    """A vision block that can be recorded. Some of vLLM's skip their hooks, or overwrite their input."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.run = functools.partial(type(block).forward, block)  # LLaVA's last has its own switched off

    def forward(self, states: Tensor, *arguments: Any, **named: Any) -> Tensor:
        return self.run(states.clone(), *arguments, **named)


def _inputs(item: Any, device: torch.device) -> dict[str, Any]:
    pinned = PIN_MEMORY and device.type != "cpu"
    return next(group_and_batch_mm_kwargs([("image", item)], device=device, pin_memory=pinned))[2]
