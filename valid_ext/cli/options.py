"""The options that choose a model and a method, and what they make."""

import dataclasses
import functools
import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from valid_ext.errors import InputError
from valid_ext.evaluation.runs.processes import place

if TYPE_CHECKING:
    from valid_ext.hf.pipeline import Pipeline
    from valid_ext.methods import Method

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"
METHOD_HELP = "Such as plain, valid, vcd, valid+vcd, 'valid(alpha=0.5)' or 'my_module:Blur(radius=3)'."
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
COUNT = click.IntRange(min=1)

Decorator = Callable[[Callable[..., Any]], Any]


class Command(click.Command):
    """Refuses an option that is given twice, of which click would keep the last."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        for option, uses in Counter(self.make_parser(ctx).parse_args(list(args))[2]).items():
            if uses > 1 and not option.multiple and not ctx.resilient_parsing:
                name = "/".join([*option.opts, *option.secondary_opts])
                hint = ", with commas between its values" if isinstance(option.type, Listed) else ""
                raise click.UsageError(f"{name} is given {uses} times; give it once{hint}", ctx)
        return super().parse_args(ctx, args)


class Group(click.Group):
    command_class = Command


def refuse_to_replace(*paths: Path) -> None:
    """Called before the work whose results go to these paths. It makes their folders."""
    for path in paths:
        if os.path.lexists(path):
            raise InputError(f"{path} exists; remove it or choose another --out")
        path.parent.mkdir(parents=True, exist_ok=True)


def together(*options: Decorator) -> Decorator:
    return lambda function: functools.reduce(lambda f, option: option(f), reversed(options), function)


def bundled(name: str, kind: Any, *options: Decorator) -> Decorator:
    """Hand a command the options named as the dataclass `kind`'s fields as one argument, `name`."""

    def decorate(function: Callable[..., Any]) -> Any:
        @functools.wraps(function)
        def command(**given: Any) -> Any:
            bundle = kind(**{field.name: given.pop(field.name) for field in dataclasses.fields(kind)})
            return function(**given, **{name: bundle})

        return together(*options)(command)

    return decorate


