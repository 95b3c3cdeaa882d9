"""What each vision layer makes of yes/no questions: the paper's analysis."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from valid_ext.evaluation.analysis.tuning import Taps, buckets
from valid_ext.evaluation.benchmarks.suite import Question
from valid_ext.evaluation.runs.runner import BenchmarkRunner
from valid_ext.methods import Tap
from valid_ext.vision.architecture import Architecture


def survey(
    runner: BenchmarkRunner,
    architecture: Architecture,
    bucket_count: int,
    batches: Iterable[Sequence[Question]],
) -> dict[str, Any]:
    """Entropy and accuracy by layer and the distortion rate by bucket, for raw and for aligned taps."""
    layers = list(range(1, architecture.vision_depth + 1))
    method = Taps(tuple(Tap(layer, align) for align in (False, True) for layer in layers))
    entropies, chances, labels = [], [], []
    for batch in batches:
        streams = runner.streams(method, batch)
        layer_logits = streams.glance().unflatten(1, (2, -1))
        entropies.append(torch.ops.valid.contrast_stats(layer_logits[:, :, 0], layer_logits)[1].cpu())
        chances.append(runner.yes_and_no(layer_logits).exp())
        labels += [bool(question.label) for question in batch]
    runs = buckets(architecture, bucket_count)
    found = summarise(
        torch.cat(entropies), torch.cat(chances), torch.tensor(labels), architecture.tower.standard, runs
    )
    return {
        "format": 1,
        "questions": len(labels),
        "layers": layers,
        "standard": architecture.tower.standard,
        "buckets": runs,
        **found,
    }


def summarise(
    entropy: torch.Tensor,
    chances: torch.Tensor,
    labels: torch.Tensor,
    standard: int,
    runs: Sequence[Sequence[int]],
) -> dict[str, Any]:
    """`entropy` is [questions, raw or aligned, layers], and `chances` adds a last dimension: yes or no."""

    def right(layers: Sequence[int]) -> torch.Tensor:
        """Whether the layers' mean distribution prefers the true answer: [questions, 2]."""
        yes, no = chances[:, :, [layer - 1 for layer in layers]].mean(2).unbind(-1)
        return ((yes > no) == labels[:, None]).double()

    wrong = right([standard])[:, 0] == 0
    accuracy = torch.stack([right([layer]).mean(0) for layer in range(1, entropy.shape[2] + 1)], 1)
    rate = torch.stack([right(run)[wrong].sum(0) / max(1, int(wrong.sum())) for run in runs], 1)
    return {"wrong": int(wrong.sum())} | {
        kind: {
            "entropy": entropy[:, i].mean(0).tolist(),
            "accuracy": (100 * accuracy[i]).tolist(),
            "distortion_rate": (100 * rate[i]).tolist(),
        }
        for i, kind in enumerate(("raw", "aligned"))
    }
