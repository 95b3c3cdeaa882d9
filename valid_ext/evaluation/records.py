"""Reading benchmark files as records that remember where they came from."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from valid_ext.errors import InputError

MAX_FILE_BYTES = 2 << 30
MAX_PROBLEMS_SHOWN = 10


class HasOrigin(Protocol):
    @property
    def origin(self) -> str: ...


Item = TypeVar("Item")
Located = TypeVar("Located", bound=HasOrigin)
Parsed = TypeVar("Parsed")

_BETWEEN_ITEMS = re.compile(r"[\s,]*")


@dataclass(frozen=True)
class Record:
    """One record's fields. Each reader takes the names that a field goes by, and uses the first present."""

    fields: Mapping[str, Any]
    origin: str

    def __post_init__(self) -> None:
        if not isinstance(self.fields, Mapping):
            raise self.error(f"expected an object with named fields, found {self.fields!r:.60}")

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.origin}: {problem}")

    def has(self, *names: str) -> bool:
        return any(name in self.fields for name in names)

    def text(self, *names: str, blank: bool = False) -> str:
        name, value = self._first(names)
        if not isinstance(value, str) or not (blank or value.strip()):
            raise self.error(f"`{name}` must be text, found {value!r:.60}")
        return value

    def id(self, *names: str) -> int | str:
        name, value = self._first(names)
        if isinstance(value, str) and value.strip():
            return value.strip()
        if type(value) is int or (isinstance(value, float) and value.is_integer()):
            return int(value)
        raise self.error(f"`{name}` must be a whole number or text, found {value!r:.60}")

    def number(self, name: str) -> float | None:
        """None unless the field holds a finite number."""
        try:
            value = float(self.fields[name])
        except (KeyError, TypeError, ValueError, OverflowError):
            return None
        return value if math.isfinite(value) else None

    def label(self, *names: str) -> bool:
        name, value = self._first(names)
        word = str(value).strip().lower()
        if word not in ("yes", "no"):
            raise self.error(f"`{name}` must be yes or no, found {value!r:.60}")
        return word == "yes"

    def _first(self, names: Sequence[str]) -> tuple[str, Any]:
        for name in names:
            if name in self.fields:
                return name, self.fields[name]
        wanted = " or ".join(f"`{name}`" for name in names)
        raise self.error(f"no {wanted} among the fields {list(self.fields)!r:.200}")


def refuse(problems: Sequence[str]) -> None:
    """Raise one error for all the problems, if there are any."""
    if len(problems) == 1:
        raise InputError(problems[0])
    if problems:
        rest = len(problems) - MAX_PROBLEMS_SHOWN
        shown = [*problems[:MAX_PROBLEMS_SHOWN], *([f"and {rest} more"] if rest > 0 else [])]
        raise InputError("\n  ".join([f"{len(problems)} problems:", *shown]))


def each(items: Iterable[Item], parse: Callable[[Item], Parsed]) -> list[Parsed]:
    """Parse every item, and report the bad ones together so that one round of mending is enough."""
    parsed, problems = [], []
    for item in items:
        try:
            parsed.append(parse(item))
        except InputError as error:
            problems.append(str(error))
    refuse(problems)
    return parsed


def by_id(items: Iterable[Located], id_of: Callable[[Located], int | str]) -> dict[str, Located]:
    """Index records or questions by their id as text, so that 7 and "7" match. None may be doubled."""
    index: dict[str, Located] = {}

    def add(item: Located) -> None:
        key = str(id_of(item))
        if key in index:
            raise InputError(f"{item.origin}: id {key} is doubled, first at {index[key].origin}")
        index[key] = item

    each(items, add)
    return index


def read_lines(path: Path) -> list[tuple[str, str]]:
    """The lines that are not blank, each after its origin."""
    if lines := _lines(_read_text(path), path):
        return lines
    raise InputError(f"{path} is empty")


def read_json(path: Path) -> Any:
    return _decode(_read_text(path), path)


def read_records(path: Path) -> list[Record]:
    """Read a JSON array of objects or JSON Lines, whatever the file's extension."""
    text = _read_text(path)
    if text.lstrip().startswith("["):
        records = each(_array_items(text, path), lambda item: Record(*item))
    else:
        records = each(_lines(text, path), lambda line: _line_record(*line))
    if not records:
        raise InputError(f"{path} holds no records")
    return records


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (at byte {error.start}); save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None


def _lines(text: str, path: Path) -> list[tuple[str, str]]:
    # `splitlines` would also break at separators such as U+2028, which an answer may hold.
    return [(f"{path}:{number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def _decode(text: str, origin: Path | str) -> Any:
    """Decode a whole file, given its path, or one line, given its origin."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        where = f"{origin}:{error.lineno}" if isinstance(origin, Path) else origin
        raise InputError(f"{where}: not valid JSON at column {error.colno} ({error.msg})") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin}: not usable JSON ({error})") from None


def _line_record(origin: str, line: str) -> Record:
    return Record(_decode(line, origin), origin)


def _array_items(text: str, path: Path) -> Iterator[tuple[Any, str]]:
    """Walk an array item by item, because `json.loads` keeps no line numbers."""
    decoder = json.JSONDecoder()
    line, start, end = 1, 0, text.index("[") + 1
    for _ in _decode(text, path):
        gap = _BETWEEN_ITEMS.match(text, end)
        assert gap is not None
        line += text.count("\n", start, gap.end())
        start = gap.end()
        item, end = decoder.raw_decode(text, start)
        yield item, f"{path}:{line}"
