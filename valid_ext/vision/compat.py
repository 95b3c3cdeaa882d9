"""Copies a model's modules without its weights, which takes private names of torch and accelerate."""

import copy
import functools
from collections.abc import Iterable
from typing import Any

from torch import nn

_OWN = (
    "_modules",
    "_parameters",
    "_buffers",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)


def copy_sharing_weights(module: nn.Module, paths: Iterable[str] = (), whole: Iterable[str] = ()) -> Any:
    """A copy to rewire where the user's model must not be.

    It has its own modules on the way to each of `paths`, and everywhere under each of `whole`.
    """
    clone = object.__new__(type(module))
    state = clone.__dict__
    state.update(module.__dict__)
    state.update({name: copy.copy(state[name]) for name in _OWN})
    # A forward set on the instance, by torch.compile or accelerate, is bound to the original.
    state.pop("_compiled_call_impl", None)
    state.pop("generate", None)  # as `apply` sets it
    bound = state.pop("forward", None)
    if "_hf_hook" in state and isinstance(bound, functools.partial):
        state["_old_forward"] = clone.forward
        state["forward"] = functools.update_wrapper(functools.partial(bound.func, clone), clone.forward)

    paths, whole = list(paths), list(whole)
    for name, child in module._modules.items():
        inner_paths, inner_whole = _within(name, paths), [""] if "" in whole else _within(name, whole)
        if child is not None and (inner_paths or inner_whole):
            clone._modules[name] = copy_sharing_weights(child, inner_paths, inner_whole)
    return clone


def _within(name: str, paths: list[str]) -> list[str]:
    return [rest for first, _, rest in (path.partition(".") for path in paths) if first == name]
