import io
import json

import pytest
from PIL import Image

from valid_ext.evaluation.benchmarks.pope import Pope
from valid_ext.evaluation.benchmarks.suite import Question


@pytest.fixture
def write(tmp_path):
    """Write text, or records as JSON Lines."""

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str) else "".join(json.dumps(row) + "\n" for row in content)
        path.write_bytes(text.encode())
        return path

    return write


@pytest.fixture
def make_suite():
    def make_suite(labels, per_photo=1, name="toy"):
        questions = [
            Question(i + 1, f"{i // per_photo}.png", f"Is there a thing {i + 1}?", bool(label))
            for i, label in enumerate(labels)
        ]
        return Pope(name, questions)

    return make_suite


@pytest.fixture
def write_copy(tmp_path, monkeypatch):
    """Write rows in the hub's layout. A row's `image` is the width of its photo."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")

    def photo(width):
        buffer = io.BytesIO()
        Image.new("RGB", (width, 2)).save(buffer, "PNG")
        return {"bytes": buffer.getvalue(), "path": None}

    def write_copy(name, rows):
        table = datasets.Dataset.from_list([row | {"image": photo(row["image"])} for row in rows])
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        table.cast_column("image", datasets.Image()).to_parquet(tmp_path / name)
        return tmp_path / name

    return write_copy
