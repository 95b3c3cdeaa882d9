"""The time that the plug-in adds to vLLM's scheduler: `source scripts/setup-vllm; python -m bench.scheduler`.

No model runs. Each request has a photo of its own, as 576 tokens, and 50 tokens of text.
"""

import statistics
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.outputs import ModelRunnerOutput

from bench.measure import save
from tests.vllm import checkpoints
from tests.vllm.simulation import engine_config, make_request, make_scheduler
from valid_ext.vllm.scheduler import GroupScheduler

STREAMS, STEPS, TURNS = 8, 100, 7


def step(scheduler: Any) -> float:
    """The seconds that one step spends in the scheduler."""
    start = time.perf_counter()
    output = scheduler.schedule()
    spent = time.perf_counter() - start
    names = list(output.num_scheduled_tokens)
    tokens = [[] if scheduler.requests[name].is_prefill_chunk else [5] for name in names]
    result = ModelRunnerOutput(req_ids=names, sampled_token_ids=tokens)
    start = time.perf_counter()
    scheduler.update_from_output(output, result)
    return spent + time.perf_counter() - start


def decoding_step(kind: type, config: Any, requests: int, method: str) -> float:
    scheduler = make_scheduler(kind, config, blocks=200_000, block_size=16)
    for n in range(requests):
        scheduler.add_request(
            make_request(scheduler, str(n), [[1] * 35, (str(n), 576), [2] * 15], 1000, method)
        )
    while not all(scheduler.requests[str(n)].num_output_tokens for n in range(requests)):
        step(scheduler)
    return statistics.fmean(step(scheduler) for _ in range(STEPS))


def row(config: Any, requests: int, method: str) -> list[Any]:
    streams = requests * (1 if method == "plain" else STREAMS)
    runs = [(AsyncScheduler, config, streams, "plain"), (GroupScheduler, config, requests, method)]
    turns = [[decoding_step(*run) for run in runs] for _ in range(TURNS)]
    stock, ours = (1e3 * min(times) for times in zip(*turns, strict=True))
    return [requests, method, streams, f"{stock:.2f}", f"{ours:.2f}", f"{ours - stock:+.2f}"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"max_model_len": 2048, "max_num_seqs": 256 * STREAMS, "max_num_batched_tokens": 16_384}
        config = engine_config(checkpoints.save("llava", Path(folder)), **sizes)
        rows = [row(config, 256, "plain"), row(config, 256 // STREAMS, "valid"), row(config, 256, "valid")]
    save(
        "scheduler",
        ["requests", "method", "streams", "stock, ms", "with the plug-in, ms", "added, ms"],
        rows,
        [
            f"vLLM {version('vllm')}. The mean time of `schedule` and `update_from_output` over {STEPS} "
            f"decoding steps, in the best of {TURNS} turns. The stock scheduler runs a plain request for "
            "each stream."
        ],
    )
