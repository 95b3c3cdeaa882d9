"""`valid score`: the official metrics for answers that already exist."""

import functools
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from valid_ext.cli.data import BENCHMARKS, data_options
from valid_ext.cli.options import Group, together
from valid_ext.cli.report import output_options, show
from valid_ext.cli.terminal import echo
from valid_ext.errors import InputError

if TYPE_CHECKING:
    from valid_ext.evaluation import Comparison

_ANSWERS = click.Path(exists=True, path_type=Path)
_OPTIONS = together(
    click.option(
        "--answers",
        type=_ANSWERS,
        required=True,
        help="The answers, as JSON, JSON Lines, CSV or TSV. For MME, also a folder of <task>.txt files.",
    ),
    click.option(
        "--baseline", type=_ANSWERS, help="Other answers to compare with, such as plain decoding's."
    ),
    click.option("--answer-field", metavar="NAME", help="The field that holds the model's reply."),
    click.option("--id-offset", type=int, help="How far the answers' ids lie above the questions'."),
    click.option("--partial", is_flag=True, help="Score only what both the questions and the answers have."),
    click.option("--json", "as_json", is_flag=True, help="Print the scores as one JSON object."),
    output_options,
)
_OWN_OPTIONS = {
    "pope": [
        click.option("--category", help="Which part of a Hugging Face copy was answered, such as random.")
    ],
    "chair": [click.option("--mentions", is_flag=True, help="With --json, list each caption's mentions.")],
}


@click.group(cls=Group)
def score() -> None:
    """Score existing answers, without loading a model."""


def _run(
    benchmark: str,
    data: dict[str, Any],
    answers: Path,
    baseline: Path | None,
    answer_field: str | None,
    id_offset: int | None,
    partial: bool,
    as_json: bool,
    category: str | None = None,
    mentions: bool = False,
    **output: Any,
) -> None:
    from valid_ext import evaluation

    if mentions and not as_json:
        raise InputError("--mentions goes with --json")
    as_report = output["kind"] != "terminal" or output["out"] or output["metrics"]
    if as_json and as_report:
        raise InputError("--json prints the scores alone; with --out or --metrics, use --format json")
    suites = evaluation.load(benchmark, **data) if data.get("questions", True) else []
    if category and category not in (names := [suite.name for suite in suites]):
        raise InputError(f"--category must be one of: {', '.join(names)}")
    found = evaluation.score(
        [suite for suite in suites if category in (None, suite.name)],
        {str(path): path for path in (baseline, answers) if path},
        partial=partial,
        answer_field=answer_field,
        id_offset=id_offset,
        lenient=data.get("lenient", False),
    )
    if as_json:
        conventions = {name: data[name] for name in data.keys() & {"positive"}}
        objects = [_as_json(comparison, mentions) | conventions for comparison in found.comparisons]
        titles = (each.suite.name for each in found.comparisons if each.suite)
        echo(
            json.dumps(objects[0] if len(objects) == 1 else dict(zip(titles, objects, strict=True)), indent=2)
        )
        echo("".join(f"{note}\n" for each in found.comparisons for note in each.notes), err=True, nl=False)
    elif baseline or as_report:
        show(found, **output)
    else:
        for comparison in found.comparisons:
            _print_scores(comparison)


def _as_json(comparison: "Comparison", mentions: bool) -> dict[str, Any]:
    found = {"results": comparison.rows} if len(comparison.rows) > 1 else comparison.rows[0]["scores"]
    return found | ({"captions": comparison.mentions(comparison.rows[-1]["method"])} if mentions else {})


def _print_scores(comparison: "Comparison") -> None:
    from valid_ext.cli.tables import print_tables
    from valid_ext.evaluation.comparing.tables import score_tables

    scores = comparison.rows[0]["scores"]
    print_tables(score_tables(comparison.title, scores), comparison.notes)
    if misread := scores.get("misread"):
        echo(f"The official rule misread {misread:.0f} of the answers; --lenient reads them as meant.")


for _name, (_summary, _required, _optional) in BENCHMARKS.items():
    # MME's result files hold their own questions.
    _data = (
        data_options((), (*_required, *_optional)) if _name == "mme" else data_options(_required, _optional)
    )
    _command = together(_data, *_OWN_OPTIONS.get(_name, ()), _OPTIONS)(functools.partial(_run, _name))
    score.command(_name, help=_summary)(_command)
