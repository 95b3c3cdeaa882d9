"""`valid serve` in its own processes, through the `openai` client."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import requests

from bench.server import chat_messages, running_server
from tests.cli.test_docs import SERVING, blocks
from tests.vllm.checkpoints import load
from tests.vllm.engines import SMALL, Question, generated

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def serving(model, log, *arguments, **options):
    for name, value in (SMALL | options).items():
        flag = f"--{name.replace('_', '-')}"
        arguments += (flag,) if value is True else (flag, json.dumps(value).strip('"'))
    return running_server(["valid", "serve", model, *arguments], log)


def chat(server, question, extra=None, **options):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    named = {"vllm_xargs": {"valid_method": question.method}} if question.method else {}
    return client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=chat_messages(question.images(), question.text),
        extra_body={"return_token_ids": True, "ignore_eos": True, **named, **(extra or {})},
        **{"temperature": 0, "max_tokens": question.tokens} | options,
    )


def streamed_tokens(server, question):
    return [
        token
        for chunk in chat(server, question, stream=True)
        for token in getattr(chunk.choices[0], "token_ids", None) or ()
    ]


class TestSmolVLM:
    DEFAULT = "valid(layers=[4, 6, 8], alpha=1.5, beta=0.1, space=logit, align=true)"

    @pytest.fixture(scope="class")
    def server(self, tmp_path_factory):
        with serving(
            SMOLVLM,
            tmp_path_factory.mktemp("smolvlm") / "log",
            *(
                "--method",
                "valid(space=logit, align=true)",
                "--layers",
                "4,6,8",
                "--alpha",
                "1.5",
                "--beta",
                "0.1",
            ),
            *("--worker-extension-cls", "tests.vllm.quick_sampling.Extension"),
            kv_cache_memory_bytes=2**26,
            max_model_len=256,
            mm_processor_kwargs={"do_image_splitting": False},
            limit_mm_per_prompt={"image": 1},
        ) as server:
            yield server

    @pytest.fixture(scope="class")
    def asking(self, astronaut):
        return lambda method=None, tokens=16: Question(method, (astronaut,), "Describe this image.", tokens)

    def test_greedy_tokens_are_those_of_generate(self, server, asking):
        questions = [
            asking(method) for method in (None, "plain", "valid", "vcd", "m3id(offset=40, confidence=0.9)")
        ]
        with ThreadPoolExecutor() as pool:
            streamed = pool.submit(streamed_tokens, server, questions[0])
            whole = list(
                pool.map(lambda question: chat(server, question).choices[0].token_ids, questions[1:])
            )
        model, processor = load(SMOLVLM, do_image_splitting=False)
        wanted = [generated(model, processor, question, self.DEFAULT).tokens for question in questions]
        assert [streamed.result(), *whole] == wanted
        assert wanted[1] not in (wanted[0], wanted[3], wanted[4])

    def test_a_stop_string_and_a_choice(self, server, asking):
        text = chat(server, asking(tokens=6)).choices[0].message.content
        word = text.split()[2]
        assert chat(server, asking(), stop=[word]).choices[0].message.content == text[: text.index(word)]
        grammar = {"structured_outputs": {"choice": ["An astronaut", "A cat"]}, "ignore_eos": False}
        assert chat(server, asking(), grammar).choices[0].message.content == "An astronaut"

    def test_the_manual_s_client(self, server, astronaut, tmp_path, monkeypatch, capsys):
        monkeypatch.chdir(tmp_path)
        astronaut.save("photo.jpg")
        exec(blocks(SERVING, "python")[0].replace("http://127.0.0.1:8000", server.url), {})
        assert capsys.readouterr().out.strip()

    def test_it_listens_on_loopback_only(self, server):
        sockets = psutil.Process(server.pid).net_connections("tcp")
        assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}

    @pytest.mark.parametrize(
        ("method", "options", "message"),
        [
            ("valid(beta=7)", {}, "beta must be in"),
            ("os:system", {}, "would import code"),
            ("dola", {}, "DoLa is not supported"),
            (f"valid(k={10**30})", {}, "too large"),
            ("valid(layers=[99])", {}, "layer 99 is out of range"),
            (f"valid(layers={list(range(12))})", {}, "--max-streams is 8"),
            ("valid", {"max_tokens": 150}, "the KV cache holds"),
            (None, {"extra": {"vllm_xargs": {"valid_role": "x"}}}, "in one text"),
            (None, {"extra": {"use_beam_search": True}, "n": 2}, "beam search"),
        ],
    )
    def test_a_bad_request_gets_a_400(self, server, asking, method, options, message):
        with pytest.raises(openai.BadRequestError, match=message):
            chat(server, asking(method), **options)

    def test_a_bad_streamed_request_gets_its_error(self, server, asking):
        with pytest.raises(openai.APIError, match="layer 99 is out of range"):
            streamed_tokens(server, asking("valid(layers=[99])"))

    def test_a_client_that_hangs_up_frees_its_streams(self, server, asking):
        def gauge(name):
            return float(
                re.search(rf"^vllm:{name}{{.*}} (.*)", requests.get(f"{server.url}/metrics").text, re.M)[1]
            )

        before = gauge("generation_tokens_total")
        with chat(server, asking(tokens=150), stream=True) as stream:
            for _ in range(3):
                next(stream)
            assert gauge("num_requests_running") == 4
        deadline = time.monotonic() + 120
        while gauge("num_requests_running") and time.monotonic() < deadline:
            time.sleep(0.1)
        assert gauge("kv_cache_usage_perc") == 0 and gauge("generation_tokens_total") - before < 50


def test_tensor_parallel(checkpoint, tmp_path):
    folder = checkpoint("llava")
    questions = [
        Question(method, text="describe this image .") for method in (None, "plain", "vcd", "m3id(rate=0.5)")
    ]
    questions.append(Question("valid(layers=[0, 24], align=true)", (2, 3)))
    with (
        serving(folder, tmp_path / "log", "-tp", "2", chat_template_content_format="openai") as server,
        ThreadPoolExecutor() as pool,
    ):
        replies = list(pool.map(lambda question: chat(server, question), questions))
    model, processor = load(folder)
    assert [each.choices[0].token_ids for each in replies] == [
        generated(model, processor, q).tokens for q in questions
    ]
