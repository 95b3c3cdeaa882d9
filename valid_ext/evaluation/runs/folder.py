"""The run folder: settings that never change, and answers that any number of processes add to.

Everything but an append of answers happens under the folder's lock.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from filelock import FileLock

from valid_ext.errors import InputError
from valid_ext.evaluation.benchmarks.catalogue import describe_suite
from valid_ext.evaluation.benchmarks.suite import Suite
from valid_ext.evaluation.files import UNFINISHED, write_json, write_whole
from valid_ext.evaluation.readers.records import read_json
from valid_ext.evaluation.runs.cells import Cell, subject
from valid_ext.evaluation.runs.checkpoints import same_checkpoint

FORMAT = 2
QUESTIONS = "run-data.json"
MARGINS = "yes-margins"  # the folder from which the yes-bias control's answers are worked out

_LOCK = ".lock"


def stored_format(folder: Path) -> Any:
    stored = read_json(path) if (path := folder / "run.json").exists() else None
    return stored.get("format") if isinstance(stored, dict) else None


def require_room(folder: Path, formats: Sequence[int] = (1, FORMAT)) -> None:
    """Refuse a path that is not new, an empty folder, or a run of one of these formats."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"{folder} is a file; choose a folder for the run")
    # Listed first, because another rank may create run.json and more at any moment.
    others = [path for path in folder.iterdir() if path.name != _LOCK and path.suffix != UNFINISHED]
    if others and (found := stored_format(folder)) not in formats:
        what = "is not empty and holds no run" if found is None else f"has format {found}, not {FORMAT}"
        raise InputError(f"{folder} {what}; choose another folder")


class Folder:
    """Where a run folder keeps things, given the names of its suites and its seeds."""

    def __init__(self, folder: Path, names: Sequence[str], seeds: Sequence[int]) -> None:
        self.folder, self.names, self.seeds = folder, names, sorted(set(seeds))
        self.lock = FileLock(folder / _LOCK)

    def method_path(self, method: str) -> Path:
        return self.folder / _file_name(method) / "method.json"

    def methods(self) -> dict[str, Any]:
        """The settings of every method in the folder, whichever command added it."""
        paths = sorted(self.folder.glob("*/method.json"))
        return {unquote(path.parent.name): read_json(path) for path in paths}

    def shown(self, first: Iterable[str] = ()) -> list[str]:
        """The methods that are rows of a table, starting with these."""
        methods = self.methods()
        return [name for name in dict.fromkeys([*first, *methods]) if name in methods and name != MARGINS]

    def seeds_of(self, method: Mapping[str, Any]) -> list[int]:
        """Format 1 does not list them: a method that uses no chance runs under the first alone."""
        if "seeds" in method:
            return list(method["seeds"])
        return self.seeds if method["sample"] or _has_seed(method["method"]) else self.seeds[:1]

    def places(self, method: str, suite: str) -> dict[int, Path]:
        """The folder of a method's answers for each of its seeds."""
        folder = self.method_path(method).parent
        if len(self.names) > 1:
            folder /= _file_name(suite)
        seeds = self.seeds_of(read_json(self.method_path(method)))
        return {seed: folder / f"seed-{seed}" if len(self.seeds) > 1 else folder for seed in seeds}

    def cells(self, method: str, suite: Suite) -> dict[int, Cell]:
        return {
            seed: Cell(place, suite, self.lock) for seed, place in self.places(method, suite.name).items()
        }

    def saved(self) -> dict[str, Any]:
        """What results.json holds, if it has been written."""
        path = self.folder / "results.json"
        return read_json(path) if path.exists() else {}


