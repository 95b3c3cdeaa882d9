"""Turns a model's inputs into each stream's prompt, by running its own forward up to the language model."""

import copy
import functools
import inspect
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from valid_ext.errors import InputError
from valid_ext.hf import compat
from valid_ext.hf.cpu import sped_up
from valid_ext.hf.inputs import Sources, with_instruction
from valid_ext.hf.prompts import TOKEN_TYPES, Prompt, pad_left
from valid_ext.methods import Reference
from valid_ext.vision.alignment import align
from valid_ext.vision.architecture import Architecture, decoder_path, image_marks, language_model_of
from valid_ext.vision.pixels import change_images
from valid_ext.vision.repeats import Repeats
from valid_ext.vision.taps import Recording, rewired_paths

_UNDERSTOOD = {"inputs_embeds", "attention_mask", "position_ids", "visual_pos_masks", "per_layer_inputs"}


class _Arrived(Exception):
    """Carries the language model's arguments out of the forward."""


def _arrive(_: Any, __: Any, arguments: dict[str, Any]) -> None:
    raise _Arrived(arguments)


def _stopping(model: Any, decoder: str, paths: Iterable[str] = (), whole: Iterable[str] = ()) -> Any:
    """A copy whose forward ends where it calls `decoder`."""
    clone = compat.copy_sharing_weights(model, [decoder, *paths], whole)
    clone.get_submodule(decoder).register_forward_pre_hook(_arrive, with_kwargs=True, prepend=True)
    return clone


def _arguments(stopping: Any, **inputs: Any) -> dict[str, Any]:
    try:
        stopping(**inputs, use_cache=False)
    except _Arrived as arrival:
        return arrival.args[0]
    raise InputError("this model's forward never called its language model: not supported")


def _embeddings(arguments: dict[str, Any]) -> Prompt:
    return {n: arguments[n] for n in ("inputs_embeds", "per_layer_inputs") if arguments.get(n) is not None}


def embed_text(model: Any, tokens: Tensor) -> Prompt:
    """What the language model gets for these tokens. In Gemma 3n and 4, each layer gets more."""
    if getattr(model.config.get_text_config(), "hidden_size_per_layer_input", None) and tokens.numel():
        return _embeddings(_arguments(_stopping(model, decoder_path(model)), input_ids=tokens))
    return {"inputs_embeds": model.get_input_embeddings()(tokens)}


