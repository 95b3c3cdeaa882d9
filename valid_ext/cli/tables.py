"""Tables in a terminal. No text in them is read as markup, and no cell is ever cut short."""

from collections.abc import Iterable, Iterator, Mapping

import rich.table
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from valid_ext.cli.terminal import printable
from valid_ext.evaluation.tables import Table

_GAP = "  "


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def print_tables(tables: Iterable[Table], notes: Iterable[str] = ()) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    for table in tables:
        console.print(_text(table.title, style="bold"), soft_wrap=True)
        for line in _lines(table, console.width):
            console.print(Text(line), soft_wrap=True)
    for note in notes:
        console.print(_text(note), soft_wrap=True)


def _lines(table: Table, width: int) -> Iterator[str]:
    """Columns that do not fit go on in another block below, which repeats the names."""
    padded = []
    for place, column in enumerate(zip(table.header, *table.rows, strict=True)):
        cells = [" ".join(printable(cell).split()) for cell in column]
        size = max(map(cell_len, cells))
        cells.insert(1, "\N{BOX DRAWINGS LIGHT HORIZONTAL}" * size)
        spaces = (" " * (size - cell_len(cell)) for cell in cells)
        padded.append([c + s if place < table.names else s + c for c, s in zip(cells, spaces, strict=True)])
    names = padded[: table.names]
    blocks = [[*names, padded[table.names]]]
    for cells in padded[table.names + 1 :]:
        if cell_len(_GAP.join(each[0] for each in (*blocks[-1], cells))) > width:
            blocks.append([*names])
        blocks[-1].append(cells)
    for block in blocks:
        yield from (_GAP.join(cells).rstrip() for cells in zip(*block, strict=True))
        yield ""


def print_side_by_side(texts: Mapping[str, str]) -> None:
    table = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, expand=True)
    for name in texts:
        table.add_column(_text(name), ratio=1, overflow="fold")
    table.add_row(*map(_text, texts.values()))
    Console().print(table)
