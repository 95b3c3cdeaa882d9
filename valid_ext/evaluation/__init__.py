"""Benchmarks, runs and reports. Only running a model needs torch and transformers."""

from typing import TYPE_CHECKING, Any

from valid_ext.errors import import_with_extra

if TYPE_CHECKING:
    from valid_ext.evaluation.api import Comparison, Report, evaluate, load, report, score

__all__ = ["Comparison", "Report", "evaluate", "load", "report", "score"]


def __getattr__(name: str) -> Any:
    if name in __all__:  # on first use, so that `valid --help` need not wait for NumPy
        return getattr(import_with_extra("valid_ext.evaluation.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
