"""The plausibility cut alone."""

from dataclasses import dataclass
from typing import ClassVar

from valid_ext.methods.method import Method, PerRow
from valid_ext.op.rule import BETA


@dataclass(frozen=True)
class MaskOnly(Method):
    """The plausibility cut with no contrast: a control. At beta 0 it is plain decoding."""

    presets: ClassVar = {"plain": {"beta": 0.0}, "mask": {}}

    beta: PerRow = BETA


PLAIN = MaskOnly(0.0)  # no references and no cut: the model's own decoding
