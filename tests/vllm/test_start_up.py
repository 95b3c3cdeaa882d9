"""What is refused before any weights are loaded, and what the plug-in leaves alone."""

from unittest import mock

import pytest
import transformers as tf
from vllm import LLM
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from tests.cli.test_docs import SERVING, blocks
from tests.models import tiny
from tests.models.processors import photo
from tests.vllm.engines import SMALL, runner_of, started
from tests.vllm.simulation import engine_config
from valid_ext import VaLiD
from valid_ext.errors import InputError
from valid_ext.vllm import server


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--enable-lora", "LoRA"),
        ("--no-enable-chunked-prefill --enable-mm-embeds", "--no-enable-chunked-prefill; --enable-mm-embeds"),
        ("--enable-prompt-embeds", "--enable-prompt-embeds"),
        ("--pipeline-parallel-size 2", "pipeline parallel"),
        ("--data-parallel-size 2", "data parallel"),
        ("--mm-processor-cache-type shm", "--mm-processor-cache-type shm"),
        ("--language-model-only", "a model without images"),
        ("--compilation-config.cudagraph_mm_encoder true", "cudagraph_mm_encoder"),
        (
            "--speculative-config.method ngram --speculative-config.num_speculative_tokens 2",
            "speculative decoding",
        ),
        (
            "--kv-transfer-config.kv_connector ExampleConnector --kv-transfer-config.kv_role kv_both",
            "KV connectors",
        ),
        ("--max-num-seqs 7", "8 streams at once, and --max-num-seqs allows 7"),
        ("--scheduler-cls other.Scheduler", "sets --scheduler-cls itself"),
        ("--model-impl transformers", "does not support Transformers"),
        ("--hf-overrides.vision_feature_layer [1,2]", "one layer of CLIP"),
    ],
)
def test_an_option_is_refused_by_name(checkpoint, options, message, monkeypatch):
    monkeypatch.setattr(server.ServeSubcommand, "cmd", lambda _: pytest.fail("the server started"))
    monkeypatch.setattr(server, "cli_env_setup", lambda: None)
    with pytest.raises(InputError, match=message):
        server.run([checkpoint("llava"), "--max-model-len", "128", *options.split()], VaLiD(), 8)


def test_other_options_reach_vllm(checkpoint, monkeypatch):
    started = []
    monkeypatch.setattr(server.ServeSubcommand, "cmd", staticmethod(started.append))
    monkeypatch.setattr(server, "cli_env_setup", lambda: None)
    server.run([checkpoint("llava"), "--host", "::1", "--additional-config.mine", "1"], VaLiD(), 8)
    assert started[0].host == "::1" and started[0].additional_config.keys() == {"mine", "valid"}


def test_another_family_is_refused_by_name(tmp_path):
    config = tiny.CONFIGS["llava_next"]()
    config.architectures = [tf.LlavaNextForConditionalGeneration.__name__]
    config.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="does not support LlavaNextForConditionalGeneration"):
        server.checked_settings(engine_config(str(tmp_path), skip_tokenizer_init=True))


def test_the_manual_s_engine_and_then_a_stock_one(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photo(1).save("photo.jpg")
    with mock.patch("vllm.LLM", lambda _, **options: LLM(checkpoint("idefics3"), **SMALL | options)):
        exec(blocks(SERVING, "python")[1], example := {})
    assert len(example["output"].outputs[0].token_ids) == 8
    example["llm"].llm_engine.engine_core.shutdown()

    with started(checkpoint("idefics3"), SMALL) as stock:
        assert type(runner_of(stock).model_state) is DefaultModelState
