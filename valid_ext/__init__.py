"""VaLiD, visual layer fusion contrastive decoding, against what vision-language models invent.

Importing this registers `torch.ops.valid`, which needs only torch. With the extra `vlm`, `generate` and
`apply` decode a transformers model with a method such as `VaLiD()`, and `valid_ext.evaluation` compares
methods. With the extra `vllm`, `valid_ext.vllm` plugs them into vLLM.
"""

from typing import TYPE_CHECKING, Any

from valid_ext import methods, op  # noqa: F401
from valid_ext.errors import import_with_extra
from valid_ext.methods import *  # noqa: F403
from valid_ext.op.backends import backend
from valid_ext.vision.architecture import Architecture, Tower
from valid_ext.vision.taps import VisionLayers

if TYPE_CHECKING:
    from valid_ext.hf.applying import apply
    from valid_ext.hf.distrusting import distrust
    from valid_ext.hf.generation import generate, generate_from
    from valid_ext.hf.loading import load
    from valid_ext.hf.streams import Streams

# Where the names that need transformers are, so that it loads with the first of them to be used.
_LAZY = {
    "Streams": "streams",
    "apply": "applying",
    "distrust": "distrusting",
    "load": "loading",
    "generate": "generation",
    "generate_from": "generation",
}

__all__ = [
    "Architecture",
    "Streams",
    "Tower",
    "VisionLayers",
    "apply",
    "backend",
    "distrust",
    "generate",
    "generate_from",
    "load",
]
__all__ += methods.__all__


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'valid_ext' has no attribute {name!r}")
    return getattr(import_with_extra(f"valid_ext.hf.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
