"""Time the op on this machine's GPU or CPU, and write its table and chart: `python -m bench.op`."""

import json
import os
import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import pytest
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter

from bench.cases import HEADLINE
from bench.measure import copy_bandwidth, hardware, save

Timings = dict[tuple[str, str], dict[str, dict[str, float]]]  # by group and case, then by variant
_WEIGHED = ("op", "sample", "compile")


def run() -> Timings:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        options = ["--benchmark-max-time=0.15", "--benchmark-min-rounds=3", "--benchmark-quiet"]
        if pytest.main(
            [
                str(Path(__file__).with_name("test_op.py")),
                "-qx",
                f"--benchmark-json={report}",
                *options,
                *sys.argv[1:],
            ]
        ):
            raise SystemExit(1)
        runs = json.loads(report.read_text())["benchmarks"]
    timings: Timings = defaultdict(dict)
    for each in runs:
        info = each["extra_info"]
        found = {
            "us": round(1e6 * each["stats"]["median"] / info["calls"], 2),
            "peak": info["peak"],
            "bytes": info["bytes"],
        }
        variants = timings[info["group"], info["case"]]
        variants[info["variant"]] = min(
            variants.get(info["variant"], found), found, key=lambda timing: timing["us"]
        )
    return timings


def ratio(variants: dict[str, Any], name: str) -> float:
    """How many times longer a rival takes than our op for the same work, both in a CUDA graph or both not."""
    ours = ("sample" if "sample" in name else "op") + " graph" * name.endswith(" graph")
    return float(variants[name]["us"] / variants[ours]["us"])


def chart(timings: Timings, path: Path) -> None:
    shown = {case: variants for (group, case), variants in timings.items() if group == HEADLINE}
    figure = Figure((9, 1.4 + 0.34 * len(shown)), layout="constrained")
    axes = figure.subplots()
    graph = " graph" * all("compile graph" in variants for variants in shown.values())
    for shift, name, label, colour in (
        (-0.2, "compile", "contrast: logits to log-probabilities", "#0072b2"),
        (0.2, "compile sample", "sample: logits to token", "#e69f00"),
    ):
        ratios = [ratio(variants, name + graph) for variants in shown.values()]
        bars = axes.barh([i + shift for i in range(len(shown))], ratios, 0.4, label=label, color=colour)
        axes.bar_label(bars, fmt=" %.1fx", size=8)
    axes.set_yticks(range(len(shown)), list(shown), size=9)
    axes.set(ylim=(len(shown) - 0.4, -0.6), ylabel="batch x layers x vocabulary")
    axes.xaxis.set_major_formatter(FormatStrFormatter("%gx"))
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(
        f"How much faster than torch.compile the ops are, every row contested\n{hardware()}", size=11
    )
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    timings = run()
    first = next(iter(timings.values()))
    own = [name for name in first if name.startswith(("op", "sample"))]
    rivals = [name for name in first if name.startswith(("compile", "eager"))]
    rows, notes = [], [f"A large copy moves {copy_bandwidth():.0f} GB/s here, reads and writes together."]
    for (group, case), v in timings.items():
        best = v.get("op graph", v["op"])
        rows.append(
            [
                group,
                case,
                *(f"{v[name]['us']:,.1f}" for name in own),
                f"{best['bytes'] / best['us'] / 1e3:.0f}",
                f"{best['us'] / v['floor']['us']:.1f}",
                *(f"{ratio(v, name):.1f}" for name in rivals),
                *(f"{v[name]['peak'] / 1e6:.1f}" for name in _WEIGHED),
            ]
        )
        if others := [name for name in v if name not in (*own, *rivals, "floor")]:
            times = (f"{_label(name)} {v[name]['us']:,.1f}" for name in ("op", "eager", *others))
            notes.append(f"At {case}, in us: {', '.join(times)}.")
    for name in rivals:
        ratios = [ratio(v, name) for (group, _), v in timings.items() if group == HEADLINE]
        notes.append(
            f"Against {name}, {HEADLINE}: {min(ratios):.1f}x to {max(ratios):.1f}x, "
            f"geometric mean {geometric_mean(ratios):.1f}x."
        )
    header = [
        "input",
        "B x L x V",
        *(f"{_label(name)}, us" for name in own),
        "contrast, GB/s",
        "contrast / floor",
    ]
    header += [*(f"{name} / ours" for name in rivals), *(f"{_label(name)}, peak MB" for name in _WEIGHED)]
    isa = os.environ.get("VALID_CPU_ISA")
    page = save(f"op-{isa}" if isa else "op", header, rows, notes)
    if not isa:
        chart(timings, page.with_suffix(".png"))


def _label(variant: str) -> str:
    return re.sub("^op", "contrast", variant)


if __name__ == "__main__":
    main()
