"""Runs the manual's examples: Python as it stands, and each command on small files and a tiny model."""

import json
import re
import shlex
import shutil

import pytest

from tests.helpers import ROOT

SERVING = ROOT / "docs/serving.md"  # its examples need vLLM, so tests/vllm runs them
PAGES = sorted({ROOT / "README.md", *ROOT.glob("docs/*.md")} - {SERVING})


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples(page, request):
    code = "\n".join(blocks(page, "python"))
    if "from_pretrained" in code:
        request.getfixturevalue("smolvlm")  # skips without the hub
    assert "assert " in code or "print(" in code
    exec(compile(code, str(page), "exec"), {})


def commands(page):
    lines = "\n".join(blocks(page, "bash")).replace("\\\n", " ").splitlines()
    # tests/cli/test_evaluate.py runs the launcher itself.
    found = (re.match(r"(?:valid|torchrun .* -m valid_ext) (.*)", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in found if match]


@pytest.fixture
def files(data, coco, mme, tmp_path, monkeypatch):
    """Every file that the examples name."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(data.photo, "photo.jpg")
    mme.rename("MME_Benchmark")
    sources, kinds = ("coco_pope", "aokvqa_pope_seem", "gqa_pope_seem"), ("random", "popular", "adversarial")
    for name in ("pooled", *(f"{source}_{kind}" for source in sources for kind in kinds)):
        shutil.copy(data.questions, f"{name}.json")
    shutil.copy("instances.json", "instances_val2014.json")
    (tmp_path / "mine.csv").write_text(blocks(ROOT / "docs/evaluation.md", "csv")[0])
    (tmp_path / "results").mkdir()
    (tmp_path / "results/existence.txt").write_text("0.png\tA dog?\tYes\tYes\n0.png\tA cat?\tNo\tYes\n")
    for name, content in {
        "answers.jsonl": [{"question_id": record["question_id"], "text": "Yes"} for record in data.records],
        "query_discriminative.json": [{"id": 1005, "image": "0.png", "query": "Is there a dog?"}],
        "annotations.json": [{"id": 1005, "type": "relation", "truth": "yes"}],
        "responses.json": [{"id": 1005, "response": "Yes"}],
        "captions_val2014.json": {"annotations": [{"image_id": 0, "caption": "A cat."}]},
        "captions.jsonl": [{"image_id": 0, "caption": "A dog."}],
    }.items():
        (tmp_path / name).write_text(json.dumps(content))


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
@pytest.mark.usefixtures("files")
def test_commands(page, valid, saved_model):
    model = saved_model("idefics3")
    for arguments in commands(page):
        if arguments[0] == "check":
            arguments[1] = model
        elif arguments[0] not in ("score", "report"):
            arguments += ["--model", model]
        if "--layers" in arguments:  # the tiny model has fewer
            arguments[arguments.index("--layers") + 1] = "1,2"
        if arguments[:2] == ["eval", "chair"] and "--max-new-tokens" not in arguments:
            arguments += ["--max-new-tokens", 4]
        assert valid(*arguments)
