"""`valid tune`: choose VaLiD's settings on a validation set."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from valid_ext.cli.data import asking_options, buckets_option, for_benchmarks
from valid_ext.cli.options import COUNT, Group, ModelChoice, model_options, refuse_to_replace
from valid_ext.cli.terminal import echo
from valid_ext.errors import InputError

if TYPE_CHECKING:
    from valid_ext.evaluation.benchmarks.suite import Suite


@click.group(cls=Group)
def tune() -> None:
    """Choose VaLiD's settings for a model."""


@for_benchmarks(
    tune,
    click.option(
        "--out", type=click.Path(dir_okay=False, path_type=Path), required=True, help="The file to save."
    ),
    buckets_option,
    click.option(
        "--max-new-tokens", type=COUNT, help="The longest caption.  [default: 256; 2048 more to reason]"
    ),
    asking_options,
    model_options,
)
def run(
    suites: list["Suite"],
    out: Path,
    buckets: int,
    max_new_tokens: int | None,
    suffix: str | None,
    batch_size: int,
    model: ModelChoice,
) -> None:
    """Several files are pooled. Every figure printed is for photos that the choice did not see."""
    from valid_ext.evaluation.benchmarks.custom import OpenQuestions
    from valid_ext.evaluation.benchmarks.pope import pool
    from valid_ext.evaluation.comparing.selection import FOLDS

    if any(isinstance(suite, OpenQuestions) for suite in suites):
        raise InputError("tuning on your own questions needs a yes or a no as the answer to each")
    suite = pool(suites) if suites[0].yes_no else suites[0]
    if len(suite.by_photo) < FOLDS:
        raise InputError(f"tuning needs at least {FOLDS} photos, not {len(suite.by_photo)}")
    refuse_to_replace(out)

    from valid_ext.cli.tables import print_comparison
    from valid_ext.evaluation.analysis import tuning
    from valid_ext.evaluation.files import write_json
    from valid_ext.evaluation.runs.preflight import check_items
    from valid_ext.evaluation.runs.runner import BenchmarkRunner

    pipeline = model.load()
    runner = BenchmarkRunner(
        pipeline, suite.yes_no, suffix, 1 if suite.yes_no else max_new_tokens, batch_size
    )
    if suite.yes_no:
        runner.first_token.require("tuning on yes/no questions")
    check_items(runner, suites)
    tuned = tuning.tune(runner, suite, buckets)
    write_json(out, tuned.record(model.record(pipeline), suites))
    print_comparison(tuned.comparison)
    harm = "false yeses" if suite.yes_no else "invented objects"
    echo(f"'tuned' is cross-validated by photo, among {tuned.tried} settings and plain decoding.")
    echo(f"The best on all photos that adds no {harm} is saved in {out}:\n  {tuned.method}")
    if not tuned.beats_greedy:
        echo(f"Nothing beats greedy decoding here: on held-out photos no gain is clear without more {harm}.")
