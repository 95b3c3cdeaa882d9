"""Qwen-VL's original checkpoints: a tiny one made here, and the original code's logits if at hand."""

import base64
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.helpers import ROOT
from tests.hf.helpers import all_logits, close
from tests.models import original_qwen, processors
from valid_ext import MaskOnly, VaLiD, generate, load
from valid_ext.errors import InputError
from valid_ext.hf.pipeline import Pipeline
from valid_ext.qwen_vl.tower import Resampler
from valid_ext.vision.architecture import FAMILIES, Architecture, Tower

GOLDEN = ROOT.parent / "shared/qwen-vl/tiny"
PHOTO = processors.photo(1)


def opened(folder):
    return Pipeline.load(str(folder), device="cpu", dtype="float32")


def test_each_block_gives_the_logits_of_the_original_formulas(tmp_path):
    weights = original_qwen.save(tmp_path)
    pipeline = opened(tmp_path)
    inputs = pipeline.inputs([PHOTO], ["Yes?"])
    expected = [original_qwen.logits(weights, **inputs, blocks=n) for n in (3, 1, 2)]
    close(all_logits(pipeline.streams(VaLiD([1, 2]), [PHOTO], ["Yes?"]))[0], torch.stack(expected))
    assert (expected[0] - expected[2]).abs().max() > 0.01


def test_the_resampler_splits_its_heads_as_torchs_attention_does():
    torch.manual_seed(0)
    ours, theirs = Resampler(8, 256, 4), torch.nn.MultiheadAttention(256, 2, batch_first=True)
    for weight in ours.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    parts = (ours.q_proj, ours.k_proj, ours.v_proj)
    theirs.in_proj_weight.data = torch.cat([part.weight for part in parts])
    theirs.in_proj_bias.data, theirs.out_proj = torch.cat([part.bias for part in parts]), ours.out_proj
    patches = torch.randn(1, 4, 8)
    values, queries = ours.ln_kv(ours.kv_proj(patches)), ours.ln_q(ours.query) + ours.pos_embed
    close(ours(patches), theirs(queries[None], values + ours.pos_embed, values)[0])


def test_base_and_chat_have_their_own_prompts_and_ends(tmp_path):
    photo = "<img><imgpad></img>"
    chat = (
        "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n"
        f"Picture 1: {photo}\nPicture 2: {photo}\nWhy?<|im_end|>\n<|im_start|>assistant\n"
    )
    for form, prompt, ends in (
        ("raw", f"{photo}{photo}Why? Answer:", "<|endoftext|>"),
        ("chatml", chat, "<|endoftext|><|im_start|><|im_end|>"),
    ):
        original_qwen.save(tmp_path, form)
        pipeline = opened(tmp_path)
        config, tokenizer = pipeline.model.generation_config, pipeline.processor.tokenizer
        assert pipeline.prompt("Why?", 2) == prompt
        assert (tokenizer.decode(config.eos_token_id), bool(config.do_sample)) == (ends, False)
    assert tokenizer.tokenize("Yes Yes") == ["Yes", "Ġ", "Yes"]
    box = "<ref>é</ref><box>(1,2)</box>"
    assert tokenizer.decode(tokenizer.encode(f"{box}<|im_end|>"), skip_special_tokens=True) == box
    ids = pipeline.inputs([PHOTO], ["<img>/a/b.png</img>"])["input_ids"]
    assert (ids == pipeline.model.config.vision_start_token_id).sum() == 1


def test_the_papers_layers_are_the_default():
    layers = Architecture(Tower("visual.blocks", 48), 48, FAMILIES["qwen_vl"]).paper_layers()
    assert [layer - 1 for layer in layers] == [37, 39, 41, 43, 45, 47]


