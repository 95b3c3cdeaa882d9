"""`valid tune`: choose VaLiD's settings on a validation set."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from valid_ext.cli.data import asking_options, buckets_option, for_benchmarks
from valid_ext.cli.options import COUNT, Group, ModelChoice, model_options, progress, refuse_to_replace
from valid_ext.cli.terminal import echo
from valid_ext.errors import InputError

if TYPE_CHECKING:
    from valid_ext.evaluation.benchmark import Suite


@click.group(cls=Group)
def tune() -> None:
    """Choose the layers, k, alpha, beta, space and alignment."""


@for_benchmarks(
    tune,
    click.option(
        "--out", type=click.Path(dir_okay=False, path_type=Path), required=True, help="The file to save."
    ),
    buckets_option,
    click.option(
        "--max-new-tokens", type=COUNT, help="The longest caption.  [default: 256; 2048 more to reason]"
    ),
    asking_options,
    model_options,
)
def run(
    suites: list["Suite"],
    out: Path,
    buckets: int,
    max_new_tokens: int | None,
    suffix: str | None,
    batch_size: int,
    model: ModelChoice,
) -> None:
    """Several files are pooled. Every figure printed is for photos that the choice did not see."""
    from valid_ext.evaluation.pope import pool
    from valid_ext.evaluation.selection import FOLDS, select, select_bias

    suite = pool(suites) if suites[0].yes_no else suites[0]
    if len(suite.by_photo) < FOLDS:
        raise InputError(f"tuning needs at least {FOLDS} photos, not {len(suite.by_photo)}")
    refuse_to_replace(out)

    from valid_ext.cli.tables import print_comparison
    from valid_ext.decoding.methods import MaskOnly
    from valid_ext.decoding.settings import FORMAT, describe
    from valid_ext.evaluation import tuning
    from valid_ext.evaluation.asking import Asker
    from valid_ext.evaluation.compare import compare
    from valid_ext.evaluation.files import write_json
    from valid_ext.evaluation.preflight import check_items

    chat = model.load()
    asker = Asker(chat, suite.yes_no, suffix, 1 if suite.yes_no else max_new_tokens, batch_size)
    if suite.yes_no:
        asker.require_first_token("tuning on yes/no questions")
    check_items(asker, suites)
    methods = tuning.candidates(chat.layout, buckets, full=suite.yes_no)
    batches, controls = asker.batches(suite.questions), {}
    if suite.yes_no:
        answers, plain, margins = tuning.first_answers(asker, methods, progress(batches, "every layer"))
        controls["yes-bias"] = select_bias(suite, margins)[1]
    else:
        plain, *answers = (
            [
                text
                for batch in progress(batches, f"{i} of {len(methods)}")
                for text in asker.answers(method, batch)
            ]
            for i, method in enumerate([MaskOnly(0.0), *methods])
        )
    best, held_out = select(suite, answers)
    table = {
        "greedy": plain,
        **controls,
        "paper": answers[methods.index(tuning.paper(chat.layout))],
        "default": answers[0],
        "tuned": held_out,
    }
    rows = compare(suite, {name: [texts] for name, texts in table.items()}, "greedy")
    print_comparison(suite, rows, {})

    differences = rows[-1]["differences"]
    beats = (
        differences["accuracy"]["interval"][0] > 0
        if suite.yes_no
        else differences["chair_i"]["interval"][1] < 0
    )
    record = {
        "method": describe(methods[best]),
        "beats_greedy": beats,
        "model": model.record(chat),
        "held_out": rows,
    }
    data: dict[str, str] = {}
    for number, each in enumerate(suites, 1):
        data[f"{each.name} ({number})" if each.name in data else each.name] = each.digest()
    write_json(out, FORMAT | record | {"data": data})
    echo(f"'tuned' is cross-validated by photo. The best of {len(methods)} on all photos, saved in {out}:")
    echo(f"  {methods[best]}")
    if not beats:
        echo("Nothing beats greedy decoding here: the held-out interval does not exclude zero or a loss.")
