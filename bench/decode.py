"""Whole decodes on SmolVLM beside plain `generate`: `python -m bench.decode`.

The questions are in POPE's format. Variants take turns on each input. Only `eval` times the preprocessing.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from bench.baselines import one_pass_per_layer
from bench.measure import peak_bytes, save, seconds
from valid_ext import VaLiD, generate
from valid_ext.evaluation.benchmarks import pope
from valid_ext.evaluation.benchmarks.suite import Question, Suite
from valid_ext.evaluation.runs.runner import SUFFIX, BenchmarkRunner
from valid_ext.hf.pipeline import Pipeline
from valid_ext.hf.streams import POLICIES

SIX = VaLiD(range(6, 12), paper=True)
ALIGNED = VaLiD((4, 6, 8), alpha=1.5, beta=0.1, space="logit", align=True)
PROMPT = "Describe this image in detail."
Variants = dict[str, Callable[[dict[str, Any]], Any]]


@functools.lru_cache(maxsize=1)
def smolvlm(size: str, dtype: str | None = None) -> Pipeline:
    return Pipeline.load(f"HuggingFaceTB/SmolVLM-{size}-Instruct", dtype=dtype, image_splitting=False)


def variants(pipeline: Pipeline, **settings: Any) -> Variants:
    def ours(method: VaLiD, policy: str) -> Callable[[dict[str, Any]], Any]:
        return lambda inputs: generate(pipeline.model, method, policy=policy, **inputs, **settings)

    return {
        "plain": lambda inputs: pipeline.model.generate(**inputs, **settings),
        **{policy: ours(SIX, policy) for policy in POLICIES},
        "3 aligned": ours(ALIGNED, POLICIES[0]),
    }


def race(label: str, runs: Variants, batches: Iterable[dict[str, Any]]) -> list[str]:
    totals: Counter[str] = Counter()
    for count, inputs in enumerate(batches, 1):
        for name, run in runs.items():
            if count == 1 and name in ("plain", POLICIES[0]):  # warms the kernels that all of them use
                run(inputs)
            totals.update({name: seconds(functools.partial(run, inputs))})
    ratios = (f"{totals[name] / totals['plain']:.2f}" if name in totals else "" for name in COLUMNS)
    return [label, str(count), f"{totals['plain'] / count:.2f}", *ratios]


COLUMNS = [*POLICIES, "3 aligned", "one pass per layer"]


def photos(suite: Suite, count: int) -> list[Any]:
    return [suite.questions[first].open() for first, *_ in suite.by_photo[:count]]


def speed(suite: Suite) -> None:
    rows = []
    for dtype, count in (("bfloat16", 6), ("float32", 2)):
        pipeline = smolvlm("256M", dtype)
        runs = variants(pipeline, min_new_tokens=48, max_new_tokens=48)
        published = {
            COLUMNS[-1]: functools.partial(one_pass_per_layer, pipeline.model, method=SIX, new_tokens=48)
        }
        singles = (pipeline.inputs([photo], [PROMPT]) for photo in photos(suite, count))
        rows.append(race(f"256M, {dtype}, 48-token captions", runs | published, singles))
        if dtype == "bfloat16":
            rows.append(race("the same at batch 8", runs, [pipeline.inputs(photos(suite, 8), [PROMPT] * 8)]))
    pipeline = smolvlm("500M", "bfloat16")
    runs = variants(pipeline, max_new_tokens=8)
    asked = (pipeline.inputs([q.open()], [f"{q.text} {SUFFIX}"]) for q in suite.questions[::15])
    rows.append(race("500M, bfloat16, yes/no", runs, asked))
    note = (
        "The last five columns are multiples of plain `generate`'s time. "
        'All but "3 aligned" have 6 references.'
    )
    save("decode", ["work", "inputs", "plain, s", *COLUMNS], rows, [note])


def memory(suite: Suite) -> None:
    pipeline, rows = smolvlm("256M", "bfloat16"), []
    text, weights = pipeline.model.config.text_config, pipeline.model.get_memory_footprint()
    for batch, tokens in ((1, 48), (1, 480), (8, 48)):
        inputs = pipeline.inputs(photos(suite, batch), [PROMPT] * batch)
        runs = variants(pipeline, min_new_tokens=tokens, max_new_tokens=tokens)
        if tokens == 48:
            runs[POLICIES[0]](inputs)  # maps the weights and builds the kernels
        plain, ours = (
            weights + peak_bytes(functools.partial(runs[name], inputs)) for name in ("plain", POLICIES[0])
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


def one_by_one(pipeline: Pipeline, decode: Callable[..., Any], questions: Iterable[Question]) -> list[str]:
    texts = []
    for question in questions:
        inputs = pipeline.inputs([question.open()], [f"{question.text} {SUFFIX}"])
        tokens = decode(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
        texts.append(pipeline.processor.decode(tokens, skip_special_tokens=True).strip())
    return texts


def evaluation(suite: Suite) -> None:
    runner = BenchmarkRunner(pipeline := smolvlm("256M", "bfloat16"), yes_no=True)
    plain = ours = 0.0
    for batch in runner.batches(suite.questions):
        plain += seconds(functools.partial(one_by_one, pipeline, pipeline.model.generate, batch))
        ours += seconds(functools.partial(runner.answers, ALIGNED, batch))
    rows = [
        [name, f"{time / len(suite.questions):.3f}", f"{plain / time:.1f}"]
        for name, time in (
            ("plain `generate`, question by question", plain),
            ("`valid eval`, 3 aligned layers", ours),
        )
    ]

    runner, some = (
        BenchmarkRunner(pipeline := smolvlm("256M", "float32"), yes_no=True),
        suite.first_photos(12).questions,
    )
    shared = [text for batch in runner.batches(some) for text in runner.answers(ALIGNED, batch).texts]
    same = sum(
        map(
            str.__eq__,
            shared,
            one_by_one(pipeline, functools.partial(generate, pipeline.model, ALIGNED), some),
        )
    )
    notes = [
        f"SmolVLM-256M in bfloat16, {len(suite.questions)} questions about {len(suite.by_photo)} photos.",
        f"In float32, {same} of the first {len(some)} answers are those of `valid_ext.generate`.",
    ]
    save("eval", ["how", "s per question", "speed against plain"], rows, notes)


@click.command(help=__doc__)
@click.argument("part", type=click.Choice(["speed", "memory", "eval"]))
@click.option("--images", type=click.Path(exists=True, path_type=Path), required=True)
@click.option("--questions", type=click.Path(exists=True, path_type=Path), required=True)
@click.option("--limit", type=int, help="Use only the first so many photos.")
def main(part: str, images: Path, questions: Path, limit: int | None) -> None:
    [suite] = pope.load(questions, images)
    {"speed": speed, "memory": memory, "eval": evaluation}[part](
        suite.first_photos(limit) if limit else suite
    )


if __name__ == "__main__":
    main()
