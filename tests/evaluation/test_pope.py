import json
import shutil

import pytest
from PIL import Image

from valid_ext.errors import InputError
from valid_ext.evaluation.benchmarks import pope
from valid_ext.evaluation.benchmarks.catalogue import describe_suite, restore_suite
from valid_ext.evaluation.benchmarks.suite import check_photos


def row(question_id, image="a.png", label="yes"):
    return {"question_id": question_id, "image": image, "text": "Is there a dog?", "label": label}


def test_scores(make_suite):
    assert make_suite([0, 0, 1, 1], per_photo=3).score(["No", "No", "Yes", "No"]) == pytest.approx(
        {"accuracy": 75, "precision": 100, "recall": 50, "f1": 200 / 3, "yes_ratio": 25}
        | {"false_yeses": 0, "misses": 1, "unreadable": 0, "misread": 0, "questions": 4}
    )


def test_never_saying_yes_scores_zero(make_suite):
    scores = make_suite([0, 1]).score(["No", "No"])
    assert (scores["precision"], scores["f1"]) == (0, 0)


def test_bad_and_doubled_questions_are_reported_by_line(write):
    with pytest.raises(InputError, match=r"(?s)q.json:1: `label`.*q.json:3: no `image`"):
        pope.load(write("q.json", [row(1, label="perhaps"), row(2), {"question_id": 3}]))
    with pytest.raises(InputError, match=r"q\.json:2: id 1 is doubled"):
        pope.load(write("q.json", [row(1), row("1")]))


def test_missing_and_broken_photos_are_reported_once_each(write, tmp_path):
    Image.new("L", (2, 2)).save(tmp_path / "a.png")
    write("broken.png", "")
    rows = [row(1), row(2, "absent.png"), row(3, "absent.png"), row(4, "broken.png")]
    with pytest.raises(InputError, match=r"(?s)2 problems.*q.json:2: .*absent.png.*q.json:4: .*broken.png"):
        check_photos(pope.load(write("q.json", rows), tmp_path) * 2)


def test_digest_follows_content_and_not_place(write, tmp_path):
    def digest(folder, colour=0, label="yes"):
        path = write(f"{folder}/q.json", [row(1, label=label)])
        Image.new("L", (2, 2), colour).save(path.with_name("a.png"))
        return pope.load(path, path.parent)[0].digest()

    assert digest("a") == digest("b")
    assert len({digest("a"), digest("a", colour=1), digest("a", label="no")}) == 3


def test_a_hub_copy_gives_a_suite_for_each_category(write_copy, tmp_path, monkeypatch):
    import datasets

    rows = [
        {"id": "0", "question_id": "1", "question": "Is there a dog?", "answer": answer}
        | {"image_source": f"COCO_{width}", "image": width, "category": category}
        for category, answer, width in [("random", "yes", 3), ("popular", "no", 5)]
    ]
    path = write_copy("POPE [1]/data/test-00000-of-00001.parquet", rows)
    shutil.copytree(path.parent, path.parent.with_name("Full"))
    hub = {("owner/POPE", "test"): datasets.Dataset.from_parquet(str(shutil.copy(path, tmp_path)))}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, split: hub[name, split])

    for source in (path, path.parent.parent, "owner/POPE"):
        found = [(s.name, q.id, q.label, q.open().width) for s in pope.load(source) for q in s.questions]
        assert found == [("random", "1", True, 3), ("popular", "1", False, 5)]
    restored = restore_suite("popular", json.loads(json.dumps(describe_suite(pope.load(path)[1]))))
    assert restored.questions[0].open().width == 5
    with pytest.raises(InputError, match="owner/other is neither here nor"):
        pope.load("owner/other")
