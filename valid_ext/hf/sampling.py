"""Random numbers that belong to a row, so that its batch changes nothing."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

_BLOCK = 64  # steps whose numbers go to the device together


def uniforms(seeds: Sequence[int], device: torch.device) -> Iterator[Tensor]:
    """Each step's float32 number in [0, 1) for each row."""
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    while True:
        draws = [torch.rand(_BLOCK, generator=g, dtype=torch.float64, device="cpu") for g in generators]
        yield from torch.stack(draws, 1).float().clamp_max(1 - 2**-24).to(device)


class SeededSampler:
    """A last logits processor. It draws as `torch.ops.valid.sample` does, and leaves no other token."""

    def __init__(self, numbers: Iterator[Tensor], keep_scores: bool) -> None:
        self.numbers, self.keep_scores = numbers, keep_scores
        self.scores: list[Tensor] = []  # what each step drew from

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self.keep_scores:
            self.scores.append(scores)
        totals = scores.softmax(-1).cpu().double().cumsum(-1)
        tokens = torch.searchsorted(totals, next(self.numbers).cpu()[:, None] * totals[:, -1:], right=True)
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens.to(scores.device), 0.0)
