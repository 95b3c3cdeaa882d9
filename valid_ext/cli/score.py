"""`valid score`: the official metrics for answers that already exist."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from valid_ext.cli.data import amber_options, chair_options, lenient_option
from valid_ext.cli.options import FILE, FOLDER, Decorator, Group, together
from valid_ext.cli.terminal import echo
from valid_ext.errors import InputError

if TYPE_CHECKING:
    from valid_ext.evaluation.benchmark import Replies, Suite


def _answers(kind: Any, what: str) -> Decorator:
    return together(
        click.option("--answers", type=kind, required=True, help=what),
        click.option(
            "--baseline", type=kind, help="Other answers to compare with, such as plain decoding's."
        ),
        click.option("--json", "as_json", is_flag=True, help="Print one JSON object in place of the table."),
    )


_file = together(
    _answers(FILE, "The answers, as JSON or JSON Lines."),
    click.option("--answer-field", "field", metavar="NAME", help="The field that holds the model's reply."),
)
_partial = click.option("--partial", is_flag=True, help="Score only the questions that have an answer.")


@click.group(cls=Group)
def score() -> None:
    """Score existing answers, without loading a model."""


@score.command("pope")
@click.option("--questions", required=True, metavar="FILE", help="A POPE file, or a Hugging Face copy.")
@_file
@click.option("--category", help="Which part of a Hugging Face copy was answered, such as random.")
@_partial
@lenient_option
def score_pope(
    questions: str, field: str | None, category: str | None, partial: bool, lenient: bool, **shown: Any
) -> None:
    """Accuracy, precision, recall and F1, with yes as the positive class."""
    from valid_ext.evaluation import pope
    from valid_ext.evaluation.answers import read_answers

    suites = pope.load(questions, lenient=lenient)
    chosen = [suite for suite in suites if category in (None, suite.name)]
    if len(chosen) != 1:
        raise InputError(f"--category must be one of: {', '.join(suite.name for suite in suites)}")
    _report(lambda path: read_answers(path, chosen[0], partial, field), **shown)


@score.command("mme")
@_answers(FOLDER, "A folder of <task>.txt result files, such as one method's folder in a run.")
@lenient_option
def score_mme(lenient: bool, **shown: Any) -> None:
    """Each task's score out of 200, and their sums for perception and cognition."""
    from valid_ext.evaluation import mme

    _report(lambda path: mme.read_results(path, lenient=lenient), **shown)


@score.command("amber")
@amber_options
@_file
@_partial
@lenient_option
def score_amber(
    questions: Path,
    annotations: Path | None,
    field: str | None,
    positive: str,
    partial: bool,
    lenient: bool,
    **shown: Any,
) -> None:
    """AMBER's yes/no part, in all and by type."""
    from valid_ext.evaluation import amber
    from valid_ext.evaluation.answers import read_answers

    [suite] = amber.load(questions, annotations, positive=positive, lenient=lenient)
    _report(lambda path: read_answers(path, suite, partial, field), **shown, positive=positive)


@score.command("chair")
@chair_options
@_file
def score_chair(
    instances: Path, synonyms: Path, captions: Path | None, field: str | None, **shown: Any
) -> None:
    """CHAIRs, CHAIRi, recall and length, over the photos that have a caption."""
    from valid_ext.evaluation import chair
    from valid_ext.evaluation.answers import read_answers

    [suite] = chair.load(instances, synonyms, captions)
    _report(lambda path: read_answers(path, suite, partial=True, field=field), **shown)


def _report(
    read: Callable[[Path], tuple["Suite", "Replies"]],
    answers: Path,
    baseline: Path | None,
    as_json: bool,
    **conventions: str,
) -> None:
    from valid_ext.cli.tables import print_tables
    from valid_ext.evaluation.comparison import Comparison
    from valid_ext.evaluation.tables import score_tables

    if baseline:
        compared = Comparison.of_files({str(path): read(path) for path in (baseline, answers)})
        found: dict[str, Any] = {"results": compared.rows}
        tables, notes = compared.tables(), compared.notes
    else:
        suite, replies = read(answers)
        found = suite.score(*replies)
        tables, notes = score_tables(suite.name, found), [*suite.notes, *suite.warnings(replies.texts)]
        if misread := found.get("misread"):
            notes.append(
                f"The official rule misread {misread:.0f} of the answers; --lenient reads them as meant."
            )
    if as_json:
        echo(json.dumps(found | conventions, indent=2))
        echo("".join(f"{note}\n" for note in notes), err=True, nl=False)
    else:
        print_tables(tables, notes)
