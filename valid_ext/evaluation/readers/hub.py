"""The Hugging Face copies of benchmarks: tables with a photo embedded in each row."""

import functools
import glob
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from valid_ext.errors import InputError
from valid_ext.evaluation.readers.records import Record


@dataclass(frozen=True)
class EmbeddedPhoto:
    """A row of a memory-mapped `datasets.Dataset`, read only when its photo is wanted."""

    source: str
    row: int
    table: Any = field(default=None, compare=False, repr=False)

    def read_bytes(self) -> bytes:
        table = _photos(self.source) if self.table is None else self.table
        return (table[self.row]["image"] or {}).get("bytes") or b""


@functools.lru_cache(maxsize=4)
def _photos(source: str) -> Any:
    return read_rows(Path(source))[0][1].table


def is_copy(source: Path) -> bool:
    """Whether this is a parquet file, a folder of them, or no local path but shaped like `owner/name`."""
    if source.exists():
        return bool(_parquet_files(source))
    return re.fullmatch(r"\w[\w.-]*/[\w-]+", source.as_posix()) is not None


def read_rows(source: Path) -> list[tuple[Record, EmbeddedPhoto]]:
    import datasets

    try:
        if source.exists():
            table = datasets.Dataset.from_parquet([glob.escape(str(path)) for path in _parquet_files(source)])
        else:
            table = datasets.load_dataset(source.as_posix(), split="test")
        photos = table.select_columns("image").cast_column("image", datasets.Image(decode=False))
    except Exception as error:  # Arrow, the hub's client and `datasets` share no base error.
        what = (
            "cannot be read as a benchmark"
            if source.exists()
            else "is neither here nor to be had from the hub"
        )
        raise InputError(f"{source} {what}: {error}") from error
    place = str(source.resolve()) if source.exists() else source.as_posix()
    return [
        (Record(fields, f"{source}:row {row + 1}"), EmbeddedPhoto(place, row, photos))
        for row, fields in enumerate(table.remove_columns("image").to_list())
    ]


def _parquet_files(source: Path) -> list[Path]:
    if not source.is_dir():
        return [source] if source.suffix == ".parquet" else []
    # A whole download of POPE holds every question twice: in data/ and again in Full/.
    return sorted(source.glob("data/*.parquet")) or sorted(source.glob("*.parquet"))
