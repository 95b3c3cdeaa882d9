"""A run folder that is used again: after a stop, with another method, or after its model or data changed."""

import json
import shutil

import pytest
import safetensors.torch

from tests.cli.folders import contents, rows, texts
from tests.models import processors
from valid_ext.evaluation.runs.checkpoints import describe_checkpoint, same_checkpoint


def change_one_weight(model):
    weights = {k: v.clone() for k, v in safetensors.torch.load_file(model / "model.safetensors").items()}
    next(weight for name, weight in weights.items() if "lm_head" in name)[21, 5] += 1
    safetensors.torch.save_file(weights, model / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("chat_template.jinja", "user", "person"),
        ("config.json", '"vision_feature_layer": -2', '"vision_feature_layer": -1'),
        ("generation_config.json", '"eos_token_id": 2', '"eos_token_id": 3'),
        ("processor_config.json", '"do_normalize": true', '"do_normalize": false'),
        ("tokenizer.json", '"dog"', '"hound"'),
        ("model.safetensors", None, None),
    ],
)
def test_a_changed_checkpoint_is_refused(valid, data, saved_model, tmp_path, name, old, new):
    model = shutil.copytree(saved_model("llava"), tmp_path / "model")
    command = [
        "eval",
        *data.files,
        "--model",
        model,
        "--methods=plain",
        "--limit=1",
        "--out",
        tmp_path / "run",
    ]
    valid(*command)
    before = contents(tmp_path / "run")
    if old:
        (model / name).write_text((model / name).read_text().replace(old, new))
    else:
        change_one_weight(model)
    assert f"files.{name} was" in valid(*command, fails=True)
    assert contents(tmp_path / "run") == before


def test_a_moved_checkpoint_is_the_same_one(valid, data, saved_model, tmp_path, batches):
    moved = shutil.copytree(saved_model("llava"), tmp_path / "moved")
    (moved / "trainer_state.json").write_text("{}")
    for model in (saved_model("llava"), moved):
        valid("eval", *data.files, "--model", model, "--methods=plain", "--out", tmp_path / "run")
    assert len(batches) == 1


def test_a_revision_is_the_same_however_much_of_it_was_downloaded():
    part, whole = {"config.json": "1"}, {"config.json": "1", "vocab.json": "2"}
    assert same_checkpoint({"revision": "a", "files": part}, {"revision": "a", "files": whole})
    assert same_checkpoint({"revision": "a", "files": whole}, {"revision": "b", "files": whole})
    assert not same_checkpoint({"revision": "a", "files": part}, {"revision": "b", "files": whole})
    assert not same_checkpoint({"revision": None, "files": part}, {"revision": None, "files": whole})


def test_a_later_method_joins_the_earlier_ones(valid, data, tmp_path):
    command = ["eval", *data.pope, "--out", tmp_path / "run"]
    valid(*command, "--controls")
    before = rows(tmp_path / "run")
    table = valid(*command, "--methods=vcd", "--sample")
    after = rows(tmp_path / "run")
    assert after.pop("vcd")["baseline"] == "plain"
    assert after == before
    assert "greedy: sampling, mask-sampling, vcd." in table


def test_a_resumed_run_in_half_precision_has_the_unbroken_runs_margins(valid, data, saved_model, tmp_path):
    # Padding differs with a question's neighbours, and rounding with it.
    for record in data.records:
        record["text"] = "describe this " * (record["question_id"] * 5 % 7) + record["text"]
    data.questions.write_text(json.dumps(data.records))
    options = ["--model", saved_model("llava"), "--dtype=bfloat16", "--methods=plain", "--controls"]
    command = ["eval", *data.files, *options, "--batch-size=9", "--out", tmp_path / "run"]
    valid(*command)
    unbroken = {path: texts(path) for path in tmp_path.glob("run/*/answers.jsonl")}
    for path in unbroken:
        path.write_text("\n".join(path.read_text().splitlines()[::2]))
    valid(*command)
    assert {path: texts(path) for path in unbroken} == unbroken


def test_mending_asks_again_only_what_changed(valid, data, tmp_path, batches):
    command = ["eval", *data.pope, "--batch-size=3", "--out"]
    valid(*command, tmp_path / "run", "--controls")
    data.records[0]["text"] = "Is there a cat?"
    data.questions.write_text(json.dumps([record | {"label": "no"} for record in data.records]))
    processors.photo(9).save(data.images / "5.png")
    batches.clear()
    assert "valid lacks 4 answers" in valid(*command, tmp_path / "run", "--methods=plain")
    assert batches == [[1, 2, 3], [16, 17, 18]]
    assert list(rows(tmp_path / "run")) == ["plain"]
    found = []
    for folder in (tmp_path / "run", tmp_path / "new"):
        valid(*command, folder, "--controls")
        found.append({path.parent.name: texts(path) for path in folder.glob("[!y]*/answers.jsonl")})
        found[-1]["yes-bias"] = texts(folder / "yes-bias/answers.jsonl")
    assert found[0] == found[1]


@pytest.mark.parametrize("command", ["eval", "tune", "inspect"])
def test_items_that_the_model_cannot_take_are_all_named_first(
    valid, data, saved_model, tmp_path, batches, command
):
    processors.photo(0).resize((4000, 12)).save(data.images / "4.png")
    data.records[16]["text"] = "dog " * 40_000
    data.questions.write_text("\n".join(map(json.dumps, data.records)))
    message = valid(
        command, *data.files, "--model", saved_model("qwen2_5_vl"), "--out", tmp_path / "out", fails=True
    )
    assert "2 problems" in message
    assert "pope.json:14: with 4.png" in message
    assert "pope.json:17: the prompt takes" in message
    assert not batches
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize(
    "stray", [{"RANK": "1"}, {"RANK": "1", "WORLD_SIZE": "2"}, {"RANK": "", "LOCAL_RANK": "7"}]
)
def test_stray_launcher_variables_skip_nothing(valid, data, tmp_path, monkeypatch, stray):
    for name, value in stray.items():
        monkeypatch.setenv(name, value)
    valid("eval", *data.pope, "--methods=plain", "--batch-size=3", "--out", tmp_path / "run")
    assert rows(tmp_path / "run")["plain"]["scores"]["questions"] == 18


def test_an_adapter_is_known_by_its_base_model_too(saved_model, tmp_path):
    base, adapter = shutil.copytree(saved_model("llava"), tmp_path / "base"), tmp_path / "adapter"
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    (adapter / "adapter_model.safetensors").write_bytes(b"weights")
    before = describe_checkpoint(str(adapter))
    change_one_weight(base)
    after = describe_checkpoint(str(adapter))
    assert "adapter_model.safetensors" in before["files"]
    assert [name for name, _ in after["files"].items() - before["files"].items()] == [
        "base/model.safetensors"
    ]
    assert not same_checkpoint(before, after)
