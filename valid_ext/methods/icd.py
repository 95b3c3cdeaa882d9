"""ICD: contrast with a misleading instruction."""

from dataclasses import dataclass

from valid_ext.errors import InputError
from valid_ext.methods.method import Method, PerRow
from valid_ext.methods.reference import Reference


@dataclass(frozen=True)
class Instructed(Reference):
    text: str

    def instruction(self) -> str:
        return self.text


@dataclass(frozen=True)
class ICD(Method):
    """Contrast with the prompt after a misleading instruction (arXiv 2403.18715).

    It adds text, so beside the inputs pass `processor=`.
    """

    instruction: str = (
        "You are a confused objects detector to provide a fuzzy overview or impression of the image."
    )
    alpha: PerRow = 1.0
    beta: PerRow = 0.1
    space: str = "logit"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.instruction.strip():
            raise InputError("instruction must not be empty")

    def references(self) -> tuple[Reference, ...]:
        return (Instructed(f"{self.instruction} "),)
