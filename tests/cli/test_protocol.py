"""`--protocol paper` puts questions as the paper's authors did, and shows their figures."""

import csv
import json
import shutil

import pytest
import torch

from tests.models import original_qwen
from valid_ext import parse_method
from valid_ext.errors import InputError
from valid_ext.evaluation import evaluate, load, report
from valid_ext.hf.pipeline import Pipeline

WORD = "Please answer this question with one word."
LLAVA = (
    "A chat between a curious human and an artificial intelligence assistant. The assistant gives helpful, "
    "detailed, and polite answers to the human's questions. USER: <image>\n{} ASSISTANT:"
)


@pytest.fixture
def models(saved_model, tmp_path):
    llava = shutil.copytree(saved_model("llava"), tmp_path / "llava")
    (llava / "chat_template.jinja").write_text("USER: <image>\n{{ messages[0].content[-1].text }} ASSISTANT:")
    original_qwen.save(tmp_path / "qwen")
    original_qwen.save(tmp_path / "chat", "chatml")
    made = {name: tmp_path / name for name in ("llava", "qwen", "chat")}
    return made | {"blip": saved_model("instructblip"), "other": saved_model("llava")}


@pytest.fixture
def asked(monkeypatch):
    """The last prompt, photo size and settings that a model got. It answers with one token."""
    seen, encode, answers = {}, Pipeline.encode, Pipeline.answers

    def encoding(self, rows, prompts):
        seen.update(prompt=prompts[0], size=rows[0][0].size)
        return encode(self, rows, prompts)

    def answering(self, streams, **settings):
        seen.update(settings)
        return answers(self, streams, **settings | {"max_new_tokens": 1})

    monkeypatch.setattr(Pipeline, "encode", encoding)
    monkeypatch.setattr(Pipeline, "answers", answering)
    return seen


@pytest.fixture
def run(valid, models, asked, tmp_path):
    def command(model, *arguments, out="run", **named):
        common = ["--protocol=paper", "--model", models[model], "--dtype=float32", "--out", tmp_path / out]
        return valid("eval", *arguments, *common, **named)

    return command


@pytest.fixture
def one_task(mme):
    for file in mme.glob("*/*.txt"):
        file.write_text(file.read_text().replace("Answer yes", "Please answer yes"))
    return ["mme", "--questions", mme, "--methods=plain", "--limit=1"]


@pytest.mark.parametrize(
    ("model", "prompt", "size", "top_k", "tokens"),
    [
        ("llava", LLAVA, 224, 50, (None, 1024)),
        ("blip", "{}", 30, 50, (None, 256)),
        ("qwen", "<img><imgpad></img>{} Answer:", 30, 0, (1, 20)),
        ("other", "<s>user : <image> {} answer :", 30, 50, (None, 8)),
    ],
    ids=["llava", "blip", "qwen", "other"],
)
def test_each_model_gets_the_authors_prompt_and_sampling(
    model, prompt, size, top_k, tokens, run, one_task, asked
):
    table = run(model, *one_task)
    assert (asked["prompt"], asked["size"]) == (prompt.format(f"Is there a dog? {WORD}"), (size, size))
    assert (asked["top_k"], asked["temperature"], asked["do_sample"]) == (top_k, 1, True)
    assert (asked.get("min_new_tokens"), asked["max_new_tokens"]) == tokens
    published = {"llava": "185.00", "blip": "170.00", "qwen": "175.00"}
    assert published[model] in table if model in published else "paper" not in table.split("Answers and")[0]


def test_the_accidents_of_their_code_can_be_turned_off_in_another_folder(run, one_task, asked, valid):
    run("llava", *one_task, "--no-squash", "--keep-instruction")
    assert asked["size"] == (30, 30)
    assert asked["prompt"] == LLAVA.format(f"Is there a dog? Please answer yes or no. {WORD}")
    assert "squash was null" in run("llava", *one_task, "--keep-instruction", fails=True)
    assert "drops_instruction was null" in run("llava", *one_task, "--no-squash", fails=True)
    assert "go with --protocol" in valid("eval", *one_task, "--no-squash", "--out=unused", fails=True)


