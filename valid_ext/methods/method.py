"""What a decoding method is: its references, and its rule in terms of the fused op."""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

import valid_ext.op  # noqa: F401
from valid_ext.errors import InputError
from valid_ext.methods.reference import Reference
from valid_ext.op.rule import BETA, MAX_LAYERS, check_rule
from valid_ext.vision.architecture import Architecture

PerRow = float | Sequence[float]  # one value for the whole batch, or one for each row
_OP_ARGUMENTS = ("k", "alpha", "beta", "space", "renormalize")
_PER_ROW = ("alpha", "beta")
_TYPES: dict[Any, tuple[type, str]] = {
    int: (Integral, "a whole number"),
    float: (Real, "a number"),
    str: (str, "text"),
    bool: (bool, "true or false"),
}


@lru_cache(maxsize=64)
def on_device(values: float | tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device)


def layer_numbers(name: str, values: Iterable[int]) -> tuple[int, ...]:
    try:
        numbers = tuple(map(operator.index, values))
    except TypeError:
        raise InputError(f"{name} must be a list of whole numbers, such as [2, 4], not {values!r}") from None
    if not 0 < len(numbers) == len(set(numbers)) <= MAX_LAYERS:
        raise InputError(f"{name} must be 1 to {MAX_LAYERS} different numbers, not {list(numbers)}")
    return numbers


def call_op(op: Any, logits: Tensor, *tensors: Tensor | None, **arguments: Any) -> Any:
    """Call an op of `torch.ops.valid`, through its `per_row` overload if a setting differs by row."""
    if not any(isinstance(value, Tensor | tuple) for value in arguments.values()):
        return op.default(logits, *tensors, **arguments)
    for name in arguments.keys() & {*_PER_ROW, "temperature"}:
        if not isinstance(arguments[name], Tensor):
            arguments[name] = on_device(arguments[name], logits.device)
    return op.per_row(logits, *tensors, **arguments)


