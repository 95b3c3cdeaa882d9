"""The layouts in which people keep records. Each is read to values with the lines on which they start."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from valid_ext.errors import InputError
from valid_ext.evaluation.readers import fields

Located = tuple[Any, str]  # a value and its origin

_GAP = re.compile(r"[\s,]*")
_DELIMITERS = "\t,;|"
_TITLE_LINES = 20  # a table's header is among this many first rows


def decode_json(text: str, origin: Path | str) -> Any:
    """Decode a whole file, given its path, or one line, given its origin."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        where = f"{origin}:{error.lineno}" if isinstance(origin, Path) else origin
        raise InputError(f"{where}: not valid JSON at column {error.colno} ({error.msg})") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin}: not usable JSON ({error})") from None


def is_json_lines(text: str) -> bool:
    """As opposed to an array, or to objects that each take several lines."""
    return not re.match(r'\s*(\[|\{[ \t]*\n|\{\s*"[^"\n]*":\s*[\[{][ \t]*\n)', text)


def json_values(text: str, path: Path) -> Iterator[Located]:
    """An array's items, or values in a row, taken one by one because `json.loads` keeps no line numbers."""
    decoder = json.JSONDecoder()
    line, start, end, stop = 1, 0, 0, len(text.rstrip())
    if text.lstrip().startswith("["):
        decode_json(text, path)
        end, stop = text.index("[") + 1, stop - 1
    while (gap := _GAP.match(text, end)) and gap.end() < stop:
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            decode_json("\n" * (line - 1) + text[start:], path)  # raises, with the place
            raise
        yield value, f"{path}:{line}"


def unwrapped(wrapper: Mapping[str, Any], path: Path) -> list[Located]:
    """The records in a file's only object, if it merely wraps a list of them, as CHAIR's script saves it."""
    if any(isinstance(wrapper[name], str | int) for name in fields.KNOWN & wrapper.keys()):
        return []
    lists = {name: value for name, value in wrapper.items() if isinstance(value, list) and value}
    objects = [name for name, value in lists.items() if isinstance(value[0], dict)]
    # In COCO's layout, `images` stands beside the captions.
    replies = [name for name in objects if lists[name][0].keys() & {*fields.REPLY, "filtered_resps"}]
    if len(names := replies or objects or list(lists)) > 1:
        raise InputError(f"{path} holds several lists ({', '.join(names)}); save the wanted one alone")
    return [(value, f"{path}:{name}[{i}]") for name in names for i, value in enumerate(lists[name])]


def flat_sample(sample: Any) -> Any:
    """A line of lmms-eval's log, whose id is under a metric's name, as an ordinary record."""
    if not isinstance(sample, dict) or "filtered_resps" not in sample:
        return sample
    reply, prompt = sample["filtered_resps"], sample.get("input", sample.get("arguments"))
    while isinstance(reply, list) and len(reply) == 1:
        [reply] = reply
    flat = {"response": reply, "input": prompt[0] if isinstance(prompt, list) and prompt else prompt}
    flat |= {name: sample[name] for name in ("doc_id", "target") if name in sample}
    for part in filter(lambda value: isinstance(value, dict), sample.values()):
        flat |= {n: part[n] for n in ("question_id", "image_id", "image_source", "category") if n in part}
        flat |= {"input": part["question"]} if "question" in part else {}
    return flat


def column_name(title: str) -> str:
    return "_".join(re.findall(r"[^\s-]+", title.lower()))


def table_rows(text: str, path: Path, bare: str | None) -> Iterator[Located]:
    """The rows of CSV or TSV under its header. With `bare`, a file with no header is a column so named."""
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    headers = [
        (len(fields.KNOWN.intersection(map(column_name, cells))), -line, len(cells), delimiter)
        for delimiter in _DELIMITERS
        for line, cells in islice(_rows(text, path, delimiter, strict=False), _TITLE_LINES)
    ]
    known, first, _, delimiter = max(headers, default=(0, 0, 0, ","))
    if not known and bare:
        yield from (({bare: cells[0]}, f"{path}:{line}") for line, cells in _rows(text, path, "\t"))
        return
    if not known:  # The columns have names of their own, so the header is the first of the widest rows.
        _, first, delimiter = max(((width, at, mark) for _, at, width, mark in headers), default=(0, 0, ","))
    rows = ((line, cells) for line, cells in _rows(text, path, delimiter) if line >= -first)
    names = list(map(column_name, next(rows, (0, []))[1]))
    if doubled := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path}:{-first}: two columns are named `{doubled[0]}`; rename one")
    for line, cells in rows:
        if any(map(str.strip, cells[len(names) :])):
            raise InputError(
                f"{path}:{line}: {len(cells)} cells under {len(names)} names; "
                f"put quotes around text that holds {delimiter!r}"
            )
        if list(map(column_name, cells)) != names:  # Joined files repeat their header.
            row = zip(names, cells + [""] * len(names), strict=False)
            yield {name: cell for name, cell in row if name}, f"{path}:{line}"


def _rows(text: str, path: Path, delimiter: str, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each after its first line's number."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}:{line}: a quoted cell is broken ({error}); double each quote in it"
        ) from None
