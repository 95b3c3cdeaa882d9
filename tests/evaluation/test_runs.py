import os
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tests.models import original_qwen
from valid_ext.errors import InputError
from valid_ext.evaluation.answers.replies import read_answers
from valid_ext.evaluation.benchmarks.suite import Answer
from valid_ext.evaluation.runs.checkpoints import describe_checkpoint
from valid_ext.evaluation.runs.folder import Run

SETTINGS = {"model": "tiny", "layers": (1, 2)}
PLAIN = {"plain": {"alpha": 0, "seeds": [0]}}


@pytest.fixture
def suite(make_suite):
    return make_suite([1, 0] * 6, per_photo=2)


@pytest.fixture
def open_cell(tmp_path, suite):
    def open_cell(suite=suite):
        run = Run(tmp_path / "run", SETTINGS, [suite])
        run.open(PLAIN)
        return run.cells("plain", suite)[0]

    return open_cell


def answered(questions):
    return [Answer(q, f"Yes\t\n\u2028\ud800 {q.id}", 0.5) for q in questions]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_parts_of_several_writers_merge_in_question_order(open_cell, suite):
    for rank in range(3):
        cell = open_cell()
        cell.append(answered(suite.questions[rank::3]))
    assert cell.finish() == answered(suite.questions)
    assert read_answers(cell.path, suite)[1].texts == [answer.text for answer in answered(suite.questions)]
    assert {path.name for path in cell.path.parent.iterdir()} == {"answers.jsonl", "method.json"}


@pytest.mark.parametrize("merged", [False, True])
def test_a_half_written_line_is_asked_again(open_cell, suite, merged):
    cell = open_cell()
    cell.append(answered(suite.questions))
    if merged:
        cell.finish()
    [path] = cell.path.parent.glob("*.jsonl")
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(InputError, match="lacks 1 answers, from id 12"):
        open_cell().finish()
    assert open_cell().pending() == {"12"}
    cell.append(answered(suite.questions[-1:]))
    assert open_cell().finish() == answered(suite.questions)


@pytest.mark.parametrize(("owner", "step"), [(os, "fsync"), (Path, "replace"), (Path, "unlink")])
def test_a_merge_that_fails_at_any_step_loses_nothing(open_cell, suite, monkeypatch, owner, step):
    def fail(*args, **kwargs):
        raise OSError("No space left on device")

    cell = open_cell()
    cell.append(answered(suite.questions))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(owner, step, fail)
        cell.finish()
    assert open_cell().finish() == answered(suite.questions)
    assert len(cell.path.read_bytes().splitlines()) == 12


WRITER = """
import pickle, sys
from valid_ext.evaluation.benchmarks.suite import Answer
from valid_ext.evaluation.runs.folder import Run
folder, suite = pickle.load(sys.stdin.buffer)
run = Run(folder, {}, [suite])
run.open({"plain": {"seeds": [0]}})
cell = run.cells("plain", suite)[0]
for question in suite.questions:
    cell.append([Answer(question, "Yes", 0)])
cell.finish()
run.save({})
"""


def test_unrelated_processes_can_fill_one_folder_at_once(tmp_path, make_suite):
    suite, root = make_suite([1] * 100), Path(__file__).parents[2]
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER], stdin=subprocess.PIPE, cwd=root) for _ in "abc"
    ]
    for writer in writers:
        with writer.stdin:
            writer.stdin.write(pickle.dumps((tmp_path, suite)))
    assert [writer.wait(60) for writer in writers] == [0, 0, 0]
    assert read_answers(tmp_path / "plain/answers.jsonl", suite)[1].texts == ["Yes"] * 100
    assert not list(tmp_path.rglob("part-*"))


def test_other_settings_data_or_seeds_are_refused_and_nothing_changes(open_cell, suite, tmp_path):
    open_cell().append(answered(suite.questions[:3]))
    folder = tmp_path / "run"
    before = contents(folder)
    with pytest.raises(InputError, match='model was "tiny", now "big"'):
        Run(folder, SETTINGS | {"model": "big"}, [suite]).open(PLAIN)
    with pytest.raises(InputError, match="other data: 2 of the 3 questions"):
        Run(folder, SETTINGS, [suite.subset(suite.questions[2:])]).open(PLAIN)
    with pytest.raises(InputError, match=r'questions was \["toy"\], now \["other"\]'):
        Run(folder, SETTINGS, [replace(suite, name="other")]).open(PLAIN)
    with pytest.raises(InputError, match="seeds was"):
        Run(folder, SETTINGS, [suite], [1]).open(PLAIN)
    with pytest.raises(InputError, match=r"plain was run with other settings \(alpha was 0, now 1\)"):
        Run(folder, SETTINGS, [suite]).open({"new": {"seeds": [0]}, "plain": {"alpha": 1, "seeds": [0]}})
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("notes.txt", "", "holds no run"),
        ("run.json", "[]", "holds no run"),
        ("run.json", '{"format": 3}', "format 3"),
    ],
)
def test_a_foreign_folder_is_left_untouched(write, suite, name, text, message):
    path = write(f"theirs/{name}", text)
    with pytest.raises(InputError, match=message):
        Run(path.parent, SETTINGS, [suite]).open(PLAIN)
    assert contents(path.parent) == {path: text.encode()}


def test_an_edit_sets_answers_aside_until_their_questions_return(open_cell, suite):
    cell = open_cell()
    cell.append(answered(suite.questions))
    cell.finish()
    first, second, _, *rest = suite.questions
    edited = suite.subset([replace(first, text="Is it?"), replace(second, label=True), *rest])
    cell = open_cell(edited)
    assert cell.pending() == {"1"}
    assert not cell.path.exists()
    cell.append([Answer(edited.questions[0], "No", 0)])
    assert [a.text for a in cell.finish()] == ["No", *(a.text for a in answered([second, *rest]))]
    assert open_cell().finish() == answered(suite.questions)
    assert open_cell(edited).finish()[0].text == "No"


def test_several_suites_and_seeds_get_folders_of_their_own(make_suite, tmp_path):
    suites = [make_suite([1], name=name) for name in ("random", "a/b", "..")]
    run = Run(tmp_path, {}, suites, [0, 7])
    run.open({"plain": {"seeds": [0, 7]}})
    folders = [run.cells("plain", suite)[7].path.parent.relative_to(tmp_path).as_posix() for suite in suites]
    assert folders == ["plain/random/seed-7", "plain/a%2Fb/seed-7", "plain/%2E%2E/seed-7"]
    with pytest.raises(InputError, match="2 question files are named random"):
        Run(tmp_path, {}, suites[:1] * 2)


def test_a_checkpoints_hash_covers_bin_weights_where_they_are_read(tmp_path):
    original_qwen.save(tmp_path)
    before = describe_checkpoint(str(tmp_path))
    (tmp_path / "training_args.bin").write_text("unread")
    assert describe_checkpoint(str(tmp_path)) == before
    with (tmp_path / original_qwen.SHARDS[1]).open("ab") as shard:
        shard.write(b"0")
    assert describe_checkpoint(str(tmp_path)) != before
    assert "pytorch_model.bin.index.json" in before["files"]
