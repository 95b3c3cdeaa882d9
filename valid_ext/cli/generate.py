"""`valid generate` and `valid check`: photos through one model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from valid_ext.cli.options import (
    COUNT,
    FILE,
    Command,
    MethodChoice,
    ModelChoice,
    method_option,
    method_options,
    model_argument,
    model_options,
)
from valid_ext.cli.terminal import echo
from valid_ext.errors import InputError


@click.command(cls=Command)
@click.argument("images", metavar="IMAGE...", type=FILE, nargs=-1)
@click.argument("prompt")
@click.option("--system", metavar="TEXT", help="A system prompt, to go before the question.")
@model_options
@method_option
@method_options
@click.option(
    "--compare", is_flag=True, help="Show the answer beside plain decoding's. --method may then list several."
)
@click.option(
    "--distrust", is_flag=True, help="Score each thing that the answer names, and mark the doubtful."
)
@click.option("--json", "as_json", is_flag=True, help="Print each answer, and any scores, as JSON.")
@click.option("--max-new-tokens", type=COUNT, default=256, help="The longest answer.")
@click.option("--temperature", type=click.FloatRange(min=0), default=0.0, help="Sample at this; 0 is greedy.")
@click.option(
    "--seed", type=click.IntRange(0, 2**32), default=0, help="For sampling, noise and augmentation."
)
def generate(
    images: tuple[Path, ...],
    prompt: str,
    system: str | None,
    model: ModelChoice,
    method: str,
    choice: MethodChoice,
    compare: bool,
    distrust: bool,
    as_json: bool,
    max_new_tokens: int,
    temperature: float,
    seed: int,
) -> None:
    """Answer PROMPT about one IMAGE or several."""
    if not images:  # click gives a lone argument to PROMPT, whichever the user left out
        raise click.UsageError('Give a photo and then a prompt, as in: photo.jpg "Describe this image."')

    from valid_ext.photos import open_photo

    photos = [open_photo(image) for image in images]

    from valid_ext.methods import MaskOnly

    methods = ({"plain": MaskOnly(0.0)} if compare else {}) | choice.build(method)
    if len(methods) > 1 and not compare:
        raise InputError("--method names several methods; add --compare to see them side by side")
    pipeline = replace(model.load(), system=system)
    if distrust:
        from valid_ext.hf.questioning import pipeline_to_ask

        pipeline_to_ask(
            pipeline.model, pipeline.processor, pipeline.tower
        )  # refuses before the answer's work
    settings: dict[str, Any] = {"max_new_tokens": max_new_tokens, "seeds": [seed]}
    if temperature:
        settings |= {"do_sample": True, "temperature": temperature, "top_k": 0}
    streamed = not (compare or distrust or as_json)
    if streamed:
        from transformers import TextStreamer

        class Streamer(TextStreamer):
            def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
                echo(text, nl=stream_end)

        settings["streamer"] = Streamer(
            pipeline.processor.tokenizer, skip_prompt=True, skip_special_tokens=True
        )
    answers = {
        name: pipeline.answers(pipeline.streams(each.seeded(seed), [photos], [prompt]), **settings)[0]
        for name, each in methods.items()
    }
    if streamed:
        return
    from valid_ext.cli.answers import print_answers, print_json
    from valid_ext.hf.distrusting import distrust as score

    mentions = {
        name: score(pipeline.model, pipeline.processor, photos, text, tower=pipeline.tower)
        for name, text in answers.items()
        if distrust
    }
    (print_json if as_json else print_answers)(answers, mentions)


@click.command(cls=Command)
@click.option("--image", type=FILE, help="The photo to try.  [default: a generated pattern]")
@model_argument
def check(image: Path | None, model: ModelChoice) -> None:
    """Check that MODEL's vision layers are read rightly.

    The layer that the model reads must reproduce its logits, and other layers must give different ones.
    """
    from PIL import Image

    from valid_ext.photos import open_photo

    photo = (
        open_photo(image) if image else Image.effect_mandelbrot((448, 336), (-2, -1, 1, 1), 50).convert("RGB")
    )
    pipeline = model.load()

    from valid_ext.hf.check import check as run

    findings = run(pipeline.model, pipeline.tower, **pipeline.inputs([photo], ["Describe this image."]))
    for claim, difference, holds in findings:
        echo(f"{'ok    ' if holds else 'FAILED'} {claim} (largest difference {difference:.2g} sd)")
    if not all(finding.holds for finding in findings):
        raise click.ClickException("this model is not read rightly: see --blocks and --standard-layer")
