"""From a model, files of answers or run folders to tables."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from valid_ext.errors import InputError
from valid_ext.evaluation.answers.mme_results import read_results
from valid_ext.evaluation.answers.replies import Answers, read_answers
from valid_ext.evaluation.benchmarks.catalogue import load
from valid_ext.evaluation.benchmarks.mme import Mme
from valid_ext.evaluation.benchmarks.suite import Suite, check_photos
from valid_ext.evaluation.comparing import tables
from valid_ext.evaluation.comparing.comparison import Comparison
from valid_ext.evaluation.files import write_whole
from valid_ext.evaluation.reports import formats
from valid_ext.evaluation.reports.gather import gather

if TYPE_CHECKING:
    from valid_ext.methods import Method

__all__ = ["Comparison", "Report", "evaluate", "load", "report", "score"]

_FORMATS = {".md": "markdown", ".csv": "csv", ".tex": "latex", ".html": "html", ".json": "json"}


@dataclass(frozen=True)
class Report:
    """A comparison for each set of questions, and the text of them all in each format."""

    comparisons: list[Comparison]

    def only(self, metrics: Iterable[str]) -> Self:
        """The same report, whose tables show only these figures and in this order."""
        wanted = tuple(metrics)
        found = (tables.columns(tables.figures(each.rows)) for each in self.comparisons)
        known = list(dict.fromkeys(name for main, details in found for name in (*main, *details)))
        if unknown := [name for name in wanted if name not in known]:
            raise InputError(f"{unknown[0]} is not among this report's metrics: {', '.join(known)}")
        return replace(self, comparisons=[replace(each, metrics=wanted) for each in self.comparisons])

    def markdown(self) -> str:
        return formats.markdown(self.comparisons)

    def csv(self) -> str:
        return formats.comma_separated(self.comparisons)

    def latex(self) -> str:
        return formats.latex(self.comparisons)

    def json(self) -> str:
        found = [{"title": each.title, "rows": each.rows, "notes": each.notes} for each in self.comparisons]
        return json.dumps({"format": 1, "comparisons": found}, indent=2) + "\n"

    def html(self) -> str:
        """One page that needs no other file: the tables, charts, and each changed answer beside its photo."""
        from valid_ext.evaluation.reports.page import page

        return page(self.comparisons)

    def save(self, *paths: Path | str) -> None:
        """Write new files, each in the format of its suffix: .md, .csv, .tex, .html or .json."""
        files = list(map(Path, paths))
        for path in files:
            if path.suffix.lower() not in _FORMATS:
                raise InputError(f"{path} must end in one of {', '.join(_FORMATS)}")
            if os.path.lexists(path):
                raise InputError(f"{path} exists; remove it or choose another name")
        for path in files:
            text = getattr(self, name := _FORMATS[path.suffix.lower()])()
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, "\ufeff" * (name == "csv") + text)  # Excel takes the mark to mean UTF-8

    def _repr_markdown_(self) -> str:
        return self.markdown()


def evaluate(
    model: Path | str,
    suites: Sequence[Suite],
    out: Path | str,
    methods: "str | Mapping[str, Method]" = "plain,valid",
    *,
    controls: bool = False,
    sample: bool = False,
    seeds: Sequence[int] = (0,),
    suffix: str | None = None,
    max_new_tokens: int | None = None,
    batch_size: int = 32,
    protocol: str | None = None,
    squash: bool = True,
    keep_instruction: bool = False,
    image_splitting: bool = True,
    **loading: Any,
) -> Report:
    """Answer suites from `load` into the run folder `out`, as `valid eval` does.

    `protocol="paper"` takes the paper's prompt, sampling, layers and rule. With it, `squash=False` leaves
    LLaVA's photos at their size, and `keep_instruction=True` keeps MME's own instruction.

    `loading` may give a `device`, a `dtype`, `max_image_tokens` and a `tower`. Under torchrun, only the first
    process's report has comparisons.
    """
    from valid_ext.evaluation.runs.checkpoints import describe_model
    from valid_ext.evaluation.runs.folder import require_room
    from valid_ext.evaluation.runs.options import RunOptions
    from valid_ext.hf.pipeline import Pipeline
    from valid_ext.methods.m3id import yes_no_settings
    from valid_ext.methods.syntax import parse_methods

    paper = protocol == "paper"
    if not paper and protocol is not None:
        raise InputError(f'protocol must be "paper" or None, not {protocol!r}')
    if not paper and (keep_instruction or not squash):
        raise InputError('squash=False and keep_instruction=True go with protocol="paper"')

    def adjust(name: str, method: "Method", spelt: dict[str, Any]) -> "Method":
        defaults = yes_no_settings(name) if suites and suites[0].yes_no else {}
        return replace(method, **defaults | ({"paper": paper} if name == "valid" else {}) | spelt)

    built = parse_methods(methods, allow_import=True, adjust=adjust) if isinstance(methods, str) else methods
    if not (suites and built and seeds and batch_size > 0):
        raise InputError("an evaluation needs a suite, a method, a seed and a batch size of at least 1")
    require_room(Path(out))
    check_photos(suites)
    pipeline = Pipeline.load(str(model), image_splitting=image_splitting, **loading)
    options = RunOptions(
        controls=controls,
        sample=sample,
        seeds=seeds,
        suffix=suffix,
        max_new_tokens=max_new_tokens,
        batch_size=batch_size,
        paper=paper,
        squash=squash,
        keep_instruction=keep_instruction,
    )
    described = describe_model(str(model), pipeline, image_splitting)
    experiment = options.experiment(Path(out), described, pipeline, suites, built)
    return Report(experiment.report() if experiment.answer() else [])


def report(*runs: Path | str, baseline: str | None = None, **data: Any) -> Report:
    """Compare the methods of some run folders, which are only read.

    `data` names the questions and photos as `load` takes them, for a folder of format 1. For a newer one,
    `images` is where its photos have moved.
    """
    if not runs:
        raise InputError("a report needs at least one run folder")
    return Report(gather(list(map(Path, runs)), baseline, data))


def score(
    suites: Sequence[Suite],
    answers: Path | str | Mapping[str, Path | str],
    *,
    partial: bool = False,
    answer_field: str | None = None,
    id_offset: int | None = None,
    lenient: bool = False,
) -> Report:
    """Score a file of answers to suites from `load`, or compare several by name with the first.

    With no suites, the files are MME's results, which hold their own questions; `lenient` is for those.
    """
    named = answers if isinstance(answers, Mapping) else {str(answers): answers}

    def read(path: Path, suite: Suite | None) -> Answers:
        if suite is None or (isinstance(suite, Mme) and path.is_dir()):
            return read_results(path, answer_field, lenient=getattr(suite, "lenient", lenient))
        found = read_answers(path, suite, partial, answer_field, id_offset)
        if len(suites) > 1 and not found.confirmed:
            raise InputError(
                f"no prompt in {path} tells which of {', '.join(each.name for each in suites)} it answers; "
                "give one --questions, or one --category of a Hugging Face copy"
            )
        return found

    each: Sequence[Suite | None] = suites or [None]
    return Report(
        [Comparison.of_files({n: read(Path(p), suite) for n, p in named.items()}) for suite in each]
    )
