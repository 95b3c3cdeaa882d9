"""The pictures of `valid inspect`."""

import io
import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib as mpl
import torch
from matplotlib.figure import Figure

from valid_ext.hf.trace import Step

_COLOURS = {"raw": "#0072b2", "aligned": "#d55e00"}
_as_text = mpl.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False})


def _png(figure: Figure) -> bytes:
    with io.BytesIO() as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format="png", dpi=110)
        return file.getvalue()


@_as_text
def layers_chart(found: Mapping[str, Any], title: str) -> bytes:
    figure = Figure((13, 4.2), layout="constrained")
    figure.suptitle(f"{title}: {found['questions']} questions")
    entropy, accuracy, rate = figure.subplots(1, 3)
    for shift, (kind, colour) in zip((-0.2, 0.2), _COLOURS.items(), strict=True):
        entropy.plot(found["layers"], found[kind]["entropy"], "o-", color=colour, label=f"{kind} taps")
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
    return _png(figure)


@_as_text
def steps_chart(trace: Sequence[Step], decode: Callable[[int], str], title: str) -> bytes:
    """A line for each step: what each stream predicted, shaded by its weight, and what the contrast chose."""
    names = trace[0].references
    figure = Figure((4 + 1.45 * (len(names) + 2), 1.5 + 0.27 * len(trace)), layout="constrained")
    figure.suptitle(textwrap.shorten(title, 110))
    axes = figure.subplots()
    shade = torch.nn.functional.pad(torch.cat([step.weight for step in trace]), (1, 1))
    image = axes.imshow(shade.numpy(), cmap="Blues", vmin=0, vmax=1.6, aspect="auto")
    for row, step in enumerate(trace):
        likeliest = [step.tokens[0, 0], *step.reference_top[0], step.top_after[0, 0]]
        chance = [step.before[0, 0], *step.reference_top_chance[0], step.top_after_chance[0, 0]]
        for column, (token, p) in enumerate(zip(likeliest, chance, strict=True)):
            changed = column in (0, len(names) + 1) and likeliest[0] != likeliest[-1]
            label = f"{repr(decode(int(token)))[1:-1].strip()[:14]}  {p:.2f}"
            style: dict[str, Any] = {"color": _COLOURS["aligned"], "weight": "bold"} if changed else {}
            axes.text(column, row, label, ha="center", va="center", size=8, **style)
    axes.set_xticks(range(len(names) + 2), ["base", *names, "after"])
    axes.set_yticks(range(len(trace)), labels=map(str, range(1, len(trace) + 1)), size=8)
    axes.tick_params(top=True, labeltop=True, bottom=False, labelbottom=False)
    axes.set(
        ylabel="step",
        xlabel="each stream's likeliest token and its probability; orange where the contrast changed it",
    )
    figure.colorbar(
        image, label="weight in the reference", boundaries=[i / 10 for i in range(11)], shrink=0.6
    )
    return _png(figure)


@_as_text
def step_chart(step: Step, number: int, decode: Callable[[int], str]) -> bytes:
    """One step's distributions over the base's likeliest tokens, as in the paper's Figure 3."""
    count, names = min(6, step.tokens.shape[1]), step.references
    figure = Figure((12, 4.2), layout="constrained")
    bars, entropies = figure.subplots(1, 2, width_ratios=(3, 1))
    series: list[tuple[str, Any, Any]] = [("base", step.before[0], "black")]
    for i, name in enumerate(names):
        series.append(
            (name, step.by_reference[0, i], mpl.colormaps["Blues"](0.3 + 0.6 * (i + 1) / len(names)))
        )
    series.append(("after the contrast", step.after[0], _COLOURS["aligned"]))
    width = 0.85 / len(series)
    for i, (name, chances, colour) in enumerate(series):
        bars.bar(
            [x + (i + 0.5) * width - 0.425 for x in range(count)],
            chances[:count].tolist(),
            width,
            label=name,
            color=colour,
        )
    bars.set_xticks(range(count), [repr(decode(token)) for token in step.tokens[0, :count].tolist()])
    bars.set(title=f"Step {number}", ylabel="probability")
    bars.legend(frameon=False, ncols=2)
    drawn = entropies.barh(names, step.entropy[0].tolist(), color=[colour for _, _, colour in series[1:-1]])
    entropies.bar_label(drawn, [f" {w:.2f}" if w else " dropped" for w in step.weight[0].tolist()])
    entropies.set(title="Entropy, and weight", xlabel="nats")
    entropies.margins(x=0.3)
    return _png(figure)
