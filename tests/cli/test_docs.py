"""Runs the manual's examples: Python as it stands, and each command on small files and a tiny model."""

import functools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

import valid_ext
from tests.helpers import ROOT

SERVING = ROOT / "docs/serving.md"  # its examples need vLLM, so tests/vllm runs them
PAGES = sorted({ROOT / "README.md", *ROOT.glob("docs/*.md")} - {SERVING})


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture(scope="module")
def load_once():
    return functools.cache(valid_ext.load)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples(page, astronaut, load_once, tmp_path, monkeypatch):
    code = "\n".join(blocks(page, "python"))
    if os.environ.get("HF_HUB_OFFLINE") == "1" and re.search(r"from_pretrained|valid_ext\.load\(", code):
        pytest.skip("needs the Hugging Face hub")
    assert "assert " in code or "print(" in code
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(valid_ext, "load", load_once)
    monkeypatch.setitem(sys.modules, "skimage", None)  # no page names an extra that has it
    astronaut.save("photo.jpg")
    exec(compile(code, str(page), "exec"), {})


def anchors(page):
    text = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_and_the_readme_to_every_page():
    linked = set()
    for page in [*PAGES, SERVING, ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(
            r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
        ):
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in anchors(target), (page.name, path, anchor)
            linked |= {target} if page.name == "README.md" else set()
    assert set(ROOT.glob("docs/*.md")) <= linked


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
    for name in ("other", *(f"{source}_{kind}" for source in sources for kind in kinds)):
        shutil.copy(data.questions, f"{name}.json")
    shutil.copy("instances.json", "instances_val2014.json")
    (tmp_path / "mine.csv").write_text(blocks(ROOT / "docs/evaluation.md", "csv")[0])
    (tmp_path / "my_module.py").write_text(blocks(ROOT / "docs/writing-a-method.md", "python")[0])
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
        if arguments[0] == "serve":  # tests/cli/test_serve.py has it
            continue
        if arguments[0] == "check":
            arguments[1] = model
        elif arguments[0] not in ("score", "report"):
            arguments += ["--model", model]
        if "--layers" in arguments:  # the tiny model has fewer
            arguments[arguments.index("--layers") + 1] = "1,2"
        if arguments[:2] == ["eval", "chair"] and "--max-new-tokens" not in arguments:
            arguments += ["--max-new-tokens", 4]
        assert valid(*arguments)


@pytest.mark.parametrize(
    ("given", "dropped"),
    [
        ([], None),
        (["--max-new-tokens", "4"], "--max-new-tokens=80"),
        (["--method=vcd"], "--method=valid,verify"),
        (["--image-splitting"], "--no-image-splitting"),
        (["--no-image-splitting"], "--no-image-splitting"),
    ],
)
def test_the_demos_defaults_yield_to_its_arguments(given, dropped, tmp_path):
    for name, script in {"python": "", "valid": f'printf "%s\\n" "$@" > {tmp_path}/arguments'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}")
        (tmp_path / name).chmod(0o755)
    environment = {"VIRTUAL_ENV": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    subprocess.run([ROOT / "scripts/demo", *given], env=environment, check=True)
    defaults = [
        "--compare",
        "--distrust",
        "--method=valid,verify",
        "--no-image-splitting",
        "--max-new-tokens=80",
    ]
    passed = (tmp_path / "arguments").read_text().splitlines()[3:]
    assert passed == [each for each in defaults if each != dropped] + given
