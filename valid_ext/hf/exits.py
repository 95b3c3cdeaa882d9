"""Early exits: logits from the language model's inner layers, in the same forward as its own."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from valid_ext.errors import InputError
from valid_ext.hf.compat import copy_sharing_weights
from valid_ext.vision.architecture import path_of

_NORMS = ("norm", "final_layer_norm", "final_layernorm", "ln_f", "embedding_norm")


def with_exits(model: Any, exits: Sequence[tuple[int, bool]]) -> Any:
    """A copy of `model` whose logits are those of the last position, and then of each exit from it.

    The exits' states take the place of positions, so that the head, with any scale or cap, is the model's.
    """
    decoder = model.get_decoder()
    decoder = getattr(decoder, "model", decoder)  # Llama 4's has the head too
    if hasattr(decoder, "altup_projections"):
        raise InputError("Gemma 3n has no early exit: its layers pass on several states, and not one")
    children = dict(decoder.named_children())
    blocks = next((child for child in children.values() if isinstance(child, nn.ModuleList)), None)
    norm = next((children[name] for name in _NORMS if name in children), None)
    if blocks is None or norm is None:
        raise InputError(f"an early exit needs the layers and final norm of {type(decoder).__name__}")
    paths = {layer: path_of(model, blocks[layer]) for layer, _ in exits}
    norm_path = path_of(model, norm)
    clone = copy_sharing_weights(model, [norm_path, *paths.values()])
    seen = threading.local()  # forks share the copy

    for path in paths.values():

        def record(_: Any, arguments: tuple[Tensor, ...], named: dict[str, Any], path: str = path) -> None:
            setattr(seen, path, (arguments[0] if arguments else named["hidden_states"])[:, -1:].clone())

        clone.get_submodule(path).register_forward_pre_hook(record, with_kwargs=True)

    def add_exits(final_norm: Any, _: Any, output: Tensor) -> Tensor:
        states = [getattr(seen, paths[layer]).to(output.device) for layer, _ in exits]
        states = [
            final_norm.forward(s) if normed else s for s, (_, normed) in zip(states, exits, strict=True)
        ]
        return torch.cat([output[:, -1:], *states], 1).to(output.dtype)

    clone.get_submodule(norm_path).register_forward_hook(add_exits)
    return clone