def test_text_past_the_trained_length_is_refused(tmp_path):
    original_qwen.save(tmp_path, seq_length=280)
    pipeline = opened(tmp_path)
    with pytest.raises(InputError, match="at most 280"):
        pipeline.inputs([PHOTO], ["a" * 20])
    model, inputs = pipeline.model, pipeline.inputs([PHOTO], ["a"]) | {"eos_token_id": None}
    room = 281 - inputs["input_ids"].shape[1]  # the last token is not read
    for run in (model.generate, lambda **named: generate(model, **named)):
        assert run(**inputs, max_new_tokens=room).shape[1] == 281
        with pytest.raises(InputError, match="at most 280"):
            run(**inputs, max_new_tokens=room + 1)


def test_a_shard_that_holds_code_is_refused_and_not_run(tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    original_qwen.save(tmp_path)
    torch.save({"lm_head.weight": Code()}, tmp_path / original_qwen.SHARDS[0])
    with pytest.raises(InputError, match="holds more than tensors"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_damaged_checkpoint_is_refused(tmp_path):
    original_qwen.save(tmp_path, rotary_pct=0.5)
    with pytest.raises(InputError, match="rotary_pct"):
        load(tmp_path)
    original_qwen.save(tmp_path)
    torch.save({}, tmp_path / original_qwen.SHARDS[0])
    with pytest.raises(InputError, match="weights are missing"):
        load(tmp_path)
    with (tmp_path / "qwen.tiktoken").open("a") as file:
        file.write(f"{base64.b64encode(b'zz').decode()} 259\n")
    with pytest.raises(InputError, match=r"qwen\.tiktoken"):
        load(tmp_path)


def test_safetensors_in_the_original_layout_and_a_saved_copy_load_alike(tmp_path):
    weights = original_qwen.save(tmp_path)
    first = opened(tmp_path)
    first.model.save_pretrained(tmp_path / "copy")
    first.processor.save_pretrained(tmp_path / "copy")
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / original_qwen.SHARDS[0]).unlink()
    every = (first, opened(tmp_path), opened(tmp_path / "copy"))
    expected, *others = (all_logits(each.streams(VaLiD([1]), [PHOTO], ["Yes?"])) for each in every)
    close(others, [expected] * 2)


@pytest.mark.skipif(not GOLDEN.is_dir(), reason="needs the original code's logits")
def test_the_original_codes_tokens_pixels_and_logits(tmp_path):
    def near(a, b):
        torch.testing.assert_close(a, b, rtol=0, atol=1e-4)

    facts, tensors = (
        json.loads((GOLDEN / "golden.json").read_text()),
        load_file(GOLDEN / "golden.safetensors"),
    )
    folder = Path(shutil.copytree(GOLDEN, tmp_path / "chat", copy_function=shutil.copyfile))
    (folder / "generation_config.json").write_text('{"chat_format": "chatml"}')
    base, chat, photo, question = (
        opened(GOLDEN),
        opened(folder),
        Image.open(GOLDEN / "photo.png"),
        facts["question"],
    )
    for case in facts["tokenizer_cases"]:
        assert base.processor.tokenizer.encode(case["text"]) == case["ids"]
    for pipeline, golden, logits in ((chat, facts["chat"], "chat_logits"), (base, facts, "logits")):
        inputs, ids = pipeline.inputs([photo], [question]), list(golden["input_ids"])
        start = ids.index(facts["special_ids"]["<img>"]) + 1
        ids[start : start + 256] = [facts["special_ids"]["<imgpad>"]] * 256  # in place of the file's name
        assert inputs["input_ids"][0].tolist() == ids
        settings = {"max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
        output = generate(pipeline.model, MaskOnly(0.0), **inputs, **settings)
        near(output.logits[0][0], tensors[logits])
        assert output.sequences[0, -12:].tolist() == golden["greedy_ids"]
    near(torch.cat(output.logits), tensors["greedy_logits"])
    near(inputs["pixel_values"][0, :, 100:124, 60:84], tensors["pixels_crop"])
    near(base.streams(VaLiD(range(1, 6)), [photo], [question]).layer_logits()[0], tensors["logits_by_block"])
    with pytest.raises(InputError, match="at most 2048"):
        base.inputs([photo], [question + facts["long"]["append_to_prompt"] * facts["long"]["times"]])
