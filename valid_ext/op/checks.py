"""The op's argument checks, in front of every back end and of tracing."""

import torch
from torch import Tensor

MAX_LAYERS = 128
MAX_ALPHA = 1e6
_DTYPES = frozenset((torch.float32, torch.bfloat16, torch.float16))


def check_logits(logits: Tensor) -> tuple[int, ...]:
    """Returns the shape, as a plain tuple is faster to work with."""
    if logits.dtype not in _DTYPES:
        raise TypeError(f"logits must be float32, bfloat16 or float16, not {logits.dtype}")
    shape = (*logits.shape,)
    if not shape or shape[-1] == 0:
        raise ValueError(f"logits must have shape [..., V] with V >= 1, not {list(shape)}")
    return shape


def check_stack(logits: Tensor, layer_logits: Tensor) -> int:
    """Returns L."""
    base, shape = check_logits(logits), [*layer_logits.shape]
    if layer_logits.dtype not in _DTYPES:
        raise TypeError(f"layer_logits must be float32, bfloat16 or float16, not {layer_logits.dtype}")
    layers = shape.pop(-2) if len(shape) > 1 else None
    if layers is None or (*shape,) != base:
        raise ValueError(
            f"layer_logits must have shape [..., L, V] for logits of shape [..., V] = {list(base)}, "
            f"not {list(layer_logits.shape)}"
        )
    if not 1 <= layers <= MAX_LAYERS:
        raise ValueError(f"layer_logits must hold 1 to {MAX_LAYERS} layers, not {layers}")
    _check_device("layer_logits", layer_logits, logits)
    return layers


def check_per_row(name: str, values: Tensor, logits: Tensor) -> None:
    if values.dtype != torch.float32:
        raise TypeError(f"{name} must be a float32 tensor, not {values.dtype}")
    if values.ndim and values.shape != logits.shape[:-1]:
        raise ValueError(
            f"{name} must be 0-d or of shape {list(logits.shape[:-1])}, not {list(values.shape)}"
        )
    _check_device(name, values, logits)


def _check_device(name: str, tensor: Tensor, logits: Tensor) -> None:
    if tensor.device != logits.device:
        raise ValueError(f"{name} must be on the device of logits, {logits.device}, not {tensor.device}")


def check_rule(k: int = 1, alpha: float = 0.0, beta: float = 0.0, space: str = "prob") -> None:
    if k < 1:
        raise ValueError(f"k must be at least 1, not {k}")
    if not -1 < alpha <= MAX_ALPHA:
        raise ValueError(f"alpha must be above -1 and at most 1e6, not {alpha}")
    if not 0 <= beta <= 1:
        raise ValueError(f"beta must be in [0, 1], not {beta}")
    if space != "prob" and space != "logit":
        raise ValueError(f'space must be "prob" or "logit", not {space!r}')
