"""Decoding methods. Each names its reference streams, and its rule in terms of the fused op."""

import math
import operator
from collections.abc import Sequence
from dataclasses import KW_ONLY, asdict, dataclass, replace
from numbers import Integral
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

import valid_ext.op  # noqa: F401
from valid_ext.decoding.references import Augmented, Noised, Reference, Tap, TextOnly
from valid_ext.decoding.towers import Layout
from valid_ext.errors import InputError
from valid_ext.op.rule import MAX_ALPHA, MAX_LAYERS, check_rule

_OP_ARGUMENTS = ("k", "alpha", "beta", "space", "renormalize")


@dataclass(frozen=True)
class Method:
    """A subclass's fields that are named as the op's arguments are passed to it."""

    _one_call: ClassVar[bool] = True  # whether `contrast` is one call of the op, with fixed arguments

    def __post_init__(self) -> None:
        try:
            check_rule(**{name: value for name, value in self._arguments().items() if name != "renormalize"})
        except ValueError as error:
            raise InputError(str(error)) from None

    def rule(self) -> dict[str, Any]:
        """The arguments with which `torch.ops.valid.contrast` is this method."""
        if not self._one_call:
            raise InputError(
                f"{type(self).__name__} is more than one call of the op: "
                "use `streams.method.contrast(logits, layer_logits, streams.steps)`"
            )
        return self._arguments()

    def _arguments(self) -> dict[str, Any]:
        return {name: value for name in _OP_ARGUMENTS if (value := getattr(self, name, None)) is not None}

    def resolve(self, layout: Layout) -> Self:
        """With every default that depends on the model filled in. The functions below expect that."""
        return self

    def seeded(self, seed: int) -> Self:
        """With this seed for any random reference."""
        changes: dict[str, Any] = {"seed": seed} if hasattr(self, "seed") else {}
        changes |= {name: part.seeded(seed) for name, part in vars(self).items() if isinstance(part, Method)}
        return replace(self, **changes)

    def references(self) -> tuple[Reference, ...]:
        """The streams of `layer_logits`, in order."""
        return ()

    def contested(self, logits: Tensor, step: int) -> Tensor:
        """Which rows' results depend on their references. `step` counts generated tokens from 0."""
        return torch.ops.valid.contested(logits, self._arguments()["beta"])

    def contrast(self, logits: Tensor, layer_logits: Tensor, step: int) -> Tensor:
        """The next token's log-probabilities."""
        return torch.ops.valid.contrast(logits, layer_logits, **self._arguments())

    def weigh(self, logits: Tensor, layer_logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each reference's entropy and weight."""
        if not layer_logits.shape[1]:
            return layer_logits.sum(-1), layer_logits.sum(-1)
        return torch.ops.valid.contrast_stats(logits, layer_logits, **self._arguments())[1:]


@dataclass(frozen=True)
class VaLiD(Method):
    """Contrast with the most uncertain of several vision layers (arXiv 2411.15839).

    A field left as None takes its default, which is the paper's: k 5, alpha 1, beta 0.2, "prob" and no
    alignment. `paper=True` asks for the paper's by name, whatever a release's defaults are.
    """

    layers: Sequence[int] | None = None
    k: int | None = None
    alpha: float | None = None
    beta: float | None = None
    space: str | None = None
    renormalize: bool = True
    _: KW_ONLY
    align: bool | None = None  # give each tap the standard layer's channel statistics
    paper: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        switches = (self.renormalize, self.paper, self.align)
        if not isinstance(self.k, Integral | None) or not all(s in (True, False, None) for s in switches):
            raise InputError("k must be a whole number, and renormalize, align and paper true or false")
        if self.layers is not None:
            layers = tuple(map(operator.index, self.layers))
            if not 0 < len(layers) == len(set(layers)) <= MAX_LAYERS:
                raise InputError(f"layers must be 1 to {MAX_LAYERS} different numbers, not {list(layers)}")
            object.__setattr__(self, "layers", layers)

    def resolve(self, layout: Layout) -> Self:
        fields: dict[str, Any] = {"k": 5, "alpha": 1.0, "beta": 0.2, "space": "prob", "align": False}
        fields["layers"] = layout.paper_layers()
        fields |= {name: value for name, value in asdict(self).items() if value is not None}
        fields["layers"] = [layout.check(layer) for layer in fields["layers"]]
        return type(self)(**fields)

    def references(self) -> tuple[Tap, ...]:
        return tuple(Tap(layer, bool(self.align)) for layer in self.layers or ())


@dataclass(frozen=True)
class MaskOnly(Method):
    """The plausibility cut with no contrast: a control. At beta 0 it is plain decoding."""

    beta: float = 0.2

    def contrast(self, logits: Tensor, layer_logits: Tensor, step: int) -> Tensor:
        return torch.ops.valid.contrast(logits, logits[:, None], alpha=0.0, beta=self.beta)


@dataclass(frozen=True)
class VCD(Method):
    """Contrast with a noised image (arXiv 2311.16922)."""

    alpha: float = 1.0
    beta: float = 0.1
    noise_step: int = 500
    space: str = "logit"
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.noise_step <= 999:
            raise InputError(f"noise_step must be 0 to 999, not {self.noise_step}")

    def references(self) -> tuple[Reference, ...]:
        return (Noised(self.noise_step, self.seed),)


@dataclass(frozen=True)
class M3ID(Method):
    """Contrast with the bare text where the model is unsure, ever more strongly (arXiv 2403.14003)."""

    rate: float = 0.02
    offset: int = 0  # tokens taken to lie between the image and the answer: 10 for POPE
    confidence: float = 0.3  # no contrast where the top token is at least this likely
    max_alpha: float = 10.0
    beta: float = 0.0
    _one_call = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.rate >= 0 and self.offset >= 0 and 0 <= self.max_alpha <= MAX_ALPHA):
            raise InputError(
                "M3ID's rate, offset and max_alpha must be at least 0, and max_alpha at most 1e6"
            )

    def references(self) -> tuple[Reference, ...]:
        return (TextOnly(),)

    def _alpha(self, logits: Tensor, step: int) -> Tensor:
        alpha = min(math.expm1(min(self.rate * (step + self.offset), 20)), self.max_alpha)
        return (logits.float().softmax(-1).amax(-1) < self.confidence).float() * alpha

    def contested(self, logits: Tensor, step: int) -> Tensor:
        return super().contested(logits, step) & (self._alpha(logits, step) > 0)

    def contrast(self, logits: Tensor, layer_logits: Tensor, step: int) -> Tensor:
        alpha = self._alpha(logits, step)
        return torch.ops.valid.contrast.per_row(
            logits, layer_logits, 1, alpha, alpha.new_full((), self.beta), "logit"
        )


