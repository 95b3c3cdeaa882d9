"""Tables in a terminal. No text in them is read as markup, and no cell is ever cut short."""

from collections.abc import Iterable, Iterator

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from valid_ext.evaluation.comparing.comparison import Comparison
from valid_ext.evaluation.comparing.tables import Table, split
from valid_ext.evaluation.text import one_line, printable


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def print_tables(tables: Iterable[Table], notes: Iterable[str] = ()) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    for table in tables:
        console.print(_text(table.title, style="bold"), soft_wrap=True)
        for block in split(table, console.width):
            console.print(Text("\n".join([*_lines(block), ""])), soft_wrap=True)
    for note in notes:
        console.print(_text(note), soft_wrap=True)


def print_comparison(comparison: Comparison) -> None:
    short = comparison.abbreviated()
    print_tables(short.tables(), short.notes)


def _lines(table: Table) -> Iterator[str]:
    padded = []
    for place, column in enumerate(zip(table.header, *table.rows, strict=True)):
        cells = list(map(one_line, column))
        size = max(map(cell_len, cells))
        cells.insert(1, "\N{BOX DRAWINGS LIGHT HORIZONTAL}" * size)
        spaces = (" " * (size - cell_len(cell)) for cell in cells)
        padded.append([c + s if place < table.names else s + c for c, s in zip(cells, spaces, strict=True)])
    return ("  ".join(cells).rstrip() for cells in zip(*padded, strict=True))
