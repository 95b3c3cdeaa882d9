"""The engine for vLLM: subclasses of its scheduler, worker and models, which plug into a stock installation.

Each reference runs as a hidden request beside the client's own, which is the base. `scheduler.py` lets such a
group sample only all at once. In a worker, `encoder.py` makes the references' image embeddings, and
`sampler.py` contrasts their logits.
"""

from importlib import metadata
from typing import Any

from valid_ext.errors import InputError
from valid_ext.methods import Method
from valid_ext.vllm.families import MODEL_CLASSES
from valid_ext.vllm.settings import MAX_STREAMS, Settings, served_method

__all__ = ["engine_args"]

VLLM_VERSION = "0.36"  # its scheduler and model runner are private, and change with each minor version
OWN_OPTIONS = {
    "scheduler_cls": "valid_ext.vllm.scheduler.GroupScheduler",
    "worker_cls": "valid_ext.vllm.worker.ClearingWorker",
    "model_class_overrides": MODEL_CLASSES,
}


def engine_args(
    method: Method | str = "valid", *, max_streams: int = MAX_STREAMS, **options: Any
) -> dict[str, Any]:
    """vLLM's `options` with the plug-in added, as in `vllm.LLM(model, **engine_args("vcd", seed=1))`.

    `method` serves the requests that name none. A request may run at most `max_streams` streams.
    """
    require_vllm()
    settings = Settings(served_method(method), max_streams)
    for name in OWN_OPTIONS:
        if options.get(name) not in (None, "auto", {}):
            raise InputError(f"VaLiD on vLLM sets --{name.replace('_', '-')} itself, so it takes no other")
    processors = [*(options.get("logits_processors") or ()), "valid_ext.vllm.checks:RequestCheck"]
    additional = (options.get("additional_config") or {}) | settings.stored()
    return options | OWN_OPTIONS | {"logits_processors": processors, "additional_config": additional}


def require_vllm() -> None:
    try:
        version = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        raise InputError("vLLM is not installed: serving needs the extra valid-ext[vllm]") from None
    if version.split(".")[:2] != VLLM_VERSION.split("."):
        raise InputError(
            f"serving needs vLLM {VLLM_VERSION}, not {version}: install the extra valid-ext[vllm]"
        )
