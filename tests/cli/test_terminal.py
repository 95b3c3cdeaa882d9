import json

import pytest
import transformers

from valid_ext.cli.terminal import printable

CODE, SHOWN = "\x1b]0;x\x07\x9b2J", r"\x1b]0;x\x07\x9b2J"


def test_only_control_characters_are_spelt_out():
    assert printable("a\tb\n犬 é 👩\u200d🚀") == "a\tb\n犬 é 👩\u200d🚀"
    assert printable("\r\x08\u202e\udcff") == r"\r\x08\u202e\udcff"


def test_names_ids_and_arguments(valid, data, tmp_path):
    questions, answers = data.questions.rename(tmp_path / f"{CODE}.json"), tmp_path / "answers.json"
    score = ["score", "pope", "--questions", questions, "--answers", answers]
    answers.write_text(json.dumps([{"answer": "No"}] * 18))
    assert SHOWN in valid(*score)
    assert SHOWN in valid(*score, CODE, fails=True)
    answers.write_text(json.dumps({"question_id": CODE, "text": "No"}))
    assert f"id {SHOWN} is not" in valid(*score, fails=True)
    files = ["--questions", questions, "--images", data.images]
    assert valid("eval", "pope", *files, *data.model, "--out", tmp_path / CODE).count(SHOWN) == 2


@pytest.mark.parametrize(
    "command", [["generate"], ["generate", "--compare"], ["inspect", "photo", "--out=."]]
)
def test_the_models_answer(valid, data, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(transformers.PreTrainedTokenizerFast, "_decode", lambda *args, **options: CODE)
    assert SHOWN in valid(*command, data.photo, "Describe this.", *data.model, "--max-new-tokens=2")
