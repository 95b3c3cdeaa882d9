"""VCD: contrast with a noised image."""

from dataclasses import dataclass

import torch
from torch import Tensor

from valid_ext.errors import InputError
from valid_ext.methods.method import Method, PerRow
from valid_ext.methods.reference import Reference
from valid_ext.seeds import seed_from


@dataclass(frozen=True)
class Noised(Reference):
    """The pixels after `step` of 1,000 diffusion steps."""

    step: int
    seed: int

    @property
    def signal(self) -> float:
        """The share of the variance that is left."""
        rates = (
            1e-5 + (5e-3 - 1e-5) * torch.linspace(-6, 6, 1000, dtype=torch.float64, device="cpu").sigmoid()
        )
        return float((1 - rates[: self.step + 1]).prod())

    def change_pixels(self, pixels: Tensor) -> Tensor:
        clean, signal = pixels.float().cpu(), self.signal
        generator = torch.Generator().manual_seed(seed_from(b"%d:" % self.seed + clean.numpy().tobytes()))
        noise = torch.randn(clean.shape, generator=generator, device="cpu")
        return signal**0.5 * clean + (1 - signal) ** 0.5 * noise


@dataclass(frozen=True)
class VCD(Method):
    """Contrast with a noised image (arXiv 2311.16922)."""

    alpha: PerRow = 1.0
    beta: PerRow = 0.1
    noise_step: int = 500
    space: str = "logit"
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.noise_step <= 999:
            raise InputError(f"noise_step must be 0 to 999, not {self.noise_step}")

    def references(self) -> tuple[Reference, ...]:
        return (Noised(self.noise_step, self.seed),)
