"""The record of one decoding step."""

from dataclasses import dataclass

from torch import Tensor

from valid_ext.methods import Method


@dataclass(frozen=True)
class Step:
    """One step of a trace. Tensors are on the CPU and have a row for each sequence or beam."""

    references: tuple[str, ...]  # the names of the L streams
    entropy: Tensor  # [rows, L]
    weight: Tensor  # [rows, L], 0 where a reference was not chosen
    tokens: Tensor  # [rows, n]: the likeliest before the contrast
    before: Tensor  # [rows, n]: their probabilities
    by_reference: Tensor  # [rows, L, n]
    after: Tensor  # [rows, n]
    top_after: Tensor  # [rows, n]: the likeliest tokens after the contrast
    top_after_chance: Tensor  # [rows, n]
    reference_top: Tensor  # [rows, L]: each reference's likeliest token
    reference_top_chance: Tensor  # [rows, L]

    def chosen(self, row: int = 0) -> list[str]:
        return [name for name, weight in zip(self.references, self.weight[row], strict=True) if weight > 0]


def describe_step(method: Method, logits: Tensor, layer_logits: Tensor, result: Tensor) -> Step:
    before, tokens = logits.softmax(-1).topk(min(10, logits.shape[1]))
    q, after = layer_logits.float().softmax(-1), result.exp()
    entropy, weight = method.weigh(logits, layer_logits)
    top_after, reference_top = after.topk(tokens.shape[1]), q.max(-1)
    tensors = {
        "entropy": entropy,
        "weight": weight,
        "tokens": tokens,
        "before": before,
        "by_reference": q.take_along_dim(tokens[:, None], -1),
        "after": after.gather(1, tokens),
        "top_after": top_after.indices,
        "top_after_chance": top_after.values,
        "reference_top": reference_top.indices,
        "reference_top_chance": reference_top.values,
    }
    return Step(tuple(map(str, method.references())), **{name: t.cpu() for name, t in tensors.items()})
