"""Whether the engine reads a model rightly: what `valid check` reports."""

from typing import Any, NamedTuple

import torch

from valid_ext.hf.batch import StreamBatch
from valid_ext.hf.inputs import Sources, tidy_inputs
from valid_ext.hf.prompt_builder import PromptBuilder
from valid_ext.hf.runner import LanguageModelRunner
from valid_ext.hf.wrappers import unwrap
from valid_ext.methods import Tap
from valid_ext.vision.architecture import Tower, find_architecture


class Finding(NamedTuple):
    claim: str
    difference: float  # the largest in any logit, in standard deviations of the model's own
    holds: bool


@torch.no_grad()
def check(model: Any, tower: Tower | None = None, **inputs: Any) -> list[Finding]:
    """Compare the first logits of the base stream and of some taps with those of plain `generate`."""
    model = unwrap(model)
    architecture = find_architecture(model, tower, inputs.get("vision_feature_layer"))
    standard = architecture.tower.standard
    others = sorted(
        {architecture.first_layer, architecture.vision_depth // 2, standard - 1, architecture.vision_depth}
        - {standard}
    )
    taps = [Tap(n) for n in (standard, *others)]
    builder = PromptBuilder(model, architecture, tidy_inputs(model, inputs), taps, Sources())
    runner = LanguageModelRunner(model)
    plain = type(model).generate(
        model, **inputs, max_new_tokens=1, num_beams=1, output_logits=True, return_dict_in_generate=True
    )
    own = plain.logits[0]

    def logits(prompt: Any) -> torch.Tensor:
        batch = StreamBatch(runner, [(row, 0) for row in range(len(own))], prompt)
        if runner.config.is_encoder_decoder:
            batch.catch_up(plain.sequences[:, :1], torch.ones_like(plain.sequences[:, :1]), False)
        return batch.logits[:, 0].to(own)

    def gap(a: torch.Tensor, b: torch.Tensor) -> float:
        return float((a - b).abs().max() / own.std())

    base = logits(builder.base)
    # The model's own pass may take another attention kernel. Taps take the base's, so nothing may change.
    rounding = 1e-3 if runner.module.dtype == torch.float32 else 0.25
    to_own, to_standard = gap(base, own), gap(logits(builder.prompt(Tap(standard))), base)
    return [
        Finding("the base stream gives the model's own logits", to_own, to_own <= rounding),
        Finding(f"the standard layer, {standard}, gives the base's", to_standard, to_standard <= 1e-5),
        *(
            Finding(f"layer {n} gives others", (d := gap(logits(builder.prompt(Tap(n))), base)), d > 1e-5)
            for n in others
        ),
    ]
