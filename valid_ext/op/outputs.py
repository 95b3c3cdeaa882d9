"""What a back end is asked to write."""

from typing import NamedTuple

from torch import Tensor


class Outputs(NamedTuple):
    """Contiguous tensors to fill: the first one or three, or the next two, or the last."""

    result: Tensor | None = None  # [..., V] float32
    entropy: Tensor | None = None  # [..., L] float32
    weight: Tensor | None = None  # [..., L] float32
    token: Tensor | None = None  # [...] int64
    log_prob: Tensor | None = None  # [...] float32
    contested: Tensor | None = None  # [...] bool
