"""stored/ holds a run folder of format 1 and settings of version 1, with the model and data that made them.

They are as release 0.1.0 wrote them, and must never be written again.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.cli.folders import contents, rows, snapshot, texts
from valid_ext import VaLiD, load_settings
from valid_ext.evaluation.runs import checkpoints, migration
from valid_ext.hf.pipeline import Pipeline

STORED = Path(__file__).with_name("stored")
POPE = ["pope", "--questions=pope.json", "--images=images", "--model=example/tiny-smolvlm", "--dtype=float32"]
EVAL = ["eval", *POPE, "--seeds=0,1", "--max-new-tokens=3", "--out=run"]
OLD_VALID = ["--layers=1,2,3", "--alpha=1.5", "--beta=0.1", "--space=logit", "--align"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    load, describe = Pipeline.load, checkpoints.describe_checkpoint
    monkeypatch.setattr(Pipeline, "load", lambda name, **options: load("model", **options))
    monkeypatch.setattr(checkpoints, "describe_checkpoint", lambda name: describe("model"))
    return tmp_path / "run"


def within(new, old):
    """The part of `new` for which `old` has keys."""
    return {key: within(new[key], old[key]) for key in old} if isinstance(old, dict) else new


def assert_whole(run):
    for path in STORED.glob("run/*/*/answers.jsonl"):
        assert texts(run / path.relative_to(STORED / "run")) == texts(path)
    for name, old in rows(STORED / "run").items():
        assert within(rows(run)[name], old) == old


def test_the_run_opens_whole_and_takes_a_new_method(valid, run, batches):
    assert "mask-sampling" in valid(*EVAL, "--methods=m3id", "--batch-size=16")
    assert len(batches) == 1
    assert_whole(run)
    assert list(rows(run)) == [*rows(STORED / "run"), "m3id"]
    assert [rows(run)[name]["conditions"]["batch_size"] for name in ("vcd", "m3id")] == [32, 16]
    assert json.loads((run / "run.json").read_text())["format"] == 2


def test_its_valid_goes_on_only_under_the_settings_that_it_ran_with(valid, run):
    answers = run / "valid/seed-0/answers.jsonl"
    answers.with_name("part-0.jsonl").write_bytes(answers.read_bytes()[:400])
    answers.unlink()
    assert "alpha was 1.5, now 1.0" in valid(*EVAL, "--methods=valid", fails=True)
    valid(*EVAL, "--methods=valid", *OLD_VALID)
    assert texts(answers) == texts(STORED / "run/valid/seed-0/answers.jsonl")


def test_a_migration_that_is_stopped_is_done_again(valid, run, monkeypatch, batches):
    write_json = migration.write_json

    def failing(path, value):
        if path.name == "run.json":
            raise OSError("No space left on device")
        write_json(path, value)

    with monkeypatch.context() as patch:
        patch.setattr(migration, "write_json", failing)
        assert "No space" in valid(*EVAL, "--methods=plain", fails=True)
    valid(*EVAL, "--methods=plain")
    assert not batches
    assert_whole(run)


def test_other_weights_or_data_leave_it_as_it_was(valid, run, saved_model):
    shutil.copy("images/0.png", "images/1.png")
    assert "other questions or photos" in valid(*EVAL, fails=True)
    shutil.rmtree("model")
    shutil.copytree(saved_model("llava"), "model")
    assert "weights was" in valid(*EVAL, fails=True)
    assert contents(run) == contents(STORED / "run")


def test_a_model_that_was_tiled_against_its_record_counts_as_tiled(valid, run):
    config = json.loads(Path("model/config.json").read_text())
    Path("model/config.json").write_text(json.dumps(config | {"image_grid_pinpoints": [[16, 32]]}))
    record = run / "run.json"
    record.write_text(record.read_text().replace('"image_splitting": true', '"image_splitting": false'))
    assert "image_splitting was true" in valid(*EVAL, "--methods=plain", "--no-image-splitting", fails=True)
    valid(*EVAL, "--methods=plain")
    assert_whole(run)


def test_the_settings_load_and_run(valid, run):
    assert load_settings("settings.json") == VaLiD((1, 2, 3), 1, 1.0, 0.5, "logit", align=False)
    valid("eval", *POPE, "--settings=settings.json", "--out=tuned")
    method = json.loads(Path("tuned/valid/method.json").read_text())["method"]
    assert method == json.loads(Path("settings.json").read_text())["method"]


def test_a_report_shows_its_saved_scores_or_with_the_data_every_measure(valid, run):
    before, old = snapshot(run), rows(STORED / "run")
    bare, whole = (
        {
            row["method"]: row
            for row in json.loads(valid("report", "run", "--format=json", *data))["comparisons"][0]["rows"]
        }
        for data in ([], POPE[1:3])
    )
    assert within(bare, old) == old == within(whole, old)
    assert list(bare) == list(whole) == list(old)
    for name in ("false_yeses", "misses"):
        assert bare["valid"]["scores"][name] == whole["valid"]["scores"][name]
    assert "false_yeses" in whole["vcd"]["differences"]
    valid("report", "run", "--out=bare.html")
    valid("report", "run", *POPE[1:3], "--out=whole.html")
    assert ["image/jpeg" in Path(f"{name}.html").read_text() for name in ("bare", "whole")] == [False, True]
    assert "other data than is given" in valid("report", "run", POPE[1], fails=True)
    assert snapshot(run) == before


def test_a_report_compares_it_with_a_new_run_and_finds_methods_that_it_did_not_save(valid, run):
    saved = json.loads((run / "results.json").read_text())
    saved["results"]["pope"] = saved["results"]["pope"][:1]  # It kept only the last command's.
    (run / "results.json").write_text(json.dumps(saved))
    assert "which leave out mask-sampling, sampling, valid, vcd, yes-bias" in valid("report", "run")
    valid("eval", *POPE, "--methods=m3id", "--out=new")
    [found] = json.loads(valid("report", "run", "new", *POPE[1:3], "--format=json"))["comparisons"]
    assert {row["method"] for row in found["rows"]} == {
        "new/m3id",
        *(f"run/{n}" for n in rows(STORED / "run")),
    }
