"""Each benchmark's options, shared by the commands that read its files."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from valid_ext.cli.options import COUNT, FILE, FOLDER, Decorator, together

if TYPE_CHECKING:
    from valid_ext.evaluation.benchmark import Suite

lenient_option = click.option(
    "--lenient", is_flag=True, help="Read answers as a person would, not by the official rule."
)
_amber_labels = together(
    click.option("--annotations", type=FILE, help="AMBER's annotations, unless the questions hold labels."),
    click.option(
        "--positive",
        type=click.Choice(["no", "yes"], case_sensitive=False),
        default="no",
        help="The positive class: AMBER's scorer takes no, the VaLiD authors' takes yes.",
    ),
)
amber_options = together(
    click.option("--questions", type=FILE, required=True, help="AMBER's queries, with or without labels."),
    _amber_labels,
)
chair_options = together(
    click.option("--instances", type=FILE, required=True, help="COCO's instances file."),
    click.option("--synonyms", type=FILE, required=True, help="CHAIR's synonym list."),
    click.option("--captions", type=FILE, help="COCO's reference captions, which published figures use."),
)


def _questions(what: str, kind: Any = str) -> Decorator:
    return click.option(
        "--questions", type=kind, metavar="FILE", multiple=True, required=True, help=f"{what} Repeatable."
    )


def _images(required: bool) -> Decorator:
    return click.option("--images", type=FOLDER, required=required, help="The folder of photos.")


# By the name of its module in valid_ext.evaluation: a line of help, and options named as `load`'s arguments.
_BENCHMARKS: dict[str, tuple[Any, ...]] = {
    "pope": (
        "Is this object in the photo?",
        _questions("A POPE file, or a Hugging Face copy."),
        _images(False),
        lenient_option,
    ),
    "mme": (
        "MME's paired yes/no questions.",
        _questions("MME's folder, or a Hugging Face copy."),
        lenient_option,
    ),
    "amber": (
        "AMBER's yes/no part.",
        _questions("AMBER's queries.", FILE),
        _amber_labels,
        _images(True),
        lenient_option,
    ),
    "chair": ("Objects that captions invent.", chair_options, _images(True)),
}
_LOADED = ("annotations", "captions", "images", "instances", "lenient", "positive", "synonyms")


def for_benchmarks(group: click.Group, *options: Decorator, names: Iterable[str] = _BENCHMARKS) -> Decorator:
    """Add a function to `group` as a command for each benchmark. It gets `suites`, whose photos all open."""

    def decorate(function: Callable[..., None]) -> Any:
        for name in names:
            summary, *own = _BENCHMARKS[name]
            limit = click.option("--limit", type=COUNT, help="Use only each file's first so many photos.")
            command = together(*own, limit, *options)(_loading(name, function))
            group.command(name, help=f"{summary}\n\n{function.__doc__}")(command)
        return function

    return decorate


def _loading(name: str, function: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(function)
    def command(limit: int | None, questions: Iterable[str | Path] = (), **given: Any) -> None:
        from importlib import import_module

        from valid_ext.evaluation.benchmark import check_photos

        files = {key: given.pop(key) for key in _LOADED if key in given}
        load = functools.partial(import_module(f"valid_ext.evaluation.{name}").load, **files)
        suites: list[Suite] = (
            [suite for source in dict.fromkeys(questions) for suite in load(source)] if questions else load()
        )
        suites = [suite.first_photos(limit) for suite in suites] if limit else suites
        check_photos(suites)
        function(suites=suites, **given)

    return command


asking_options = together(
    click.option("--suffix", help="What follows each question.  [default: Answer yes or no.]"),
    click.option(
        "--batch-size", type=COUNT, default=32, help="Questions a forward; for captions, half as many."
    ),
)
buckets_option = click.option("--buckets", type=COUNT, default=4, help="How many runs of adjacent layers.")
