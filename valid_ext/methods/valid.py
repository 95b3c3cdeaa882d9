"""VaLiD: contrast with earlier vision layers."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from numbers import Integral
from typing import Any, ClassVar, Self

from valid_ext.errors import InputError
from valid_ext.methods.method import Method, PerRow, layer_numbers
from valid_ext.methods.reference import Tap
from valid_ext.op.rule import ALPHA, BETA, SPACE, K
from valid_ext.vision.architecture import Architecture


@dataclass(frozen=True)
class VaLiD(Method):
    """Contrast with the most uncertain of several vision layers (arXiv 2411.15839).

    A field left as None takes its default, which is the paper's.

    layers: the candidate layers of the vision encoder; by default about seven, from its upper half.
    k: how many of them to average at each step, those of highest entropy first; by default 5.
    alpha: the contrast's strength; by default 1.
    beta: the share of the top token's probability that a token needs to be kept; by default 0.2.
    space: "prob", the default, subtracts probabilities, and "logit" their logarithms.
    renormalize: whether the weights of the k layers sum to 1.
    align: whether each candidate first gets the standard layer's mean and deviation; by default not.
    paper: take the paper's defaults, even if a later release has others.
    """

    presets: ClassVar = {"valid": {}, "paper": {"paper": True}}

    layers: Sequence[int] | None = None
    k: int | None = None
    alpha: PerRow | None = None
    beta: PerRow | None = None
    space: str | None = None
    renormalize: bool = True
    _: KW_ONLY
    align: bool | None = None
    paper: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        switches = (self.renormalize, self.paper, self.align)
        if not isinstance(self.k, Integral | None) or not all(s in (True, False, None) for s in switches):
            raise InputError("k must be a whole number, and renormalize, align and paper true or false")
        if self.layers is not None:
            object.__setattr__(self, "layers", layer_numbers("layers", self.layers))

    def resolve(self, architecture: Architecture) -> Self:
        fields: dict[str, Any] = {"k": K, "alpha": ALPHA, "beta": BETA, "space": SPACE, "align": False}
        fields["layers"] = architecture.paper_layers()
        fields |= {name: value for name, value in asdict(self).items() if value is not None}
        fields["layers"] = [architecture.check(layer) for layer in fields["layers"]]
        return type(self)(**fields)

    def references(self) -> tuple[Tap, ...]:
        return tuple(Tap(layer, bool(self.align)) for layer in self.layers or ())
