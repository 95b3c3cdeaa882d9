"""How far a long run is, on standard error: a bar on a terminal, and a line now and then anywhere else."""

import sys
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress

from valid_ext.evaluation.runs.processes import place
from valid_ext.evaluation.text import one_line

SECONDS_BETWEEN_LINES = 30

Item = TypeVar("Item")

_last_line = time.monotonic()  # kept across calls, as a run may be long and yet made of short stages


def progress(batches: Sequence[Sequence[Item]], label: str) -> Iterator[Sequence[Item]]:
    """Yield the batches. Of several processes the first speaks, about its own share."""
    console, total, speaks = Console(stderr=True), sum(map(len, batches)), place()[0] == 0
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    drawn = speaks and console.is_terminal and not console.is_dumb_terminal
    start, done = time.monotonic(), 0
    with Progress(*columns, console=console, transient=True, disable=not drawn, redirect_stdout=False) as bar:
        task = bar.add_task(escape(one_line(label)), total=total)
        for batch in batches:
            yield batch
            done += len(batch)
            bar.update(task, completed=done)
            if speaks and not drawn:
                _line(label, done, total, start)


def _line(label: str, done: int, total: int, start: float) -> None:
    global _last_line
    if (now := time.monotonic()) - _last_line >= SECONDS_BETWEEN_LINES:
        left = timedelta(seconds=round((now - start) / done * (total - done)))
        print(f"{one_line(label)}: {done} of {total}, about {left} left", file=sys.stderr, flush=True)
        _last_line = now
