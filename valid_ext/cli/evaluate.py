"""`valid eval`: several methods on one benchmark, side by side. `valid caption`: a folder of photos."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from valid_ext.cli.data import asking_options, for_benchmarks, limit_option, load_with_photos
from valid_ext.cli.options import (
    COUNT,
    FOLDER,
    METHOD_HELP,
    Command,
    Decorator,
    Group,
    Listed,
    MethodChoice,
    ModelChoice,
    method_options,
    model_options,
    together,
)
from valid_ext.cli.terminal import echo
from valid_ext.errors import InputError

if TYPE_CHECKING:
    from valid_ext.evaluation.benchmarks.suite import Suite


@click.group("eval", cls=Group)
def evaluate() -> None:
    """Compare decoding methods on a benchmark."""


def _run_options(methods: str) -> Decorator:
    return together(
        click.option(
            "--out", type=click.Path(file_okay=False, path_type=Path), required=True, help="The run's folder."
        ),
        click.option("--methods", metavar="A,B,...", default=methods, help=METHOD_HELP),
        click.option(
            "--sample", is_flag=True, help="Sample at temperature 1 from the top 50, in place of greedy."
        ),
        click.option(
            "--seeds", type=Listed(click.INT), default="0", help="Methods that use chance run once for each."
        ),
        click.option(
            "--max-new-tokens",
            type=COUNT,
            help="The longest answer.  [default: 8 for a yes or no, else 256; 2048 more to reason]",
        ),
        asking_options,
        model_options,
        method_options,
    )


@for_benchmarks(
    evaluate,
    _run_options("plain,valid"),
    click.option("--controls", is_flag=True, help="Add rows that show whether a gain needs the contrast."),
    click.option(
        "--protocol", type=click.Choice(["paper"]), help="The paper's prompt, sampling, layers and rule."
    ),
    click.option(
        "--squash/--no-squash", default=True, help="With --protocol: LLaVA's photos go to 224 x 224."
    ),
    click.option("--keep-instruction", is_flag=True, help="With --protocol: keep MME's own instruction."),
)
def run(suites: list["Suite"], out: Path, **options: Any) -> None:
    """A run that was stopped goes on from where it was. Under torchrun, the processes share the work."""
    if _answer(suites, out, **options):
        echo(f"Answers and results.json are in {out}")


@click.command(cls=Command)
@click.argument("folder", type=FOLDER)
@click.option("--prompt", default="Describe this image.", help="What to ask about each photo.")
@limit_option
@_run_options("valid")
def caption(folder: Path, prompt: str, limit: int | None, out: Path, **options: Any) -> None:
    """Caption every photo in FOLDER, to JSON Lines.

    A run that was stopped goes on from where it was. Under torchrun, the processes share the work.
    """
    if _answer(load_with_photos("folder", limit, images=folder, prompt=prompt), out, **options):
        for path in sorted(out.rglob("captions.jsonl")):
            echo(f"Captions are in {path}")


def _answer(
    suites: list["Suite"],
    out: Path,
    methods: str,
    model: ModelChoice,
    choice: MethodChoice,
    controls: bool = False,
    protocol: str | None = None,
    squash: bool = True,
    keep_instruction: bool = False,
    **asking: Any,
) -> bool:
    """True in the process that has printed the tables."""
    from valid_ext.evaluation.runs.folder import require_room

    require_room(out)  # before the wait for torch and the model

    from valid_ext.cli.tables import print_comparison
    from valid_ext.evaluation.runs.options import RunOptions

    paper = protocol == "paper"
    if not paper and (keep_instruction or not squash):
        raise InputError("--no-squash and --keep-instruction go with --protocol paper")
    built, pipeline = choice.build(methods, yes_no=suites[0].yes_no, paper=paper), model.load()
    options = RunOptions(
        paper=paper, squash=squash, keep_instruction=keep_instruction, controls=controls, **asking
    )
    experiment = options.experiment(out, model.record(pipeline), pipeline, suites, built)
    if reports := experiment.answer():
        for comparison in experiment.report():
            print_comparison(comparison)
    return reports
