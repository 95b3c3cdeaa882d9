"""The checks on a call's tensors, in front of every back end and of tracing."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from valid_ext.op.rule import MAX_LAYERS

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

Form = tuple[Sequence[int], torch.dtype, torch.device]


class Layout:
    """The checked shapes, types and device of `logits` and `layer_logits`. Without the latter, `layers` is 0.

    Equal calls share one object, so a back end can remember its own preparations by it.
    """

    # Known only after `place`. Strides count elements.
    rows = 0
    direct = False  # whether a back end can take the tensors: [B, V] with B >= 1, and last strides of 1
    strides = (0, 0, 0)  # between the base's rows, the candidates' rows, and the candidates of a row
    reach = layer_reach = 0

    def __init__(self, base: Form, candidates: Form | None) -> None:
        shape, self.dtype, self.device = base
        if self.dtype not in _DTYPES:
            raise TypeError(f"logits must be float32, bfloat16 or float16, not {self.dtype}")
        if not shape or shape[-1] == 0:
            raise ValueError(f"logits must have shape [..., V] with V >= 1, not {list(shape)}")
        self.shape, self.batch, self.vocab = tuple(shape), tuple(shape[:-1]), shape[-1]
        self.layers, self.layer_dtype = 0, self.dtype
        if candidates is None:
            return
        shape, self.layer_dtype, device = candidates
        if self.layer_dtype not in _DTYPES:
            raise TypeError(f"layer_logits must be float32, bfloat16 or float16, not {self.layer_dtype}")
        if len(shape) < 2 or (*shape[:-2], shape[-1]) != self.shape:
            raise ValueError(
                f"layer_logits must have shape [..., L, V] for logits of shape [..., V] = "
                f"{list(self.shape)}, not {list(shape)}"
            )
        self.layers = shape[-2]
        if not 1 <= self.layers <= MAX_LAYERS:
            raise ValueError(f"layer_logits must hold 1 to {MAX_LAYERS} layers, not {self.layers}")
        self._check_device("layer_logits", device)

    def place(self, strides: Sequence[int], layer_strides: Sequence[int]) -> None:
        self.rows = torch.Size(self.batch).numel()
        self.reach = _reach(self.shape, strides)
        if self.layers:
            self.layer_reach = _reach((*self.batch, self.layers, self.vocab), layer_strides)
        if len(self.batch) == 1 and self.rows and (self.vocab == 1 or strides[-1] == layer_strides[-1] == 1):
            self.direct, self.strides = True, (strides[0], layer_strides[0], layer_strides[1])

    def check_beside(
        self, name: str, values: Tensor, shape: tuple[int, ...], or_0d: bool, traced: bool
    ) -> None:
        """Check a tensor that goes with the logits."""
        if values.dtype != torch.float32:
            raise TypeError(f"{name} must be a float32 tensor, not {values.dtype}")
        found = values.shape
        if (found or not or_0d) and found != shape:
            raise ValueError(f"{name} must be {'0-d or ' * or_0d}of shape {list(shape)}, not {list(found)}")
        self._check_device(name, values.device)
        if not traced:
            _check_storage(name, values, _reach(found, values.stride()), 4)

    def _check_device(self, name: str, device: torch.device) -> None:
        if device != self.device:
            raise ValueError(f"{name} must be on the device of logits, {self.device}, not {device}")


@functools.lru_cache(maxsize=256)
def _reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements a view spans."""
    return 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))


def _check_storage(name: str, tensor: Tensor, reach: int, itemsize: int) -> None:
    """The kernels take addresses, and a storage can be resized under its views, as FSDP does."""
    if tensor.untyped_storage().nbytes() < (tensor.storage_offset() + reach) * itemsize and reach:
        raise ValueError(f"{name} reaches past the end of its storage, which was freed or shrunk")


@functools.lru_cache(maxsize=1024)
def _placed(strides: Sequence[int], layer_strides: Sequence[int], *forms: Any) -> Layout:
    layout = Layout(forms[:3], forms[3:] or None)
    layout.place(strides, layer_strides)
    return layout


def layout_of(logits: Tensor, layer_logits: Tensor | None) -> Layout:
    if layer_logits is None:
        layout = _placed(logits.stride(), (0, 0, 1), logits.shape, logits.dtype, logits.device)
    else:
        layout = _placed(
            logits.stride(), layer_logits.stride(),
            logits.shape, logits.dtype, logits.device,
            layer_logits.shape, layer_logits.dtype, layer_logits.device,
        )  # fmt: skip
        _check_storage("layer_logits", layer_logits, layout.layer_reach, layout.layer_dtype.itemsize)
    _check_storage("logits", logits, layout.reach, layout.dtype.itemsize)
    return layout


def traced_layout(logits: Tensor, layer_logits: Tensor | None) -> Layout:
    """For tensors with no data, whose sizes may be symbols. It has no rows to run."""
    other = None if layer_logits is None else (layer_logits.shape, layer_logits.dtype, layer_logits.device)
    return Layout((logits.shape, logits.dtype, logits.device), other)
