"""Scores and comparisons as tables of text, with one figure to a cell."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rich.cells import cell_len

from valid_ext.evaluation.comparing.compare import Row
from valid_ext.evaluation.text import one_line

# The order of the columns, and their titles. Any other score is that of a task or a type of question.
TITLES = {
    **{name: name for name in ("perception", "cognition", "accuracy", "exact", "precision")},
    **{"chair_s": "CHAIRs", "chair_i": "CHAIRi", "invented": "invented", "recall": "recall", "f1": "F1"},
    **{"false_yeses": "false yeses", "misses": "misses", "auroc": "AUROC", "yes_ratio": "yes %"},
    **{"length": "words", "repetition": "repetition", "unreadable": "unreadable", "misread": "misread"},
    **{"changed": "changed", "fixed": "fixed", "broken": "broken", "to_yes": "to yes", "to_no": "to no"},
    "seconds": "seconds each",
}
_COUNTS = {"false_yeses", "misses", "unreadable", "misread", "questions"}
_COUNTS |= {"changed", "fixed", "broken", "to_yes", "to_no"}
_PARTS = ("perception", "cognition")  # 0 where none of their tasks was asked


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    names: int = 1  # the first columns, which hold text. The others hold figures.
    whole: bool = False  # whether its figures make sense only side by side


def split(table: Table, width: int) -> Iterator[Table]:
    """Tables of `width` characters, with two between columns. Each repeats the names."""
    columns = list(zip(table.header, *table.rows, strict=True))
    sizes = [max(cell_len(one_line(cell)) for cell in column) + 2 for column in columns]
    blocks = [list(range(table.names + 1))]
    for place in range(table.names + 1, len(columns)):
        if not table.whole and sum(sizes[i] for i in (*blocks[-1], place)) - 2 > width:
            blocks.append(list(range(table.names)))
        blocks[-1].append(place)
    for block in blocks:
        header, *rows = zip(*(columns[i] for i in block), strict=True)
        yield table._replace(header=header, rows=rows)


def figure(name: str, value: float | None, sign: str = "") -> str:
    if value is None:
        return ""
    if name in _COUNTS:
        return f"{value:{sign}z.1f}".removesuffix(".0")
    return f"{value:{sign}z.{3 if name in ('seconds', 'invented') else 2}f}"


def score_tables(title: str, scores: Mapping[str, float]) -> list[Table]:
    """One set of scores. Those named `type/metric` make a second table, with a row for each type."""
    by_type: dict[str, dict[str, str]] = defaultdict(dict)
    for key, value in scores.items():
        kind, _, name = key.rpartition("/")
        by_type[kind][TITLES.get(name, name)] = figure(name, value)
    tables = [Table(title, ["metric", "score"], list(by_type.pop("").items()))]
    if by_type:
        header = ["type", *next(iter(by_type.values()))]
        tables.append(Table("By type", header, [[kind, *row.values()] for kind, row in by_type.items()]))
    return tables


def control_name(row: Row) -> str:
    return f"{row['baseline']} cut to {row['cut_short']['words']} words"


def figures(rows: Sequence[Row]) -> dict[str, dict[str, float]]:
    """By the name of each method, and then of each cut-short control: its scores, flips and seconds."""
    found = {
        row["method"]: row["scores"] | row["flips"] | {name: row[name] for name in row.keys() & {"seconds"}}
        for row in rows
    }
    return found | {control_name(row): row["cut_short"]["scores"] for row in rows if "cut_short" in row}


def columns(
    found: Mapping[str, Mapping[str, float]], only: Sequence[str] = ()
) -> tuple[list[str], list[str]]:
    """The names among those figures that have a title, and those of tasks and types."""
    present = {
        name: None for each in found.values() for name, value in each.items() if value or name not in _PARTS
    }
    chosen = [
        name for name in dict.fromkeys(only or (*TITLES, *present)) if name in present and name != "questions"
    ]
    return [name for name in chosen if name in TITLES], [name for name in chosen if name not in TITLES]


def differences(rows: Sequence[Row]) -> list[tuple[str, str, Mapping[str, Any]]]:
    """Each method, what it is set against, and its differences from that."""
    found = []
    for row in rows:
        found += [(row["method"], row["baseline"], row["differences"])] if row["differences"] else []
        if "cut_short" in row:
            found.append((row["method"], control_name(row), row["cut_short"]["differences"]))
    return found


def published(row: Row) -> Mapping[str, float]:
    """The paper's scores for a row's method and model, if any."""
    return row.get("published", {}).get("scores", {})


def comparison_tables(title: str, rows: Sequence[Row], only: Sequence[str] = ()) -> list[Table]:
    """The rows of `compare`: their scores, any by task or type, and the differences with their intervals."""
    found = figures(rows)
    main, details = columns(found, only)
    scores = [[method, *(figure(name, each.get(name)) for name in main)] for method, each in found.items()]
    by_task = [[name, *(figure(name, each.get(name)) for each in found.values())] for name in details]
    changes = [
        [method, against, TITLES[name], *(figure(name, value, "+") for value in (change["value"], *bounds))]
        for method, against, each in differences(rows)
        for name in main
        if (change := each.get(name))
        for bounds in [change["interval"] or (None, None)]
    ]
    beside = [
        [TITLES.get(name, name), row["method"], row["published"]["model"], *map(figure, [name] * 2, pair)]
        for name in (*main, *details)
        for row in rows
        if name in published(row)
        for pair in [(row["scores"][name], published(row)[name])]
    ]
    tables = [
        Table(title, ["method", *(TITLES[name] for name in main)], scores),
        Table("By task or type", ["score", *found], by_task),
        Table(
            "Differences, with paired 95% intervals by photo",
            ["method", "against", "metric", "difference", "low", "high"],
            changes,
            names=3,
            whole=True,
        ),
        Table(
            "Beside the paper's figures, which are for the whole benchmark",
            ["metric", "method", "the paper's model", "here", "paper"],
            beside,
            names=3,
            whole=True,
        ),
    ]
    return [table for table in tables if table.rows and len(table.header) > table.names]


def comparison_notes(rows: Sequence[Row]) -> list[str]:
    notes = []
    if (seeds := max(row["seeds"] for row in rows)) > 1:
        notes.append(f"Means over {seeds} seeds.")
    if any("cut_short" in row for row in rows):
        notes.append("Shorter captions invent less, so a method also meets the baseline cut to its recall.")
    return notes
