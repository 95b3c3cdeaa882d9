import json
import re

import pytest
import torch
import transformers

from tests.helpers import ROOT, run_python
from tests.models import processors, tiny
from valid_ext import VaLiD, generate
from valid_ext.hf.pipeline import Pipeline

PROMPT = "Describe this image."


def expected(decode):
    pipeline = processors.pipeline("llava")
    inputs = pipeline.inputs([processors.photo(1)], [PROMPT])
    return pipeline.processor.decode(
        decode(pipeline.model, inputs)[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True
    )


def test_it_prints_the_python_apis_answer_whatever_the_checkpoints_settings(valid, data):
    command = ["generate", data.photo, PROMPT, *data.model, "--max-new-tokens", 12]
    plain = expected(lambda model, inputs: model.generate(**inputs, max_new_tokens=12))
    ours = expected(
        lambda model, inputs: generate(model, VaLiD([0, 1], alpha=5.0), **inputs, max_new_tokens=12)
    )
    assert plain != ours
    assert valid(*command, "--method", "plain").strip() == plain
    assert valid(*command, "--layers", "0,1", "--alpha", 5).strip() == ours
    table = valid(*command, "--layers", "0,1", "--alpha", 5, "--compare")
    assert table.split()[:2] == ["plain", "valid"]
    assert sorted(re.findall(r"\w+", table)[2:]) == sorted(re.findall(r"\w+", f"{plain} {ours}"))


def test_it_compares_several_methods_with_plain_decoding(valid, data):
    command = ["generate", data.photo, PROMPT, *data.model, "--max-new-tokens", 6, "--json"]
    names = ["plain", "valid(layers=[0,1],alpha=5)", "vcd"]
    alone = [json.loads(valid(*command, "--method", name))[0] for name in names]
    assert json.loads(valid(*command, "--method", ",".join(names[1:]), "--compare")) == alone
    assert "add --compare" in valid(*command, "--method", "valid,vcd", fails=True)


@pytest.mark.parametrize(
    "method", ["plain", "valid", "vcd", "m3id", "ritual", "icd", "dola", "deco", "vcd+valid"]
)
def test_every_method_samples_by_its_seed(valid, data, method):
    command = [
        "generate",
        data.photo,
        PROMPT,
        *data.model,
        "--max-new-tokens",
        20,
        "--method",
        method,
        "--temperature",
        3,
    ]
    assert valid(*command) == valid(*command) != valid(*command, "--seed", 1)


def test_check(valid, data, saved_model):
    assert valid("check", saved_model("qwen2_vl"), "--dtype", "float32").count("ok ") == 5
    unlisted = saved_model("vipllava")
    message = valid("check", unlisted, fails=True)
    assert "--blocks" in message
    blocks = next(word.strip(",") for word in message.split() if word.strip(",").endswith("encoder.layers"))
    assert "not read rightly" in valid("check", unlisted, "--blocks", blocks, fails=True)
    assert "FAILED" not in valid(
        "check", unlisted, "--blocks", blocks, "--standard-layer", -2, "--also-layers", 1
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model", "./nowhere"], "not a folder that holds a model"),
        (["--method", "vdc"], "'vdc' is not one of"),
        (["--layers", "9"], "layer 9 is out of range"),
        (["--layers", "1,x"], "not a valid integer"),
        (["--beta", "2"], "beta must be in [0, 1]"),
        (["--method", "vcd", "--k", "2"], "--k is no setting of vcd"),
        (["--device", "gpu"], "cannot use the device 'gpu'"),
        (["--standard-layer", "-2"], "go with --blocks"),
        (["--alpha", "1", "--alpha=2"], "--alpha is given 2 times"),
        (["--align", "--no-align"], "--align/--no-align is given 2 times"),
        (["--layers", "1", "--layers", "2"], "with commas between"),
    ],
)
def test_mistakes_get_one_message(valid, data, options, message):
    model = [] if "--model" in options else data.model
    assert message in valid("generate", data.photo, PROMPT, *model, *options, fails=True)


