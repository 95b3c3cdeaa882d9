"""The benchmarks by name, and their suites as JSON."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from valid_ext.errors import InputError
from valid_ext.evaluation.benchmarks import amber, chair, custom, mme, pope
from valid_ext.evaluation.benchmarks.mentions import Vocabulary
from valid_ext.evaluation.benchmarks.suite import Photo, Question, Suite
from valid_ext.evaluation.readers import hub

_LOADERS: dict[str, Callable[..., list[Suite]]] = {
    "pope": pope.load,
    "mme": mme.load,
    "amber": amber.load,
    "chair": chair.load,
    "custom": custom.load,
    "folder": custom.load_folder,
}
_KINDS: dict[str, type[Suite]] = {
    "pope": pope.Pope,
    "mme": mme.Mme,
    "amber": amber.Amber,
    "chair": chair.Chair,
    "open": custom.OpenQuestions,
    "captions": custom.Captions,
}
_PATHS = ("annotations", "captions", "images", "instances", "photos", "synonyms")


def load(
    benchmark: str,
    questions: Path | str | Iterable[Path | str] = (),
    *,
    limit: int | None = None,
    **options: Any,
) -> list[Suite]:
    """A suite for each table of "pope", "mme", "amber", "chair", "custom" or "folder".

    The `options` are named as those of `valid eval`, such as `images`, `instances` and `lenient`.
    """
    if benchmark not in _LOADERS:
        raise InputError(f"the benchmark must be one of {', '.join(_LOADERS)}, not {benchmark!r}")
    options |= {name: Path(options[name]) for name in _PATHS if options.get(name) is not None}
    sources = [questions] if isinstance(questions, Path | str) else list(dict.fromkeys(questions))
    loader = _LOADERS[benchmark]
    suites = (
        [suite for source in sources for suite in loader(source, **options)] if sources else loader(**options)
    )
    return [suite.first_photos(limit) for suite in suites] if limit else suites


def scoring_of(suite: Suite) -> dict[str, Any]:
    """All but its questions that decides a suite's scores."""
    values = {field.name: getattr(suite, field.name) for field in fields(suite) if field.name != "name"}
    found: dict[str, Any] = {name: value for name, value in values.items() if isinstance(value, bool | str)}
    found |= {name: value.classes for name, value in values.items() if isinstance(value, Vocabulary)}
    return {"kind": next(name for name, kind in _KINDS.items() if type(suite) is kind), **found}


def describe_suite(suite: Suite) -> dict[str, Any]:
    """Enough to score answers again, and to find the photos."""

    def place(photo: Photo | None) -> Any:
        if isinstance(photo, hub.EmbeddedPhoto):
            return {"copy": photo.source, "row": photo.row}
        return str(photo.resolve()) if isinstance(photo, Path) else None

    questions = [
        {"id": q.id, "image": q.image, "text": q.text, "group": q.group}
        | {"label": q.label if isinstance(q.label, bool) else sorted(q.label)}
        for q in suite.questions
    ]
    photos = {q.image: {"sha256": suite.photo_hashes[q.image], "at": place(q.photo)} for q in suite.firsts}
    return {"scoring": scoring_of(suite), "questions": questions, "photos": photos}


def restore_suite(name: str, described: Mapping[str, Any], images: Path | None = None) -> Suite:
    """`images` is a folder in which to look first, for photos that have moved."""

    def find(at: Any) -> Photo | None:
        if not isinstance(at, str):
            return at and hub.EmbeddedPhoto(at["copy"], at["row"])
        parts = Path(at).parts
        moved = (Path(images, *parts[i:]) for i in range(1, len(parts))) if images else ()
        return next(filter(Path.is_file, moved), Path(at))

    photos = {image: (find(each["at"]), each["sha256"]) for image, each in described["photos"].items()}
    questions = [
        Question(q["id"], q["image"], q["text"], label, q["group"], name, *photos[q["image"]])
        for q in described["questions"]
        for label in [q["label"] if isinstance(q["label"], bool) else frozenset(q["label"])]
    ]
    options: dict[str, Any] = {
        k: Vocabulary(v) if isinstance(v, dict) else v for k, v in described["scoring"].items()
    }
    return _KINDS[options.pop("kind")](name, questions, **options)
