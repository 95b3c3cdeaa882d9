"""Faster calls of torch's own CPU kernels, in a copy of a model that shares its weights."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from valid_ext.hf import compat
from valid_ext.hf.cpu import attention, llama, products


def sped_up(model: Any, unused: str | None = None) -> Any:
    """A copy of `model` that runs faster on a CPU, or the model itself if it would gain nothing.

    `unused` names a part that is not going to run. A part that the user has hooked or changed stays theirs.
    """
    found = list(_changes(model, "", False, f"{unused}.")) if model.device.type == "cpu" else []
    if not found:
        return model
    clone = compat.copy_sharing_weights(model, [path for path, _ in found])
    for path, change in found:
        change(clone.get_submodule(path))
    return clone


def _changes(
    module: nn.Module, path: str, any_attention: bool, unused: str
) -> Iterator[tuple[str, Callable[[Any], None]]]:
    """The path of each module to change, children first, with the function that changes its copy."""
    if path == unused or compat.is_watched(module):
        return
    if isinstance(module, PreTrainedModel):
        any_attention = module.is_backend_compatible()
    if llama.suits(module):
        yield path[:-1], llama.install
        return
    for name, child in module.named_children():
        yield from _changes(child, f"{path}{name}.", any_attention, unused)
    if any_attention and attention.suits(module):
        yield path[:-1], attention.install
    elif products.suits(module):
        yield path[:-1], products.install
    elif products.gelu_of(module):
        yield path[:-1], products.fuse_gelu
