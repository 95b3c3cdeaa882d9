"""`valid eval`: several methods on one benchmark, side by side."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from valid_ext.cli.data import asking_options, for_benchmarks
from valid_ext.cli.options import (
    COUNT,
    METHOD_HELP,
    Group,
    Listed,
    MethodChoice,
    ModelChoice,
    method_options,
    model_options,
    progress,
)
from valid_ext.cli.terminal import echo

if TYPE_CHECKING:
    from valid_ext.evaluation.benchmark import Suite


@click.group("eval", cls=Group)
def evaluate() -> None:
    """Compare decoding methods on a benchmark."""


@for_benchmarks(
    evaluate,
    click.option(
        "--out", type=click.Path(file_okay=False, path_type=Path), required=True, help="The run's folder."
    ),
    click.option(
        "--methods",
        metavar="A,B,...",
        default="plain,valid",
        help=METHOD_HELP,
    ),
    click.option(
        "--controls", is_flag=True, help="Add greedy, sampling, the mask alone and a tuned yes-bias."
    ),
    click.option(
        "--sample", is_flag=True, help="Sample at temperature 1 from the top 50, in place of greedy."
    ),
    click.option(
        "--seeds", type=Listed(click.INT), default="0", help="Methods that use chance run once for each."
    ),
    click.option(
        "--protocol", type=click.Choice(["paper"]), help="The paper's prompt, sampling, layers and rule."
    ),
    click.option(
        "--max-new-tokens",
        type=COUNT,
        help="[default: 8 for a yes or no, 256 for a caption; 2048 more to reason]",
    ),
    asking_options,
    model_options,
    method_options,
)
def run(
    suites: list["Suite"],
    out: Path,
    methods: str,
    controls: bool,
    sample: bool,
    seeds: tuple[int, ...],
    protocol: str | None,
    max_new_tokens: int | None,
    suffix: str | None,
    batch_size: int,
    model: ModelChoice,
    choice: MethodChoice,
) -> None:
    """A run that was stopped goes on from where it was. Under torchrun, the processes share the work."""
    from valid_ext.cli.tables import print_tables
    from valid_ext.evaluation.asking import PAPER_SUFFIX, Asker
    from valid_ext.evaluation.experiment import Arm, Experiment, control_arms
    from valid_ext.methods import MaskOnly

    paper, yes_no = protocol == "paper", suites[0].yes_no
    sample = sample or paper
    if paper and yes_no and suffix is None:
        suffix = PAPER_SUFFIX
    built = choice.build(methods, yes_no=yes_no, paper=paper)
    if controls or "plain" in built:  # it comes first
        built = {"plain": MaskOnly(0.0)} | built
    arms = {name: Arm(method, sample) for name, method in built.items()}
    pipeline = model.load()
    if controls:
        valid = (
            method for name, method in built.items() if name.partition("(")[0] == "valid" and "+" not in name
        )
        beta = next(valid, MaskOnly()).resolve(pipeline.architecture).rule()["beta"]
        arms |= control_arms(sample, yes_no, beta)
    asker = Asker(pipeline, yes_no, suffix, max_new_tokens, batch_size)
    experiment = Experiment(out, model.record(pipeline), asker, suites, arms, seeds)
    if experiment.answer(progress):
        for comparison in experiment.report():
            print_tables(comparison.tables(), comparison.notes)
        echo(f"Answers and results.json are in {out}")
