"""vLLM's own features beside the contrast, on one engine whose KV cache is small."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import vllm
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import BeamSearchParams, StructuredOutputsParams
from vllm.v1.sample.ops import topk_topp_sampler as top_k

from tests.models import tiny
from tests.vllm.checkpoints import load
from tests.vllm.engines import Question, as_answer, ask, engine, generated, outputs, runner_of, scheduler_of

DEFAULT = "valid(layers=[2, 9, 23], alpha=2, beta=0.02, space=logit)"


@pytest.fixture(scope="module")
def served(checkpoint):
    model, processor = load(checkpoint("llava"))
    with engine(checkpoint("llava"), DEFAULT, num_gpu_blocks_override=13, max_model_len=96) as llm:
        yield SimpleNamespace(
            llm=llm,
            processor=processor,
            ask=lambda *questions: ask(llm, processor, questions),
            outputs=lambda *questions: outputs(llm, processor, questions),
            wanted=lambda question: generated(model, processor, question, DEFAULT),
            tower=runner_of(llm).model.vision_tower.vision_model,
        )


def assert_as_generate(served, *questions):
    for question, answer in zip(questions, served.ask(*questions), strict=True):
        answer.assert_same(served.wanted(question), question)


def test_the_contrast_changes_the_tokens(served):
    default, plain = served.ask(Question(), Question("plain"))
    assert default.tokens != plain.tokens


def test_requests_with_their_own_alpha_and_beta_share_one_call(served):
    questions = [
        Question(f"vcd(alpha={a}, beta={b})", tokens=3) for a, b in [(0.5, 0.3), (2, 0.01), (4, 0.1)]
    ]
    assert_as_generate(served, *questions)
    [call] = runner_of(served.llm).sampler._seating.calls
    assert call.rule["alpha"].tolist() == [0.5, 2, 4]


def test_preempted_groups_go_on_as_if_they_were_not(served):
    scheduler = scheduler_of(served.llm)
    methods = [None, "vcd", "plain", None, "m3id(rate=0.2, confidence=1)"]
    with mock.patch.object(scheduler, "_preempt_request", wraps=scheduler._preempt_request) as preempt:
        assert_as_generate(served, *(Question(m, (n,), tokens=14) for n, m in enumerate(methods, 10)))
    preempted = [call.args[0] for call in preempt.call_args_list]
    assert any(
        r.output_token_ids and r.sampling_params.extra_args.get("valid_method", "").startswith("m3id")
        for r in preempted
    )


def test_a_second_request_reads_each_stream_s_own_prefix(served):
    long = "describe this dog " * 6
    questions = [Question(m, (20,), long) for m in ("plain", None, None, "valid(layers=[9, 2], align=true)")]
    for n, question in enumerate(questions):
        [output] = served.outputs(question)
        as_answer(output).assert_same(served.wanted(question), question)
        assert output.num_cached_tokens == (32 if n else 0)


def test_the_tower_runs_once_for_a_photo_and_stops_early_for_a_plain_request(served):
    first, last = (served.tower.encoder.layers[n].mlp for n in (0, -1))
    with mock.patch.object(first, "forward", wraps=first.forward) as passes:
        with mock.patch.object(last, "forward", wraps=last.forward) as whole_passes:
            served.ask(Question("plain", (30,), tokens=1))
            assert (passes.call_count, whole_passes.call_count) == (1, 0)
        served.ask(Question("valid", (31,), tokens=1))
        assert passes.call_count == 2
    assert not runner_of(served.llm).model_state.group_encoder._spare


def test_embeddings_that_find_no_room_are_made_again(served):
    encoder = runner_of(served.llm).model_state.group_encoder
    with (
        mock.patch.object(encoder, "_room", 3 * 16),
        mock.patch.object(encoder._tower, "embed", wraps=encoder._tower.embed) as embed,
    ):
        assert_as_generate(served, Question("valid", (32,), tokens=2))
    assert [len(call.args[1]) for call in embed.call_args_list] == [8, 4]


def test_penalties_and_bans_come_before_the_contrast(served):
    banned = served.wanted(Question()).tokens[0]
    others = [token for token in range(tiny.VOCAB) if token != banned]
    assert_as_generate(
        served,
        Question(sampling={"repetition_penalty": 1.8}, generating={"repetition_penalty": 1.8}, tokens=8),
        Question(sampling={"allowed_token_ids": others}, generating={"suppress_tokens": [banned]}),
        Question("vcd", sampling={"logit_bias": {7: 4.0}}, generating={"sequence_bias": [[[7], 4.0]]}),
    )


def test_a_seed_gives_the_same_draws_in_any_batch_and_from_the_contrast(served):
    def drawn(seed, **more):
        return Question(sampling={"temperature": 1.0, "seed": seed} | more)

    [alone] = served.ask(drawn(1))
    other, _, together = served.ask(drawn(2), Question("plain", (5,)), drawn(1))
    assert alone.tokens == together.tokens != other.tokens
    # The references took the drawn tokens if transformers, given those, finds the same probabilities.
    forced = iter(alone.tokens)
    with mock.patch("torch.multinomial", lambda *_, **__: torch.tensor([[next(forced)]])):
        alone.assert_same(served.wanted(Question(generating={"do_sample": True, "top_k": 0})))
    [several] = served.outputs(drawn(1, n=2))
    assert [list(each.token_ids) for each in several.outputs] == [alone.tokens, other.tokens]


def test_temperature_and_top_k_come_after_the_contrast(served):
    with mock.patch.object(top_k, "apply_top_k_top_p_cpu", top_k.apply_top_k_top_p_pytorch):  # not built
        [answer] = served.ask(Question(sampling={"temperature": 2.0, "top_k": 1}))
    assert answer.tokens == served.wanted(Question()).tokens


def test_a_stop_string_ends_the_whole_group(served):
    tokens = served.wanted(Question()).tokens
    [output] = served.outputs(Question(sampling={"stop": [served.processor.decode(tokens[:2])]}))
    assert list(output.outputs[0].token_ids) == tokens[:2] and output.outputs[0].finish_reason == "stop"
    assert not scheduler_of(served.llm).requests


def test_a_grammar_masks_the_references_too(served):
    words = ["dog", "cat", "car", "hot"]
    allowed = served.processor.tokenizer.convert_tokens_to_ids(words)
    grammar = {"structured_outputs": StructuredOutputsParams(choice=words), "ignore_eos": False}
    only = {"prefix_allowed_tokens_fn": lambda *_: allowed}
    assert_as_generate(
        served, Question("valid(layers=[2, 9], beta=0)", tokens=1, sampling=grammar, generating=only)
    )


def test_a_reference_that_turns_nan_fails_only_its_own_request(served):
    last = served.tower.encoder.layers[-1].mlp  # layer 24, which the model itself does not read
    others = [Question(photos=(41,)), Question("plain", (40,)), Question("vcd", (40,))]
    with mock.patch.object(last, "forward", lambda states: states * torch.nan):
        failed, *rest = served.outputs(
            Question("valid(layers=[24], beta=0)", (40,), "is there a dog ? " * 7), *others
        )
    [output] = failed.outputs
    assert output.finish_reason == "error" and not output.token_ids and "NaN" in output.stop_reason
    for question, output in zip(others, rest, strict=True):
        as_answer(output).assert_same(served.wanted(question), question)
    # These take every block, and so those that the NaNs were left in.
    assert_as_generate(served, *(Question("plain", (seed,), tokens=2) for seed in range(50, 62)))


@pytest.mark.parametrize(
    ("extra_args", "message"),
    [({"valid_method": "os:system"}, "would import code"), ({"valid_alpha": 1}, "in one text")],
)
def test_a_bad_method_raises_at_once(served, extra_args, message):
    with pytest.raises(VLLMValidationError, match=message):
        served.llm.generate("a dog", vllm.SamplingParams(extra_args=extra_args))


def test_beam_search_is_refused(served):
    with pytest.raises(VLLMValidationError, match="beam search"):
        served.llm.beam_search([{"prompt": "a dog"}], BeamSearchParams(beam_width=2, max_tokens=2))