@dataclass(frozen=True)
class RITUAL(Method):
    """Add `weight` times the logits for a randomly changed photo (arXiv 2405.17821).

    It changes the raw photo, so beside the inputs pass `images=`, the PIL images, and `preprocess=`,
    a function that makes the inputs from such images.
    """

    weight: float = 3.0
    beta: float = 0.1
    seed: int = 0
    _one_call = False

    def _arguments(self) -> dict[str, Any]:
        if not self.weight >= 0:
            raise InputError(f"weight must be at least 0, not {self.weight}")
        return {"alpha": -self.weight / (1 + self.weight), "beta": self.beta, "space": "logit"}

    def references(self) -> tuple[Reference, ...]:
        return (Augmented(self.seed),)

    def contrast(self, logits: Tensor, layer_logits: Tensor, step: int) -> Tensor:
        return (super().contrast(logits, layer_logits, step) * (1 + self.weight)).log_softmax(-1)


@dataclass(frozen=True)
class Chain(Method):
    """`second`'s contrast applied to `first`'s result. The only cut is `first`'s, on the base."""

    first: Any
    second: Any
    _one_call = False

    def __post_init__(self) -> None:
        if not all(isinstance(part, VaLiD | VCD) for part in (self.first, self.second)):
            raise InputError("Chain composes VaLiD and VCD")

    def resolve(self, layout: Layout) -> Self:
        return type(self)(self.first.resolve(layout), replace(self.second.resolve(layout), beta=0.0))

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
