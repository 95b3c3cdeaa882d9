"""Compiles a kernel once for each variant, and launches it without Triton's per-call argument inspection."""

import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.compiler import ASTSource

from valid_ext.op.backends import Unavailable

INTERPRETED: bool = triton.knobs.runtime.interpret

TABLE_FILE = Path(__file__).with_name("launch_table.json")
TABLE = json.loads(TABLE_FILE.read_text(encoding="utf-8"))

# How a tensor is passed. Given a tensor, the launcher would ask the driver about its address.
address: Callable[[Any], Any] = (lambda tensor: tensor) if INTERPRETED else torch.Tensor.data_ptr

Launcher = Callable[..., None]


class Type(NamedTuple):
    name: str  # as Triton writes it
    multiple_of: int = 1  # in bytes for a pointer


class Variant(NamedTuple):
    """All that a compiled kernel depends on. The batch and the rule's numbers are not among it."""

    kernel: Any
    types: tuple[Any, ...]  # of the leading arguments: each a Type, None, or a named group of those
    constants: tuple[int, ...]  # the trailing arguments
    warps: int
    fuse: bool  # whether the compiler may fuse products into sums, and so round the same formula two ways

    def compile(self, target: Any = None) -> Any:
        leaves = dict(_leaves(self.types))
        hints = {
            path: [["tt.divisibility", t.multiple_of]]
            for path, t in leaves.items()
            if t and t.multiple_of > 1
        }
        constants: dict[Any, Any] = {path: None for path, leaf in leaves.items() if leaf is None}
        constants |= {(len(self.types) + i,): value for i, value in enumerate(self.constants)}
        names = (*map(_names, self.types), *["constexpr"] * len(self.constants))
        source = ASTSource(
            self.kernel, dict(zip(self.kernel.arg_names, names, strict=True)), constants, hints
        )
        return triton.compile(source, target, {"num_warps": self.warps, "enable_fp_fusion": self.fuse})

    def launcher(self, device: torch.device) -> Launcher:
        """A function of the grid's two sizes and the leading arguments, whose groups may be plain tuples."""
        return self._interpret if INTERPRETED else _launcher(self, device)

    def _interpret(self, x: int, y: int, *arguments: Any) -> None:
        import numpy as np

        with np.errstate(all="ignore"):  # the interpreter computes with NumPy
            self.kernel[x, y](*map(_named, self.types, arguments), *self.constants)


def _is_group(kind: Any) -> bool:
    return kind is not None and not isinstance(kind, Type)


def _leaves(group: tuple[Any, ...], path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    for i, kind in enumerate(group):
        yield from _leaves(kind, (*path, i)) if _is_group(kind) else [((*path, i), kind)]


def _names(kind: Any) -> Any:
    return kind._make(map(_names, kind)) if _is_group(kind) else kind.name if kind else "constexpr"


def _named(kind: Any, value: Any) -> Any:
    return kind._make(map(_named, kind, value)) if _is_group(kind) else value


@functools.cache
def _launcher(variant: Variant, device: torch.device) -> Launcher:
    """For the current device, which is `device`: a compiled kernel stays with the one that loads it."""
    try:
        compiled = variant.compile()
        launch, current_stream = compiled.run, triton.runtime.driver.active.get_current_stream
    except Exception as error:  # a missing driver or C compiler, or an old GPU: each has its own type
        raise Unavailable(
            f"{variant.kernel.__name__} did not build. {type(error).__name__}: {error}"
        ) from error
    metadata, constants, index = compiled.packed_metadata, variant.constants, device.index

    def launcher(x: int, y: int, *arguments: Any) -> None:
        # Naming `compiled` keeps its code loaded. The Nones are for Triton's profiling hooks.
        launch(
            x,
            y,
            1,
            current_stream(index),
            compiled.function,
            metadata,
            None,
            None,
            None,
            *arguments,
            *constants,
        )

    return launcher


def settings_for(vocab: int, dtype: torch.dtype) -> dict[str, int]:
    """The block size and warps, from the vocabulary and dtype alone, so that the batch changes no bit."""
    rows: list[dict[str, int]] = TABLE["launches"][str(dtype.itemsize)]
    return next((row for row in rows if vocab <= row["up_to_vocab"]), rows[-1])
