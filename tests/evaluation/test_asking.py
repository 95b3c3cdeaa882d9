import pytest
import torch
from PIL import Image

from tests.models import processors
from valid_ext import MaskOnly
from valid_ext.evaluation.benchmarks.suite import Question
from valid_ext.evaluation.runs.runner import BenchmarkRunner
from valid_ext.hf.pipeline import Pipeline


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / "photo.jpg"
    processors.photo(1).resize((2048, 1536), Image.Resampling.BICUBIC).save(path)
    return Question(1, path.name, "Is there a dog?", True, photo=path)


@pytest.mark.parametrize("family", ["llava", "llava_next", "qwen2_5_vl", "smolvlm", "internvl", "mistral3"])
def test_a_large_photo_is_held_small_and_read_the_same(large, family, monkeypatch):
    pipeline = processors.pipeline(family)
    monkeypatch.setattr(Pipeline, "streams", lambda self, method, photos, *rest: photos)
    [held] = BenchmarkRunner(pipeline, yes_no=True).streams(MaskOnly(), [large])
    assert held.size == (1368, 1026)
    ours, whole = (pipeline.inputs([photo], [large.text]) for photo in (held, large.open()))
    assert torch.equal(ours["input_ids"], whole["input_ids"])
    assert (ours["pixel_values"] - whole["pixel_values"]).abs().max() < 0.04  # two levels of 255


def test_a_photo_is_left_alone_if_it_is_small_or_the_model_reads_most_of_it():
    pipeline = processors.pipeline("llava")
    assert BenchmarkRunner(pipeline, yes_no=True).reduced((1920, 1080)) is None
    pipeline = processors.pipeline("smolvlm")
    pipeline.processor.image_processor.max_image_size = {"longest_edge": 1200}
    runner = BenchmarkRunner(pipeline, yes_no=True)
    assert [runner.reduced(size) for size in [(1600, 1600), (2400, 1800)]] == [None, (1600, 1200)]


def test_reasoning_marks_that_are_special_tokens_reach_the_scorer(large, monkeypatch):
    pipeline = processors.pipeline("llava")
    tokenizer = pipeline.processor.tokenizer
    tokenizer.add_tokens(["[THINK]", "[/THINK]"], special_tokens=True)
    reply = torch.tensor(
        [tokenizer.convert_tokens_to_ids(["[THINK]", "No", "[/THINK]", "Yes", tokenizer.eos_token])]
    )
    monkeypatch.setattr(
        "valid_ext.hf.pipeline.generate_from",
        lambda streams, **_: torch.cat([streams.text()["input_ids"], reply], 1),
    )
    assert BenchmarkRunner(pipeline, yes_no=True).answers(MaskOnly(), [large]) == (
        ["[THINK]No[/THINK]Yes"],
        None,
    )
