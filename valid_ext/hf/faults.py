"""Names the stream whose logits are not numbers. The op's result is then NaN, whose argmax is token 0."""

from collections.abc import Sequence

import torch
from torch import Tensor

from valid_ext.errors import InputError
from valid_ext.methods import Reference


def require_finite(
    logits: Tensor, layer_logits: Tensor, references: Sequence[Reference], dtype: torch.dtype
) -> None:
    broken = ~torch.cat([logits.amax(-1, keepdim=True), layer_logits.amax(-1)], 1).isfinite()
    if not broken.any():
        return
    base, *others = broken.any(0).tolist()
    names = dict.fromkeys(str(each) for each, bad in zip(references, others, strict=True) if bad)
    streams = "the model's own logits" if base else f"the logits of the reference ({', '.join(names)})"
    cure = (
        "float16 has probably overflowed, so load the model in bfloat16 or float32"
        if dtype == torch.float16
        else "check the model's weights and the pixel values for NaN or infinity"
    )
    raise InputError(f"{streams} are NaN or infinite: {cure}{'' if base else ', or choose other references'}")
