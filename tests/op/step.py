"""A module that calls every op and overload, for torch's compilers to trace."""

import torch

ops = torch.ops.valid


class Step(torch.nn.Module):
    def forward(self, logits, layers):
        alpha, beta, uniform = logits[:, 0].abs(), logits[0, 0].sigmoid(), logits[:, 1].sigmoid() / 2
        return (
            ops.contrast(logits, layers),
            ops.contrast.per_row(logits, layers, 2, alpha, beta),
            ops.contrast.weighted(logits, layers, layers[..., 0].sigmoid()),
            *ops.contrast_stats(logits, layers),
            *ops.contrast_stats.per_row(logits, layers, 2, alpha, beta),
            *ops.sample(logits, layers, uniform),
            *ops.sample.per_row(logits, layers, uniform, alpha=alpha, temperature=beta),
            ops.contested(logits),
            ops.contested.per_row(logits, beta),
        )
