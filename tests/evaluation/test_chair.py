import json

import pytest

from valid_ext.errors import InputError
from valid_ext.evaluation.answers.replies import read_answers
from valid_ext.evaluation.benchmarks import chair
from valid_ext.evaluation.benchmarks.mentions import Vocabulary
from valid_ext.evaluation.benchmarks.suite import Replies
from valid_ext.evaluation.comparing.compare import compare

SYNONYMS = """person, man, baby, passenger, gentleman, thief, grandchild
dog,  puppy
hot dog
bus
train
knife
wine glass
skis, ski
chair, seat
toilet
"""
COCO = {
    "images": [{"id": 1, "file_name": "1.jpg"}, {"id": 2, "file_name": "2.jpg"}],
    "categories": [{"id": 5, "name": "dog"}, {"id": 6, "name": "bus"}],
    "annotations": [{"image_id": 1, "category_id": 5}, {"image_id": 1, "category_id": 6}],
}
CAPTIONS = ["A dog, a puppy and a man.", "Nothing here."]


@pytest.fixture
def files(write):
    return write("instances.json", json.dumps(COCO)), write("synonyms.txt", SYNONYMS)


@pytest.mark.parametrize(
    ("caption", "classes"),
    [
        ("Two MEN's puppies", ["person", "dog"]),
        ("A bus, buses, knives and skis", ["bus", "bus", "knife", "skis"]),
        ("Gentlemen, thieves and grandchildren", ["person"] * 3),
        ("Hot dogs and wine glasses", ["hot dog", "wine glass"]),
        ("It is hot. Dogs pant", ["dog"]),
        ("A baby dog on a passenger train", ["dog", "train"]),
        ("Train tracks under skies, dog-eared", []),
        ("The seat of a toilet", ["toilet"]),
        ("A seat", ["chair"]),
    ],
)
def test_mentions(files, caption, classes):
    assert Vocabulary.read(files[1]).mentions(caption) == classes


def test_scores(files):
    assert chair.load(*files)[0].score(CAPTIONS) == pytest.approx(
        {"chair_s": 50, "chair_i": 100 / 3, "recall": 50, "length": 4.5, "questions": 2}
        | {"invented": 0.5, "repetition": 0}
    )


def test_reference_captions_add_to_the_truth(files, write):
    def load(image_id):
        references = {"annotations": [{"image_id": image_id, "caption": "A person."}]}
        return chair.load(*files, write("captions.json", json.dumps(references)))[0]

    assert load(1).score(CAPTIONS)["chair_s"] == 0
    with pytest.raises(InputError, match="describes none of the photos"):
        load(3)


def test_captions_are_matched_by_image_id(files, write):
    path = write("answers", [{"question_id": 1, "image_id": 2, "caption": "A bus."}])
    suite, captions, *_ = read_answers(path, chair.load(*files)[0], partial=True)
    assert suite.score(*captions)["chair_i"] == 100


def test_flips_are_captions_that_stop_or_start_hallucinating(files):
    rows = compare(chair.load(*files)[0], {"a": [Replies(CAPTIONS)], "b": [Replies(["A dog.", ""])]}, "a")
    assert rows[1]["flips"] == {"fixed": 1, "broken": 0}


def test_repeating_a_true_object_lowers_chair_i_but_not_the_invented_objects(files):
    scores = chair.load(*files)[0].score(["A man, a man. " + "I see a dog. " * 3, "So. " * 3])
    assert [scores[name] for name in ("chair_i", "invented")] == [40, 0.5]
    assert scores["repetition"] == pytest.approx(100 * 5 / 13)


def test_a_method_that_only_stops_early_is_no_better_than_its_control(files):
    plain, short, better = ["A dog by a man on a bus", ""], ["A dog by", ""], ["A bus and a dog", ""]
    answers = {"plain": [Replies(plain)], "short": [Replies(short)], "better": [Replies(better)]}
    _, stops, keeps = compare(chair.load(*files)[0], answers, "plain")
    assert stops["differences"]["invented"]["value"] == keeps["differences"]["invented"]["value"] == -0.5
    assert (stops["cut_short"]["words"], stops["cut_short"]["scores"]["recall"]) == (2, 50)
    assert stops["cut_short"]["differences"]["invented"] == {"value": 0, "interval": [0, 0]}
    assert "cut_short" not in keeps


def test_wrong_files_are_reported(files, write):
    with pytest.raises(InputError, match=r"categories\[1\]: 'bus' is not in the synonym list"):
        chair.load(files[0], write("short.txt", "dog"))
    with pytest.raises(InputError, match="not in COCO's layout"):
        chair.load(write("list.json", "[]"), files[1])


@pytest.fixture
def coco_names(write):
    images = [{"id": i, "file_name": f"COCO_val2014_{i:012}.jpg"} for i in (1, 2)]
    return write("instances.json", json.dumps(COCO | {"images": images})), write("synonyms.txt", SYNONYMS)


@pytest.mark.parametrize(
    "photo",
    [
        {"image_id": "COCO_val2014_000000000002.jpg"},
        {"image_id": "000000000002.jpg"},
        {"image_id": "000000000002"},
        {"image": "C:\\coco\\COCO_val2014_000000000002.png"},
    ],
)
def test_a_photos_name_decides_over_a_running_number(coco_names, write, photo):
    found = read_answers(
        write("a.json", [photo | {"question_id": 1, "text": "A bus."}]), *chair.load(*coco_names)
    )
    assert [question.id for question in found.suite.questions] == [2]
    assert found.notes == ["1 of the 2 questions have no answer and are not scored."]


@pytest.mark.parametrize(
    ("photo", "message"),
    [
        ({"image_id": "holiday_2.jpg"}, "id holiday_2.jpg is not a question"),
        ({"image_id": 1, "image": "000000000002.jpg"}, "`image_id` and `image` name different photos"),
    ],
)
def test_another_photo_is_refused(coco_names, write, photo, message):
    with pytest.raises(InputError, match=message):
        read_answers(write("a.json", [photo | {"text": "A bus."}]), *chair.load(*coco_names))


def test_a_list_chooses_the_photos_and_other_captions_are_left_out(coco_names, write):
    [suite] = chair.load(*coco_names, photos=write("list.json", "[2]"))
    found = read_answers(write("a.json", [{"image_id": i, "caption": str(i)} for i in (1, 2)]), suite)
    assert (found.replies.texts, len(found.notes)) == (["2"], 1)
    with pytest.raises(InputError, match=r"list.txt:2: 9 is not a photo of instances"):
        chair.load(*coco_names, photos=write("list.txt", "1\n9"))
