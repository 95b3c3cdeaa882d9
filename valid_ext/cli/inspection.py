"""`valid inspect`: the paper's analysis, as pictures."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from valid_ext.cli.data import asking_options, buckets_option, for_benchmarks
from valid_ext.cli.options import (
    COUNT,
    Group,
    MethodChoice,
    ModelChoice,
    method_option,
    method_options,
    model_options,
    photo_arguments,
    refuse_to_replace,
)
from valid_ext.cli.terminal import echo
from valid_ext.errors import InputError

if TYPE_CHECKING:
    from valid_ext.evaluation.benchmarks.suite import Suite

_PICTURES = ("png", "svg")
_out = click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    required=True,
    help="A folder for the pictures. No file in it is replaced.",
)


@click.group(cls=Group)
def inspect() -> None:
    """Draw what each vision layer predicts."""


def _save(paths: list[Path], numbers: dict[str, Any], *figures: Any) -> None:
    from valid_ext.evaluation.files import write_whole
    from valid_ext.evaluation.reports.drawing import rendered

    pictures = [rendered(figure, kind) for figure in figures for kind in _PICTURES]
    for path, content in zip(paths, [json.dumps(numbers, indent=2).encode(), *pictures], strict=True):
        write_whole(path, content)
        echo(path)


@for_benchmarks(inspect, _out, buckets_option, asking_options, model_options, names=("pope", "mme", "amber"))
def layers(
    suites: list["Suite"], out: Path, buckets: int, suffix: str | None, batch_size: int, model: ModelChoice
) -> None:
    """Entropy and accuracy by layer, and the encoding distortion rate by bucket."""
    paths = [out / f"layers.{kind}" for kind in ("json", *_PICTURES)]
    refuse_to_replace(*paths)

    from valid_ext.evaluation.analysis.charts import layers_chart
    from valid_ext.evaluation.analysis.layers import survey
    from valid_ext.evaluation.benchmarks.pope import pool
    from valid_ext.evaluation.runs.preflight import check_items
    from valid_ext.evaluation.runs.progress import progress
    from valid_ext.evaluation.runs.runner import BenchmarkRunner

    runner = BenchmarkRunner(model.load(), True, suffix, 1, batch_size)
    runner.first_token.require("valid inspect")
    check_items(runner, suites)
    found = survey(
        runner,
        runner.pipeline.architecture,
        buckets,
        progress(runner.batches(pool(suites).questions), "every layer"),
    )
    _save(paths, found, layers_chart(found, model.model))


@inspect.command()
@photo_arguments
@_out
@click.option("--max-new-tokens", type=click.IntRange(1, 512), default=40, help="The steps to draw.")
@click.option(
    "--step", type=COUNT, help="The step to draw in detail.  [default: where the contrast mattered most]"
)
@model_options
@method_option
@method_options
def photo(
    image: Path,
    prompt: str,
    out: Path,
    max_new_tokens: int,
    step: int | None,
    model: ModelChoice,
    method: str,
    choice: MethodChoice,
) -> None:
    """What each layer predicted about IMAGE and what the contrast changed, step by step."""
    from valid_ext.photos import open_photo

    picture = open_photo(image)
    chosen = choice.build_one(method)[1]
    paths = [
        out / "steps.json",
        *(out / f"{name}.{kind}" for name in ("steps", "step") for kind in _PICTURES),
    ]
    refuse_to_replace(*paths)
    pipeline = model.load()

    from valid_ext.evaluation.analysis.charts import step_chart, steps_chart
    from valid_ext.evaluation.analysis.steps import describe_steps
    from valid_ext.hf.trace import Step

    trace: list[Step] = []
    streams = pipeline.streams(chosen, [picture], [prompt])
    [answer] = pipeline.answers(streams, max_new_tokens=max_new_tokens, trace=trace)
    echo(answer)
    if step and step > len(trace):
        raise InputError(f"--step must be at most {len(trace)}, where this answer ends")
    found = describe_steps(trace, pipeline.processor.tokenizer.decode, prompt, answer)
    _save(
        paths, found, steps_chart(found, picture), step_chart(found, step or found["mattered_most"], picture)
    )
