"""vLLM's worker for this device, which also clears each block of the KV cache before it is used again."""

from typing import Any

from vllm.platforms import current_platform

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker
else:
    from vllm.v1.worker.gpu_worker import Worker


class ClearingWorker(Worker):
    """Attention weighs a block's unused slots by 0, so NaNs that a reference left there would spread."""

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        kv_cache_config.needs_kv_cache_zeroing = True
        super().initialize_from_config(kv_cache_config)
