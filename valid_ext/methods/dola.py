"""DoLa: contrast with an early layer of the language model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from valid_ext.methods.mask import MaskOnly
from valid_ext.methods.method import Method, PerRow, call_op, layer_numbers
from valid_ext.methods.reference import Exit, Reference
from valid_ext.vision.architecture import Architecture


@dataclass(frozen=True)
class DoLa(Method):
    """Score a plausible token by `ln p - ln q`, for the exit q that is furthest from p (arXiv 2309.03883).

    The exits are by default every other layer of the upper half, and of the last 20 at most. As published,
    they skip the final norm.
    """

    exits: Sequence[int] | None = None
    beta: PerRow = 0.1
    norm: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.exits is not None:
            object.__setattr__(self, "exits", layer_numbers("exits", self.exits))

    def resolve(self, architecture: Architecture) -> Self:
        depth = architecture.language_depth
        return replace(self, exits=self.exits or range(max(depth // 2, depth - 20), depth, 2))

    def references(self) -> tuple[Reference, ...]:
        return tuple(Exit(layer, self.norm) for layer in self.exits or ())

    def contested(self, logits: Tensor, step: int) -> Tensor:
        return call_op(torch.ops.valid.contested, logits, beta=self.beta)

    def weigh(self, logits: Tensor, layer_logits: Tensor) -> tuple[Tensor, Tensor]:
        p, q = logits.float().softmax(-1)[:, None], layer_logits.float().softmax(-1)
        entropy = torch.special.entr(q).sum(-1)
        # The Jensen-Shannon divergence, less a term that is the same for every exit.
        divergence = torch.special.entr((p + q) / 2).sum(-1) - entropy / 2
        return entropy, torch.zeros_like(entropy).scatter_(1, divergence.argmax(1, keepdim=True), 1.0)

    def contrast(self, logits: Tensor, layer_logits: Tensor, step: int) -> Tensor:
        chosen = self.weigh(logits, layer_logits)[1].argmax(1)[:, None, None]
        head = MaskOnly(self.beta).contrast(logits, layer_logits[:, :0], step)
        # Not `contrast.weighted`: that floors ln q at -100, which exits without the norm go far below.
        scores = head - layer_logits.take_along_dim(chosen, 1)[:, 0]
        return scores.masked_fill(head == -math.inf, -math.inf).log_softmax(-1)
