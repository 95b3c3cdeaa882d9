"""Decoding through `torch.ops.valid.sample`, and settings by row."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.hf.helpers import close, rows_for
from tests.models import tiny
from valid_ext import M3ID, VCD, Chain, DeCo, DoLa, MaskOnly, VaLiD, generate
from valid_ext.errors import InputError

METHOD = VaLiD([1, 2], beta=0.01)
SCORES = {"output_scores": True, "return_dict_in_generate": True}
SEEDED = {"do_sample": True, "temperature": 1.3, "top_k": 0, "seeds": [1, 2, 3, 4]}


class Ops(TorchDispatchMode):
    """Notes the op's calls, less `contested`, and anything else that would choose a token."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.name().partition(".")[0]
        if name in ("valid::sample", "valid::contrast", "aten::multinomial", "aten::searchsorted"):
            self.seen.add(name)
        return function(*args, **kwargs or {})


def run(*arguments, **named):
    with Ops() as ops:
        output = generate(*arguments, **named)
    return output if torch.is_tensor(output) else output.sequences, ops.seen


@pytest.mark.parametrize(
    "method", [METHOD, M3ID(offset=30), MaskOnly(0.01), VCD(alpha=[0, 1, 2, 3])], ids=repr
)
@pytest.mark.parametrize(
    "search", [{}, SEEDED, {"repetition_penalty": 1.5}], ids=["greedy", "seeds", "penalty"]
)
def test_sample_gives_the_tokens_of_the_other_path(method, search):
    model, inputs = tiny.model("llava"), tiny.inputs("llava", rows_for("llava"))
    end = generate(model, method, **inputs, **search, max_new_tokens=3)[0, -1].item()
    settings = {**inputs, **search, "max_new_tokens": 8, "eos_token_id": end}
    (tokens, ops), (expected, other_ops) = (
        run(model, method, **settings),
        run(model, method, **settings, **SCORES),
    )
    assert ops == {"valid::sample"} and "valid::contrast" in other_ops
    close(tokens, expected)


@pytest.mark.parametrize(
    "settings",
    [{"num_beams": 2}, {"trace": []}, SEEDED | {"top_p": 0.9}, SEEDED | {"seeds": None}, {"method": DoLa()}],
    ids=["beams", "trace", "top-p", "no seeds", "another rule"],
)
def test_what_needs_the_whole_result_gets_it(settings):
    _, ops = run(tiny.model("llava"), **tiny.inputs("llava", rows_for("llava")), **settings, max_new_tokens=2)
    assert "valid::contrast" in ops


@pytest.mark.parametrize("search", [{}, SEEDED | {"seeds": [1]}], ids=["greedy", "seeds"])
def test_a_real_photo(smolvlm, astronaut, search):
    settings = {**smolvlm.inputs([astronaut], ["Describe this image."]), **search, "max_new_tokens": 6}
    tokens, ops = run(smolvlm.model, VaLiD([6, 9]), **settings)
    assert ops == {"valid::sample"}
    close(tokens, generate(smolvlm.model, VaLiD([6, 9]), **settings, **SCORES).sequences)


@pytest.mark.parametrize(
    "make",
    [
        lambda alpha, beta: Chain(VaLiD([1], alpha=alpha, beta=beta), VCD(alpha=alpha)),
        lambda alpha, beta: DeCo(alpha=alpha),
        lambda alpha, beta: DoLa(beta=beta),
    ],
    ids=["chain", "deco", "dola"],
)
@pytest.mark.parametrize("beams", [1, 2])
def test_rows_have_their_own_alpha_and_beta(make, beams):
    model, rows = tiny.model("llava"), [((1,), (5, 6)), ((2,), (7, 8))]
    alphas, betas = [0.25, 4.0], torch.tensor([0.5, 0.0078125])
    settings = {**SCORES, "max_new_tokens": 4, "eos_token_id": None, "num_beams": beams}
    batch = generate(model, make(alphas, betas), **tiny.inputs("llava", rows), **settings)
    solos = [
        generate(model, make(alpha, beta), **tiny.inputs("llava", [row]), **settings)
        for alpha, beta, row in zip(alphas, betas, rows, strict=True)
    ]
    close(batch.sequences, torch.cat([solo.sequences for solo in solos]))
    close(batch.scores[0].exp(), torch.cat([solo.scores[0] for solo in solos]).exp())
    with pytest.raises(InputError, match="settings for 2 rows, and the inputs 1"):
        generate(model, make(alphas, betas), **tiny.inputs("llava"))
