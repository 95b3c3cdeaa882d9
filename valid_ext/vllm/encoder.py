"""Hands each stream of a group its image embeddings, so that the vision tower runs once for them all."""

import functools
from typing import Any

from torch import Tensor
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget

from valid_ext.methods import Reference, Tap
from valid_ext.vision.architecture import Architecture
from valid_ext.vllm.settings import Role
from valid_ext.vllm.tower import TappedTower


class GroupEncoder:
    """The first stream to need a photo embeds it for all. The others' embeddings are *spare* until needed.

    Spares have a fixed room, which vLLM's memory profile counts. One that finds none is made again.
    """

    def __init__(self, runner: Any, vllm_config: Any, architecture: Architecture, max_streams: int) -> None:
        self._cache, self._max_streams = runner.encoder_cache, max_streams
        self._tower = TappedTower(runner.model, vllm_config.model_config, architecture, runner.device)
        self._spare: dict[tuple[str, str], Tensor] = {}  # by group and identifier
        budget = MultiModalBudget(vllm_config, MULTIMODAL_REGISTRY, enable_cache=False)
        self._room = (max_streams - 1) * min(budget.encoder_cache_size, budget.max_model_len)  # in tokens
        runner.profile_encoder_cache = functools.partial(self._profile, runner.profile_encoder_cache)

    def encode(self, request_id: str, role: Role, photo: int) -> None:
        """Put this stream's embeddings of its photo in vLLM's encoder cache."""
        image, outputs = self._cache.mm_features[request_id][photo], self._cache.encoder_outputs
        if image.identifier in outputs:
            return
        if (role.group, image.identifier) not in self._spare:
            missing = {}
            for stream, reference in enumerate([Reference(), *role.plan.references]):
                name = role.identifier(photo, stream)
                if not (reference.drops_images() or name in outputs or (role.group, name) in self._spare):
                    missing[role.group, name] = reference
            made = self._tower.embed(image.data, list(missing.values()))
            self._spare.update(zip(missing, made, strict=True))
        outputs[image.identifier] = self._spare.pop((role.group, image.identifier))
        while sum(map(len, self._spare.values())) > self._room:
            self._spare.popitem()  # the newest, since the oldest are the next to be needed

    def release(self, group: str) -> None:
        """Drop what an ended group did not take, as when a stream's prompt was in the prefix cache."""
        self._spare = {key: embeddings for key, embeddings in self._spare.items() if key[0] != group}

    def _profile(self, stock: Any, dummies: list[tuple[str, Any]], budget: Any) -> None:
        """After vLLM's own profile, fill the spares' room and tap the largest photo. vLLM then frees both."""
        stock(dummies, budget)
        outputs = self._cache.encoder_outputs
        if not (outputs and self._room):
            return
        sample = next(iter(outputs.values()))
        outputs["spare"] = sample.new_zeros(self._room, sample.shape[1])
        layers = range(self._tower.depth)[-(self._max_streams - 1) :]
        [(_, photo)] = budget.get_dummy_encoder_profile_inputs("image", 1)
        self._tower.embed(photo, [Reference(), *(Tap(layer, True) for layer in layers)])
