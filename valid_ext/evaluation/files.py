"""Writing files so that a kill or a full disk loses nothing that was there."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

UNFINISHED = ".unfinished"


def write_whole(path: Path, content: str | bytes) -> None:
    """Replace a file in one step."""
    unfinished = path.with_name(f".{uuid.uuid4().hex}{UNFINISHED}")
    try:
        _write(unfinished, "wb", content)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_whole(path, json.dumps(value, indent=2) + "\n")


def append_lines(path: Path, lines: str) -> None:
    _write(path, "ab", "\n" + lines)  # The newline ends whatever a failed append left behind.


def _write(path: Path, mode: str, content: str | bytes) -> None:
    with path.open(mode) as file:
        file.write(content.encode(errors="replace") if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())
