"""Run folders side by side: one comparison for each set of questions, whichever runs asked it."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from valid_ext.errors import InputError
from valid_ext.evaluation.benchmarks.catalogue import scoring_of
from valid_ext.evaluation.comparing.comparison import Comparison, baseline_among
from valid_ext.evaluation.comparing.published import add_published
from valid_ext.evaluation.runs.stored import Part, read_run


def gather(runs: Sequence[Path], baseline: str | None, files: Mapping[str, Any]) -> list[Comparison]:
    """With several runs, a method is named as `run/method`."""
    folders = {run.resolve(): run for run in runs}
    shared = Path(os.path.commonpath([folder.parent for folder in folders]))
    prefixes = {
        run: f"{folder.relative_to(shared).as_posix()}/" if len(folders) > 1 else ""
        for folder, run in folders.items()
    }
    groups: dict[tuple[str, str], list[Part]] = defaultdict(list)
    for part in (part for run in prefixes for part in read_run(run, files)):
        scoring = scoring_of(part.suite) if part.suite else [str(part.run), part.name]
        groups[part.digest, json.dumps(scoring)].append(part)
    found = [each for parts in groups.values() if (each := _compare(parts, prefixes, baseline))]
    if not found:
        notes = [note for parts in groups.values() for part in parts for note in part.notes]
        raise InputError(" ".join(["no method has answered all its questions yet.", *notes]))
    names = list(dict.fromkeys(name for each in found for name in each.answers))
    if baseline and baseline not in names:
        raise InputError(
            f"--baseline must be a method whose questions are at hand: {', '.join(names) or 'none is'}"
        )
    return found


def _compare(parts: Sequence[Part], prefixes: Mapping[Path, str], chosen: str | None) -> Comparison | None:
    first = parts[0]
    notes = [
        f"{prefixes[part.run][:-1]}: {note}" if prefixes[part.run] else note
        for part in parts
        for note in (_described(part.settings, parts), *part.notes)
    ]
    if first.suite is None:
        prefix = prefixes[first.run]
        rows = [row | {name: prefix + row[name] for name in ("method", "baseline")} for row in first.rows]
        title = f"{first.name}: {rows[0]['scores']['questions']:.0f} questions" if rows else ""
        return Comparison(title, rows, notes) if rows else None

    # Runs may differ in their model, so a method meets its own run's plain, and that meets the first run's.
    answers = {prefixes[part.run] + name: seeds for part in parts for name, seeds in part.answers.items()}
    if not answers:
        return None
    plains = [prefixes[part.run] + "plain" for part in parts if "plain" in part.answers]
    top = chosen if chosen in answers else plains[0] if plains else baseline_among(answers)
    against = {
        prefixes[part.run] + name: own if own in answers and name != "plain" and top != chosen else top
        for part in parts
        for own in [prefixes[part.run] + "plain"]
        for name in part.answers
    }
    found = Comparison.of_run(first.suite, answers, against, notes)
    named = {row["method"]: row for row in found.rows}
    for part in parts:
        for name in part.answers:
            add_published(named[prefixes[part.run] + name], name, part.suite or first.suite, part.settings)
    return found


def _described(settings: Mapping[str, Any], parts: Sequence[Part]) -> str:
    """The run's model, and whichever of its settings another run does not share."""
    differing = [
        f"{name} {json.dumps(value)}"
        for name, value in settings.items()
        if name not in ("model", "checkpoint", "weights")
        if any(part.settings.get(name) != value for part in parts)
    ]
    return f"The model is {settings.get('model')}{''.join(f', with {each}' for each in differing)}."
