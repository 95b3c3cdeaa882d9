"""The comparison of every method in a run folder, whichever command added it."""

from collections.abc import Collection, Mapping
from typing import Any

from valid_ext.evaluation.benchmarks.suite import Answer, Suite
from valid_ext.evaluation.comparing.comparison import Comparison, baseline_among
from valid_ext.evaluation.comparing.published import add_published
from valid_ext.evaluation.comparing.selection import select_bias
from valid_ext.evaluation.runs.folder import MARGINS, Run


def report(
    run: Run, named: Collection[str], asked: Collection[str], conditions: Mapping[str, Any]
) -> list[Comparison]:
    """A table for each suite, which also goes into results.json.

    This command `named` some methods, and `asked` some of those their questions under these `conditions`.
    """
    with run.lock:  # so that the last command to write has seen the others' methods
        saved, methods = run.saved(), run.methods()
        earlier = {
            row["method"]: row.get("conditions") or {name: saved.get(name) for name in conditions}
            for rows in saved.get("results", {}).values()
            for row in rows
        }
        kept = {name: value for name, value in earlier.items() if name not in asked}
        shown = {name: methods[name] for name in run.shown([*earlier, *named])}
        tables = [_table(run, suite, shown, named) for suite in run.suites]
        for row in (row for table in tables for row in table.rows):
            row["conditions"] = kept.get(row["method"], conditions)
        run.save(
            {
                **conditions,
                "notes": {suite.name: table.notes for suite, table in zip(run.suites, tables, strict=True)},
                "results": {suite.name: table.rows for suite, table in zip(run.suites, tables, strict=True)},
            }
        )
    return tables


def _table(run: Run, suite: Suite, methods: Mapping[str, Any], named: Collection[str]) -> Comparison:
    answers, notes = {}, []
    for name, method in methods.items():
        cells = run.cells(MARGINS if method["yes_bias"] else name, suite).values()
        if name not in named and (lacking := sum(len(cell.pending()) for cell in cells)):
            notes.append(f"{name} lacks {lacking} answers and is left out; repeat its command to add them.")
            continue
        answers[name] = [cell.finish() for cell in cells]
        if method["yes_bias"]:
            answers[name] = [_biased(run, name, suite, answers[name][0])]
    answers, more = handed_in(suite, answers, methods)
    table = Comparison.of_run(suite, answers, baseline_among(answers), [*notes, *more])
    for row in table.rows:
        add_published(row, row["method"], suite, run.identity["settings"])
    return table


def handed_in(
    suite: Suite, answers: dict[str, list[list[Answer]]], methods: Mapping[str, Any], reduce: bool = True
) -> tuple[dict[str, list[list[Answer]]], list[str]]:
    """Each method's answers as the benchmark takes them, and notes on how they came about."""
    taken = {
        name: [[a._replace(text=suite.hand_in(a.text)) if reduce else a for a in seed] for seed in seeds]
        for name, seeds in answers.items()
    }
    notes = ["Each reply is reduced to Yes or No, as the benchmark asks."] if taken != answers else []
    if 0 < len(sampled := [name for name in answers if methods[name]["sample"]]) < len(answers):
        notes.append(f"Sampled, where the others are greedy: {', '.join(sampled)}.")
    return taken, notes


def _biased(run: Run, name: str, suite: Suite, margins: list[Answer]) -> list[Answer]:
    """Worked out anew each time, since the bias depends on all the questions and their labels."""
    _, replies = select_bias(suite, [float(margin.text) for margin in margins])
    pairs = zip(margins, replies.texts, strict=True)
    answers = [margin._replace(text=text, margin=float(margin.text)) for margin, text in pairs]
    [cell] = run.cells(name, suite).values()
    cell.replace(answers)
    return answers
