import json
import shutil
import socket
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.cli.folders import rows, texts
from tests.helpers import ROOT
from tests.models import processors
from valid_ext import MaskOnly, VaLiD, evaluation, generate, load_settings
from valid_ext.errors import InputError
from valid_ext.evaluation.benchmarks.suite import Replies
from valid_ext.evaluation.runs.runner import BenchmarkRunner
from valid_ext.hf.pipeline import Pipeline


def test_a_comparison_with_controls(valid, data, tmp_path):
    out = tmp_path / "run"
    table = valid(
        "eval", *data.pope, "--methods", "plain,valid,vcd+valid", "--alpha", 4, "--controls", "--out", out
    )
    record = json.loads((out / "results.json").read_text())
    scores = rows(out)
    assert list(scores) == ["plain", "valid", "vcd+valid", "sampling", "mask-sampling", "yes-bias"]
    assert all(name in table for name in scores)
    assert record["methods"]["valid"]["method"]["layers"] == [2, 3, 4]
    assert {"torch", "transformers", "valid-ext"} == set(record["versions"])
    for name, row in scores.items():
        scored = valid(
            "score",
            "pope",
            "--questions",
            data.questions,
            "--answers",
            out / name / "answers.jsonl",
            "--json",
        )
        assert json.loads(scored) == row["scores"]
    assert all("auroc" in row["scores"] for row in scores.values())
    assert scores["yes-bias"]["differences"]["auroc"] == {"value": 0, "interval": [0, 0]}

    pipeline = processors.pipeline("llava")
    for question, (id_, text) in zip(data.records, texts(out / "valid/answers.jsonl"), strict=True):
        inputs = pipeline.inputs(
            [processors.photo(int(question["image"][0]))], [question["text"] + " Answer yes or no."]
        )
        tokens = generate(pipeline.model, VaLiD(alpha=4), **inputs, max_new_tokens=8)[
            0, inputs["input_ids"].shape[1] :
        ]
        assert (id_, text) == (
            question["question_id"],
            pipeline.processor.decode(tokens, skip_special_tokens=True),
        )


def test_batch_size_and_order_change_nothing_but_seeds_do(valid, data, tmp_path):
    command = ["eval", *data.pope, "--methods", "vcd,ritual", "--protocol", "paper", "--seeds", "0,1"]
    valid(*command, "--out", tmp_path / "a")
    data.questions.write_text(json.dumps(data.records[::-2] + data.records[::2]))
    valid(*command, "--out", tmp_path / "b", "--batch-size", 2)
    for method in ("vcd", "ritual"):
        first, second = (
            [sorted(texts(tmp_path / run / method / f"seed-{s}/answers.jsonl")) for s in (0, 1)]
            for run in "ab"
        )
        assert first == second
        assert first[0] != first[1]
    assert json.loads((tmp_path / "a/run.json").read_text())["settings"]["suffix"].endswith("with one word.")


def test_an_interrupted_run_resumes_and_other_settings_are_refused(valid, data, tmp_path, monkeypatch):
    command = ["eval", *data.pope, "--methods", "valid", "--sample", "--batch-size", 3, "--out"]
    valid(*command, tmp_path / "whole")
    answers, asked = BenchmarkRunner.answers, []

    def counting(self, method, questions, *rest):
        asked.append(len(questions))
        if len(asked) == 3:
            raise KeyboardInterrupt
        return answers(self, method, questions, *rest)

    monkeypatch.setattr(BenchmarkRunner, "answers", counting)
    out = tmp_path / "run"
    assert "Aborted" in valid(*command, out, fails=True)
    [part] = out.glob("valid/part-*")
    part.write_bytes(part.read_bytes()[:-9])
    valid(*command, out)
    assert asked[3:] == [3] * 5  # The batch with the cut line runs whole.
    assert texts(out / "valid/answers.jsonl") == texts(tmp_path / "whole/valid/answers.jsonl")

    before = {path: path.read_bytes() for path in out.rglob("*.json*")}
    assert "alpha was 1.0, now 2.0" in valid(*command, out, "--alpha", 2, fails=True)
    assert "suffix was" in valid(*command, out, "--suffix", "Well?", fails=True)
    assert before == {path: path.read_bytes() for path in out.rglob("*.json*")}


