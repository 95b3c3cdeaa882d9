import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from valid_ext.cli.score import score
from valid_ext.cli.tables import print_tables
from valid_ext.evaluation.benchmarks import pope
from valid_ext.evaluation.benchmarks.suite import Replies
from valid_ext.evaluation.comparing.comparison import Comparison

LABELS = ["no", "no", "yes", "yes"]
ANSWERS = ["No", "No", "Yes", "No"]
FILES = "--questions questions.json --answers answers.jsonl"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    questions = [
        {"question_id": i, "image": f"{i}.jpg", "text": "Is it?", "label": label, "type": "relation"}
        for i, label in enumerate(LABELS)
    ]
    coco = {
        "images": [{"id": i, "file_name": f"{i}.jpg"} for i in range(3)],
        "categories": [{"id": 1, "name": "dog"}],
        "annotations": [{"image_id": 0, "category_id": 1}],
    }
    contents = {
        "questions.json": json.dumps(questions),
        "answers.jsonl": "\n".join(json.dumps({"question_id": i, "text": a}) for i, a in enumerate(ANSWERS)),
        "count.txt": "a\tQ\tYes\tYes\na\tQ\tNo\tNo\nb\tQ\tYes\t**Yes**\nb\tQ\tNo\tNo\n",
        "instances.json": json.dumps(coco),
        "synonyms.txt": "dog\ncat",
        "captions.json": json.dumps([{"image_id": 0, "caption": "A dog and a cat."}]),
    }
    for name, text in contents.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)


def run(command):
    result = CliRunner().invoke(score, command, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize(
    ("command", "name", "value"),
    [
        (f"pope {FILES}", "recall", 50),
        (f"amber {FILES}", "recall", 100),
        (f"amber {FILES} --positive yes", "recall", 50),
        ("mme --answers .", "perception", 125),
        ("mme --answers . --lenient", "count", 200),
        ("chair --instances instances.json --synonyms synonyms.txt --answers captions.json", "recall", 100),
    ],
)
def test_json_and_table_give_the_score(command, name, value):
    assert json.loads(run(f"{command} --json"))[name] == value
    assert [name, f"{value:.2f}"] in [line.split() for line in run(command).splitlines()]


def test_conventions_and_misreadings_are_stated():
    assert 'positive class is "no"' in run(f"amber {FILES}")
    assert json.loads(run(f"amber {FILES} --json"))["positive"] == "no"
    assert "misread 1 of the answers" in run("mme --answers .")


def test_scoring_loads_nothing_heavy(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    command = [sys.executable, "-X", "importtime", "-c", "import _valid_command as c; c.main()"]
    result = subprocess.run(
        [*command, "score", "pope", *FILES.split()], capture_output=True, text=True, check=True
    )
    loaded = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "valid_ext.evaluation.benchmarks.pope" in loaded
    assert loaded.isdisjoint({"torch", "transformers", "datasets", "scipy"})


@pytest.mark.parametrize("columns", [50, 80])
def test_a_comparison_keeps_every_digit_and_reads_no_markup(capsys, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    [suite] = pope.load("questions.json")
    found = Comparison.of(suite, {"plain": [Replies(ANSWERS)], "[red]:dog:": [Replies(LABELS)]}, "plain")
    print_tables(found.tables()[:1])
    lines = capsys.readouterr().out.splitlines()
    plain = [cell for line in lines if line.startswith("plain") for cell in line.split()[1:]]
    assert plain == ["75.00", "100.00", "50.00", "66.67", "0", "1", "25.00", "0", "0"]
    assert max(map(len, lines)) <= columns
    print_tables(found.tables()[1:])
    assert "[red]:dog: plain accuracy +25.00" in " ".join(capsys.readouterr().out.split())


def test_a_baseline_gives_differences_and_the_cut_short_control():
    Path("short.json").write_text(json.dumps([{"image_id": 0, "caption": "An animal."}]))
    command = "chair --instances instances.json --synonyms synonyms.txt --answers short.json"
    _, row = json.loads(run(f"{command} --baseline captions.json --json"))["results"]
    assert (row["differences"]["invented"]["value"], row["cut_short"]["words"]) == (-1, 0)
    assert "captions.json cut to 0 words" in run(f"{command} --baseline captions.json")


def test_each_captions_mentions_can_be_listed():
    command = "chair --instances instances.json --synonyms synonyms.txt --answers captions.json --json"
    [caption] = json.loads(run(f"{command} --mentions"))["captions"]
    assert (caption["image_id"], caption["objects"]) == (0, ["dog"])
    assert caption["mentions"] == [
        {"text": "dog", "object": "dog", "start": 2, "end": 5, "invented": False},
        {"text": "cat", "object": "cat", "start": 12, "end": 15, "invented": True},
    ]


def test_answers_that_are_all_the_same_get_a_warning():
    assert "Warning" not in run(f"pope {FILES}")
    Path("answers.jsonl").write_text(json.dumps([{"answer": text} for text in ("Yes", "yes.", "Yes!", "")]))
    assert "Warning: every answer is the same." in run(f"pope {FILES}")
