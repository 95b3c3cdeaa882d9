"""Where a model keeps its vision blocks and language model, and what is known of each family."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from valid_ext.errors import InputError


@dataclass(frozen=True)
class Tower:
    """A vision encoder's architecture. Layer n is the output of block n, and layer 0 the patch embedding.

    Give one for an architecture that is not listed, and try it with `valid check`.
    """

    blocks: str  # the ModuleList, as `named_modules` names it
    standard: int = -1  # the layer that the model reads; negative counts from the last
    norm: str | None = None  # a norm that it applies to that layer; aligned taps are aligned after it
    also: tuple[int, ...] = ()  # earlier layers that it reads too


@dataclass(frozen=True)
class Family:
    norm: str | None = None  # the last part of its name
    paper_layers: dict[int, range] = field(default_factory=dict)  # by depth
    causal: bool | None = True  # whether a prompt's tokens are blind to the text after them; None if unknown
    chat: bool = True  # whether it needs a chat template


FAMILIES = {
    "gemma3": Family("post_layernorm"),
    "idefics3": Family("post_layernorm"),
    "instructblip": Family("post_layernorm", {39: range(29, 40, 2)}, causal=False, chat=False),
    "internvl": Family("layernorm"),
    "llava": Family(paper_layers={24: range(12, 25, 2)}),
    "llava_next": Family(),
    "llava_onevision": Family(),
    "mistral3": Family("multi_modal_projector.norm"),
    "paligemma": Family("post_layernorm", causal=False, chat=False),
    "qwen2_5_vl": Family("merger.ln_q"),
    "qwen2_vl": Family("merger.ln_q"),
    "qwen3_vl": Family("merger.norm"),
    "qwen_vl": Family(paper_layers={48: range(38, 49, 2)}),
    "smolvlm": Family("post_layernorm"),
}
_UNLISTED = Family(causal=None)
_BLOCKS = re.compile(r"\b(vision_tower|vision_model|visual)\.(.*\.)?(layers?|blocks)$")


@dataclass(frozen=True)
class Architecture:
    """What is found of one model. Its tower counts no layer from the end."""

    tower: Tower
    vision_depth: int
    family: Family
    language_depth: int = 0

    def check(self, layer: int) -> int:
        if not 0 <= layer <= self.vision_depth:
            raise InputError(
                f"layer {layer} is out of range: this model has layers 0 (the patch embedding) to "
                f"{self.vision_depth}, and reads layer {self.tower.standard}"
            )
        return layer

    def paper_layers(self) -> tuple[int, ...]:
        """The paper's for its own models; otherwise seven, evenly from half the depth to the last."""
        even = {(self.vision_depth * (6 + i) + 6) // 12 for i in range(7)}
        return tuple(self.family.paper_layers.get(self.vision_depth, sorted(even)))


def find_architecture(
    model: Any, tower: Tower | None = None, read: int | Sequence[int] | None = None
) -> Architecture:
    """`read` is a call's own `vision_feature_layer`, which overrides the config's."""
    found = list(_modules_in_use(model))
    paths, modules = {name: path for name, path, _ in found}, {name: module for name, _, module in found}
    lists = [name for name, module in modules.items() if isinstance(module, nn.ModuleList)]
    config = model.config
    family = FAMILIES.get(config.model_type, _UNLISTED)
    if tower is None:
        if family is _UNLISTED:
            raise InputError(
                f"{config.model_type} is not a listed vision-language architecture ({', '.join(FAMILIES)}). "
                "If it has a vision encoder, name its blocks and standard layer: `tower=Tower(...)`, or "
                f"--blocks and --standard-layer. Its lists of modules: {', '.join(lists[:8])}"
            )
        blocks = next(filter(_BLOCKS.search, lists))
        read = getattr(config, "vision_feature_layer", -1) if read is None else read
        layers = sorted(n % (len(modules[blocks]) + 1) for n in ([read] if isinstance(read, int) else read))
        deepstack = getattr(config.vision_config, "deepstack_visual_indexes", ())
        norms = (name for name in modules if name.endswith(f".{family.norm}") and "qformer" not in name)
        norm = next(norms, None) if read == -1 else None  # an inner layer is read before the norm
        tower = Tower(blocks, layers[-1], norm, (*layers[:-1], *(i + 1 for i in deepstack)))
    if tower.blocks not in lists:
        raise InputError(
            f"{tower.blocks!r} is not one of this model's lists of modules: {', '.join(lists[:8])}"
        )
    if tower.norm is not None and tower.norm not in modules:
        raise InputError(f"this model has no module {tower.norm!r}")
    depth = len(modules[tower.blocks])
    if not 0 < abs(tower.standard) <= depth:
        raise InputError(f"the standard layer must be 1 to {depth}, or -1 for the last, not {tower.standard}")
    also = tuple(n % (depth + 1) for n in tower.also)
    tower = replace(tower, standard=tower.standard % (depth + 1), also=also)
    tower = replace(tower, blocks=paths[tower.blocks], norm=tower.norm and paths[tower.norm])
    text = config.get_text_config(decoder=True)

    language_depth = getattr(text, "num_decoder_layers", None) or text.num_hidden_layers
    return Architecture(tower, depth, family, language_depth)


def _modules_in_use(module: Any, name: str = "", path: str = "") -> Iterator[tuple[str, str, Any]]:
    """Each module under its usual name, and its path. They differ where PEFT runs a trained copy of one."""
    children = dict(module.named_children())
    if "modules_to_save" in children:
        active = [] if module.disable_adapters else module.active_adapters
        inner = next(
            (f"modules_to_save.{a}" for a in active if a in module.modules_to_save), "original_module"
        )
        yield from _modules_in_use(module.get_submodule(inner), name, f"{path}{inner}.")
        return
    yield name[:-1], path[:-1], module
    for key, child in children.items():
        yield from _modules_in_use(child, f"{name}{key}.", f"{path}{key}.")


def language_model_of(model: Any) -> Any:
    """The module that generates: the model itself, or the whole language model inside an InstructBLIP."""
    inner = getattr(model, "language_model", None)
    return inner if hasattr(inner, "generate") else model


def decoder_path(model: Any) -> str:
    """The name of the module that takes the merged embeddings."""
    return path_of(
        model, model.get_decoder() if language_model_of(model) is model else language_model_of(model)
    )


def path_of(model: Any, part: nn.Module) -> str:
    return next(name for name, module in model.named_modules() if module is part)