class Run(Folder):
    """A run folder, as a command with these settings, suites and seeds sees it. `open` makes or checks it."""

    def __init__(
        self, folder: Path, settings: Mapping[str, Any], suites: Sequence[Suite], seeds: Sequence[int] = (0,)
    ) -> None:
        name, uses = Counter(suite.name for suite in suites).most_common(1)[0]
        if uses > 1:
            raise InputError(f"{uses} question files are named {name}; rename one or run them apart")
        super().__init__(folder, [suite.name for suite in suites], seeds)
        self.suites = suites
        self.path = folder / "run.json"
        data = {suite.name: suite.digest() for suite in suites}
        self.identity = _as_read({"format": FORMAT, "settings": settings, "data": data, "seeds": self.seeds})

    def open(self, methods: Mapping[str, Mapping[str, Any]]) -> None:
        """Make the folder or check it, and add the methods, each given with its settings and its `seeds`.

        A folder that is refused is left as it was.
        """
        require_room(self.folder, formats=[FORMAT])
        self.folder.mkdir(parents=True, exist_ok=True)
        with self.lock:
            mended = self._check(read_json(self.path)) if self.path.exists() else []
            earlier = self.methods()
            for name in filter(earlier.__contains__, methods):
                refuse_changes(self.method_path(name).parent, earlier[name], _as_read(methods[name]))
            for suite in mended:
                for cell in self.all_cells(suite):
                    cell.reopen()
            write_json(self.path, self.identity)
            described = {suite.name: describe_suite(suite) for suite in self.suites}
            write_whole(self.folder / QUESTIONS, json.dumps(described) + "\n")
            for name in (name for name in methods if name not in earlier):
                self.method_path(name).parent.mkdir(exist_ok=True)
                write_json(self.method_path(name), methods[name])

    def _check(self, stored: Mapping[str, Any]) -> list[Suite]:
        """Refuse another run's folder, and return the suites that were edited since it was last opened."""
        settings, data = dict(stored.get("settings", {})), stored.get("data", {})
        wanted = self.identity["settings"]
        if same_checkpoint(settings.get("checkpoint"), wanted.get("checkpoint")):  # wherever it lies now
            settings |= {name: wanted[name] for name in ("model", "checkpoint")}
        refuse_changes(
            self.folder,
            {**settings, "questions": sorted(data), "seeds": stored.get("seeds")},
            {**wanted, "questions": sorted(self.identity["data"]), "seeds": self.seeds},
        )
        mended = [suite for suite in self.suites if data[suite.name] != self.identity["data"][suite.name]]
        for suite in mended:
            answered = {each for cell in self.all_cells(suite) for each in cell.answered()}
            gone = answered - {subject(suite, question) for question in suite.questions}
            if 2 * len(gone) > len(answered):
                raise InputError(
                    f"{self.folder} was run on other data: {len(gone)} of the {len(answered)} questions that "
                    f"it answers are not in {suite.name}, or not with the same photo; choose another folder"
                )
        return mended

    def all_cells(self, suite: Suite) -> list[Cell]:
        return [cell for method in self.methods() for cell in self.cells(method, suite).values()]

    def save(self, record: Mapping[str, Any]) -> None:
        """Write results.json: the run's settings, every method's, and `record` (scores, versions)."""
        with self.lock:
            write_json(self.folder / "results.json", {**self.identity, "methods": self.methods(), **record})


def refuse_changes(folder: Path, stored: Any, wanted: Any) -> None:
    if changes := "; ".join(_changes(stored, wanted)):
        raise InputError(
            f"{folder} was run with other settings ({changes}); give those to go on, or choose another folder"
        )


def _changes(stored: Any, wanted: Any, name: str = "") -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(wanted, dict):
        for key in stored | wanted:
            yield from _changes(stored.get(key), wanted.get(key), f"{name}.{key}" if name else key)
    elif stored != wanted:
        yield f"{name} was {json.dumps(stored)}, now {json.dumps(wanted)}"


def _has_seed(method: Mapping[str, Any]) -> bool:
    return "seed" in method or any(_has_seed(part) for part in method.values() if isinstance(part, dict))


def _as_read(value: Any) -> Any:
    """A value as it reads back from a file: tuples become lists."""
    return json.loads(json.dumps(value))


def _file_name(name: str) -> str:
    """A name from a data file, made into one plain path component."""
    return quote(name, safe="=,+ ") if name.strip(".") else name.replace(".", "%2E")
