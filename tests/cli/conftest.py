import json
import sys
from types import SimpleNamespace

import pytest

from tests.models import processors
from valid_ext.cli import main
from valid_ext.evaluation.runs.runner import BenchmarkRunner


@pytest.fixture(scope="session")
def saved_model(tmp_path_factory):
    def save(family):
        folder = tmp_path_factory.getbasetemp() / family
        if not folder.exists():
            pipeline = processors.pipeline(family)
            pipeline.model.generation_config.update(
                do_sample=True, top_k=1, repetition_penalty=5.0
            )  # to be ignored
            pipeline.model.save_pretrained(folder)
            pipeline.processor.save_pretrained(folder)
        return folder

    return save


@pytest.fixture
def data(tmp_path, saved_model):
    """Six photos with three POPE questions each, and the options that name them and a tiny model."""
    images, questions = tmp_path / "images", tmp_path / "pope.json"
    images.mkdir()
    records = []
    for i in range(6):
        processors.photo(i).save(images / f"{i}.png")
        for j, thing in enumerate(("dog", "hot dog", "car")):
            text, label = f"Is there a {thing} in the image?", "yes" if (i + j) % 2 else "no"
            records.append(
                {"question_id": len(records) + 1, "image": f"{i}.png", "text": text, "label": label}
            )
    questions.write_text("".join(json.dumps(record) + "\n" for record in records))
    model = ["--model", saved_model("llava"), "--dtype", "float32"]
    files = ["pope", "--questions", questions, "--images", images]
    return SimpleNamespace(
        images=images,
        questions=questions,
        records=records,
        model=model,
        files=files,
        pope=[*files, *model],
        photo=images / "1.png",
    )


@pytest.fixture
def valid(monkeypatch, capsys):
    """Runs the command and returns its output; with `fails`, its error message."""

    def run(*arguments, fails=False):
        monkeypatch.setattr(sys, "argv", ["valid", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        assert bool(stop.value.code) == fails, (stop.value.code, err)
        return f"{err}{stop.value.code}" if fails else out

    return run


@pytest.fixture
def coco(data, tmp_path):
    instances, synonyms = tmp_path / "instances.json", tmp_path / "synonyms.txt"
    images = [{"id": i, "file_name": f"{i}.png"} for i in range(6)]
    labels = [{"image_id": i, "category_id": 1} for i in range(6)]
    instances.write_text(
        json.dumps({"images": images, "annotations": labels, "categories": [{"id": 1, "name": "dog"}]})
    )
    synonyms.write_text("dog, yes\ncat, no\n")
    return ["chair", "--instances", instances, "--synonyms", synonyms, "--images", data.images, *data.model]


@pytest.fixture
def mme(tmp_path):
    task = tmp_path / "mme/existence"
    task.mkdir(parents=True)
    for i in range(3):
        processors.photo(i).save(task / f"{i}.png")
        (task / f"{i}.txt").write_text(
            "Is there a dog? Answer yes or no.\tYes\nIs there a cat? Answer yes or no.\tNo\n"
        )
    return task.parent


@pytest.fixture
def batches(monkeypatch):
    """The ids in each batch that is answered from now on."""
    answers, seen = BenchmarkRunner.answers, []

    def recording(self, method, questions, *rest):
        seen.append([question.id for question in questions])
        return answers(self, method, questions, *rest)

    monkeypatch.setattr(BenchmarkRunner, "answers", recording)
    return seen
