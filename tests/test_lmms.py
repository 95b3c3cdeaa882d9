"""lmms-eval itself, on a local task, with the plug-in found through the entry point that is declared."""

import importlib.util
import json
import os
import tomllib

import datasets
import pytest

from tests.helpers import ROOT, run_python
from tests.models import processors
from valid_ext import MaskOnly, VaLiD

TASK = """
task: pets
dataset_path: parquet
dataset_kwargs: {data_files: {test: "%s"}}
test_split: test
output_type: generate_until
doc_to_visual: !function pets.visual
doc_to_text: question
doc_to_target: answer
generation_kwargs: {max_new_tokens: 5, temperature: 0}
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
"""


@pytest.mark.skipif(not importlib.util.find_spec("lmms_eval"), reason="needs the extra valid-ext[lmms-eval]")
def test_lmms_eval_gives_our_answers(tmp_path):
    pipeline, photos = processors.pipeline("llava"), [processors.photo(i) for i in range(3)]
    questions = ["Is there a dog?", "Describe this image.", "Is there a hot dog in the image?"]
    ours, plain = (
        pipeline.answers(pipeline.streams(method, photos, questions), max_new_tokens=5)
        for method in (VaLiD([0, 1], alpha=5.0), MaskOnly(0.0))
    )
    assert ours != plain
    for part in (pipeline.model, pipeline.processor):
        part.save_pretrained(tmp_path / "model")
    rows = datasets.Dataset.from_dict({"image": photos, "question": questions, "answer": ours})
    rows.to_parquet(tmp_path / "pets.parquet")
    (tmp_path / "pets.yaml").write_text(TASK % (tmp_path / "pets.parquet"))
    (tmp_path / "pets.py").write_text("def visual(doc):\n    return [doc['image']]\n")
    # An editable install keeps the entry points that it was made with, so take today's.
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"][
        "lmms_eval.models"
    ]
    (info := tmp_path / "plug_in-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plug-in\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[lmms_eval.models]\nvalid = {points['valid']}\n")

    model = f"pretrained={tmp_path / 'model'},dtype=float32,method=valid(layers=[0;1];alpha=5)"
    arguments = ["--model", "valid", "--model_args", model, "--tasks", "pets", "--batch_size", "2"]
    arguments += ["--include_path", str(tmp_path), "--log_samples", "--output_path", str(tmp_path / "out")]
    done = run_python(
        f"import runpy, sys; sys.argv[1:] = {arguments}; runpy.run_module('lmms_eval', run_name='__main__')",
        PYTHONPATH=os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")])),
        HF_DATASETS_CACHE=str(tmp_path / "cache"),
        HF_HUB_OFFLINE="1",
    )
    results = list(tmp_path.glob("out/**/*results.json"))
    assert results, done.stdout + done.stderr
    assert json.loads(results[0].read_text())["results"]["pets"]["exact_match,none"] == 1
