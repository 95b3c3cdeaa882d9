"""Whole decodes on SmolVLM beside plain `generate`: `python -m bench.decode`.

The questions are in POPE's format. Variants take turns on each input. Only `eval` times the preprocessing.
"""

import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import torch
from transformers import AutoModelForImageTextToText, InstructBlipConfig

from bench.baselines import one_pass_per_layer
from bench.measure import peak_bytes, save, seconds
from valid_ext import VaLiD, generate, parse_method
from valid_ext.evaluation.benchmarks import pope
from valid_ext.evaluation.benchmarks.suite import Question, Replies, Suite
from valid_ext.evaluation.runs.experiment import arms_for
from valid_ext.evaluation.runs.runner import SUFFIX, BenchmarkRunner
from valid_ext.hf.pipeline import Pipeline

DEFAULT = VaLiD()  # on SmolVLM, six references
ALIGNED = VaLiD((4, 6, 8), alpha=1.5, beta=0.1, space="logit", align=True)
PROMPT = "Describe this image in detail."
Variants = dict[str, Callable[[dict[str, Any]], Any]]
COLUMNS = ["no references", "default", "joint", "lazy", "3 aligned", "one pass per layer"]
RATIOS = "The columns after the third are multiples of plain `generate`'s time."


@functools.lru_cache(maxsize=1)
def smolvlm(size: str, dtype: str | None = None, splitting: bool = False) -> Pipeline:
    return Pipeline.load(f"HuggingFaceTB/SmolVLM-{size}-Instruct", dtype=dtype, image_splitting=splitting)


def variants(model: Any, columns: int, tokens: int, **settings: Any) -> Variants:
    """Plain `generate`, and the first so many columns."""
    settings = {"min_new_tokens": tokens, "max_new_tokens": tokens} | settings

    def ours(method: Any, **policy: Any) -> Callable[[dict[str, Any]], Any]:
        return lambda inputs, **more: generate(model, method, **policy, **inputs, **settings | more)

    def published(inputs: dict[str, Any]) -> Any:
        return one_pass_per_layer(model, inputs, method=VaLiD(range(6, 12)), new_tokens=tokens)

    runs = [
        ours("plain"),
        ours(DEFAULT),
        *(ours(DEFAULT, policy=p) for p in COLUMNS[2:4]),
        ours(ALIGNED),
        published,
    ]
    plain = {"plain": lambda inputs, **more: model.generate(**inputs, **settings | more)}
    return plain | dict(zip(COLUMNS[:columns], runs, strict=False))


def race(
    label: str, runs: Variants, batches: Iterable[dict[str, Any]], columns: int = len(COLUMNS)
) -> list[str]:
    totals: Counter[str] = Counter()
    for count, inputs in enumerate(batches, 1):
        for name in ("plain", "default") if count == 1 else ():  # builds the kernels
            runs[name](inputs, min_new_tokens=3, max_new_tokens=3)
        for name, run in runs.items():
            totals.update({name: seconds(functools.partial(run, inputs))})
    ratios = (f"{totals[name] / totals['plain']:.2f}" if name in totals else "" for name in COLUMNS[:columns])
    row = [label, str(count), f"{totals['plain'] / count:.2f}", *ratios]
    print(*row, sep=" | ", file=sys.stderr)
    return row


def photos(suite: Suite, count: int) -> list[Any]:
    return [suite.questions[first].open() for first, *_ in suite.by_photo[:count]]


def captions(pipeline: Pipeline, suite: Suite, count: int, size: int = 1) -> Iterable[dict[str, Any]]:
    """So many batches of that size."""
    every = photos(suite, count * size)
    return (pipeline.inputs(every[i : i + size], [PROMPT] * size) for i in range(0, len(every), size))


def speed(suite: Suite) -> None:
    rows = []
    for dtype, columns in (("bfloat16", 6), ("float32", 2)):
        pipeline = smolvlm("256M", dtype)
        runs, fewer = (variants(pipeline.model, count, 48) for count in (columns, 2))
        rows.append(race(f"256M, {dtype}, a caption", runs, captions(pipeline, suite, 4)))
        rows.append(race("the same at batch 8", fewer, captions(pipeline, suite, 1, 8)))
        pipeline = smolvlm("256M", dtype, splitting=True)
        runs = variants(pipeline.model, 2, 48)
        rows.append(race("a caption with image splitting", runs, captions(pipeline, suite, 1)))
    pipeline = smolvlm("500M", "bfloat16")
    runs = variants(pipeline.model, 4, 8, min_new_tokens=None)
    asked = (pipeline.inputs([q.open()], [f"{q.text} {SUFFIX}"]) for q in suite.questions[::30])
    rows.append(race("500M, bfloat16, yes/no", runs, asked))
    note = f'{RATIOS} A caption has 48 tokens. "3 aligned" has 3 references, and the default has 6.'
    save("decode", ["work", "inputs", "plain, s", *COLUMNS], rows, [note])


