"""`valid report`: run folders as tables, for a terminal or a paper, and as a web page."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from valid_ext.cli.data import data_options
from valid_ext.cli.options import FOLDER, Command, Listed, together
from valid_ext.cli.terminal import echo

if TYPE_CHECKING:
    from valid_ext.evaluation import Report

output_options = together(
    click.option(
        "--format",
        "kind",
        type=click.Choice(["terminal", "markdown", "csv", "latex", "json"]),
        default="terminal",
        help="What to print.",
    ),
    click.option(
        "--out",
        type=click.Path(dir_okay=False, path_type=Path),
        multiple=True,
        help="Also write a new .html, .md, .csv, .tex or .json file. Repeatable.",
    ),
    click.option("--metrics", type=Listed(click.STRING), help="The columns to show, such as accuracy,f1."),
)


def show(found: "Report", kind: str, out: tuple[Path, ...], metrics: tuple[str, ...] | None) -> None:
    from valid_ext.cli.tables import print_comparison

    found = found.only(metrics or ())
    found.save(*out)
    if kind != "terminal":
        echo(getattr(found, kind)(), nl=False)
    for comparison in found.comparisons:
        if kind == "terminal":
            print_comparison(comparison)
        elif kind == "csv":  # which has no place for them
            echo("".join(f"{note}\n" for note in comparison.notes), err=True, nl=False)
    for path in out:
        echo(f"Wrote {path}", err=True)


@click.command(cls=Command)
@click.argument("runs", metavar="RUN...", type=FOLDER, nargs=-1, required=True)
@output_options
@click.option(
    "--baseline", metavar="METHOD", help="Set every method against this.  [default: its run's plain]"
)
@data_options(optional=("images", "questions", "annotations", "instances", "synonyms", "captions"))
def report(runs: tuple[Path, ...], baseline: str | None, data: dict[str, Any], **output: Any) -> None:
    """Make tables or a web page from run folders.

    It compares the methods within and across the folders, and loads no model.

    The options from --images on are for a folder of format 1, which does not hold its questions.
    Any folder takes --images, if its photos have moved.
    """
    from valid_ext import evaluation

    show(evaluation.report(*runs, baseline=baseline, **data), **output)
