"""A run folder of any format, read as it is. Nothing here writes to one, nor takes its lock."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from valid_ext.errors import InputError
from valid_ext.evaluation.benchmarks import catalogue
from valid_ext.evaluation.benchmarks.suite import Suite
from valid_ext.evaluation.comparing.compare import Row
from valid_ext.evaluation.readers.records import read_json
from valid_ext.evaluation.runs.cells import Answer, whole_lines
from valid_ext.evaluation.runs.folder import FORMAT, QUESTIONS, Folder
from valid_ext.evaluation.runs.results import handed_in


class Part(NamedTuple):
    """One run's work on one suite."""

    run: Path
    settings: Mapping[str, Any]
    name: str
    digest: str
    suite: Suite | None  # None if the folder does not hold its questions, and they were not given
    answers: dict[str, list[list[Answer]]]  # by method and then seed, as handed in
    rows: list[Row]  # as `valid eval` last saved them
    notes: list[str]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged: one of its JSON files is not as written ({error!r})") from None


def read_run(path: Path, files: Mapping[str, Any]) -> list[Part]:
    """`files` are the options of `valid eval` that name the data, for a folder that does not hold it."""
    if not (path / "run.json").is_file():
        inner = sorted(str(each.parent) for each in path.glob("*/run.json"))
        raise InputError(f"{path} is not a run folder" + (f"; try {' '.join(inner)}" if inner else ""))
    with _reading(path):
        stored = read_json(path / "run.json")
        if stored["format"] not in (1, FORMAT):
            raise InputError(f"{path} has format {stored['format']}, and this release reads 1 and {FORMAT}")
        folder = Folder(path, list(stored["data"]), stored["seeds"])
        saved = folder.saved()
        described = read_json(path / QUESTIONS) if (path / QUESTIONS).exists() else {}
        given = [] if described else _given_suites(saved, files)
        parts = []
        for name, digest in stored["data"].items():
            rows = saved.get("results", {}).get(name, []) if saved.get("data") == stored["data"] else []
            part = Part(path, stored["settings"], name, digest, None, {}, rows, [])
            if described:
                suite = catalogue.restore_suite(name, described[name], files.get("images"))
            elif given:
                suite = _same_suite(folder, part, given)
            else:
                parts.append(_as_saved(folder, part, saved.get("notes", {}).get(name, [])))
                continue
            parts.append(_with_answers(folder, part, suite, hand_in=stored["format"] > 1))
        return parts


def _with_answers(folder: Folder, part: Part, suite: Suite, hand_in: bool) -> Part:
    for name in folder.shown(row["method"] for row in part.rows):
        seeds = [cell.answers() for cell in folder.cells(name, suite).values()]
        if lacking := sum(len(suite.questions) - len(seed) for seed in seeds):
            part.notes.append(
                f"{name} lacks {lacking} answers and is left out; repeat its command to add them."
            )
        else:
            part.answers[name] = seeds
    answers, notes = handed_in(suite, part.answers, folder.methods(), reduce=hand_in)
    return part._replace(suite=suite, answers=answers, notes=[*part.notes, *notes])


def _as_saved(folder: Folder, part: Part, notes: list[str]) -> Part:
    """Format 1 holds no labels, so its saved scores stand."""
    scored = [row["method"] for row in part.rows]
    for row in part.rows:
        scores = row["scores"]
        if scores.get("yes_ratio") in (0, 100):
            notes.append(
                f"{row['method']}: Warning: {'every' if scores['yes_ratio'] else 'no'} answer is yes."
            )
        if row["seeds"] == 1 and scores.get("recall") and _benchmark(scores) == "pope":
            yeses = scores["yes_ratio"] * scores["questions"] / 100
            right = yeses * scores["precision"] / 100
            scores |= {
                "false_yeses": round(yeses - right),
                "misses": round(right * (100 / scores["recall"] - 1)),
            }
    unscored = [name for name in folder.shown() if name not in scored]
    lacks = f", which leave out {', '.join(unscored)}" if unscored else ""
    notes.append(
        f"The folder holds no questions, so these are its saved scores{lacks}. "
        "For every measure and the changed answers, name the data as for `valid eval`."
    )
    return part._replace(notes=notes)


def _benchmark(scores: Mapping[str, float]) -> str:
    if "chair_s" in scores or "perception" in scores:
        return "chair" if "chair_s" in scores else "mme"
    return "amber" if any("/" in name for name in scores) else "pope"


def _given_suites(saved: Mapping[str, Any], files: Mapping[str, Any]) -> list[Suite]:
    """Loaded as the run loaded them, which its saved scores and notes tell."""
    if not files.get("questions") and not files.get("instances"):
        return []
    rows = [row for rows in saved.get("results", {}).values() for row in rows]
    unscored = "chair" if files.get("instances") else "amber" if files.get("annotations") else "pope"
    benchmark = _benchmark(rows[0]["scores"]) if rows else unscored
    notes = json.dumps(saved.get("notes", {}))
    options = {"lenient": "as a person would" in notes, "positive": "yes" if r"\"yes\"" in notes else "no"}
    names = {
        "pope": ("questions", "images", "lenient"),
        "mme": ("questions", "lenient"),
        "amber": ("questions", "annotations", "images", "positive", "lenient"),
        "chair": ("instances", "synonyms", "captions", "images"),
    }[benchmark]
    wanted: dict[str, Any] = {name: {**files, **options}.get(name) for name in names}
    if lacking := [name for name in names[: 2 if benchmark == "chair" else 1] if not wanted[name]]:
        raise InputError(f"this is a run of {benchmark}, whose data needs --{lacking[0]}")
    return catalogue.load(benchmark, **wanted)


def _same_suite(folder: Folder, part: Part, given: Sequence[Suite]) -> Suite:
    """The run may have had a --limit, so each suite is also tried with only the questions that it answers."""
    lines = (
        line
        for name in folder.methods()
        for place in folder.places(name, part.name).values()
        for file in place.glob("*.jsonl")
        for line in whole_lines(file)
    )
    answered = {str(line["question_id"]) for line in lines}
    for suite in given:
        kept = [question for question in suite.questions if question.key in answered]
        for each in ([suite.subset(kept)] if kept else []) + [suite]:
            if each.digest() == part.digest:
                return replace(each, name=part.name)
    raise InputError(
        f"{part.run} was run on other data than is given for {part.name}; "
        "give the same question files and --images as to `valid eval`"
    )
