"""Refuses what the plug-in would get wrong: engine options at start-up, and requests as they arrive."""

from typing import Any

from vllm.platforms import current_platform
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from valid_ext.errors import InputError
from valid_ext.vllm.families import architecture_of
from valid_ext.vllm.settings import Settings, requested_method


def checked_settings(config: Any) -> Settings:
    """The plug-in's settings in a `VllmConfig`, if it can serve that engine."""
    settings = Settings.of(config)
    if settings is None:
        raise InputError("start the engine with `valid serve`, or with `valid_ext.vllm.engine_args`")
    architecture = architecture_of(config.model_config)
    if refused := [name for name, used in _unsupported(config).items() if used]:
        raise InputError(f"VaLiD on vLLM does not support {'; '.join(refused)}")
    streams, scheduler = settings.plan(settings.method, architecture).streams, config.scheduler_config
    if streams > (slots := scheduler.max_num_active_seqs or scheduler.max_num_seqs):
        raise InputError(f"the method needs {streams} streams at once, and --max-num-seqs allows {slots}")
    return settings


def _unsupported(config: Any) -> dict[str, Any]:
    model, parallel, scheduler = config.model_config, config.parallel_config, config.scheduler_config
    images, compilation = model.multimodal_config, config.compilation_config
    on_cpu = current_platform.is_cpu() and not current_platform.uses_standalone_cpu_model_runner()
    return {
        "this device, which has another model runner": not (on_cpu or current_platform.is_cuda_alike()),
        "pooling (--runner)": model.runner_type != "generate",
        "speculative decoding": config.speculative_config,
        "LoRA (--enable-lora); merge the adapter first": config.lora_config,
        "pipeline parallel": parallel.pipeline_parallel_size > 1,
        "data parallel; start a server for each replica": parallel.data_parallel_size > 1,
        "context parallel": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
        > 1,
        "--enable-batch-sharded-sampling": parallel.enable_batch_sharded_sampling,
        "KV connectors and offloading": config.kv_transfer_config or config.cache_config.kv_offloading_size,
        "encoder cache connectors": config.ec_transfer_config,
        "auxiliary outputs": config.aux_output_config.enabled,
        "watermarks": config.watermark_config,
        "--no-enable-chunked-prefill": not scheduler.enable_chunked_prefill,
        "--max-num-scheduled-tokens below --max-num-seqs": (
            (scheduler.max_num_scheduled_tokens or scheduler.max_num_seqs) < scheduler.max_num_seqs
        ),
        "--enable-prompt-embeds": model.enable_prompt_embeds,
        "--enable-mm-embeds": images.enable_mm_embeds,
        "a model without images (--language-model-only, --limit-mm-per-prompt)": (
            not images.get_limit_per_prompt("image")
        ),
        "--mm-encoder-only": images.mm_encoder_only,
        "--mm-encoder-tp-mode data": images.mm_encoder_tp_mode == "data",
        "--mm-processor-cache-type shm": images.mm_processor_cache_type == "shm",
        "--mm-tensor-ipc": images.mm_tensor_ipc != "direct_rpc",
        "--video-pruning-rate": images.is_multimodal_pruning_enabled(),
        "compile_mm_encoder": compilation.compile_mm_encoder,
        "cudagraph_mm_encoder": compilation.cudagraph_mm_encoder,
    }


class RequestCheck(LogitsProcessor):
    """Changes no logits. It is the one hook that vLLM calls in its front end, where an error is a 400."""

    @classmethod
    def validate_params(cls, sampling_params: Any) -> None:
        requested_method(sampling_params.extra_args)
        # vLLM searches beams with one-token requests like this. They lose `extra_args`, and are ranked by the
        # base's log-probabilities, so the result would be plain decoding's.
        unread = sampling_params.watermarking is False and not sampling_params.detokenize
        if unread and sampling_params.max_tokens == 1 and sampling_params.logprobs:
            raise InputError("VaLiD on vLLM does not support beam search")

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        return False

    def apply(self, logits: Any, ctx: Any) -> Any:
        return logits
