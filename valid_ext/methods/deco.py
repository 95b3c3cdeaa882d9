"""DeCo: blend in a later layer of the language model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from valid_ext.errors import InputError
from valid_ext.methods.method import Method, PerRow, layer_numbers, on_device
from valid_ext.methods.reference import Exit, Reference
from valid_ext.vision.architecture import Architecture


@dataclass(frozen=True)
class DeCo(Method):
    """Add `alpha * m` times the logits of the exit that gives a head token the highest probability, m
    (arXiv 2410.11779). The head is the fewest tokens that reach `top_p`, and `top_k` of them at most.

    The exits are by default layers 20 to 28 of 32, or the same share of another depth.
    """

    exits: Sequence[int] | None = None
    alpha: PerRow = 0.6
    top_k: int = 20
    top_p: float = 0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        least = min(self.alpha) if isinstance(self.alpha, Sequence) else self.alpha
        if not (least >= 0 and self.top_k >= 1 and 0 < self.top_p <= 1):
            raise InputError("DeCo's alpha must be at least 0, top_k at least 1, and top_p in (0, 1]")
        if self.exits is not None:
            object.__setattr__(self, "exits", layer_numbers("exits", self.exits))

    def resolve(self, architecture: Architecture) -> Self:
        depth = architecture.language_depth
        return replace(self, exits=self.exits or range(depth * 20 // 32, depth * 28 // 32 + 1))

    def references(self) -> tuple[Reference, ...]:
        return tuple(Exit(layer) for layer in self.exits or ())

    def _head(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The likeliest tokens, and which of them are in the head."""
        chances, tokens = logits.float().softmax(-1).topk(min(self.top_k, logits.shape[1]))
        return tokens, ~(chances.cumsum(-1) - chances >= self.top_p)  # NaN stays in, for the op to report

    def _anchor(self, tokens: Tensor, kept: Tensor, layer_logits: Tensor) -> Tensor:
        """`[rows, L]`: m at the chosen exit, and 0 at the others."""
        chances = layer_logits.float().softmax(-1).take_along_dim(tokens[:, None], -1)
        best, chosen = (chances * kept[:, None]).amax(-1).max(1, keepdim=True)
        return best.new_zeros(layer_logits.shape[:2]).scatter_(1, chosen, best)

    def contested(self, logits: Tensor, step: int) -> Tensor:
        return self._head(logits)[1].sum(1) > 1

    def weigh(self, logits: Tensor, layer_logits: Tensor) -> tuple[Tensor, Tensor]:
        entropy = torch.special.entr(layer_logits.float().softmax(-1)).sum(-1)
        return entropy, self._anchor(*self._head(logits), layer_logits)

    def contrast(self, logits: Tensor, layer_logits: Tensor, step: int) -> Tensor:
        tokens, kept = self._head(logits)
        head = torch.full_like(logits, -math.inf).scatter_(
            1, tokens, logits.gather(1, tokens).where(kept, -math.inf)
        )
        weight = self._anchor(tokens, kept, layer_logits) * on_device(self.alpha, logits.device).view(-1, 1)
        # At alpha -1/2 the op gives half of `ln p + weight * ln q`.
        half = torch.ops.valid.contrast.weighted(head, layer_logits, weight, -0.5, 0.0, "logit")
        return (2 * half).log_softmax(-1)
