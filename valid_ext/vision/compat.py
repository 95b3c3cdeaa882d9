"""Copies a model's modules without its weights, which takes private names of torch and accelerate."""

import functools
from collections import defaultdict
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
    state.update({name: state[name].copy() for name in _OWN})
    state.pop("_compiled_call_impl", None)
    state.pop("generate", None)  # as `apply` sets it
    # A forward set on the instance is bound to the original, and would pass by what is rewired under it.
    paths, whole = list(paths), list(whole)
    own = state.pop("forward", None)
    if "_hf_hook" in state and isinstance(own, functools.partial):  # accelerate's
        state["_old_forward"] = clone.forward
        state["forward"] = functools.update_wrapper(functools.partial(own.func, clone), clone.forward)
    elif own is not None and not any(paths) and not any(whole):
        state["forward"] = own

    inner_paths, inner_whole = _by_child(paths), _by_child(whole)
    for name, child in module._modules.items():
        if child is not None and ("" in whole or name in inner_paths or name in inner_whole):
            under = [""] if "" in whole else inner_whole[name]
            clone._modules[name] = copy_sharing_weights(child, inner_paths[name], under)
    return clone


def _by_child(paths: Iterable[str]) -> dict[str, list[str]]:
    """The rest of each path, under its first name."""
    rests = defaultdict(list)
    for first, _, rest in (path.partition(".") for path in paths):
        rests[first].append(rest)
    return rests
