"""Whether the engine reads a model rightly: what `valid check` reports."""

from typing import Any, NamedTuple

import torch

from valid_ext.decoding.encoding import Encoder
from valid_ext.decoding.lanes import Pack, Speaker
from valid_ext.decoding.towers import Tower, find_layout


class Finding(NamedTuple):
    claim: str
    difference: float  # the largest in any logit, in standard deviations of the model's own
    holds: bool


@torch.no_grad()
def check(model: Any, tower: Tower | None = None, **inputs: Any) -> list[Finding]:
    """Compare the first logits of the base stream and of some taps with those of plain `generate`."""
    layout = find_layout(model, tower, inputs.get("vision_feature_layer"))
    standard = layout.tower.standard
    others = sorted({0, layout.depth // 2, standard - 1, layout.depth} - {standard})
    encoder, speaker = Encoder(model, layout, inputs, [standard, *others]), Speaker(model)
    plain = model.generate(
        **inputs, max_new_tokens=1, num_beams=1, output_logits=True, return_dict_in_generate=True
    )
    own = plain.logits[0]

    def logits(prompt: Any) -> torch.Tensor:
        pack = Pack(speaker, [(row, 0) for row in range(len(own))], prompt)
        if speaker.config.is_encoder_decoder:
            pack.catch_up(plain.sequences[:, :1], torch.ones_like(plain.sequences[:, :1]), False)
        return pack.state["logits"].to(own)

    def gap(a: torch.Tensor, b: torch.Tensor) -> float:
        return float((a - b).abs().max() / own.std())

    base = logits(encoder.base)
    # The model's own pass may take another attention kernel. Taps take the base's, so nothing may change.
    rounding = 1e-3 if speaker.module.dtype == torch.float32 else 0.25
    to_own, to_standard = gap(base, own), gap(logits(encoder.tap(standard)), base)
    return [
        Finding("the base stream gives the model's own logits", to_own, to_own <= rounding),
        Finding(f"the standard layer, {standard}, gives the base's", to_standard, to_standard <= 1e-5),
        *(
            Finding(f"layer {n} gives others", (d := gap(logits(encoder.tap(n)), base)), d > 1e-5)
            for n in others
        ),
    ]
