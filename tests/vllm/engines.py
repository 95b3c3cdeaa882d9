"""Starts engines in the test's process, and asks them and `valid_ext.generate` the same questions."""

import contextlib
from dataclasses import dataclass, field
from unittest import mock

import pytest
import vllm
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.platforms import current_platform

import valid_ext
from tests.models.processors import photo
from valid_ext.vllm import engine_args

SMALL = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 128,
    "max_num_seqs": 32,
    "block_size": 32,
    "kv_cache_memory_bytes": 2**24,
    "kernel_config": {"enable_jit_warmup": False},
    "logprobs_mode": "processed_logprobs",
}


def async_scheduling():
    """GPUs have it on, and the CPU platform turns it off."""
    platform = type(current_platform)
    stock = platform.check_and_update_config

    def update(config):
        stock(config)
        config.scheduler_config.async_scheduling = True

    return mock.patch.object(platform, "check_and_update_config", staticmethod(update))


@contextlib.contextmanager
def started(model, options, asynchronous=False):
    with async_scheduling() if asynchronous else contextlib.nullcontext():
        llm = vllm.LLM(model, **options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


def engine(model, method="valid", asynchronous=True, **options):
    return started(model, engine_args(method, **SMALL | options), asynchronous)


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def runner_of(llm):
    return llm.collective_rpc(lambda worker: worker.model_runner)[0]


@dataclass
class Question:
    method: str | None = None  # None leaves it to the engine
    photos: tuple = (1,)  # images, or seeds for random ones
    text: str = "describe this image ."
    tokens: int = 5
    sampling: dict = field(default_factory=dict)  # for vLLM
    generating: dict = field(default_factory=dict)  # the same, for transformers

    def images(self):
        return [photo(each) if isinstance(each, int) else each for each in self.photos]

    def prompt(self, processor):
        content = [*({"type": "image"} for _ in self.photos), {"type": "text", "text": self.text}]
        return processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )

    def params(self):
        named = {"valid_method": self.method} if self.method else None
        usual = {"temperature": 0, "max_tokens": self.tokens, "logprobs": 0, "ignore_eos": True}
        return vllm.SamplingParams(**usual | {"extra_args": named} | self.sampling)


@dataclass
class Answer:
    prompt: list
    tokens: list
    log_probs: list

    def assert_same(self, wanted, about=None, within=2e-3):
        assert (self.prompt, self.tokens) == (wanted.prompt, wanted.tokens), (about, self, wanted)
        assert self.log_probs == pytest.approx(wanted.log_probs, abs=within), (about, self, wanted)


def outputs(llm, processor, questions):
    prompts = [
        {
            "prompt": each.prompt(processor),
            "multi_modal_data": {"image": each.images()} if each.photos else {},
        }
        for each in questions
    ]
    return llm.generate(prompts, [each.params() for each in questions], use_tqdm=False)


def as_answer(output):
    [got] = output.outputs
    log_probs = [step[token].logprob for step, token in zip(got.logprobs, got.token_ids, strict=True)]
    return Answer(list(output.prompt_token_ids), list(got.token_ids), log_probs)


def ask(llm, processor, questions):
    return [as_answer(output) for output in outputs(llm, processor, questions)]


def generate(model, processor, question, default="valid"):
    """The prompt's tokens, and the output."""
    inputs = processor(text=question.prompt(processor), images=question.images() or None, return_tensors="pt")
    output = valid_ext.generate(
        model,
        method=valid_ext.parse_method(question.method or default),
        **inputs.to(model.dtype),
        **{"max_new_tokens": question.tokens, "do_sample": False, "eos_token_id": None} | question.generating,
        output_scores=True,
        return_dict_in_generate=True,
    )
    return inputs["input_ids"][0].tolist(), output


def generated(*arguments):
    prompt, output = generate(*arguments)
    tokens = output.sequences[0, len(prompt) :].tolist()
    return Answer(
        prompt, tokens, [step[0, token].item() for step, token in zip(output.scores, tokens, strict=True)]
    )
