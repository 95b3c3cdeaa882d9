"""A comparison's charts."""

import itertools
import math
import textwrap
from collections.abc import Iterator

from matplotlib.figure import Figure

from valid_ext.evaluation.benchmarks.chair import Chair, cut_captions
from valid_ext.evaluation.comparing import tables
from valid_ext.evaluation.comparing.comparison import Comparison
from valid_ext.evaluation.reports.drawing import BLUE, GREEN, GREY, ORANGE, styled
from valid_ext.evaluation.text import one_line

_LOWER_IS_BETTER = ("chair_s", "chair_i", "invented", "false_yeses", "misses", "repetition")
_TRADES = {
    ("misses", "false_yeses"): "False yeses against misses. Towards the origin is better.",
    ("recall", "invented"): "Invented objects per caption against recall. Lower and to the right is better.",
}
_PANELS_ACROSS = 3
_CUTS = 12  # points on the line of cut-short captions


def charts(comparison: Comparison) -> Iterator[tuple[str, Figure]]:
    """Each after a sentence that says what it shows."""
    if any(each.keys() & _shown(comparison) for *_, each in tables.differences(comparison.rows)):
        yield (
            "Each difference with its 95% interval. Green is clearly better, and orange clearly worse.",
            _differences(comparison),
        )
    for (x, y), caption in _TRADES.items():
        if all({x, y} <= row["scores"].keys() for row in comparison.rows):
            yield caption, _trade(comparison, x, y)


def _shown(comparison: Comparison) -> list[str]:
    return tables.columns(tables.figures(comparison.rows), comparison.metrics)[0]


def _label(text: str) -> str:
    return textwrap.fill(one_line(text), 40, max_lines=2)


@styled
def _differences(comparison: Comparison) -> Figure:
    changes = tables.differences(comparison.rows)
    names = [name for name in _shown(comparison) if any(name in each for *_, each in changes)]
    down = math.ceil(len(names) / _PANELS_ACROSS)
    figure = Figure((11, down * (0.8 + 0.5 * len(changes))), layout="constrained")
    panels = figure.subplots(down, _PANELS_ACROSS, sharey=True, squeeze=False).flatten()
    for axes, name in zip(panels, names, strict=False):
        for place, change in ((i, each[name]) for i, (*_, each) in enumerate(changes) if name in each):
            low, high = change["interval"] or (change["value"],) * 2
            clear = change["interval"] and (low > 0 or high < 0)
            better = (low > 0) != (name in _LOWER_IS_BETTER)
            colour = GREY if not clear else BLUE if name == "length" else GREEN if better else ORANGE
            axes.plot([low, high], [place] * 2, color=colour, linewidth=2)
            axes.plot(change["value"], place, "o", color=colour)
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set(title=tables.TITLES[name], ylim=(len(changes) - 0.5, -0.5))
        axes.locator_params("x", nbins=5)
    labels = [f"{_label(method)}\nagainst {_label(against)}" for method, against, _ in changes]
    panels[0].set_yticks(range(len(changes)), labels)
    for axes in panels[len(names) :]:
        axes.remove()
    return figure


@styled
def _trade(comparison: Comparison, x: str, y: str) -> Figure:
    figure = Figure((8, max(4, 0.25 * len(comparison.rows))), layout="constrained")
    axes, drawn, labels = figure.subplots(), [], []
    for row, marker in zip(comparison.rows, itertools.cycle("os^Dv<>PX"), strict=False):
        drawn += axes.plot(
            row["scores"][x], row["scores"][y], marker, markersize=9, alpha=0.75, clip_on=False
        )
        labels.append(_label(row["method"]))
    if isinstance(suite := comparison.suite, Chair):
        name = comparison.rows[0]["baseline"]
        first = comparison.answers[name][:1]
        longest = max(len(text.split()) for text in first[0].texts)
        limits = {round(longest * (i + 1) / _CUTS) for i in range(_CUTS)}
        cuts = [suite.score(*cut_captions(first, limit)[0]) for limit in sorted(limits)]
        drawn += axes.plot(
            [each[x] for each in cuts], [each[y] for each in cuts], ":", color=GREY, zorder=0, clip_on=False
        )
        labels.append(_label(f"{name}, cut shorter and shorter"))
    else:
        axes.set_xlim(0, 1.1 * axes.get_xlim()[1] + 1)
    axes.set(xlabel=tables.TITLES[x], ylabel=tables.TITLES[y], ylim=(0, 1.1 * axes.get_ylim()[1]))
    figure.legend(drawn, labels, loc="outside right upper", frameon=False)
    return figure
