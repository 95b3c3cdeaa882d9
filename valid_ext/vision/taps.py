"""Records a vision encoder's layers in one pass, and replays them so that the model reads another.

In a replay the blocks only hand back the recording, so whatever follows them (norm, projector, Q-Former,
merger, packing) is the model's own code. Both rewire the model that they are given, so give them a copy.
"""

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

from valid_ext.errors import InputError
from valid_ext.vision.architecture import Tower, earlier_stages

Align = Callable[[Tensor, Tensor], Tensor]  # features and their target


class VisionLayers:
    """A batch's vision layers by number, each after the norm that the model gives its standard layer."""

    def __init__(self, outputs: dict[int, Tensor], standard: int, norm: Any, align: Align) -> None:
        self._outputs, self._standard, self._norm, self._align = outputs, standard, norm, align
        self._normed: dict[int, Tensor] = {}

    def __getitem__(self, layer: int) -> Tensor:
        if layer not in self._outputs:
            raise InputError(f"a reference reads layer {layer}, which its `vision_layers` does not name")
        if layer not in self._normed:
            output = self._outputs[layer]
            normed = output if self._norm is None else self._norm(output)
            # A reference may change it in place, and the recording serves others.
            self._normed[layer] = output.clone() if normed is output else normed
        return self._normed[layer]

    def align(self, features: Tensor) -> Tensor:
        """With each channel's mean and deviation, over each image's patches, those of the standard layer."""
        return self._align(features, self[self._standard])


def rewired_paths(model: Any, tower: Tower) -> list[str]:
    """The modules that a recording or a replay changes, with each of the blocks. A copy must own them."""
    return [tower.blocks, tower.norm or tower.blocks, *earlier_stages(model, tower)]


class Recording:
    """The outputs of these layers, and of those that the model reads, in `model`'s next pass."""

    def __init__(self, model: Any, tower: Tower, layers: Collection[int]) -> None:
        self._tower, self.layers = tower, {*layers, tower.standard, *tower.also}
        self._outputs: dict[int, Tensor] = {}
        self._in_tuple = False  # whether the blocks wrap their output
        blocks = model.get_submodule(tower.blocks)
        for layer in self.layers:
            blocks[max(layer - 1, 0)].register_forward_hook(self._recorder(layer), with_kwargs=True)
        self._stages: dict[str, Tensor] = {}
        for name in earlier_stages(model, tower):
            model.get_submodule(name).register_forward_hook(
                lambda _, __, output, name=name: self._stages.update({name: output})
            )

    def _recorder(self, layer: int) -> Callable[..., None]:
        def hook(_: Any, arguments: tuple[Any, ...], named: dict[str, Any], output: Any) -> None:
            if layer in self._outputs:
                raise InputError("this model runs its vision blocks more than once a prompt: not supported")
            self._in_tuple = isinstance(output, tuple)
            if layer:
                self._outputs[layer] = output[0] if self._in_tuple else output
            else:
                name = "hidden_state" if "hidden_state" in named else "hidden_states"  # as in Llama 4
                self._outputs[layer] = arguments[0] if arguments else named[name]

        return hook

    def require_complete(self) -> None:
        if self.layers - self._outputs.keys():
            raise InputError(f"the images never reached {self._tower.blocks}: are those the vision blocks?")

    def replay(self, model: Any, last: int, change: Callable[[VisionLayers], Tensor], align: Align) -> None:
        """Have `model` read what `change` makes, as if its blocks after `last` were identities."""
        tower, outputs = self._tower, self._outputs
        norm = model.get_submodule(tower.norm) if tower.norm else None
        layers = VisionLayers(outputs, tower.standard, norm, align)
        features, own = change(layers), layers[last]
        if features.shape != own.shape:
            raise InputError(f"`change_features` must return {list(own.shape)}, not {list(features.shape)}")
        features = features.to(own)
        tapped = features if norm is None else outputs[last]
        for n, block in enumerate(model.get_submodule(tower.blocks), 1):
            output = outputs[n] if n in tower.also and n < last else tapped
            block.forward = _constant((output,) if self._in_tuple else output)
        for name, output in self._stages.items():
            model.get_submodule(name).forward = _constant(output)
        if norm is not None:
            # InstructBLIP also norms its class token.
            norm.register_forward_hook(
                lambda _, __, output: (
                    features.reshape(output.shape) if output.numel() == own.numel() else None
                )
            )


def _constant(output: Any) -> Callable[..., Any]:
    return lambda *_, **__: output
