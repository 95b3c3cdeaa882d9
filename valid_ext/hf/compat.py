"""Every private name of torch, transformers, accelerate and PEFT that the engine relies on.

When a release of one of them breaks the engine, look here first.
"""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin

from valid_ext.vision.compat import copy_sharing_weights

_ONEDNN_ACTIVATIONS: dict[str, tuple[str, list[float], str]] = {
    "": ("none", [], ""),
    "gelu": ("gelu", [], "none"),
    "gelu_tanh": ("gelu", [], "tanh"),
    "silu": ("swish", [], ""),
}


def _is_engines(hook: Any) -> bool:
    """transformers' hooks collect hidden states, and ours take early exits."""
    return str(getattr(hook, "__module__", "")).startswith(("transformers.", "valid_ext."))


def drop_users_hooks(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        module._forward_pre_hooks.clear()
        for key, hook in list(module._forward_hooks.items()):
            if not _is_engines(hook):
                del module._forward_hooks[key]


def position_ids(model: Any, inputs: dict[str, Any]) -> Any:
    return model._prepare_position_ids_for_generation(inputs["input_ids"], dict(inputs))


def is_stateful(model: Any) -> bool:
    """Whether it has recurrent state, wherever that is kept."""
    return getattr(model, "_is_stateful", False)


def has_own_cache(model: Any) -> bool:
    """Whether it needs a cache of its own class, or keeps one in its modules."""
    in_modules = model.config.model_type == "recurrent_gemma"
    return in_modules or not GenerationMixin._supports_default_dynamic_cache.__func__(type(model))


def uncompiled(model: Any) -> Any:
    """What torch.compile's wrapper wraps, or else the model."""
    return getattr(model, "_orig_mod", model)


def is_watched(module: nn.Module) -> bool:
    """Whether it is compiled, or has a forward or a hook that comes from the user."""
    if module._compiled_call_impl is not None or "forward" in vars(module):
        return True
    every = nn.modules.module
    hooks = (
        module._forward_hooks,
        module._forward_pre_hooks,
        every._global_forward_hooks,
        every._global_forward_pre_hooks,
    )
    return any(hooks) and not all(_is_engines(hook) for each in hooks for hook in each.values())


def onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, then: str = "") -> Tensor:
    """`then` names an activation that is to follow: "gelu", "gelu_tanh" or "silu"."""
    return torch.ops.mkldnn._linear_pointwise.default(input, weight, bias, *_ONEDNN_ACTIVATIONS[then])


def onednn_linear_then(how: str, other: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The product joined to `other` by "add" or "mul"."""
    return torch.ops.mkldnn._linear_pointwise.binary(input, other, weight, bias, how)


def below_autograd() -> Any:
    """A context whose ops skip autograd's bookkeeping. Unlike inference mode's, its tensors are ordinary."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


def has_native_bfloat16() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def attention_of(config: Any) -> str:
    return config._attn_implementation


def with_attention(config: Any, name: str) -> Any:
    own = copy.copy(config)
    own._attn_implementation_internal = name  # the property would also change the configs inside it
    return own


def would_compile(model: Any, arguments: dict[str, Any], config: Any) -> bool:
    """Whether `generate` compiles the forward for these arguments and settings."""
    return model._valid_auto_compile_criteria(arguments, config)


def generation_config(model: Any, config: Any, settings: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The config that `generate` will use, and the settings that are no part of one."""
    return model._prepare_generation_config(config, **settings)


def logits_processors(model: Any, **named: Any) -> Any:
    return model._get_logits_processor(**named)


def stopping_criteria(model: Any, **named: Any) -> Any:
    return model._get_stopping_criteria(**named)


def pad_token(config: Any) -> Tensor:
    """Of a config that `generate` has prepared."""
    return config._pad_token_tensor


def stock_sampling(model: Any, input_ids: Tensor, **named: Any) -> Any:
    """`generate`'s own loop for greedy decoding and sampling."""
    return model._sample(input_ids, **named)


def proxy_model(
    model: Any,
    *,
    forward: Callable[..., Any],
    processors: Callable[..., Any],
    criteria: Callable[..., Any],
    follow_beams: Callable[[Tensor], None],
    note_beam_scores: Callable[[Tensor], None],
    compiled: bool,
) -> Any:
    """A copy of `model` whose `generate` calls these in place of its own parts.

    `compiled` tells it that `forward` runs compiled code, for which it checks for the end a step late.
    """

    def reorder(cache: Any, beams: Tensor) -> Any:
        follow_beams(beams)
        return cache

    def update_finished_beams(**named: Any) -> Any:
        finished = model._update_finished_beams(**named)
        note_beam_scores(finished[1])
        return finished

    proxy = copy_sharing_weights(model)
    vars(proxy).update(
        forward=forward,
        prepare_inputs_for_generation=lambda input_ids, **kwargs: {"input_ids": input_ids},
        _get_logits_processor=processors,
        _get_stopping_criteria=criteria,
        _reorder_cache=reorder,
        _update_finished_beams=update_finished_beams,
        _valid_auto_compile_criteria=lambda *_: compiled,
        get_compiled_call=lambda _: forward,
        _forward_hooks={},
        _forward_pre_hooks={},
    )
    return proxy
