"""Each benchmark's options, shared by the commands that read its files."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import click

from valid_ext.cli.options import COUNT, FILE, FOLDER, Decorator, together

# By the name under which `valid_ext.evaluation.load` takes each.
_OPTIONS: dict[str, dict[str, Any]] = {
    "questions": {
        "metavar": "FILE",
        "multiple": True,
        "help": "A question file, MME's folder, or a Hugging Face copy of POPE or MME. Repeatable.",
    },
    "images": {"type": FOLDER, "help": "The folder of photos."},
    "annotations": {"type": FILE, "help": "AMBER's annotations, unless the questions hold labels."},
    "positive": {
        "type": click.Choice(["no", "yes"], case_sensitive=False),
        "default": "no",
        "help": "The positive class: AMBER's scorer takes no, the VaLiD authors' takes yes.",
    },
    "lenient": {"is_flag": True, "help": "Read answers as a person would, not by the official rule."},
    "instances": {"type": FILE, "help": "COCO's instances file."},
    "synonyms": {"type": FILE, "help": "CHAIR's synonym list."},
    "captions": {"type": FILE, "help": "COCO's reference captions, which published figures use."},
    "photos": {
        "type": FILE,
        "help": "The photos to use: a list of ids or file names, or another's captions.",
    },
    "photo_field": {"metavar": "NAME", "help": "The column that names the photo."},
    "question_field": {"metavar": "NAME", "help": "The column that holds the question."},
    "label_field": {"metavar": "NAME", "help": "The column that holds the right answer."},
}


class Benchmark(NamedTuple):
    summary: str
    required: tuple[str, ...]
    optional: tuple[str, ...]


BENCHMARKS = {
    "pope": Benchmark("Is this object in the photo?", ("questions",), ("images", "lenient")),
    "mme": Benchmark("MME's paired yes/no questions.", ("questions",), ("lenient",)),
    "amber": Benchmark(
        "AMBER's yes/no part.", ("questions",), ("annotations", "positive", "images", "lenient")
    ),
    "chair": Benchmark(
        "Objects that captions invent.", ("instances", "synonyms"), ("captions", "photos", "images")
    ),
    "custom": Benchmark(
        "Your own table of photo, question and, if you have it, answer.",
        ("questions",),
        ("images", "photo_field", "question_field", "label_field"),
    ),
}


def data_options(required: Iterable[str] = (), optional: Iterable[str] = ()) -> Decorator:
    """Hands a command these options as one dictionary, `data`."""
    names = dict.fromkeys(required, True) | dict.fromkeys(optional, False)
    options = [
        click.option(f"--{n.replace('_', '-')}", required=needed, **_OPTIONS[n])
        for n, needed in names.items()
    ]

    def decorate(function: Callable[..., Any]) -> Any:
        @functools.wraps(function)
        def command(**given: Any) -> Any:
            data = {name: given.pop(name) for name in names}
            return function(data=data, **given)

        return together(*options)(command)

    return decorate


limit_option = click.option("--limit", type=COUNT, help="Use only each file's first so many photos.")


def load_with_photos(benchmark: str, limit: int | None, **data: Any) -> list[Any]:
    """The suites, once all their photos have opened."""
    from valid_ext.evaluation.benchmarks.catalogue import load
    from valid_ext.evaluation.benchmarks.suite import check_photos

    suites = load(benchmark, limit=limit, **data)
    check_photos(suites)
    return suites


def for_benchmarks(group: click.Group, *options: Decorator, names: Iterable[str] = BENCHMARKS) -> Decorator:
    """Add a function to `group` as a command for each benchmark. It gets `suites`, whose photos all open."""

    def decorate(function: Callable[..., None]) -> Any:
        for name in names:

            def command(data: dict[str, Any], limit: int | None, name: str = name, **given: Any) -> None:
                function(suites=load_with_photos(name, limit, **data), **given)

            summary, *own = BENCHMARKS[name]
            whole = together(data_options(*own), limit_option, *options)(command)
            group.command(name, help=f"{summary}\n\n{function.__doc__}")(whole)
        return function

    return decorate


asking_options = together(
    click.option("--suffix", help="What follows each question.  [default: Answer yes or no.]"),
    click.option(
        "--batch-size", type=COUNT, default=32, help="Questions in a batch; for captions, half as many."
    ),
)
buckets_option = click.option(
    "--buckets", type=COUNT, default=4, help="Split the vision layers into so many groups."
)
