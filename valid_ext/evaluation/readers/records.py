"""Reading benchmark files as records that remember where they came from."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from valid_ext.errors import InputError
from valid_ext.evaluation.readers import layouts

MAX_FILE_BYTES = 2 << 30
MAX_PROBLEMS_SHOWN = 10


class HasOrigin(Protocol):
    @property
    def origin(self) -> str: ...


Item = TypeVar("Item")
Located = TypeVar("Located", bound=HasOrigin)
Parsed = TypeVar("Parsed")

_LABELS = {"yes": True, "no": False, "true": True, "false": False}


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
            return re.sub(r"^(\d+)\.0+$", r"\1", value.strip())  # A table may hold 7 as 7.0.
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
        if (label := as_label(value)) is None:
            raise self.error(f"`{name}` must be yes or no, found {value!r:.60}")
        return label

    def _first(self, names: Sequence[str]) -> tuple[str, Any]:
        for name in names:
            if name in self.fields:
                return name, self.fields[name]
        wanted = " or ".join(f"`{name}`" for name in names)
        raise self.error(f"no {wanted} among the fields {list(self.fields)!r:.200}")


def as_label(value: Any) -> bool | None:
    return _LABELS.get(str(value).strip().lower().removesuffix("."))


def refuse(problems: Sequence[str], hint: str = "") -> None:
    """Raise one error for all the problems, if there are any."""
    if len(problems) == 1:
        raise InputError("; ".join(filter(None, [problems[0], hint])))
    if problems:
        rest = len(problems) - MAX_PROBLEMS_SHOWN
        shown = [*problems[:MAX_PROBLEMS_SHOWN], *([f"and {rest} more"] if rest > 0 else [])]
        raise InputError("\n  ".join([f"{len(problems)} problems{f' ({hint})' if hint else ''}:", *shown]))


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
    return layouts.decode_json(_read_text(path), path)


def read_records(path: Path, bare: str | None = None) -> list[Record]:
    """Read JSON in any of its layouts, CSV or TSV. With `bare`, a lone value is a record's field so named."""

    def record(item: layouts.Located) -> Record:
        value, origin = item
        if bare and not isinstance(value, dict):
            value = {bare: value}
        return Record(layouts.flat_sample(value), origin)

    text, suffix = _read_text(path), path.suffix.lower()
    if suffix in (".csv", ".tsv") or not (suffix.startswith(".json") or re.match(r"\s*[\[{]", text)):
        records = each(list(layouts.table_rows(text, path, bare)), record)
    elif layouts.is_json_lines(text):
        records = each(_lines(text, path), lambda at: record((layouts.decode_json(at[1], at[0]), at[0])))
    else:
        records = each(list(layouts.json_values(text, path)), record)
    if len(records) == 1 and (inner := layouts.unwrapped(records[0].fields, path)):
        records = each(inner, record)
    if not records:
        raise InputError(f"{path} holds no records")
    if all(type(record.fields.get("doc_id")) is int for record in records):  # logged by several processes
        records.sort(key=lambda record: record.fields["doc_id"])
    return records


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text (at byte {error.start}); save it as UTF-8, or CSV UTF-8"
        ) from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None


def _lines(text: str, path: Path) -> list[tuple[str, str]]:
    # `splitlines` would also break at separators such as U+2028, which an answer may hold.
    return [(f"{path}:{number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
