"""Small tensors on their way to or from a device, so that a decoding step need not wait for it."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor


@lru_cache(maxsize=256)
def indices(numbers: tuple[int, ...], device: torch.device) -> Tensor:
    """Not to be changed. Indexing with a list would copy it to the device at each step, and wait for that."""
    return torch.tensor(numbers, dtype=torch.long, device=device)


class HostCopy:
    """A copy that is only queued. Reading it takes no time once the host has waited for anything later."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy, self._done = tensor.to("cpu", non_blocking=True), None
        if not tensor.is_cpu:
            self._done = torch.Event(device=tensor.device)
            self._done.record(torch.accelerator.current_stream(tensor.device))

    def read(self) -> Any:
        if self._done is not None:
            self._done.synchronize()
        return self._copy.tolist()
