"""Verify: ask the model about each thing that it is about to name."""

from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from valid_ext.errors import InputError
from valid_ext.methods.mask import PLAIN
from valid_ext.methods.method import Method
from valid_ext.methods.reference import Reference
from valid_ext.vision.architecture import Architecture

MAX_TRIES = 20
NEEDS_PHOTO_FIRST = (
    "Verify needs a model that reads a photo before its question, which this one is not known to do; "
    "`distrust` can check a finished answer"
)


@dataclass(frozen=True)
class Verify(Method):
    """Decode with `method`, and hold each sentence back until the model confirms the things in it.

    A sentence that names a thing whose distrust is above `threshold` is written again, up to `tries` times.
    If every try fails, the answer ends before it. This is not from the VaLiD paper, and reads only English.
    """

    method: Any = PLAIN
    threshold: float = 0.5
    tries: int = 6

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.method, Method) or isinstance(self.method, Verify):
            raise InputError(f"Verify wraps one other method, not {self.method!r}")
        if not (0 <= self.threshold <= 1 and 0 <= self.tries <= MAX_TRIES):
            raise InputError(f"Verify's threshold must be in [0, 1], and its tries 0 to {MAX_TRIES}")

    def resolve(self, architecture: Architecture) -> Self:
        if not architecture.family.causal:  # now, and not after a run's other methods
            raise InputError(NEEDS_PHOTO_FIRST)
        return super().resolve(architecture)

    # A single step is the wrapped method's. The engine does the rest.

    def references(self) -> tuple[Reference, ...]:
        return self.method.references()

    def contested(self, logits: Tensor, step: int) -> Tensor:
        return self.method.contested(logits, step)

    def contrast(self, logits: Tensor, layer_logits: Tensor, step: int) -> Tensor:
        return self.method.contrast(logits, layer_logits, step)

    def weigh(self, logits: Tensor, layer_logits: Tensor) -> tuple[Tensor, Tensor]:
        return self.method.weigh(logits, layer_logits)
