"""The figures that the VaLiD paper publishes, to stand beside those of a run under its protocol.

published.csv holds Tables 2, 3 and 8 of Wang, Gao and Sang, arXiv 2411.15839: a line for each model, set of
questions and metric, and a column for each method.
"""

import csv
import re
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from valid_ext.evaluation.benchmarks.amber import Amber
from valid_ext.evaluation.benchmarks.mme import Mme
from valid_ext.evaluation.benchmarks.pope import Pope
from valid_ext.evaluation.benchmarks.suite import Suite
from valid_ext.evaluation.comparing.compare import Row

# POPE's own file names, or a category of its Hugging Face copy, which is of COCO.
_POPE = re.compile(r"(?:coco_pope_|(aokvqa|gqa)_pope_(?:seem_)?)?(random|popular|adversarial)")
_COLUMNS = {"plain": "plain", "vcd": "vcd", "m3id_ungated": "m3id", "ritual": "ritual", "valid": "valid"}


def add_published(row: Row, method: str, suite: Suite, settings: Mapping[str, Any]) -> None:
    """Give the row of a method, in a run with these settings, the paper's figures if it has any."""
    model, column = settings.get("paper_model"), _COLUMNS.get(method)
    if not (model and column):
        return
    text = files(__package__).joinpath("published.csv").read_text(encoding="utf-8")
    scores = {
        line["metric"]: float(line[column])
        for line in csv.DictReader(text.splitlines())
        if (line["model"], line["questions"]) == (model, _questions(suite))
        and line["metric"] in row["scores"]
    }
    if isinstance(suite, Amber) and suite.positive != "yes":  # the paper's F1 is of the other class
        scores = {name: value for name, value in scores.items() if not name.endswith("f1")}
    if scores:
        row["published"] = {"model": model, "scores": scores}


def _questions(suite: Suite) -> str | None:
    if isinstance(suite, Pope) and (found := _POPE.fullmatch(suite.name.lower())):
        return f"{found[1] or 'coco'} {found[2]}"
    return "amber" if isinstance(suite, Amber) else "mme" if isinstance(suite, Mme) else None