class PromptBuilder:
    """The prompts of one batch of tidy inputs. `base` is made at once, keeping what `references` will need.

    With `opening` false, the inputs continue a conversation, and so take no reference's instruction.
    """

    def __init__(
        self,
        model: Any,
        architecture: Architecture,
        inputs: dict[str, Any],
        references: Sequence[Reference],
        sources: Sources,
        opening: bool = True,
    ) -> None:
        self._tower, self._sources = architecture.tower, sources
        self._decoder = decoder_path(model)
        self._model = sped_up(model, unused=self._decoder)
        self.inputs = inputs
        self._has_images = "pixel_values" in self.inputs
        self._take(references, opening)
        self._positions = self._positions_for(self.inputs)
        self.base, self._recording = self._record(self.inputs, set(map(architecture.check, self._needed())))

    def _take(self, references: Sequence[Reference], opening: bool) -> None:
        if self._has_images and any(each.overrides("change_photo") for each in references):
            self._sources.require_photos()
        self.references, processor = references, self._sources.processor
        texts = {each.instruction() for each in references if opening} - {""}
        self._instructed = {text: with_instruction(self.inputs, text, processor) for text in texts}
        self.width = max(each["input_ids"].shape[1] for each in (self.inputs, *self._instructed.values()))

    def _needed(self) -> set[int]:
        """The vision layers from which the references' prompts are made."""
        layers = {layer for each in self.references for layer in each.vision_layers()}
        return layers | ({self._tower.standard} if self._instructed else set())

    def for_references(self, references: Sequence[Reference]) -> Self:
        """For others that open a conversation."""
        clone = copy.copy(self)
        clone._take(references, True)
        lacking = clone._needed() - (self._recording.layers if self._recording else set())
        if lacking and self._has_images:
            raise InputError(
                f"this method needs vision layer {min(lacking)}, which was not kept: start new streams"
            )
        return clone

    def prompt(self, reference: Reference) -> Prompt:
        """Apply the reference's stages in order, running again only what they change."""
        inputs = self._instructed.get(reference.instruction(), self.inputs)
        if not self._has_images:
            return self.base if inputs is self.inputs else self._run(self._copy(), inputs)
        prompt, recording, layers = self.base, self._recording, reference.vision_layers()
        if (pixels := self._pixels(reference)) is not None:
            inputs = {**inputs, "pixel_values": pixels}
            prompt, recording = self._record(inputs, set(layers))
        if recording and (layers or (pixels is None and inputs is not self.inputs)):
            model = self._copy()
            compat.drop_users_hooks(model.get_submodule(self._tower.blocks))  # they shaped the recording
            aligning = functools.partial(align, inputs=inputs, vision_config=model.config.vision_config)
            last = max(layers, default=self._tower.standard)
            recording.replay(
                model, last, reference.change_features if layers else lambda all: all[last], aligning
            )
            prompt = self._run(model, inputs)
        return self._without_images(prompt, inputs["input_ids"]) if reference.drops_images() else prompt

    def _pixels(self, reference: Reference) -> Tensor | None:
        pixels = None
        if reference.overrides("change_photo"):
            pixels = self._sources.changed_pixels(reference.change_photo, self.inputs["pixel_values"])
        if reference.overrides("change_pixels"):
            inputs = self.inputs if pixels is None else {**self.inputs, "pixel_values": pixels}
            pixels = change_images(inputs, reference.change_pixels, self._model.config)
        return pixels

    def _without_images(self, prompt: Prompt, ids: Tensor) -> Prompt:
        keep = prompt["attention_mask"] * ~torch.isin(ids, ids.new_tensor(image_marks(self._model.config)))
        prompt = pad_left({**prompt, "attention_mask": keep}, keep)
        return prompt | self._positions_for({"input_ids": ids, "attention_mask": prompt["attention_mask"]})

    def _positions_for(self, inputs: dict[str, Any]) -> Prompt:
        model = language_model_of(self._model)
        if (
            model.config.is_encoder_decoder
            or "position_ids" not in inspect.signature(model.forward).parameters
        ):
            return {}
        if model is self._model:  # Qwen stores an offset in itself while it does this
            model = compat.copy_sharing_weights(model, [self._decoder])
        positions = compat.position_ids(model, inputs)
        return {"position_ids": positions.movedim(0, -1) if positions.ndim == 3 else positions}

    def _copy(self) -> Any:
        tower = self._tower
        # The blocks whole, since transformers installs hooks all through them.
        return _stopping(self._model, self._decoder, rewired_paths(self._model, tower), [tower.blocks])

    def _record(self, inputs: dict[str, Any], layers: set[int]) -> tuple[Prompt, Recording | None]:
        model, repeats = self._copy(), Repeats()
        for block in model.get_submodule(self._tower.blocks):
            block.forward = repeats.skipping(block.forward)
        recording = Recording(model, self._tower, layers) if layers and self._has_images else None
        prompt = self._run(model, inputs)
        if recording:
            recording.require_complete()
        return prompt, recording

    def _run(self, model: Any, inputs: dict[str, Any]) -> Prompt:
        own = (
            self._positions
            if inputs["input_ids"] is self.inputs["input_ids"]
            else self._positions_for(inputs)
        )
        positions = {name: p.movedim(-1, 0) if p.ndim == 3 else p for name, p in own.items()}
        arguments = _arguments(model, **inputs, **positions)
        strange = (
            {name for name, value in arguments.items() if torch.is_tensor(value)} - _UNDERSTOOD - set(inputs)
        )
        if strange or arguments.get("inputs_embeds") is None:
            raise InputError(
                f"a language model that takes {', '.join(strange) or 'token ids'} is not supported"
            )

        embeds = arguments["inputs_embeds"]
        prompt = {name: inputs[name] for name in ("attention_mask", *TOKEN_TYPES) if name in inputs}
        if levels := arguments.get("deepstack_visual_embeds"):
            prompt["deepstack"] = embeds.new_zeros(*embeds.shape[:2], len(levels), embeds.shape[2])
            prompt["deepstack"][arguments["visual_pos_masks"]] = torch.stack(levels, 1).to(embeds)
        return prompt | own | _embeddings(arguments)
