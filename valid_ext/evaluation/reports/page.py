"""The HTML report: one file with the tables, the charts, and each changed answer beside its photo."""

import base64
import hashlib
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from valid_ext.errors import InputError
from valid_ext.evaluation.benchmarks.chair import Chair
from valid_ext.evaluation.benchmarks.suite import Question, Suite
from valid_ext.evaluation.comparing.compare import paired
from valid_ext.evaluation.comparing.comparison import Comparison
from valid_ext.evaluation.reports.drawing import rendered
from valid_ext.evaluation.reports.plots import charts
from valid_ext.evaluation.text import printable

_PHOTO_EDGE = 400  # pixels on the longer side
_HERE = Path(__file__).parent


class Shown(NamedTuple):
    """One answer on the page."""

    method: str
    label: str
    kind: str  # "fixed", "broken" or "changed" from its baseline's answer; empty for that one
    pieces: list[tuple[str, str]]  # its text, with each piece's mark: "invented", "present" or none


def page(comparisons: Sequence[Comparison]) -> str:
    def text(value: Any) -> Any:
        return value if hasattr(value, "__html__") else printable(value)

    templates = jinja2.Environment(autoescape=True, finalize=text, trim_blocks=True, lstrip_blocks=True)
    script = (_HERE / "page.js").read_text(encoding="utf-8")
    sections = [
        {
            "comparison": comparison,
            "charts": [(said, _address("svg+xml", rendered(f, "svg"))) for said, f in charts(comparison)],
            "photos": list(_changes(comparison.suite, comparison)) if comparison.suite else [],
        }
        for comparison in comparisons
    ]
    return templates.from_string((_HERE / "page.html").read_text(encoding="utf-8")).render(
        sections=sections,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _address(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _changes(suite: Suite, comparison: Comparison) -> Iterator[dict[str, Any]]:
    for positions in suite.by_photo:
        questions = [
            {"text": question.text, "truth": _truth(question), "answers": answers}
            for i in positions
            if (answers := _answers(suite, comparison, i))
            for question in [suite.questions[i]]
        ]
        if questions:
            first = suite.questions[positions[0]]
            yield {"name": first.image, "address": _thumbnail(first), "questions": questions}


def _truth(question: Question) -> str:
    if isinstance(question.label, bool):
        return "yes" if question.label else "no"
    return ", ".join(sorted(question.label))


def _answers(suite: Suite, comparison: Comparison, position: int) -> list[Shown]:
    """The answers to one question that differ from their baseline's, each after that one."""
    question, shown = suite.questions[position], dict[str, Shown]()

    def show(method: str, seed: int, kind: str) -> None:
        seeds = comparison.answers[method]
        label = f"{method}, run {seed + 1} of {len(seeds)}" if len(seeds) > 1 else method
        if kind or label not in shown:
            shown[label] = Shown(method, label, kind, _pieces(suite, question, seeds[seed].texts[position]))

    for row in comparison.rows:
        before, after = comparison.answers[row["baseline"]], comparison.answers[row["method"]]
        for i, j in paired(range(len(before)), range(len(after))) if row["method"] != row["baseline"] else ():
            old, new = before[i].texts[position], after[j].texts[position]
            if suite.gist(old) != suite.gist(new):
                flips = suite.flips(question, old, new)
                show(row["baseline"], i, "")
                show(row["method"], j, next(filter(flips.get, ("fixed", "broken")), "changed"))
    return list(shown.values())


def _pieces(suite: Suite, question: Question, reply: str) -> list[tuple[str, str]]:
    if not isinstance(suite, Chair):
        return [(reply, "")]
    found, pieces, done = suite.mentions(question, reply), [], 0
    for mention in found["mentions"]:
        pieces.append((found["caption"][done : mention["start"]], ""))
        pieces.append((mention["text"], "invented" if mention["invented"] else "present"))
        done = mention["end"]
    return [*pieces, (found["caption"][done:], "")]


def _thumbnail(question: Question) -> str | None:
    """None if the photo is gone, or is no longer the one that was asked about."""
    try:
        if question.photo is None or question.sha256 not in ("", question.hash_photo()):
            return None
        size = question.size()
        scale = min(1, _PHOTO_EDGE / max(size))
        photo = question.open((max(1, round(size[0] * scale)), max(1, round(size[1] * scale))))
    except (InputError, OSError, IndexError):
        return None
    photo.info.clear()  # A comment or a location is not to travel with the page.
    photo.save(file := io.BytesIO(), "JPEG", quality=70)
    return _address("jpeg", file.getvalue())
