"""Spares the vision blocks an image that is repeated."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Repeats:
    """Runs the blocks once for an image that fills several rows, as with questions about one photo."""

    def __init__(self) -> None:
        self.firsts = self.copies = torch.empty(0)  # the distinct rows, and each row's place among them

    def skipping(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any, **named: Any) -> Any:
            others = (*arguments[1:], *named.values())
            # Other tensors, such as masks, may differ by row.
            if not arguments or arguments[0].ndim != 3 or any(isinstance(a, Tensor | tuple) for a in others):
                return forward(*arguments, **named)
            states = arguments[0]
            if len(self.copies) != len(states):
                changes = (states[1:] != states[:-1]).flatten(1).any(1).cpu()
                new = torch.cat([changes.new_ones(1), changes])
                self.firsts, self.copies = new.nonzero().flatten(), new.cumsum(0) - 1
            if len(self.firsts) == len(states):
                return forward(*arguments, **named)
            output = forward(states[self.firsts], *arguments[1:], **named)
            return (output[0][self.copies],) if isinstance(output, tuple) else output[self.copies]

        return run
