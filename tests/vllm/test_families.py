"""Each family gives `valid_ext.generate`'s tokens for each method, all in one batch and in small chunks."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.models.tiny import IMAGE
from tests.vllm.checkpoints import FAMILIES, load
from tests.vllm.engines import Question, ask, engine, generate, generated, outputs, runner_of, scheduler_of

ALIGNED = "valid(layers=[0, 1, 3], k=2, alpha=1.5, beta=0.05, space=logit, align=true)"
QUESTIONS = [
    Question(),
    Question("plain"),
    Question(ALIGNED, photos=(2, 3)),
    Question("valid(layers=[1, 2, 3], k=1, alpha=3, beta=0.01, renormalize=false)", photos=(4,)),
    Question("vcd(noise_step=700, seed=3)", photos=(3, 2)),
    Question("m3id(rate=0.5, confidence=0.9)", photos=(2,)),
    Question("valid(layers=[2])+vcd"),
    Question(photos=()),
]


@pytest.fixture(scope="module", params=FAMILIES)
def served(request, checkpoint):
    folder = checkpoint(request.param)
    model, processor = load(folder)
    limits = {"image": 2} | ({"video": 0} if "qwen" in request.param else {})
    options = {"max_num_batched_tokens": 100, "limit_mm_per_prompt": limits, "max_model_len": 256}
    with engine(folder, asynchronous=request.param != "smolvlm", **options) as llm:
        yield SimpleNamespace(llm=llm, model=model, processor=processor)


def test_tokens_and_their_probabilities_are_those_of_generate(served):
    answers = ask(served.llm, served.processor, QUESTIONS)
    for question, answer in zip(QUESTIONS, answers, strict=True):
        answer.assert_same(generated(served.model, served.processor, question), question)
    if served.model.config.model_type in ("idefics3", "smolvlm"):  # four tiles and the whole photo
        assert answers[0].prompt.count(IMAGE) == 5 * 4
    scheduler = scheduler_of(served.llm)
    assert not scheduler.requests and scheduler.get_kv_cache_usage() == 0


def test_the_memory_profile_taps_the_largest_photo(served):
    runner, held = runner_of(served.llm), {}
    tower = runner.model_state.group_encoder._tower
    with (
        mock.patch.object(
            runner, "reset_encoder_cache", lambda: held.update(runner.encoder_cache.encoder_outputs)
        ),
        mock.patch.object(tower, "embed", wraps=tower.embed) as embed,
    ):
        runner.profile_run()
    assert held["spare"].shape == (7 * 100, held["tmp_0"].shape[1])
    assert len(embed.call_args.args[1]) == 1 + min(7, tower.depth)


@pytest.mark.parametrize(
    ("family", "dtype", "within"), [("llava", "bfloat16", 0.2), ("idefics3", "float16", 0.05)]
)
def test_half_precision(checkpoint, family, dtype, within):
    """Rounding may change a token, so this compares the first step's whole distribution."""
    model, processor = load(checkpoint(family), dtype)
    methods = [
        "plain",
        "valid(layers=[0, 1], beta=0, space=logit, align=true)",
        "vcd(beta=0)",
        "m3id(offset=40, confidence=1)",
    ]
    questions = [Question(method, tokens=3, sampling={"logprobs": -1}) for method in methods]
    with engine(checkpoint(family), dtype=dtype, max_logprobs=-1, limit_mm_per_prompt={"image": 1}) as llm:
        firsts = [output.outputs[0].logprobs[0] for output in outputs(llm, processor, questions)]
    got = torch.tensor([[first[token].logprob for token in range(len(first))] for first in firsts])
    wanted = torch.cat([generate(model, processor, question)[1].scores[0] for question in questions])
    error, effect = (got - wanted).abs().amax(1), (wanted - wanted[0]).abs().amax(1)
    assert error.max() < within and (error[1:] < effect[1:] / 3).all()