def test_python_follows_the_protocol_as_the_command_does(run, models, mme, asked, tmp_path):
    arguments = (models["llava"], load("mme", mme), tmp_path / "run", "valid")
    evaluate(*arguments, protocol="paper", squash=False, dtype="float32")
    assert asked["prompt"].endswith(f"{WORD} ASSISTANT:") and asked["do_sample"]
    asked.clear()
    run("llava", "mme", "--questions", mme, "--methods=valid", "--no-squash")  # other settings are refused
    assert "do_sample" not in asked  # nothing was left to ask
    for wrong in ({"protocol": "Paper"}, {"squash": False}, {"keep_instruction": True}):
        with pytest.raises(InputError, match="protocol"):
            evaluate(*arguments, **wrong)


def test_popes_files_meet_their_own_figures_in_every_report(run, data, tmp_path):
    names = ["coco_pope_random", "gqa_pope_seem_adversarial", "coco_pope_seem_random"]
    files = [f"--questions={shutil.copy(data.questions, tmp_path / f'{name}.json')}" for name in names]
    methods = "--methods=plain,m3id,m3id_ungated,valid,valid(alpha=2)"
    run("qwen", "pope", *files, "--images", data.images, "--limit=1", methods)
    results = json.loads((tmp_path / "run/results.json").read_text())["results"]
    found = {
        name: {row["method"]: row["published"]["scores"] for row in rows if "published" in row}
        for name, rows in results.items()
    }
    assert found[names[0]] == {
        "plain": {"accuracy": 85.17, "f1": 83.10, "yes_ratio": 37.77},
        "m3id_ungated": {"accuracy": 85.97, "f1": 83.99, "yes_ratio": 37.63},
        "valid": {"accuracy": 88.10, "f1": 86.86, "yes_ratio": 40.57},
    }
    assert (found[names[1]]["valid"]["accuracy"], found[names[2]]) == (82.33, {})
    run("qwen", "pope", files[0], "--images", data.images, "--limit=1", out="one")
    made = report(tmp_path / "one")
    assert all("88.10" in text for text in (made.markdown(), made.latex(), made.html()))
    assert [line["accuracy_paper"] for line in csv.DictReader(made.csv().splitlines())] == ["85.17", "88.1"]
    assert "paper" not in run("chat", "pope", files[0], "--images", data.images, "--limit=1", out="chat_run")


@pytest.mark.parametrize("positive", ["yes", "no"])
def test_ambers_f1_is_shown_only_for_the_papers_positive_class(positive, run, data, tmp_path):
    record = {"id": 1005, "image": "0.png", "query": "A dog?", "type": "relation", "truth": "yes"}
    (path := tmp_path / "amber.json").write_text(json.dumps([record]))
    table = run("blip", "amber", "--questions", path, "--images", data.images, "--positive", positive)
    assert "63.46" in table and ("64.81" in table) == (positive == "yes")


@pytest.mark.parametrize("step", [0, 1, 200])
def test_ungated_m3id_is_the_rule_of_rituals_repository(step):
    torch.manual_seed(0)
    logits, text = 3 * torch.randn(8, 50), torch.randn(8, 50)
    gamma = torch.tensor(-0.02 * step).exp()
    cut = logits < logits.amax(-1, keepdim=True) + torch.tensor(0.1).log()
    expected = (logits + (logits - text) * (1 - gamma) / gamma).masked_fill(cut, -torch.inf).softmax(-1)
    result = parse_method("m3id_ungated").contrast(logits, text[:, None], step)
    torch.testing.assert_close(result.exp(), expected, rtol=0, atol=1e-4)
    assert logits.softmax(-1).amax() > 0.3


def test_every_command_takes_an_original_qwen_vl(valid, data, tmp_path):
    original_qwen.save(model := tmp_path / "qwen")
    assert "layer 1 gives others" in valid("check", model, "--dtype=float32")
    common = ["--model", model, "--dtype=float32"]
    assert valid("generate", data.photo, "Why?", "--max-new-tokens=2", "--compare", *common)
    valid("caption", data.images, "--limit=1", "--max-new-tokens=2", "--out", tmp_path / "run", *common)
    settings = json.loads((tmp_path / "run/run.json").read_text())["settings"]
    assert set(original_qwen.SHARDS) < settings["checkpoint"]["files"].keys()
    assert "cannot read a photo in 64 tokens" in valid("check", model, "--max-image-tokens=64", fails=True)
