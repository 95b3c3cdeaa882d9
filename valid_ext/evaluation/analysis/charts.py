"""The pictures of `valid inspect`."""

import textwrap
from collections.abc import Mapping
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image, ImageOps

from valid_ext.evaluation.reports.drawing import BLUE, ORANGE, styled
from valid_ext.evaluation.text import one_line

_COLOURS = {"raw": BLUE, "aligned": ORANGE}
_TOKENS = 5  # the base's likeliest that get bars, or more to reach the one that won


@styled
def layers_chart(found: Mapping[str, Any], title: str) -> Figure:
    figure = Figure((13, 4.2), layout="constrained")
    figure.suptitle(f"{one_line(title)}: {found['questions']} questions")
    entropy, accuracy, rate = figure.subplots(1, 3)
    for shift, (kind, colour) in zip((-0.2, 0.2), _COLOURS.items(), strict=True):
        entropy.plot(found["layers"], found[kind]["entropy"], "o-", color=colour, label=f"{kind} layers")
        accuracy.plot(found["layers"], found[kind]["accuracy"], "o-", color=colour)
        places = [i + shift for i in range(len(found["buckets"]))]
        rate.bar_label(rate.bar(places, found[kind]["distortion_rate"], 0.4, color=colour), fmt="%.0f")
    for axes in (entropy, accuracy):
        axes.axvline(found["standard"], color="grey", linestyle=":", label="standard layer")
        axes.xaxis.get_major_locator().set_params(integer=True)
    entropy.set(title="Mean entropy of the first token", xlabel="layer", ylabel="nats", ylim=(0, None))
    entropy.legend(frameon=False)
    accuracy.set(title="Accuracy, choosing between yes and no", xlabel="layer", ylabel="%")
    rate.set_xticks(range(len(found["buckets"])), [f"{run[0]}-{run[-1]}" for run in found["buckets"]])
    rate.set(title="Encoding distortion rate", xlabel="bucket of layers", ylim=(0, 105))
    rate.set_ylabel(f"% right of the standard layer's {found['wrong']} mistakes")
    return figure


def _show_photo(axes: Axes, photo: Image.Image, prompt: str) -> None:
    axes.imshow(
        ImageOps.contain(photo, (640, 640)) if min(photo.size) > 640 else photo, interpolation="antialiased"
    )
    axes.set_title(textwrap.fill(one_line(prompt), 40, max_lines=3), size=10)
    axes.set_axis_off()
    axes.set_anchor("N")


def _token(text: str) -> str:
    return repr(text if len(text) <= 14 else f"{text[:13]}\N{HORIZONTAL ELLIPSIS}")


@styled
def steps_chart(found: Mapping[str, Any], photo: Image.Image) -> Figure:
    """A line for each step: what each stream predicted, shaded by its weight, and what the contrast chose."""
    steps = found["steps"]
    names = [reference["name"] for reference in steps[0]["references"]]
    width = 1.5 + 1.45 * (len(names) + 2)
    figure = Figure((3.6 + width, max(3.4, 1 + 0.27 * len(steps))), layout="constrained")
    left, axes = figure.subplots(1, 2, width_ratios=(3.6, width))
    _show_photo(left, photo, found["prompt"])
    shade = [[0, *(reference["weight"] for reference in step["references"]), 0] for step in steps]
    image = axes.imshow(shade, cmap="Blues", vmin=0, vmax=1.6, aspect="auto", interpolation="none")
    for row, step in enumerate(steps):
        for column, stream in enumerate([step["base"], *step["references"], step["after"]]):
            changed = step["changed"] and column in (0, len(names) + 1)
            style: dict[str, Any] = {"color": ORANGE, "weight": "bold"} if changed else {}
            label = f"{_token(stream['token'])[1:-1].strip()}  {stream['probability']:.2f}"
            axes.text(column, row, label, ha="center", va="center", size=8, **style)
    axes.set_xticks(range(len(names) + 2), ["base", *names, "after"])
    axes.set_yticks(range(len(steps)), labels=[str(step["step"]) for step in steps], size=8)
    axes.tick_params(top=True, labeltop=True, bottom=False, labelbottom=False)
    axes.set(
        ylabel="step",
        xlabel="likeliest token and its probability; orange where the contrast changed it",
    )
    figure.colorbar(
        image, label="weight in the reference", boundaries=[i / 10 for i in range(11)], shrink=0.6
    )
    return figure


@styled
def step_chart(found: Mapping[str, Any], number: int, photo: Image.Image) -> Figure:
    """One step's distributions over the base's likeliest tokens, as in the paper's Figure 3."""
    step = found["steps"][number - 1]
    result = step["after"]["probabilities"]
    references, tokens = step["references"], step["tokens"][: max(_TOKENS, result.index(max(result)) + 1)]
    blues = [mpl.colormaps["Blues"](0.3 + 0.6 * (i + 1) / len(references)) for i in range(len(references))]
    figure = Figure((13, 6.6 if references else 4), layout="constrained")
    so_far = one_line("".join(each["after"]["token"] for each in found["steps"][: number - 1]))
    after = f", after “{so_far[-70:]}”" if so_far else ""
    outcome = f"becomes {_token(step['after']['token'])}" if step["changed"] else "stays"
    figure.suptitle(f"Step {number}{after}: {_token(step['base']['token'])} {outcome}")
    layout: Any = [["photo", "bars", "bars"], *([["photo", "entropy", "weight"]] if references else [])]
    axes = figure.subplot_mosaic(layout, width_ratios=(1, 1.2, 1.2), height_ratios=(2, 1)[: len(layout)])
    _show_photo(axes["photo"], photo, found["prompt"])

    series = [
        ("base", step["base"], "black"),
        *((r["name"], r, c) for r, c in zip(references, blues, strict=True)),
    ]
    series.append(("after the contrast", step["after"], ORANGE))
    bars, width = axes["bars"], 0.85 / len(series)
    for i, (name, stream, colour) in enumerate(series):
        places = [x + (i + 0.5) * width - 0.425 for x in range(len(tokens))]
        drawn = bars.bar(places, stream["probabilities"][: len(tokens)], width, label=name, color=colour)
        bars.bar_label(drawn, fmt="%.2f", size=7, rotation=90, padding=2)
    bars.set_xticks(range(len(tokens)), map(_token, tokens))
    bars.set(ylabel="probability")
    bars.margins(y=0.15)
    bars.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    for name, label in {"entropy": "entropy, in nats", "weight": "weight in the reference"}.items():
        if references:
            values = [reference[name] for reference in references]
            drawn = axes[name].barh(
                range(len(values)), values, color=blues, tick_label=[r["name"] for r in references]
            )
            axes[name].bar_label(drawn, fmt="%.2f", padding=3)
            axes[name].set(xlabel=label, xlim=(0, 1.2 * max(values) or 1), ylim=(len(values) - 0.5, -0.5))
    return figure
