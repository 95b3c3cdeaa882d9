"""`valid serve` beside `vllm serve`, on a GPU: `python -m bench.serving [MODEL] [VLLM_OPTIONS]`.

By default the model has LLaVA-1.5-7B's shape and random weights, so nothing is downloaded and every step is
contested. It fails if a ratio is past its limit.
"""

import itertools
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import openai
import tokenizers
import transformers as tf
from PIL import Image
from vllm import EngineArgs

from bench.large_models import llava
from bench.measure import DEVICE, REHEARSAL, save
from bench.server import chat_messages, running_server
from valid_ext import VaLiD
from valid_ext.vllm.families import architecture_of
from valid_ext.vllm.settings import MAX_STREAMS, Settings

GROUPS, TOKENS, TURNS = (1, 3, 1) if REHEARSAL else (16, 256, 5)
_seeds = itertools.count()  # every request has a new photo, so that no cache helps


def save_shape(folder: Path) -> list[str]:
    """A model's folder with no weights. Returns the arguments that serve it."""
    config, more = llava()[0], []
    if REHEARSAL:
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
        config.text_config.update(sizes | {"num_hidden_layers": 1, "num_key_value_heads": 1, "head_dim": 64})
        config.vision_config.update(sizes)
        more = [
            "--enforce-eager",
            "--kv-cache-memory-bytes",
            "16M",
            "--kernel-config.enable_jit_warmup",
            "false",
        ]
    config.architectures = ["LlavaForConditionalGeneration"]
    config.save_pretrained(folder)
    words = {
        "<image>" if n == config.image_token_id else f"w{n}": n for n in range(config.text_config.vocab_size)
    }
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tf.LlavaProcessor(
        tf.CLIPImageProcessor(size={"shortest_edge": 336}, crop_size=336),
        tf.PreTrainedTokenizerFast(tokenizer_object=core, extra_special_tokens={"image_token": "<image>"}),
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template="{% for m in messages %}{{ m.content }}{% endfor %}",
    ).save_pretrained(folder)
    return [str(folder), "--load-format", "dummy", "--dtype", "bfloat16", *more]


class Client:
    def __init__(self, url: str, method: str) -> None:
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        self.model, self.method = self.client.models.list().data[0].id, method

    def new_messages(self) -> list[Any]:
        pixels = np.random.default_rng(next(_seeds)).integers(0, 256, (24, 24, 3), dtype=np.uint8)
        return chat_messages([Image.fromarray(pixels).resize((336, 336), 0)], "Describe this image.")

    def ask(self, messages: list[Any], **options: Any) -> Any:
        extra = {"ignore_eos": True, "vllm_xargs": {"valid_method": self.method}}  # a stock server ignores it
        return self.client.chat.completions.create(
            model=self.model, messages=messages, max_tokens=TOKENS, temperature=0, extra_body=extra, **options
        )

    def milliseconds_per_token(self) -> float:
        times = [time.perf_counter() for _ in self.ask(self.new_messages(), stream=True)]
        return 1e3 * (times[-1] - times[0]) / (TOKENS - 1)

    def tokens_per_second(self, requests: int) -> float:
        """With so many at once, twice over."""
        every = [self.new_messages() for _ in range(2 * requests)]
        with ThreadPoolExecutor(requests) as pool:
            start = time.perf_counter()
            tokens = sum(reply.usage.completion_tokens for reply in pool.map(self.ask, every))
            return tokens / (time.perf_counter() - start)

    def measure(self, requests: int) -> tuple[float, float]:
        """The medians of both, after a turn that warms the server."""
        turns = [(self.milliseconds_per_token(), self.tokens_per_second(requests)) for _ in range(1 + TURNS)]
        alone, loaded = map(statistics.median, zip(*turns[1:], strict=True))
        return alone, loaded


def main(arguments: list[str], folder: Path) -> bool:
    architecture = architecture_of(EngineArgs(arguments[0]).create_model_config())
    streams = Settings(VaLiD(), MAX_STREAMS).plan(VaLiD(), architecture).streams
    with running_server(["vllm", "serve", *arguments, "--host", "127.0.0.1"], folder / "log") as server:
        stock = Client(server.url, "plain").measure(GROUPS * streams)
    with running_server(["valid", "serve", *arguments], folder / "log") as server:
        plain = Client(server.url, "plain").measure(GROUPS * streams)
        valid = Client(server.url, "valid").measure(GROUPS)
    cases = [
        ("one plain request, ms a token", stock[0], plain[0], "at most", 1.03),
        (f"{GROUPS * streams} plain requests, tokens/s", stock[1], plain[1], "at least", 0.97),
        ("one VaLiD request, ms a token", stock[0], valid[0], "at most", 1.25),
        (f"{GROUPS} VaLiD requests, streams' tokens/s", stock[1], streams * valid[1], "at least", 0.9),
    ]
    save(
        "serving",
        ["case", "`vllm serve`", "`valid serve`", "ratio", "limit"],
        [
            [name, f"{a:.2f}", f"{b:.2f}", f"{b / a:.3f}", f"{side} {limit}"]
            for name, a, b, side, limit in cases
        ],
        [
            f"vLLM {version('vllm')}; {' '.join(sys.argv[1:]) or 'the shape of LLaVA-1.5-7B in bfloat16'}. "
            f"Greedy answers of {TOKENS} tokens, each about a new photo; medians of {TURNS} turns. A VaLiD "
            f"request has {streams} streams. `vllm serve` answers a plain request for each, so it also "
            "encodes more photos."
        ],
    )
    return all(b / a <= limit if side == "at most" else b / a >= limit for _, a, b, side, limit in cases)


if __name__ == "__main__":
    if DEVICE != "cuda" and not REHEARSAL:
        raise SystemExit("This benchmark needs a GPU.")
    with tempfile.TemporaryDirectory() as name:
        within_limits = main(sys.argv[1:] or save_shape(Path(name)), Path(name))
    if not (within_limits or REHEARSAL):
        raise SystemExit("A ratio is past its limit.")