def test_two_processes_give_the_same_answers(valid, data, tmp_path):
    command = [
        "eval",
        *data.pope,
        "--methods",
        "valid",
        "--sample",
        "--device",
        "cpu",
        "--batch-size",
        3,
        "--out",
    ]
    valid(*command, tmp_path / "one")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = (
        f"torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} -m valid_ext"
    )
    arguments = [sys.executable, "-m", *launch.split(), *map(str, command), tmp_path / "two"]
    done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.stdout.count("18 questions about 6 photos") == 1, done.stderr
    assert texts(tmp_path / "two/valid/answers.jsonl") == texts(tmp_path / "one/valid/answers.jsonl")


def test_missing_photos_are_reported_before_the_model_loads(valid, data, tmp_path):
    data.photo.unlink()
    message = valid("eval", *data.files, "--model", "./nowhere", "--out", tmp_path / "run", fails=True)
    assert "pope.json:4" in message
    assert not (tmp_path / "run").exists()


def test_the_other_benchmarks(valid, data, coco, mme, tmp_path):
    valid("eval", "mme", "--questions", mme, *data.model, "--limit", 2, "--out", tmp_path / "a")
    assert json.loads(valid("score", "mme", "--answers", tmp_path / "a/valid", "--json"))["questions"] == 4

    files = [tmp_path / "first.jsonl", tmp_path / "second.jsonl"]
    for file in files:
        file.write_text("\n".join(json.dumps(record | {"type": "relation"}) for record in data.records))
    amber = [f"--questions={file}" for file in files]
    valid("eval", "amber", *amber, "--images", data.images, *data.model, "--out", tmp_path / "b")
    assert len(texts(tmp_path / "b/valid/second/answers.jsonl")) == 18

    assert "CHAIRi" in valid("eval", *coco, "--max-new-tokens", 5, "--controls", "--out", tmp_path / "c")


def test_tuned_settings_load_and_give_the_answers_that_tuning_saw(valid, data, tmp_path):
    settings = tmp_path / "settings.json"
    report = valid("tune", *data.pope, "--buckets", 2, "--out", settings)
    record = json.loads(settings.read_text())
    assert repr(load_settings(settings)) in report
    assert "exists" in valid("tune", *data.pope, "--out", settings, fails=True)

    def scores(out, *options):
        valid("eval", *data.pope, "--lenient", "--max-new-tokens", 1, "--out", tmp_path / out, *options)
        return [row["scores"] for row in rows(tmp_path / out).values()]

    seen = {row["method"]: row["scores"] for row in record["held_out"]}
    assert scores("default") == [seen["greedy"], seen["default"]]
    plain, tuned = scores("tuned", "--settings", settings)
    assert tuned["accuracy"] > plain["accuracy"]
    assert tuned["false_yeses"] <= plain["false_yeses"]
    assert valid(
        "generate", data.photo, "Is there a dog?", *data.model, "--settings", settings, "--max-new-tokens", 3
    )


@pytest.mark.parametrize("helps", [True, False])
def test_tuning_on_captions_tries_aligned_layers_and_keeps_them_if_they_help(
    valid, coco, tmp_path, monkeypatch, helps
):
    def answers(self, method, questions, start):
        aligned, plain = getattr(method, "align", False), method == MaskOnly(0.0)
        return Replies(["A dog." if (aligned if helps else plain) else "A dog and a cat."] * len(questions))

    monkeypatch.setattr(BenchmarkRunner, "answers", answers)
    report = valid("tune", *coco, "--buckets", 2, "--out", tmp_path / "settings.json")
    chosen = load_settings(tmp_path / "settings.json")
    assert chosen.align if helps else chosen == MaskOnly(0.0)
    assert json.loads((tmp_path / "settings.json").read_text())["beats_greedy"] == helps
    assert ("Nothing beats greedy" in report) != helps


