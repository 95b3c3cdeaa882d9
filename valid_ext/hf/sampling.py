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
        block = torch.stack(draws, 1).float().clamp_max(1 - 2**-24)
        yield from (
            block.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else block.to(device)
        )


def draw(scores: Tensor, uniform: Tensor | None) -> Tensor:
    """Each row's token, the likeliest if there are no random numbers, or -1 where there is none."""
    return torch.ops.valid.sample(scores, scores[:, None], uniform, alpha=0.0, beta=0.0)[0]


class SeededSampler:
    """A last logits processor. It draws as `torch.ops.valid.sample` does, and leaves no other token."""

    def __init__(self, numbers: Iterator[Tensor], keep_scores: bool) -> None:
        self.numbers, self.keep_scores = numbers, keep_scores
        self.scores: list[Tensor] = []  # what each step drew from

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self.keep_scores:
            self.scores.append(scores)
        tokens = draw(scores, next(self.numbers)).clamp_min(0)
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens[:, None], 0.0)
