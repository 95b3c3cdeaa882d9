"""M3ID: contrast with the text alone."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from valid_ext.errors import InputError
from valid_ext.methods.method import Method, PerRow
from valid_ext.methods.reference import Reference
from valid_ext.op.rule import MAX_ALPHA


@dataclass(frozen=True)
class TextOnly(Reference):
    def __str__(self) -> str:
        return "text only"

    def drops_images(self) -> bool:
        return True


@dataclass(frozen=True)
class M3ID(Method):
    """Contrast with the bare text where the model is unsure, ever more strongly (arXiv 2403.14003).

    "m3id_ungated" is as RITUAL's repository runs it: at every step, with a cut, and with no cap on alpha.
    """

    presets: ClassVar = {"m3id": {}, "m3id_ungated": {"confidence": 1.0, "max_alpha": MAX_ALPHA, "beta": 0.1}}

    rate: float = 0.02
    offset: int = 0  # tokens taken to lie between the image and the answer: 10 for POPE
    confidence: float = 0.3  # no contrast where the top token is at least this likely
    max_alpha: float = 10.0
    beta: PerRow = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.rate >= 0 and self.offset >= 0 and 0 <= self.max_alpha <= MAX_ALPHA):
            raise InputError(
                "M3ID's rate, offset and max_alpha must be at least 0, and max_alpha at most 1e6"
            )

    def references(self) -> tuple[Reference, ...]:
        return (TextOnly(),)

    def op_arguments(self, logits: Tensor, step: int | Tensor) -> dict[str, Any]:
        """`step` may have a value for each row, as when they are separate requests."""
        steps = step.double() if isinstance(step, Tensor) else torch.tensor(step, device="cpu").double()
        alpha = (self.rate * (steps + self.offset)).expm1().clamp_max(self.max_alpha).float()
        unsure = logits.float().softmax(-1).amax(-1) < self.confidence
        return {"alpha": unsure.float() * alpha, "beta": self.beta, "space": "logit"}


def yes_no_settings(name: str) -> dict[str, Any]:
    """What the method of this name takes on a yes/no benchmark, where its paper departs from its defaults."""
    return {"offset": 10} if name == "m3id" else {}
