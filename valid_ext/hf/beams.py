"""What a beam search leaves to mend: sequences that are no results, and streams that stand elsewhere."""

from typing import Any

import torch
from torch import Tensor

from valid_ext.hf.streams import Streams
from valid_ext.hf.transcript import common_start, real_tokens

_RULED_OUT = -5e8  # transformers adds -1e9 to the score of a beam that must not count


def repeat_real_results(output: Any, scores: Tensor, length_penalty: float) -> None:
    """Where the cut left fewer sequences than were asked for, fill their places with the last real one.

    `scores` is `[prompts, beams]`, best first.
    """
    lengths = (output.beam_indices >= 0).sum(1).view(len(scores), -1)
    scores = scores[:, : lengths.shape[1]]
    real = (lengths > 0) & (scores.minimum(scores * lengths**length_penalty) > _RULED_OUT)
    order = real.long().argsort(dim=1, descending=True, stable=True)
    places = torch.arange(real.shape[1], device=real.device).minimum(
        (real.sum(1, keepdim=True) - 1).clamp_min(0)
    )
    rows = (
        order.gather(1, places) + real.shape[1] * torch.arange(len(real), device=real.device)[:, None]
    ).flatten()
    longest = int(lengths.flatten()[rows].max())
    width = output.sequences.shape[1] - output.beam_indices.shape[1] + longest
    output["sequences"], output["beam_indices"] = (
        output.sequences[rows, :width],
        output.beam_indices[rows, :longest],
    )
    if output.sequences_scores is not None:
        output["sequences_scores"] = output.sequences_scores[rows]


def follow_results(streams: Streams, steps: int, tokens: Tensor, mask: Tensor, beams: int) -> None:
    """Give the streams a row for each result, from the live beam that shares most of it."""
    live, each = streams.latest(steps).tolist(), len(tokens) * beams // len(streams)
    rows = []
    for i, result in enumerate(real_tokens(tokens, mask)):
        first = i // each * beams
        shared = [common_start(beam, result) for beam in live[first : first + beams]]
        rows.append(first + shared.index(max(shared)))
    streams.select(rows)
    streams.rewrite(steps, tokens, mask)
