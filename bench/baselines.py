"""What the op and the decoder are measured against."""

import math
from typing import Any

import torch
from torch import Tensor

from valid_ext.hf.runner import LanguageModelRunner
from valid_ext.vision.architecture import find_architecture


def eager(logits: Tensor, layer_logits: Tensor, k: int, alpha: float, beta: float, space: str) -> Tensor:
    """The rule in vectorised float32 PyTorch. It skips the op's edge cases, which would only slow it."""
    log_p = logits.float().log_softmax(-1)
    log_q = layer_logits.float().log_softmax(-1)
    q = log_q.exp()
    entropy = -(q * log_q).sum(-1)
    top, chosen = entropy.topk(min(k, entropy.shape[-1]))
    weight = torch.zeros_like(entropy).scatter(-1, chosen, top.softmax(-1))[..., None, :]
    if space == "prob":
        scores = ((1 + alpha) * log_p.exp() - alpha * (weight @ q).squeeze(-2)).clamp_min(0).log()
    else:
        scores = (1 + alpha) * log_p - alpha * (weight @ log_q).squeeze(-2)
    cut = log_p.amax(-1, keepdim=True) + (math.log(beta) if beta else -math.inf)
    return scores.masked_fill(log_p < cut, -math.inf).log_softmax(-1)


def eager_sample(
    logits: Tensor, layer_logits: Tensor, uniform: Tensor, temperature: float, *rule: Any
) -> tuple[Tensor, Tensor]:
    """`sample` likewise."""
    result = eager(logits, layer_logits, *rule)
    totals = (result / temperature).softmax(-1).cumsum(-1)
    token = torch.searchsorted(totals, uniform[:, None] * totals[:, -1:], right=True)
    return token[:, 0], result.gather(-1, token)[:, 0]


def floor(logits: Tensor, layer_logits: Tensor, out: Tensor) -> Tensor:
    """One read of the inputs and one write into memory already mapped, as fast as torch can."""
    for tensor in (logits, layer_logits):
        # As 32-bit words, since torch reduces 16-bit floats more slowly than it can read them.
        strides = (*tensor.stride()[:-1], tensor.shape[-1], tensor.storage_offset())
        if tensor.element_size() == 2 and not any(stride % 2 for stride in strides):
            tensor = tensor.view(torch.float32)
        tensor.sum()
    return out.fill_(-math.inf)


@torch.no_grad()
def one_pass_per_layer(model: Any, inputs: dict[str, Tensor], method: Any, new_tokens: int) -> Tensor:
    """Greedy VaLiD as published: each layer gets a whole forward of its own, vision encoder included."""
    architecture = find_architecture(model)
    method, blocks = method.resolve(architecture), model.get_submodule(architecture.tower.blocks)
    cache_name = LanguageModelRunner(model).cache_name
    states, kept = [], {}
    for layer in (None, *method.layers):
        hooks, choice = [], {}
        if layer is not None and layer > architecture.tower.standard:
            choice = {"vision_feature_layer": layer}
        elif layer is not None:
            hooks = [
                blocks[layer - 1].register_forward_hook(lambda _, __, output: kept.update(features=output)),
                blocks[architecture.tower.standard - 1].register_forward_hook(lambda *_: kept["features"]),
            ]
        states.append(model(**inputs, **choice, use_cache=True, logits_to_keep=1))
        for hook in hooks:
            hook.remove()
    tokens = []
    while True:
        logits = torch.stack([state.logits[:, -1] for state in states], 1)
        scores = eager(logits[:, 0], logits[:, 1:], method.k, method.alpha, method.beta, method.space)
        tokens.append(scores.argmax(-1, keepdim=True))
        if len(tokens) == new_tokens:
            return torch.cat(tokens, 1)
        states = [model(input_ids=tokens[-1], use_cache=True, **{cache_name: s[cache_name]}) for s in states]
