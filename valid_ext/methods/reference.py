"""What a reference is: the model's own pass, with something changed on the way from photo to logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from valid_ext.vision.architecture import Architecture, Tower
from valid_ext.vision.taps import VisionLayers


class Reference:
    """Subclass it as a frozen dataclass, and override the stages that differ. They are listed in order.

    A reference only says what changes, so that any engine can run it. Equal references run once.
    """

    def change_photo(self, photo: Any) -> Any:
        """A PIL image of the same size, in place of the one that the processor got."""
        return photo

    def change_pixels(self, pixels: Tensor) -> Tensor:
        """One image or tile as the processor made it, `[..., channels, height, width]`, less padding."""
        return pixels

    def vision_layers(self) -> Sequence[int]:
        """The layers that `change_features` reads."""
        return ()

    def change_features(self, layers: VisionLayers) -> Tensor:
        """What the model is to read in place of its standard vision layer."""
        return layers[max(self.vision_layers())]

    def drops_images(self) -> bool:
        """Whether the images' tokens are taken out of the prompt."""
        return False

    def instruction(self) -> str:
        """Text to put before the prompt."""
        return ""

    def early_exit(self) -> tuple[int, bool] | None:
        """The language model's layer to take the logits from, and whether its final norm comes first."""
        return None

    def overrides(self, stage: str) -> bool:
        return getattr(type(self), stage) is not getattr(Reference, stage)

    def has_own_stream(self, tower: Tower, has_images: bool) -> bool:
        """Whether its prompt differs from the base's, so that it needs a KV cache."""
        standard = not self.overrides("change_features") and set(self.vision_layers()) <= {tower.standard}
        pixels = self.overrides("change_photo") or self.overrides("change_pixels")
        return bool(self.instruction()) or (has_images and (pixels or not standard or self.drops_images()))

    def __str__(self) -> str:
        return type(self).__name__.lower()


@dataclass(frozen=True)
class Tap(Reference):
    """The image as another vision layer sees it."""

    layer: int
    align: bool = False

    def __str__(self) -> str:
        return f"layer {self.layer}"

    def vision_layers(self) -> Sequence[int]:
        return (self.layer,)

    def change_features(self, layers: VisionLayers) -> Tensor:
        return layers.align(layers[self.layer]) if self.align else layers[self.layer]

    def has_own_stream(self, tower: Tower, has_images: bool) -> bool:
        is_base = type(self) is Tap and self.layer == tower.standard
        return not is_base and super().has_own_stream(tower, has_images)


@dataclass(frozen=True)
class Exit(Reference):
    """The logits from a layer of the language model, 0 being its embedding. It needs no cache of its own."""

    layer: int
    norm: bool = True

    def __str__(self) -> str:
        return f"exit {self.layer}"

    def early_exit(self) -> tuple[int, bool]:
        return self.layer, self.norm


def check_exits(references: Sequence[Reference], architecture: Architecture) -> None:
    for layer, _ in filter(None, (reference.early_exit() for reference in references)):
        architecture.check_exit(layer)
