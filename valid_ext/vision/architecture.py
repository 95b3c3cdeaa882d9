"""Where a model keeps its vision blocks and language model, and what is known of each family."""

import inspect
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
    norm: str | None = None  # a norm that it applies to that layer; candidates are aligned after it
    also: tuple[int, ...] = ()  # earlier layers that it reads too


@dataclass(frozen=True)
class Family:
    norm: str | None = None  # the last part of its name
    paper_layers: dict[int, range] = field(default_factory=dict)  # by depth
    causal: bool | None = True  # whether a prompt's tokens are blind to the text after them; None if unknown
    chat: bool = True  # whether it needs a chat template
    stage: str | None = None  # of a convolutional encoder, the end of the name of the stage that is tapped


FAMILIES = {
    "gemma3": Family("post_layernorm"),
    "gemma3n": Family(stage="timm_model.blocks.3"),
    "gemma4": Family(),
    "glm4v": Family("post_layernorm"),
    "glm4v_moe": Family("post_layernorm"),
    "idefics3": Family("post_layernorm"),
    "instructblip": Family("post_layernorm", {39: range(29, 40, 2)}, causal=False, chat=False),
    "internvl": Family("layernorm"),
    "lfm2_vl": Family("post_layernorm"),
    "llama4": Family("layernorm_post"),
    "llava": Family(paper_layers={24: range(12, 25, 2)}),
    "llava_next": Family(),
    "llava_onevision": Family(),
    "mistral3": Family("multi_modal_projector.norm"),
    "paligemma": Family("post_layernorm", causal=False, chat=False),
    "qwen2_5_vl": Family("merger.ln_q"),
    "qwen2_vl": Family("merger.ln_q"),
    "qwen3_5": Family("merger.norm"),
    "qwen3_5_moe": Family("merger.norm"),
    "qwen3_vl": Family("merger.norm"),
    "qwen3_vl_moe": Family("merger.norm"),
    "qwen_vl": Family(paper_layers={48: range(38, 49, 2)}),
    "smolvlm": Family("post_layernorm"),
}
_UNLISTED = Family(causal=None)
_BLOCKS = re.compile(r"\b(vision_tower|vision_model|visual)\.(.*\.)?(layers?|blocks)$")
_IMAGE_MARKS = (
    "image_token_id",
    "vision_start_token_id",
    "vision_end_token_id",
    "boi_token_id",
    "eoi_token_id",
    "image_start_token_id",
    "image_end_token_id",
)


@dataclass(frozen=True)
class Architecture:
    """What is found of one model. Its tower counts no layer from the end."""

    tower: Tower
    vision_depth: int
    family: Family
    language_depth: int = 0

    @property
    def first_layer(self) -> int:
        """A convolutional stage's input has another shape than its output, and so is no layer."""
        return int(self.family.stage is not None)

    def check(self, layer: int) -> int:
        if not self.first_layer <= layer <= self.vision_depth:
            first = self.first_layer or "0 (the patch embedding)"
            raise InputError(
                f"layer {layer} is out of range: this model has layers {first} to "
                f"{self.vision_depth}, and reads layer {self.tower.standard}"
            )
        return layer

    def check_exit(self, layer: int) -> None:
        if not 0 <= layer < self.language_depth:
            raise InputError(
                f"exit {layer} is out of range: this model has exits 0 to {self.language_depth - 1}"
            )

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
    config = model.config
    family = FAMILIES.get(config.model_type, _UNLISTED)
    stages = [name for name in modules if family.stage and name.endswith(family.stage)]
    lists = [name for name, module in modules.items() if isinstance(module, nn.ModuleList)] + stages
    if tower is None:
        if family is _UNLISTED:
            raise InputError(
                f"{config.model_type} is not a listed vision-language architecture ({', '.join(FAMILIES)}). "
                "If it has a vision encoder, name its blocks and standard layer: `tower=Tower(...)`, or "
                f"--blocks and --standard-layer. Its lists of modules: {', '.join(lists[:8])}"
            )
        if (blocks := next(iter(stages or filter(_BLOCKS.search, lists)), None)) is None:
            raise InputError(f"this {config.model_type} has no vision encoder")
        if "vision_feature_layer" not in inspect.signature(type(model).forward).parameters:
            read = -1  # a config may keep the setting from before its family dropped it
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


def earlier_stages(model: Any, tower: Tower) -> list[str]:
    """The names of what only feeds the blocks: the patches' embedding, or earlier convolutional stages."""
    parent, _, own = tower.blocks.rpartition(".")
    if isinstance(model.get_submodule(parent), nn.Sequential) and own.isdigit():
        return [f"{parent}.{i}" for i in range(int(own))]
    encoder = parent.removesuffix(".encoder")  # as CLIP and SigLIP lay it out
    embeds = encoder != parent and isinstance(
        getattr(model.get_submodule(encoder), "embeddings", None), nn.Module
    )
    return [f"{encoder}.embeddings"] if embeds else []


def image_marks(config: Any) -> list[int]:
    """The tokens that a prompt loses with its images: their own, and those around them that are named."""
    marks = [mark for name in _IMAGE_MARKS if (mark := getattr(config, name, None)) is not None]
    if not marks:
        raise InputError("a reference without the image needs a model whose config has an `image_token_id`")
    return marks


def language_model_of(model: Any) -> Any:
    """The module that generates: the model itself, or the whole language model inside an InstructBLIP."""
    inner: Any = getattr(model, "language_model", None)
    # Llama 4 holds a whole language model too, but generates through its own forward.
    delegates = hasattr(inner, "generate") and type(model).generate is not type(inner).generate
    return inner if delegates else model


def decoder_path(model: Any) -> str:
    """The name of the module that takes the merged embeddings."""
    return path_of(
        model, model.get_decoder() if language_model_of(model) is model else language_model_of(model)
    )


def path_of(model: Any, part: nn.Module) -> str:
    return next(name for name, module in model.named_modules() if module is part)