def test_bad_files(valid, data, tmp_path, saved_model):
    assert "pope.json" in valid("generate", data.questions, PROMPT, fails=True)
    transformers.GPT2Config().save_pretrained(tmp_path / "text")
    assert "not a vision-language model" in valid(
        "generate", data.photo, PROMPT, "--model", tmp_path / "text", fails=True
    )

    pickled = tmp_path / "pickled"
    pipeline = processors.pipeline("llava")
    pipeline.processor.save_pretrained(pickled)
    pipeline.model.config.save_pretrained(pickled)
    torch.save(tiny.model("llava").state_dict(), pickled / "pytorch_model.bin")
    assert "safetensors" in valid("generate", data.photo, PROMPT, "--model", pickled, fails=True)


def test_help_and_scoring_do_not_load_torch(data):
    answers = data.questions.with_name("answers.jsonl")
    answers.write_text('{"answer": "Yes"}\n' * 18)
    for arguments in (
        ["eval", "pope", "--help"],
        ["score", "pope", f"--questions={data.questions}", f"--answers={answers}"],
    ):
        code = f"import sys, _valid_command; sys.modules['torch'] = None; sys.argv[1:] = {arguments}"
        assert run_python(code + "; _valid_command.main()").stdout


@pytest.mark.parametrize("family", ["internvl", "idefics3"])
def test_images_are_split_unless_that_is_turned_off(family, tmp_path):
    pipeline = processors.pipeline(family)
    if family == "idefics3":  # as the released checkpoints have it
        pipeline.processor.image_processor.do_image_splitting = True
    for part in (pipeline.model, pipeline.processor):
        part.save_pretrained(tmp_path)
    photo = processors.photo(1).resize((64, 32))
    split, whole = (
        Pipeline.load(str(tmp_path), image_splitting=on).inputs([photo], [PROMPT]) for on in (True, False)
    )
    assert split["pixel_values"].numel() > whole["pixel_values"].numel() == 3 * 16 * 16


def test_several_photos_and_a_system_prompt(valid, data, saved_model):
    pipeline, photos = processors.pipeline("llava"), [processors.photo(1), processors.photo(2)]
    inputs = pipeline.encode([photos], [f"<s>user : a dog user : <image> <image> {PROMPT} answer :"])
    answer = generate(pipeline.model, **inputs, max_new_tokens=12)[0, inputs["input_ids"].shape[1] :]
    command = ["generate", data.photo, data.images / "2.png", PROMPT, "--max-new-tokens", 12]
    shown = valid(*command, *data.model, "--system", "a dog")
    assert shown.strip() == pipeline.processor.decode(answer, skip_special_tokens=True)
    assert shown != valid(*command, *data.model)
    assert "one photo" in valid(*command, "--model", saved_model("paligemma"), fails=True)


def test_it_decodes_through_sample(valid, data, monkeypatch):
    calls, sample = [], torch.ops.valid.sample.default
    monkeypatch.setattr(
        torch.ops.valid.sample, "default", lambda *a, **k: calls.append(a[2]) or sample(*a, **k)
    )
    for temperature in (0, 1):
        valid("generate", data.photo, PROMPT, *data.model, "--max-new-tokens=1", "--temperature", temperature)
    assert [uniform is None for uniform in calls] == [True, False]


def test_one_table_holds_two_settings_and_a_method_from_the_users_own_file(data, tmp_path):
    page = (ROOT / "docs/writing-a-method.md").read_text(encoding="utf-8")
    (tmp_path / "my_module.py").write_text(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0])
    methods = "valid(alpha=0.5), valid, my_module:Blur(radius=3)"
    arguments = ["eval", *map(str, data.pope), "--methods", methods, "--alpha=2", "--out=run"]
    code = f"import os, sys, _valid_command; os.chdir({str(tmp_path)!r}); sys.argv[1:] = {arguments}"
    run_python(f"{code}; sys.path[0] = {str(ROOT)!r}; _valid_command.main()")
    stored = json.loads((tmp_path / "run/results.json").read_text())["methods"]
    assert {name: (each["method"]["name"], each["method"]["alpha"]) for name, each in stored.items()} == {
        "valid(alpha=0.5)": ("VaLiD", 0.5),
        "valid": ("VaLiD", 2),
        "my_module:Blur(radius=3)": ("my_module:Blur", 2),
    }


def test_a_lone_argument_is_not_taken_for_the_prompt(valid, data):
    assert "Give a photo and then a prompt" in valid("generate", data.photo, fails=True)
