"""How long free text is, and how much of it repeats."""

import re

from valid_ext.evaluation.benchmarks.suite import Numbers, Totals, percent, ratio

_RUN = 4  # repetition is counted in sequences of this many words


def wording_counts(text: str) -> dict[str, int]:
    words = re.findall(r"\w+", text.lower())
    runs = [tuple(words[i : i + _RUN]) for i in range(len(words) - _RUN + 1)]
    return {"texts": 1, "words": len(text.split()), "runs": len(runs), "repeats": len(runs) - len(set(runs))}


def wording_metrics(totals: Totals) -> dict[str, Numbers]:
    return {
        "length": ratio(totals["words"], totals["texts"]),
        "repetition": percent(totals["repeats"], totals["runs"]),
    }
