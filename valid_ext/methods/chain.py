"""One contrast after another."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from valid_ext.errors import InputError
from valid_ext.methods.method import Method
from valid_ext.methods.reference import Reference
from valid_ext.methods.valid import VaLiD
from valid_ext.methods.vcd import VCD
from valid_ext.vision.architecture import Architecture


@dataclass(frozen=True)
class Chain(Method):
    """`second`'s contrast applied to `first`'s result. The only cut is `first`'s, on the base."""

    first: Any
    second: Any

    def __post_init__(self) -> None:
        if not all(isinstance(part, VaLiD | VCD) for part in (self.first, self.second)):
            raise InputError("Chain composes VaLiD and VCD")

    def resolve(self, architecture: Architecture) -> Self:
        return type(self)(
            self.first.resolve(architecture), replace(self.second.resolve(architecture), beta=0.0)
        )

    def references(self) -> tuple[Reference, ...]:
        return (*self.first.references(), *self.second.references())

    def contested(self, logits: Tensor, step: int) -> Tensor:
        return self.first.contested(logits, step)

    def _split(self, layer_logits: Tensor) -> tuple[Tensor, ...]:
        return layer_logits.tensor_split([len(self.first.references())], 1)

    def contrast(self, logits: Tensor, layer_logits: Tensor, step: int) -> Tensor:
        for_first, for_second = self._split(layer_logits)
        return self.second.contrast(self.first.contrast(logits, for_first, step), for_second, step)

    def weigh(self, logits: Tensor, layer_logits: Tensor) -> tuple[Tensor, Tensor]:
        for_first, for_second = self._split(layer_logits)
        first, second = self.first.weigh(logits, for_first), self.second.weigh(logits, for_second)
        return torch.cat([first[0], second[0]], 1), torch.cat([first[1], second[1]], 1)
