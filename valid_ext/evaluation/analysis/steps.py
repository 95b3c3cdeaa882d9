"""One answer's trace as plain data: what each stream predicted at each step, and what the contrast chose."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from valid_ext.hf.trace import Step


def describe_steps(
    trace: Sequence[Step], decode: Callable[[int], str], prompt: str, answer: str
) -> dict[str, Any]:
    """The step that `mattered_most` has the largest `effect`, among those `changed` if there are any."""
    steps = [{"step": number, **_describe(step, decode)} for number, step in enumerate(trace, 1)]
    most = max(steps, key=lambda step: (step["changed"], step["effect"]))
    return {"format": 1, "prompt": prompt, "answer": answer, "mattered_most": most["step"], "steps": steps}


def _describe(step: Step, decode: Callable[[int], str]) -> dict[str, Any]:
    def likeliest(token: Tensor, probability: Tensor) -> dict[str, Any]:
        return {"token": decode(int(token)), "probability": float(probability)}

    before, after = step.before[0], step.after[0]
    # The plausibility cut moves probability by itself, so the base is compared only where the result has any.
    cut = before * (before >= before[after > 0].min()) if after.any() else before
    references = [
        {"name": name, "entropy": float(step.entropy[0, i]), "weight": float(step.weight[0, i])}
        | likeliest(step.reference_top[0, i], step.reference_top_chance[0, i])
        | {"probabilities": step.by_reference[0, i].tolist()}
        for i, name in enumerate(step.references)
    ]
    return {
        "changed": bool(step.top_after[0, 0] != step.tokens[0, 0] and step.top_after_chance[0, 0] > after[0]),
        "effect": float((after / after.sum().clamp_min(1e-30) - cut / cut.sum()).abs().sum() / 2),
        "tokens": [decode(token) for token in step.tokens[0].tolist()],
        "base": likeliest(step.tokens[0, 0], before[0]) | {"probabilities": before.tolist()},
        "references": references,
        "after": likeliest(step.top_after[0, 0], step.top_after_chance[0, 0])
        | {"probabilities": after.tolist()},
    }
