"""The GPU back end, installed as `valid_ext.triton_kernels`.

A call is two launches, moments.py and finish.py. They share nothing but freshly allocated scratch, so streams
and CUDA graphs need no care. Loops are `while` loops, since Triton 3.6's interpreter cannot take a `range` of
a run-time value under NumPy 2.4.
"""

import math
from typing import Any

import torch
from torch import Tensor

from valid_ext.op.backends import Unavailable
from valid_ext.op.layout import Layout, layout_of
from valid_ext.op.outputs import Outputs
from valid_ext.op.rule import Rule, row_step

from . import arguments
from .launch import INTERPRETED, address
from .plan import plan_for

NAME = "triton"

_F32 = torch.float32
_SEVERAL_GPUS = torch.cuda.device_count() > 1
_SCORE, _FINISH, _RESULT, _STATS = (
    bit.value for bit in (arguments.SCORE, arguments.FINISH, arguments.RESULT, arguments.STATS)
)
_NO_COLUMNS, _NONE_GIVEN = (None,) * 5, (False,) * 5
# Under this beta a head spans most chunks, too many for one program to normalise: a third launch does it.
_DENSE = 1e-6


def run(layout: Layout, logits: Tensor, layer_logits: Tensor | None, rule: Rule, out: Outputs) -> None:
    device = layout.device
    if _SEVERAL_GPUS and device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return run(layout, logits, layer_logits, rule, out)
    k, alpha, beta, temperature, logit_space, renormalize, per_row = rule
    result, entropy, weight, token, log_prob, contested = out
    own: tuple[Any, ...] = _NO_COLUMNS
    given: tuple[bool, ...] = _NONE_GIVEN
    if per_row is not None:
        own = (*[None if values is None else (address(values), row_step(values)) for values in per_row],)
        given = (*[values is not None for values in per_row],)
    base, candidates = logits.data_ptr(), 0 if layer_logits is None else layer_logits.data_ptr()
    # A result whose rows are multiples of 8 elements is aligned, as torch allocated it.
    moments, finish, sizes, chunks, parts, size = plan_for(
        layout, not (base | candidates) % 16, logit_space, given
    )
    stack = (logits, layer_logits, *sizes) if INTERPRETED else (base, candidates, *sizes)

    memory = torch.empty(size, dtype=_F32, device=device)
    rows, scratch, cut = layout.rows, address(memory), math.log(beta) if beta else -math.inf
    if contested is not None:
        moments(rows * chunks, 1, (stack[0], stack[0], *sizes), None, scratch, scratch, 0)
        return finish(rows, 1, scratch, address(contested), chunks, cut, own[1])
    if token is not None and log_prob is not None:
        task, outputs = 0, (scratch, scratch, scratch, address(token), address(log_prob))
    elif entropy is not None and weight is not None:
        task, outputs = (
            _RESULT | _STATS,
            (address(result), address(entropy), address(weight), scratch, scratch),
        )
    else:
        task, outputs = _RESULT, (address(result), scratch, scratch, scratch, scratch)

    moments(rows * chunks, layout.layers + 1, stack, own[4], scratch, outputs[0], task)
    shared = (k, alpha, cut, temperature, int(renormalize))
    for steps in (_SCORE, _FINISH) if task and beta < _DENSE and chunks > 1 else (_SCORE | _FINISH,):
        finish(rows, parts, stack, shared, own, outputs, scratch, task | steps)
    return None


def try_out(device: torch.device) -> None:
    """Raise Unavailable unless Triton can build and load a call's kernels for `device`."""
    if INTERPRETED and device.type in ("cpu", "cuda"):
        return
    if device.type != "cuda" or not torch.cuda.is_available():
        raise Unavailable("it takes GPU tensors, or CPU tensors with TRITON_INTERPRET=1")
    logits = torch.empty(1, 2, 8, dtype=_F32, device=device)
    with torch.cuda.device(device):
        plan_for(layout_of(logits[:, 0], logits), True, False, _NONE_GIVEN)
