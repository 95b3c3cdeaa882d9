"""`valid inspect`: the paper's analysis, as pictures."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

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
    progress,
    refuse_to_replace,
)
from valid_ext.cli.terminal import echo
from valid_ext.errors import InputError

if TYPE_CHECKING:
    from valid_ext.evaluation.benchmark import Suite

_out = click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    required=True,
    help="A folder for the pictures. No file in it is replaced.",
)


@click.group(cls=Group)
def inspect() -> None:
    """Draw what each vision layer predicts."""


def _save(paths: list[Path], *contents: bytes | str) -> None:
    from valid_ext.evaluation.files import write_whole

    for path, content in zip(paths, contents, strict=True):
        write_whole(path, content)
        echo(path)


@for_benchmarks(inspect, _out, buckets_option, asking_options, model_options, names=("pope", "mme", "amber"))
def layers(
    suites: list["Suite"], out: Path, buckets: int, suffix: str | None, batch_size: int, model: ModelChoice
) -> None:
    """Entropy and accuracy by layer, and the encoding distortion rate by bucket."""
    paths = [out / "layers.json", out / "layers.png"]
    refuse_to_replace(*paths)

    from valid_ext.evaluation.asking import Asker
    from valid_ext.evaluation.charts import layers_chart
    from valid_ext.evaluation.layers import survey
    from valid_ext.evaluation.pope import pool
    from valid_ext.evaluation.preflight import check_items

    asker = Asker(model.load(), True, suffix, 1, batch_size)
    asker.require_first_token("valid inspect")
    check_items(asker, suites)
    found = survey(
        asker,
        asker.pipeline.architecture,
        buckets,
        progress(asker.batches(pool(suites).questions), "every layer"),
    )
    _save(paths, json.dumps(found, indent=2), layers_chart(found, model.model))


@inspect.command()
@photo_arguments
@_out
@click.option("--max-new-tokens", type=click.IntRange(1, 512), default=40, help="The steps to draw.")
@click.option(
    "--step", type=COUNT, help="The step to draw in detail.  [default: where the contrast did most]"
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
    paths = [out / "steps.png", out / "step.png"]
    refuse_to_replace(*paths)
    pipeline = model.load()

    from valid_ext.evaluation.charts import step_chart, steps_chart
    from valid_ext.hf.trace import Step

    trace: list[Step] = []
    echo(
        pipeline.answers(
            pipeline.streams(chosen, [picture], [prompt]), max_new_tokens=max_new_tokens, trace=trace
        )[0]
    )
    if step and step > len(trace):
        raise InputError(f"--step must be at most {len(trace)}, where this answer ends")
    step = step or 1 + max(
        range(len(trace)), key=lambda i: float(trace[i].before[0, 0] - trace[i].after[0, 0])
    )
    decode = pipeline.processor.tokenizer.decode
    _save(paths, steps_chart(trace, decode, prompt), step_chart(trace[step - 1], step, decode))
