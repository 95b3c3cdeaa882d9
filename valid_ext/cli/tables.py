"""Scores and comparisons as tables. No text in them is read as markup, and no cell is ever cut short."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from valid_ext.cli.terminal import printable
from valid_ext.evaluation.benchmark import Suite

_COUNTS = {"unreadable", "misread", "questions", "fixed", "broken", "to_yes", "to_no"}
_TITLES = {"yes_ratio": "yes %", "f1": "F1", "chair_s": "CHAIRs", "chair_i": "CHAIRi", "length": "words"}
# These share a column, one above the other, so that a comparison fits in 80 characters.
_STACKED = {"misread": "unreadable", "broken": "fixed", "to_no": "to_yes"}


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def print_table(
    title: str, header: Sequence[str], rows: Iterable[Sequence[str]], notes: Iterable[str] = ()
) -> None:
    """Print a table whose first column holds names and whose others hold numbers."""
    console = Console(markup=False, highlight=False, emoji=False)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for column, name in enumerate(header):
        table.add_column(_text(name), justify="right" if column else "left", no_wrap=True)
    for row in rows:
        table.add_row(*map(_text, row))

    def natural_width() -> int:
        return console.measure(table, options=console.options.update_width(1 << 16)).maximum

    if natural_width() > console.width:
        table.padding = 0
    console.print(_text(title, style="bold"), soft_wrap=True)
    # A terminal wraps a table that is still too wide, where rich would drop digits.
    Console(width=max(console.width, natural_width())).print(table)
    for note in notes:
        console.print(_text(note))


def print_side_by_side(texts: Mapping[str, str]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, expand=True)
    for name in texts:
        table.add_column(_text(name), ratio=1, overflow="fold")
    table.add_row(*map(_text, texts.values()))
    Console().print(table)


def print_scores(suite: Suite, scores: Mapping[str, float]) -> None:
    """Print one set of scores. Those named `type/metric` make a second table, with a row for each type."""
    by_type: dict[str, dict[str, str]] = defaultdict(dict)
    for key, value in scores.items():
        kind, _, name = key.rpartition("/")
        by_type[kind][_TITLES.get(name, name)] = _number(name, value)
    print_table(suite.name, ["metric", "score"], by_type.pop("").items(), suite.notes)
    if by_type:
        header = ["type", *next(iter(by_type.values()))]
        print_table("\nby type", header, [[kind, *row.values()] for kind, row in by_type.items()])


def print_comparison(
    suite: Suite, rows: Sequence[Mapping[str, Any]], seconds: Mapping[str, float], notes: Iterable[str] = ()
) -> None:
    """Print the rows of `compare`, with each method's `seconds` per question."""
    columns: dict[str, list[str]] = defaultdict(list)
    for name in (*suite.beside, *max((row["flips"] for row in rows), key=len)):
        columns[_STACKED.get(name, name)].append(name)

    def cells(row: Mapping[str, Any]) -> list[str]:
        values = {**row["scores"], **row["flips"]}
        return [
            row["method"],
            *(_headline(values[name], row["differences"].get(name)) for name in suite.headline),
            *("\n".join(_number(n, values[n]) for n in names if n in values) for names in columns.values()),
            *([f"{seconds[row['method']]:.3f}" if row["method"] in seconds else ""] if seconds else []),
        ]

    def title(name: str) -> str:
        return (_TITLES | {"unreadable": "unread"}).get(name, name.replace("_", " "))

    stacked = ["\n".join(map(title, names)) for names in columns.values()]
    notes = [*suite.notes, *notes]
    if len(rows) > 1:
        notes.append(
            f"Against {rows[0]['baseline']}: (difference), [paired 95% interval by photo] and flips."
        )
    if (seeds := max(row["seeds"] for row in rows)) > 1:
        notes.append(f"Means over {seeds} seeds.")
    print_table(
        f"{suite.name}: {len(suite.questions)} questions about {len(suite.by_photo)} photos",
        ["method", *map(title, suite.headline), *stacked, *(["s per\nquest."] if seconds else [])],
        map(cells, rows),
        notes,
    )


def _number(name: str, value: float) -> str:
    return f"{value:.1f}".removesuffix(".0") if name in _COUNTS else f"{value:.2f}"


def _headline(score: float, difference: Mapping[str, Any] | None) -> str:
    if difference is None:
        return f"{score:.2f}"
    interval = f"[{', '.join(map(_signed, difference['interval']))}]" if difference["interval"] else ""
    return f"{score:.2f} ({_signed(difference['value'])})\n{interval}"


def _signed(value: float) -> str:
    """Three digits, however large the value."""
    return f"{value:+.{2 if abs(value) < 10 else 1 if abs(value) < 100 else 0}f}"