def with_same_change(layer_logits: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """References get the base's masks and penalties, or the contrast would amplify them."""
    return layer_logits + (after - before).nan_to_num(0, 0, -torch.inf)[:, None]


@dataclass(frozen=True)
class Method:
    """Subclass it as a frozen dataclass, and name the references in `references`.

    Fields called `k`, `alpha`, `beta`, `space` and `renormalize` are passed to the op. Override
    `op_arguments` for settings that change as decoding goes, or `contrast` for another rule.
    """

    # A built-in method's names in `parse_method`, each with its settings. By default, its own in lower case.
    presets: ClassVar[dict[str, dict[str, Any]]] = {}

    def __post_init__(self) -> None:
        for field in fields(self):
            value, (kind, noun) = getattr(self, field.name), _TYPES.get(field.type, (object, ""))
            if field.name in _PER_ROW and not isinstance(value, Real | None):
                object.__setattr__(self, field.name, _per_row(field.name, value))
            elif not isinstance(value, kind):
                raise InputError(f"{field.name} must be {noun}, not {value!r}")
        for name, value in self._fields_for_op().items():
            for each in value if isinstance(value, tuple) else (value,):
                try:
                    check_rule(**{name: each})
                except ValueError as error:
                    raise InputError(str(error)) from None

    def references(self) -> tuple[Reference, ...]:
        """The sources of `layer_logits`, in order."""
        return ()

    def resolve(self, architecture: Architecture) -> Self:
        """With every default that depends on the model filled in. Engines call this first."""
        return self._with_parts(lambda part: part.resolve(architecture))

    def op_arguments(self, logits: Tensor, step: int) -> dict[str, Any]:
        """The op's settings at `step`, which counts the answer's tokens from 0.

        `alpha` and `beta` may be float32 tensors with a value for each row.
        """
        return self._fields_for_op()

    def contrast(self, logits: Tensor, layer_logits: Tensor, step: int) -> Tensor:
        """The next token's log-probabilities, `[rows, V]`, from `[rows, V]` and `[rows, L, V]`."""
        return self._call(torch.ops.valid.contrast, logits, layer_logits, step)

    def contested(self, logits: Tensor, step: int) -> Tensor:
        """Which rows' results depend on their references. Those of the other rows need not run."""
        if not self.is_one_call:  # nothing is known of that rule
            return logits.new_ones(len(logits), dtype=torch.bool)
        arguments = self.op_arguments(logits, step)
        contested = call_op(torch.ops.valid.contested, logits, beta=arguments.get("beta", BETA))
        if self._overrides("op_arguments") and not isinstance(alpha := arguments.get("alpha"), tuple):
            contested &= alpha != 0
        return contested

    def sample(
        self, logits: Tensor, layer_logits: Tensor, step: int, uniform: Tensor | None, temperature: float
    ) -> Tensor:
        """Each row's token from `torch.ops.valid.sample`, where `is_one_call`."""
        op = torch.ops.valid.sample
        return self._call(op, logits, layer_logits, step, uniform, temperature=temperature)[0]

    def weigh(self, logits: Tensor, layer_logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each reference's entropy and weight, for a trace."""
        if not layer_logits.shape[1]:
            return layer_logits.sum(-1), layer_logits.sum(-1)
        return call_op(torch.ops.valid.contrast_stats, logits, layer_logits, **self._fields_for_op())[1:]

    @property
    def is_one_call(self) -> bool:
        """Whether the rule is one call of the op, with `op_arguments`."""
        return not self._overrides("contrast")

    def rule(self) -> dict[str, Any]:
        """The arguments with which `torch.ops.valid.contrast` is this method, at every step."""
        if not self.is_one_call or self._overrides("op_arguments") or self.row_counts():
            raise InputError(
                f"{type(self).__name__} is more than one call of the op with fixed arguments: "
                "use `streams.method.contrast(logits, layer_logits, streams.steps)`"
            )
        return self._fields_for_op()

    def seeded(self, seed: int) -> Self:
        """With `seed` added to that of any random reference, so that a seed which was spelt out counts."""
        own = {"seed": (self.seed or 0) + seed} if hasattr(self, "seed") else {}
        return self._with_parts(lambda part: part.seeded(seed), **own)

    def row_counts(self) -> set[int]:
        """The lengths of the settings that are given by row."""
        own = {len(values) for values in self._by_row().values()}
        return own.union(*(part.row_counts() for part in self._parts().values()))

    def for_rows(self, rows: Sequence[int]) -> Self:
        """For a batch made of these rows of the present one."""
        own = {name: tuple(values[row] for row in rows) for name, values in self._by_row().items()}
        return self._with_parts(lambda part: part.for_rows(rows), **own)

    def _by_row(self) -> dict[str, tuple[float, ...]]:
        return {name: value for name in _PER_ROW if isinstance(value := getattr(self, name, 0), tuple)}

    def _parts(self) -> dict[str, "Method"]:
        return {name: part for name, part in vars(self).items() if isinstance(part, Method)}

    def _with_parts(self, change: Callable[["Method"], "Method"], **changes: Any) -> Self:
        changes |= {name: change(part) for name, part in self._parts().items()}
        return replace(self, **changes) if changes else self

    def _overrides(self, name: str) -> bool:
        return getattr(type(self), name) is not getattr(Method, name)

    def _fields_for_op(self) -> dict[str, Any]:
        return {name: value for name in _OP_ARGUMENTS if (value := getattr(self, name, None)) is not None}

    def _call(self, op: Any, logits: Tensor, layer_logits: Tensor, step: int, *more: Any, **own: Any) -> Any:
        arguments = self.op_arguments(logits, step) | own
        if not layer_logits.shape[1]:  # the cut alone
            layer_logits, arguments["alpha"] = logits[:, None], 0.0
        return call_op(op, logits, layer_logits, *more, **arguments)


def _per_row(name: str, values: Any) -> PerRow:
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, float | int):
        return values
    if not isinstance(values, list | tuple) or not values or not all(isinstance(v, Real) for v in values):
        raise InputError(f"{name} must be a number, or a list with a number for each row, not {values!r}")
    try:
        return tuple(map(float, values))
    except OverflowError:
        raise InputError(f"a value of {name} is too large") from None
