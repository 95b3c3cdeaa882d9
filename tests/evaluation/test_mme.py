import shutil

import pytest
from PIL import Image

from valid_ext.errors import InputError
from valid_ext.evaluation.answers.mme_results import read_results
from valid_ext.evaluation.benchmarks import mme
from valid_ext.evaluation.benchmarks.pope import pool
from valid_ext.evaluation.benchmarks.suite import Answer, Replies, check_photos
from valid_ext.evaluation.comparing.compare import compare
from valid_ext.evaluation.runs.folder import Run

PAIR = "Is it red?\tYes\r\n\r\nIs it blue?\tno"
ANSWERS = ["Yes", "No", "yes,\tit\nis", "\n\n\n\nno", "Yes", "No"]


@pytest.fixture
def release(write, tmp_path):
    for name in ("color/1.txt", "color/2.txt", "scene/questions_answers_YN/1.txt"):
        write(f"MME/{name}", PAIR)
    write("MME/color/._1.txt", "\0")
    (tmp_path / "MME/scene/images").mkdir()
    for width, name in enumerate(["color/1.jpg", "color/2.png", "scene/images/1.jpg"], 1):
        Image.new("RGB", (width, 1)).save(tmp_path / "MME" / name)
    return tmp_path / "MME"


def test_both_layouts_load_and_score(release):
    [suite] = mme.load(release)
    assert [question.open().width for question in suite.questions] == [1, 1, 2, 2, 3, 3]
    scores = suite.score(ANSWERS)
    assert [scores[name] for name in ("color", "scene", "perception", "cognition")] == [125, 200, 325, 0]
    assert {"perception", "cognition"}.intersection(suite.headline) == {"perception"}
    assert "Perception covers 2 of its 10 tasks." in suite.notes


def test_resampling_keeps_every_task(release):
    [suite] = mme.load(release)
    rows = compare(suite, {"blank": [Replies([""] * 6)], "right": [Replies(["Yes", "No"] * 3)]}, "blank")
    assert rows[1]["differences"]["perception"] == {"value": 400, "interval": [400, 400]}


def test_a_runs_result_files_score_the_same(release, tmp_path):
    [suite] = mme.load(release)
    run = Run(tmp_path / "run", {}, [suite])
    run.open({"plain": {"seeds": [0]}})
    cell = run.cells("plain", suite)[0]
    cell.append(
        Answer(q, f"<think>\nHm.</think>{text}" if text == "No" else text, 0)
        for q, text in zip(suite.questions, ANSWERS, strict=True)
    )
    cell.finish()
    read, answers, *_ = read_results(tmp_path / "run/plain")
    assert read.score(*answers) == suite.score(ANSWERS)
    with pytest.raises(InputError, match=r"none of MME's tasks.*try .*run/plain"):
        read_results(tmp_path / "run")


def test_two_photos_for_one_question_file_are_refused(release):
    Image.new("RGB", (9, 1)).save(release / "color/1.png")
    with pytest.raises(InputError, match=r"1\.jpg and 1\.png could both be"):
        mme.load(release)


def test_pooled_folders_keep_their_own_photos(release, tmp_path):
    other = shutil.copytree(release, tmp_path / "other")
    Image.new("RGB", (9, 1)).save(other / "color/1.jpg")
    shutil.copy(release / "color/1.jpg", other / "scene/images/1.jpg")
    pooled = pool([*mme.load(release), *mme.load(other)])
    widths = [[pooled.questions[i].open().width for i in photo] for photo in pooled.by_photo]
    assert sorted(widths) == [[1] * 4, [2] * 4, [3] * 2, [9] * 2]


def test_a_missing_photo_is_reported(release):
    (release / "scene/images/1.jpg").unlink()
    with pytest.raises(InputError, match=r"YN/1\.txt:1: there is no photo"):
        check_photos(mme.load(release))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.jpg\tQ?\tYes\tYes\n", "OCR.txt:1: OCR/a.jpg needs a pair of questions, not 1"),
        ("a.jpg\tQ?\tYes\tYes,\nit is\n", "OCR.txt:2: expected image, question"),
        ("\n", "OCR.txt is empty"),
        ("a.jpg\tQ?\tMaybe\tYes\n", "OCR.txt:1: `answer` must be yes or no"),
    ],
)
def test_bad_result_lines_are_reported(write, text, message):
    with pytest.raises(InputError, match=message):
        read_results(write("results/OCR.txt", text).parent)


def test_a_hub_copy_matches_the_release(release, write_copy):
    [official] = mme.load(release)
    rows = [
        {"question_id": q.image, "image": q.open().width, "question": q.text}
        | {"answer": "Yes" if q.label else "No", "category": q.group}
        for q in official.questions
    ]
    [copy] = mme.load(write_copy("mme.parquet", rows))
    for ours, theirs in zip(official.questions, copy.questions, strict=True):
        assert (ours.id, ours.label, ours.open().width) == (theirs.id, theirs.label, theirs.open().width)