def test_inspect(valid, data, tmp_path):
    valid("inspect", *data.pope, "--out", tmp_path)
    found = json.loads((tmp_path / "layers.json").read_text())
    assert found["raw"]["entropy"][2] == found["aligned"]["entropy"][2]  # the standard layer
    assert found["raw"]["entropy"][0] != found["aligned"]["entropy"][0]
    valid(
        "inspect",
        "photo",
        data.photo,
        r"Is $\frac{ this$ text?",
        *data.model,
        "--max-new-tokens",
        5,
        "--out",
        tmp_path,
    )
    for name in ("layers", "steps", "step"):
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        drawn = "".join(ElementTree.parse(tmp_path / f"{name}.svg").getroot().itertext())
        assert (r"Is $\frac{ this$ text?" if name != "layers" else "18 questions") in drawn
    steps = json.loads((tmp_path / "steps.json").read_text())
    assert steps["answer"].startswith(steps["steps"][0]["after"]["token"])
    assert f"Step {steps['mattered_most']}" in drawn


def test_inspect_replaces_no_file(valid, data, tmp_path):
    photo = data.photo.rename(tmp_path / "step.png")
    processors.photo(1).save(data.photo)
    (tmp_path / "layers.json").write_text("mine")
    assert "step.png exists" in valid(
        "inspect", "photo", photo, "Well?", *data.model, "--out", tmp_path, fails=True
    )
    assert "layers.json exists" in valid("inspect", *data.pope, "--out", tmp_path, fails=True)
    assert (photo.read_bytes(), (tmp_path / "layers.json").read_text()) == (data.photo.read_bytes(), "mine")


def test_every_command_refuses_a_repeated_option(valid, data, tmp_path):
    for command in (["eval", *data.pope], ["tune", *data.pope], ["inspect", *data.pope], ["check", "model"]):
        assert "--device is given 2 times" in valid(*command, "--device=cpu", "--device=auto", fails=True)
    assert "--answers is given 2 times" in valid("score", "mme", "--answers=a", "--answers=b", fails=True)


def test_amber_gets_each_reply_as_yes_or_no(valid, data, tmp_path, monkeypatch):
    replies = {True: "Yes.", False: "There is no such thing."}
    monkeypatch.setattr(
        BenchmarkRunner,
        "answers",
        lambda self, _, questions, *rest: Replies([replies[q.label] for q in questions]),
    )
    data.questions.write_text(json.dumps([record | {"type": "relation"} for record in data.records]))
    out = tmp_path / "run"
    for _ in range(2):  # The second time, from the stored answers.
        assert "reduced to Yes or No" in valid("eval", "amber", *data.pope[1:], "--out", out)
        assert rows(out)["valid"]["scores"]["accuracy"] == 100
        first = json.loads((out / "valid/answers.jsonl").read_text().splitlines()[0])
        assert (first["text"], first["verbatim"]) == ("No", replies[False])
    for name in ("answers.jsonl", "responses.json"):
        scored = valid(
            "score", "amber", "--questions", data.questions, "--answers", out / "valid" / name, "--json"
        )
        assert json.loads(scored)["accuracy"] == 100


def test_a_template_that_opens_the_reasoning(valid, data, saved_model, tmp_path):
    model = shutil.copytree(saved_model("llava"), tmp_path / "model")
    template = model / "chat_template.jinja"
    template.write_text(template.read_text() + "<think>\n\n")
    options = [*data.files, "--model", model, "--out", tmp_path / "run"]
    for command in (["tune"], ["inspect"], ["eval"]):
        controls = ["--controls"] * (command == ["eval"])
        assert "this model reasons first" in valid(*command, *options, *controls, fails=True)
    table = valid("eval", *options, "--methods=plain", "--max-new-tokens=3")
    assert "18 replies end inside their reasoning" in table
    assert rows(tmp_path / "run")["plain"]["scores"]["accuracy"] == 0
    assert BenchmarkRunner(Pipeline.load(str(model)), yes_no=True).new_tokens == 2056


def test_a_folder_that_is_in_use_is_refused_before_the_model_loads(valid, data):
    message = valid("eval", *data.files, "--model=./no-model", "--out", data.images, fails=True)
    assert "holds no run" in message
    with pytest.raises(InputError, match="holds no run"):
        evaluation.evaluate(
            "./no-model", evaluation.load("pope", data.questions, images=data.images), data.images
        )
