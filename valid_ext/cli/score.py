"""`valid score`: the official metrics for answers that already exist."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from valid_ext.cli.data import amber_options, chair_options, lenient_option
from valid_ext.cli.options import FILE, FOLDER, Group, together
from valid_ext.cli.terminal import echo
from valid_ext.errors import InputError
from valid_ext.evaluation.reasoning import unfinished_notes

if TYPE_CHECKING:
    from valid_ext.evaluation.benchmark import Suite

_answers = together(
    click.option("--answers", type=FILE, required=True, help="The answers, as JSON or JSON Lines."),
    click.option("--answer-field", "field", metavar="NAME", help="The field that holds the model's reply."),
)
_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object in place of the table.")
_partial = click.option("--partial", is_flag=True, help="Score only the questions that have an answer.")


@click.group(cls=Group)
def score() -> None:
    """Score existing answers, without loading a model."""


@score.command("pope")
@click.option("--questions", required=True, metavar="FILE", help="A POPE file, or a Hugging Face copy.")
@_answers
@click.option("--category", help="Which part of a Hugging Face copy was answered, such as random.")
@_partial
@lenient_option
@_json
def score_pope(
    questions: str,
    answers: Path,
    field: str | None,
    category: str | None,
    partial: bool,
    lenient: bool,
    as_json: bool,
) -> None:
    """Accuracy, precision, recall and F1, with yes as the positive class."""
    from valid_ext.evaluation import pope
    from valid_ext.evaluation.answers import read_answers

    suites = pope.load(questions, lenient=lenient)
    chosen = [suite for suite in suites if category in (None, suite.name)]
    if len(chosen) != 1:
        raise InputError(f"--category must be one of: {', '.join(suite.name for suite in suites)}")
    _report(*read_answers(answers, chosen[0], partial, field), as_json)


@score.command("mme")
@click.option(
    "--answers",
    type=FOLDER,
    required=True,
    help="A folder of <task>.txt result files, such as one method's folder in a run.",
)
@lenient_option
@_json
def score_mme(answers: Path, lenient: bool, as_json: bool) -> None:
    """Each task's score out of 200, and their sums for perception and cognition."""
    from valid_ext.evaluation import mme

    _report(*mme.read_results(answers, lenient=lenient), as_json)


@score.command("amber")
@amber_options
@_answers
@_partial
@lenient_option
@_json
def score_amber(
    questions: Path,
    annotations: Path | None,
    answers: Path,
    field: str | None,
    positive: str,
    partial: bool,
    lenient: bool,
    as_json: bool,
) -> None:
    """AMBER's yes/no part, in all and by type."""
    from valid_ext.evaluation import amber
    from valid_ext.evaluation.answers import read_answers

    [suite] = amber.load(questions, annotations, positive=positive, lenient=lenient)
    _report(*read_answers(answers, suite, partial, field), as_json, positive=positive)


@score.command("chair")
@chair_options
@_answers
@_json
def score_chair(
    instances: Path, synonyms: Path, captions: Path | None, answers: Path, field: str | None, as_json: bool
) -> None:
    """CHAIRs, CHAIRi, recall and length, over the photos that have a caption."""
    from valid_ext.evaluation import chair
    from valid_ext.evaluation.answers import read_answers

    [suite] = chair.load(instances, synonyms, captions)
    _report(*read_answers(answers, suite, partial=True, field=field), as_json)


def _report(suite: "Suite", answers: list[str], as_json: bool, **conventions: str) -> None:
    scores = suite.score(answers)
    for note in unfinished_notes(answers):
        echo(note, err=True)
    if as_json:
        echo(json.dumps({**scores, **conventions}, indent=2))
        return
    from valid_ext.cli.tables import print_scores

    print_scores(suite, scores)
    if misread := scores.get("misread"):
        echo(f"The official rule misread {misread:.0f} of the answers; --lenient reads them as meant.")