def t5() -> tuple[Any, dict[str, Any]]:
    """An InstructBLIP with random weights, at the shapes of Flan-T5-base and ViT-B/16, and its inputs."""
    sizes = {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
    }
    text = {"model_type": "t5", "d_model": 768, "d_ff": 2048, "num_layers": 12, "num_heads": 12}
    config = InstructBlipConfig(
        vision_config=sizes | {"patch_size": 16, "initializer_range": 0.02},
        qformer_config=sizes | {"num_hidden_layers": 4},
        text_config=text | {"feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0},
        image_token_index=32100,
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).eval()
    model.language_model.lm_head.weight.data *= 0.1  # so that steps are contested, as most of a caption's are
    question, pixels = torch.arange(100, 110)[None], torch.randn(1, 3, 224, 224).bfloat16()
    ids = torch.cat([torch.full((1, config.num_query_tokens), config.image_token_index), question], 1)
    return model, {"input_ids": ids, "qformer_input_ids": question, "pixel_values": pixels}


def others(suite: Suite) -> None:
    pipeline, some = smolvlm("256M", "bfloat16"), photos(suite, 12)[8:]
    one, model = pipeline.inputs(some[:1], [PROMPT]), pipeline.model
    long = " ".join(question.text for question in suite.questions[:120])
    cases = {
        "500 tokens": (variants(model, 2, 500), one),
        "1,000 tokens of text before the photo": (
            variants(model, 2, 48),
            replace(pipeline, system=long).inputs(some[:1], [PROMPT]),
        ),
        "1,000 tokens of text after it": (
            variants(model, 2, 48),
            pipeline.inputs(some[:1], [f"{long} {PROMPT}"]),
        ),
        "four photos": (variants(model, 2, 48), pipeline.inputs([some], [PROMPT])),
        "four beams": (variants(model, 2, 48, num_beams=4), one),
        "sampling with top-p": (variants(model, 2, 48, do_sample=True, top_p=0.9), one),
    }
    model, inputs = t5()
    cases["a T5 with random weights"] = (variants(model, 2, 48), inputs)
    rows = [race(label, runs, [inputs], 2) for label, (runs, inputs) in cases.items()]
    note = f"{RATIOS} All use bfloat16, and all but the last SmolVLM-256M. Most answers have 48 tokens."
    save("decode-others", ["work", "inputs", "plain, s", *COLUMNS[:2]], rows, [note])


def memory(suite: Suite) -> None:
    pipeline, rows = smolvlm("256M", "bfloat16"), []
    text, weights = pipeline.model.config.text_config, pipeline.model.get_memory_footprint()
    for batch, tokens in ((1, 48), (1, 480), (8, 48)):
        inputs = pipeline.inputs(photos(suite, batch), [PROMPT] * batch)
        runs = variants(pipeline.model, 2, tokens)
        if tokens == 48:
            runs["default"](inputs)  # maps the weights and builds the kernels
        plain, ours = (
            weights + peak_bytes(functools.partial(runs[name], inputs)) for name in ("plain", "default")
        )
        per_token = (
            2
            * text.num_hidden_layers
            * text.num_key_value_heads
            * text.head_dim
            * pipeline.model.dtype.itemsize
        )
        caches = 6 * batch * (inputs["input_ids"].shape[1] + tokens) * per_token
        rows.append(
            [
                batch,
                tokens,
                *(f"{size / 1e6:.0f}" for size in (plain, caches, ours)),
                f"{ours / (plain + caches):.2f}",
            ]
        )
    header = [
        "batch",
        "new tokens",
        "plain, MB",
        "6 references' caches, MB",
        "VaLiD, MB",
        "VaLiD / (plain + caches)",
    ]
    save(
        "memory",
        header,
        rows,
        ["SmolVLM-256M in bfloat16: the weights, plus the most that a call adds."],
    )


def one_by_one(pipeline: Pipeline, questions: Iterable[Question]) -> list[str]:
    texts = []
    for question in questions:
        inputs = pipeline.inputs([question.open()], [f"{question.text} {SUFFIX}"])
        tokens = pipeline.model.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
        texts.append(pipeline.processor.decode(tokens, skip_special_tokens=True).strip())
    return texts


def evaluation(suite: Suite) -> None:
    runner = BenchmarkRunner(pipeline := smolvlm("256M", "bfloat16"), yes_no=True)
    six = {name: parse_method(name) for name in ("plain", "valid", "vcd", "m3id", "icd", "dola")}
    arms = arms_for(six, runner, sample=False, controls=True).values()
    answers: dict[bool, list[Replies]] = {False: [], True: []}

    def every_arm(batch: list[Question], shared: bool) -> None:
        start = runner.shared_start([arm.method for arm in arms], batch) if shared else None
        answers[shared] += (runner.answers(arm.method, batch, 0, arm.sample, start) for arm in arms)

    runs: dict[str, Callable[[list[Question]], Any]] = {
        "plain `generate`, question by question": functools.partial(one_by_one, pipeline),
        "`valid eval`, the default method": functools.partial(runner.answers, DEFAULT),
        "six methods and three controls, each alone": functools.partial(every_arm, shared=False),
        "the same in one `valid eval`": functools.partial(every_arm, shared=True),
    }
    totals: Counter[str] = Counter()
    for batch in runner.batches(suite.questions):
        totals.update({name: seconds(functools.partial(run, batch)) for name, run in runs.items()})
    assert answers[True] == answers[False], "sharing changed an answer or its margin"
    plain = next(iter(totals.values()))
    rows = [
        [name, f"{time / len(suite.questions):.3f}", f"{time / plain:.2f}"] for name, time in totals.items()
    ]
    note = (
        f"SmolVLM-256M in bfloat16, {len(suite.questions)} questions about {len(suite.by_photo)} photos. "
        f"The six are {', '.join(six)}. Their answers are the same alone and together."
    )
    save("eval", ["how", "s per question", "multiple of the first row"], rows, [note])


@click.command(help=__doc__)
@click.argument("part", type=click.Choice(["speed", "others", "memory", "eval"]))
@click.option("--images", type=click.Path(exists=True, path_type=Path), required=True)
@click.option("--questions", type=click.Path(exists=True, path_type=Path), required=True)
@click.option("--limit", type=int, help="Use only the first so many photos.")
def main(part: str, images: Path, questions: Path, limit: int | None) -> None:
    [suite] = pope.load(questions, images)
    {"speed": speed, "others": others, "memory": memory, "eval": evaluation}[part](
        suite.first_photos(limit) if limit else suite
    )


if __name__ == "__main__":
    main()