class Listed(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    name = "a,b,..."

    def __init__(self, item: Any) -> None:
        self.item = item

    def convert(self, value: Any, param: Any, ctx: Any) -> tuple[Any, ...]:
        return tuple(dict.fromkeys(self.item.convert(part.strip(), param, ctx) for part in value.split(",")))


@dataclasses.dataclass(frozen=True)
class ModelChoice:
    model: str
    device: str | None
    dtype: str | None
    image_splitting: bool
    max_image_tokens: int | None
    blocks: str | None
    standard_layer: int
    norm: str | None
    also_layers: tuple[int, ...] | None

    def load(self) -> "Pipeline":
        import torch
        import transformers

        from valid_ext.hf.pipeline import Pipeline
        from valid_ext.vision.architecture import Tower

        transformers.logging.set_verbosity_error()
        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        if not self.blocks and (self.norm or self.also_layers or self.standard_layer != -1):
            raise InputError("--standard-layer, --also-layers and --norm go with --blocks")
        device = self.device
        if device is None and place()[1] > 1 and "LOCAL_RANK" in os.environ and torch.cuda.is_available():
            device = f"cuda:{os.environ['LOCAL_RANK']}"
        tower = (
            Tower(self.blocks, self.standard_layer, self.norm, self.also_layers or ())
            if self.blocks
            else None
        )
        return Pipeline.load(
            self.model,
            device=device,
            dtype=self.dtype,
            image_splitting=self.image_splitting,
            max_image_tokens=self.max_image_tokens,
            tower=tower,
        )

    def record(self, pipeline: "Pipeline") -> dict[str, Any]:
        """What of the model decides its answers."""
        from valid_ext.evaluation.runs.checkpoints import describe_model

        return describe_model(self.model, pipeline, self.image_splitting)


_loading = together(
    click.option(
        "--device", help="Such as cpu, cuda:1, or auto to spread the model.  [default: a GPU if any]"
    ),
    click.option(
        "--dtype",
        type=click.Choice(["float32", "bfloat16", "float16"]),
        help="[default: on a GPU the checkpoint's; on a CPU bfloat16 if it is native, else float32]",
    ),
    click.option(
        "--image-splitting/--no-image-splitting", default=True, help="Tiles show more detail, slowly."
    ),
    click.option("--max-image-tokens", type=COUNT, help="Tile or resize a photo to at most so many tokens."),
    click.option("--blocks", metavar="MODULE", help="An unlisted architecture's list of vision blocks."),
    click.option("--standard-layer", default=-1, help="With --blocks: the layer that the model reads."),
    click.option(
        "--also-layers", type=Listed(click.INT), help="With --blocks: earlier ones that it reads too."
    ),
    click.option("--norm", metavar="MODULE", help="With --blocks: the norm after them, if any."),
)
_named = click.option(
    "--model",
    default=DEFAULT_MODEL,
    metavar="NAME_OR_FOLDER",
    help="A transformers model, or a PEFT adapter.",
)
model_options = bundled("model", ModelChoice, _named, _loading)
model_argument = bundled("model", ModelChoice, click.argument("model"), _loading)


@dataclasses.dataclass(frozen=True)
class MethodChoice:
    settings: Path | None
    layers: Sequence[int] | None
    k: int | None
    alpha: float | None
    beta: float | None
    space: str | None
    renormalize: bool | None
    align: bool | None
    noise_step: int | None

    def build(self, text: str, *, yes_no: bool = False, paper: bool = False) -> dict[str, "Method"]:
        """The methods of a list with commas between, by name.

        An option applies to each method that has such a setting and does not spell it out.
        """
        from valid_ext.methods import load_settings
        from valid_ext.methods.m3id import yes_no_settings
        from valid_ext.methods.syntax import parse_methods

        options = {name: value for name, value in dataclasses.asdict(self).items() if value is not None}
        unused = set(options)
        tuned = load_settings(options.pop("settings")) if self.settings else None

        def adjust(name: str, method: "Method", spelt: dict[str, Any]) -> "Method":
            if name == "plain":
                return method
            defaults = yes_no_settings(name) if yes_no else {}
            if name == "valid" and tuned:
                method = tuned
                unused.discard("settings")
            elif name == "valid":
                defaults["paper"] = paper
            fields = {field.name for field in dataclasses.fields(method)} - spelt.keys()
            own = {key: value for key, value in options.items() if key in fields}
            unused.difference_update(own)
            return dataclasses.replace(method, **defaults | own | spelt)

        if ":" in text:  # as `python -m` does, but last, so that a stray file hides no library
            sys.path.append(str(Path.cwd()))
        built = parse_methods(text, allow_import=True, adjust=adjust)
        if unused:
            option = min(unused).replace("_", "-")
            raise InputError(f"--{option} is no setting of {' or '.join(built)}, or is spelt out there")
        if any(method.row_counts() for method in built.values()):
            raise InputError("a command takes one alpha and one beta for each method, not a list")
        return built

    def build_one(self, text: str) -> tuple[str, "Method"]:
        first, *others = self.build(text).items()
        if others:
            raise InputError("--method takes one method")
        return first


method_options = bundled(
    "choice",
    MethodChoice,
    click.option("--settings", type=FILE, help="VaLiD's settings, as `valid tune` saved them."),
    click.option("--layers", type=Listed(click.INT), help="VaLiD's vision layers; 0 is the patch embedding."),
    click.option("--k", type=int, help="How many of those layers to average, least sure first."),
    click.option("--alpha", type=float, help="The contrast's strength."),
    click.option("--beta", type=float, help="Drop tokens less likely than this share of the top one."),
    click.option(
        "--space", type=click.Choice(["prob", "logit"]), help="Subtract probabilities, or their logarithms."
    ),
    click.option("--renormalize/--no-renormalize", default=None, help="Make the kept weights sum to 1."),
    click.option(
        "--align/--no-align", default=None, help="Rescale each candidate layer to resemble the standard one."
    ),
    click.option("--noise-step", type=int, help="VCD's diffusion step, 0 to 999."),
)
method_option = click.option("--method", metavar="METHOD", default="valid", help=METHOD_HELP)
photo_arguments = together(click.argument("image", type=FILE), click.argument("prompt"))
