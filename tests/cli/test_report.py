import json
import shutil
import subprocess
import sys

import pytest

from tests.cli.folders import rows, snapshot
from tests.helpers import ROOT
from tests.models import processors
from valid_ext import VCD, evaluation
from valid_ext.errors import InputError


def reported(valid, *arguments):
    return json.loads(valid("report", *arguments, "--format=json"))["comparisons"]


@pytest.mark.parametrize("name", ["pope", "mme", "amber", "chair"])
def test_a_report_gives_the_runs_scores_without_its_data_and_changes_nothing(
    valid, data, coco, mme, tmp_path, name
):
    data.questions.write_text(json.dumps([record | {"type": "relation"} for record in data.records]))
    files = {
        "pope": [*data.pope, "--lenient", "--controls", "--seeds=0,1"],
        "mme": ["mme", "--questions", mme, *data.model],
        "amber": ["amber", *data.pope[1:], "--positive=yes"],
        "chair": coco,
    }[name]
    valid("eval", *files, "--alpha=4", "--max-new-tokens=3", "--out", run := tmp_path / "run")
    for path in tmp_path.glob("*.*"):
        path.unlink()
    before = snapshot(run)
    [found] = reported(valid, run, "--out", tmp_path / "report.html")
    [saved] = json.loads((run / "results.json").read_text())["results"].values()
    assert found["rows"] == [{key: row[key] for key in row if key != "conditions"} for row in saved]
    assert snapshot(run) == before


def test_across_runs_a_method_meets_its_own_plain_unless_one_is_chosen(valid, data, saved_model, tmp_path):
    valid("eval", *data.pope, "--out", tmp_path / "a/run")
    valid(
        "eval",
        *data.files,
        "--model",
        saved_model("idefics3"),
        "--suffix=Is it?",
        "--out",
        tmp_path / "b/run",
    )
    valid("eval", *data.pope, "--limit=2", "--methods=vcd", "--out", tmp_path / "c")
    runs = [tmp_path / name for name in ("a/run", "b/run", "c")]
    shared, alone = reported(valid, *runs)
    assert [(row["method"], row["baseline"]) for row in shared["rows"][1:]] == [
        ("a/run/valid", "a/run/plain"),
        ("b/run/plain", "a/run/plain"),
        ("b/run/valid", "b/run/plain"),
    ]
    assert shared["rows"][3]["differences"] == rows(runs[1])["valid"]["differences"]
    assert 'suffix "Is it?"' in shared["notes"][1]
    assert (alone["title"], alone["rows"][0]["method"]) == ("pope: 6 questions about 2 photos", "c/vcd")
    chosen = reported(valid, *runs, "--baseline=b/run/valid")[0]
    assert {row["baseline"] for row in chosen["rows"]} == {"b/run/valid"}
    assert "a/run/plain, a/run/valid" in valid("report", *runs, "--baseline=plain", fails=True)
    assert f"try {tmp_path / 'c'}" in valid("report", tmp_path, fails=True)


def test_an_unfinished_or_damaged_run(valid, data, tmp_path):
    valid("eval", *data.pope, "--out", run := tmp_path / "run")
    (run / "results.json").unlink()
    answers = run / "valid/answers.jsonl"
    answers.write_text("\n".join(answers.read_text().splitlines()[3:]))
    [found] = reported(valid, run)
    assert [row["method"] for row in found["rows"]] == ["plain"]
    assert "valid lacks 3 answers" in found["notes"][1]
    (run / "run-data.json").write_text('{"pope": []}')
    assert "is damaged" in valid("report", run, fails=True)


def test_the_page_finds_photos_that_moved_and_shows_none_that_changed(valid, data, tmp_path):
    valid(
        "eval", *data.pope, "--methods=plain,vcd", "--sample", "--alpha=9", "--out", run := tmp_path / "run"
    )
    photos = evaluation.report(run).html().count("data:image/jpeg")
    moved = data.images.rename(tmp_path / "moved")
    assert evaluation.report(run).html().count("The photo is missing") == photos > 0
    assert evaluation.report(run, images=moved).html().count("data:image/jpeg") == photos
    for path in moved.iterdir():
        processors.photo(9).save(path)
    assert "data:image/jpeg" not in evaluation.report(run, images=moved).html()


