"""Whether the engine reads a model rightly: what `valid check` reports."""

from typing import Any, NamedTuple

import torch

from valid_ext.hf.batch import LanguageModelRunner, StreamBatch
from valid_ext.hf.inputs import Sources
from valid_ext.hf.prompt_builder import PromptBuilder
from valid_ext.methods import Tap
from valid_ext.vision.architecture import Tower, find_architecture


class Finding(NamedTuple):
    claim: str
    difference: float  # the largest in any logit, in standard deviations of the model's own
    holds: bool


@torch.no_grad()
def check(model: Any, tower: Tower | None = None, **inputs: Any) -> list[Finding]:
    """Compare the first logits of the base stream and of some taps with those of plain `generate`."""
    architecture = find_architecture(model, tower, inputs.get("vision_feature_layer"))
    standard = architecture.tower.standard
    others = sorted({0, architecture.vision_depth // 2, standard - 1, architecture.vision_depth} - {standard})
    encoder, speaker = (
        PromptBuilder(model, architecture, inputs, [Tap(n) for n in (standard, *others)], Sources()),
        LanguageModelRunner(model),
    )
    plain = model.generate(
        **inputs, max_new_tokens=1, num_beams=1, output_logits=True, return_dict_in_generate=True
    )
    own = plain.logits[0]

    def logits(prompt: Any) -> torch.Tensor:
        pack = StreamBatch(speaker, [(row, 0) for row in range(len(own))], prompt)
        if speaker.config.is_encoder_decoder:
            pack.catch_up(plain.sequences[:, :1], torch.ones_like(plain.sequences[:, :1]), False)
        return pack.state["logits"].to(own)

    def gap(a: torch.Tensor, b: torch.Tensor) -> float:
        return float((a - b).abs().max() / own.std())

    base = logits(encoder.base)
    # The model's own pass may take another attention kernel. Taps take the base's, so nothing may change.
    rounding = 1e-3 if speaker.module.dtype == torch.float32 else 0.25
    to_own, to_standard = gap(base, own), gap(logits(encoder.prompt(Tap(standard))), base)
    return [
        Finding("the base stream gives the model's own logits", to_own, to_own <= rounding),
        Finding(f"the standard layer, {standard}, gives the base's", to_standard, to_standard <= 1e-5),
        *(
            Finding(f"layer {n} gives others", (d := gap(logits(encoder.prompt(Tap(n))), base)), d > 1e-5)
            for n in others
        ),
    ]
