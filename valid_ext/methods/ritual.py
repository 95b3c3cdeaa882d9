"""RITUAL: blend in a randomly changed photo."""

import random
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from valid_ext.errors import InputError
from valid_ext.methods.method import Method, PerRow, call_op
from valid_ext.methods.reference import Reference
from valid_ext.op.rule import MAX_ALPHA
from valid_ext.seeds import seed_from


@dataclass(frozen=True)
class Augmented(Reference):
    """The photo after one random change that keeps its size, and so its tokens."""

    seed: int

    def change_photo(self, photo: Any) -> Any:
        from torchvision.transforms.v2 import functional as tf

        draw = random.Random(seed_from(b"%d:" % self.seed + photo.tobytes()))
        kind, photo = draw.randrange(6), photo.convert("RGB")
        if kind < 2:
            return (tf.horizontal_flip, tf.vertical_flip)[kind](photo)
        if kind == 2:
            return tf.rotate(photo, draw.uniform(-180, 180))
        if kind == 3:
            for adjust in draw.sample(
                [tf.adjust_brightness, tf.adjust_contrast, tf.adjust_saturation, tf.adjust_hue], 4
            ):
                photo = adjust(
                    photo, draw.uniform(-0.5, 0.5) if adjust is tf.adjust_hue else draw.uniform(0, 2)
                )
            return photo
        if kind == 4:
            return tf.gaussian_blur(photo, 13, draw.uniform(1.5, 2))
        area, ratio = draw.uniform(0.08, 1) * photo.width * photo.height, (4 / 3) ** draw.uniform(-1, 1)
        width = max(1, min(photo.width, round((area * ratio) ** 0.5)))
        height = max(1, min(photo.height, round((area / ratio) ** 0.5)))
        top, left = draw.randint(0, photo.height - height), draw.randint(0, photo.width - width)
        return tf.resized_crop(photo, top, left, height, width, [photo.height, photo.width])


@dataclass(frozen=True)
class RITUAL(Method):
    """Add `weight` times the logits for a randomly changed photo (arXiv 2405.17821).

    It changes the raw photo, so beside the inputs pass `images=`, the PIL images, and `preprocess=`,
    a function that makes the inputs from such images.
    """

    weight: float = 3.0
    beta: PerRow = 0.1
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.weight <= MAX_ALPHA:
            raise InputError(f"weight must be at least 0 and at most 1e6, not {self.weight}")

    def references(self) -> tuple[Reference, ...]:
        return (Augmented(self.seed),)

    def op_arguments(self, logits: Tensor, step: int) -> dict[str, Any]:
        return {"alpha": -self.weight / (1 + self.weight), "beta": self.beta, "space": "logit"}

    def contested(self, logits: Tensor, step: int) -> Tensor:
        return call_op(torch.ops.valid.contested, logits, beta=self.beta)

    def contrast(self, logits: Tensor, layer_logits: Tensor, step: int) -> Tensor:
        return (super().contrast(logits, layer_logits, step) * (1 + self.weight)).log_softmax(-1)