def test_a_report_loads_no_model(valid, data, tmp_path):
    valid("eval", *data.pope, "--out", tmp_path / "run")
    command = [sys.executable, "-X", "importtime", "-c", "import _valid_command as c; c.main()", "report"]
    options = [tmp_path / "run", "--metrics=precision,misses", "--out", tmp_path / "report.html"]
    done = subprocess.run([*command, *options], cwd=ROOT, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[1].split() == ["method", "precision", "misses"]
    loaded = {line.split()[-1] for line in done.stderr.splitlines()}
    assert {"matplotlib", "torch", "transformers"} & loaded == {"matplotlib"}


def test_python_and_the_command_share_a_run(valid, data, saved_model, tmp_path, batches):
    suites = evaluation.load("pope", str(data.questions), images=str(data.images))
    model, run = saved_model("llava"), tmp_path / "run"
    found = evaluation.evaluate(model, suites, run, {"vcd": VCD(alpha=2.0)}, dtype="float32")
    valid("eval", *data.pope, "--methods=vcd", "--alpha=2", "--out", run)
    assert len(batches) == 1
    assert found.comparisons[0].rows[0]["scores"] == rows(run)["vcd"]["scores"]


def test_python_reads_a_methods_name_as_the_command_does(valid, data, saved_model, tmp_path, batches):
    suites = evaluation.load("pope", str(data.questions), images=str(data.images))
    model, run, methods = saved_model("llava"), tmp_path / "run", "m3id,valid_ext:VCD"
    evaluation.evaluate(model, suites, run, methods, dtype="float32")
    valid("eval", *data.pope, "--methods", methods, "--out", run)  # would refuse M3ID with another offset
    assert len(batches) == 2
    with pytest.raises(InputError, match="exit 99 is out of range"):
        evaluation.evaluate(model, suites, run, "plain,dola(exits=[99])", dtype="float32")
    assert len(batches) == 2


def test_your_own_open_questions(valid, data, tmp_path):
    table = shutil.copytree(data.images, tmp_path / "mine") / "mine.csv"
    table.write_text("photo,question,answer\n0.png,Describe this.,\n1.png,Is there a dog or a cat?,dog\n")
    files = ["custom", "--questions", table]
    valid("eval", *files, *data.model, "--max-new-tokens=3", "--out", run := tmp_path / "run")
    assert json.loads((run / "run.json").read_text())["settings"]["suffix"] is None
    scored = valid("score", *files, "--answers", run / "valid/answers.jsonl", "--json")
    assert (
        json.loads(scored)
        == rows(run, "mine")["valid"]["scores"]
        == reported(valid, run)[0]["rows"][1]["scores"]
    )
    assert "needs a yes or a no" in valid("tune", *files, "--out", tmp_path / "settings.json", fails=True)


def test_a_folder_is_captioned_and_then_only_its_new_photos(valid, data, tmp_path, batches):
    (data.images / "notes.txt").write_text("no photo")
    (data.images / "._0.png").write_text("nor this")
    command = [
        "caption",
        data.images,
        *data.model,
        "--max-new-tokens=3",
        "--batch-size=6",
        "--out",
        tmp_path / "run",
    ]
    assert f"Captions are in {tmp_path / 'run/valid/captions.jsonl'}" in valid(*command)
    (data.images / "more").mkdir()
    processors.photo(1).save(data.images / "more/A.PNG")
    valid(*command)
    assert batches == [["0.png", "1.png", "2.png"], ["3.png", "4.png", "5.png"], ["more/A.PNG"]]
    lines = list(map(json.loads, (tmp_path / "run/valid/captions.jsonl").read_text().splitlines()))
    alone = valid("generate", data.photo, "Describe this image.", *data.model, "--max-new-tokens=3").strip()
    assert (len(lines), lines[-1]) == (7, {"image": "more/A.PNG", "caption": alone})


def test_chair_captions_a_list_of_photos(valid, data, coco, tmp_path, batches):
    (data.images / "0.png").unlink()
    (listed := tmp_path / "list.txt").write_text("4.png\n2\n")
    valid(
        "eval", *coco, "--photos", listed, "--methods=plain", "--max-new-tokens=2", "--out", tmp_path / "run"
    )
    assert batches == [[4, 2]]
