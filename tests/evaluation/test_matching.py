"""Files in the shapes that other projects publish."""

import pytest

from valid_ext import evaluation
from valid_ext.errors import InputError
from valid_ext.evaluation.answers.replies import read_answers
from valid_ext.evaluation.benchmarks.pope import Pope
from valid_ext.evaluation.benchmarks.suite import Question

ABSENT = {"adversarial": ("mug", "bucket"), "random": ("canoe", "violin")}


def split(name):
    things = ["kettle", ABSENT[name][0], "kettle", ABSENT[name][1]]
    asked = (f"Is there a {thing} in the image?" for thing in things)
    return Pope(name, [Question(i + 1, f"p{i // 2}.jpg", text, i % 2 == 0) for i, text in enumerate(asked)])


def merged(record):
    """Every split's answers in one list. An answer names its split and its question."""
    pairs = ((n, name, q) for n, name in enumerate(ABSENT) for q in split(name).questions)
    return [record(n, q, f"{name} {q.id}") for n, name, q in pairs]


def llava(n, question, reply):
    return {
        "question_id": n * 10_000_000 + question.id,
        "prompt": f"{question.text}\nOne word.",
        "text": reply,
    }


def lmms_eval(n, question, reply):
    score = {"question_id": str(question.id), "prediction": "yes"}
    return {"doc_id": 4 * n + question.id, "input": question.text, "filtered_resps": reply, "pope_f1": score}


def without_ids(n, question, reply):
    return {"image": f"val/{question.image}", "question": question.text, "answer": reply}


def own(name, ids=(1, 2, 3, 4)):
    return [f"{name} {i}" for i in ids]


@pytest.mark.parametrize("name", ABSENT)
@pytest.mark.parametrize("record", [llava, lmms_eval])
def test_the_prompts_pick_the_split_from_a_file_of_all(write, record, name):
    found = read_answers(write("answers.jsonl", merged(record)[::-1]), split(name))
    assert found.replies.texts == own(name)
    assert found.notes == ["4 answers are left out: they belong to other splits or questions."]


def test_a_stray_record_is_no_split(write):
    rows = merged(llava)[:4]
    with pytest.raises(InputError, match="id 1 is doubled"):
        read_answers(write("answers.jsonl", [*rows, rows[1] | {"question_id": 1}]), split("adversarial"))


def test_without_prompts_the_offset_must_be_given(write):
    path = write("answers.jsonl", [row | {"prompt": ""} for row in merged(llava)])
    with pytest.raises(InputError, match="give --id-offset 0 or 10000000"):
        read_answers(path, split("random"))
    assert read_answers(path, split("random"), id_offset=10_000_000).replies.texts == own("random")
    assert read_answers(path, split("adversarial"), id_offset=0).replies.texts == own("adversarial")


def test_ids_from_zero_are_refused_until_their_offset_is_given(write):
    path = write("answers.jsonl", [row | {"question_id": i} for i, row in enumerate(merged(llava)[:4])])
    with pytest.raises(InputError, match="--id-offset"):
        read_answers(path, split("adversarial"))
    assert read_answers(path, split("adversarial"), id_offset=-1).replies.texts == own("adversarial")


def test_several_splits_are_scored_only_from_a_file_that_tells_them_apart(write):
    suites = list(map(split, ABSENT))
    found = evaluation.score(suites, write("all.jsonl", merged(llava))).comparisons
    assert [next(iter(each.answers.values()))[0].texts for each in found] == list(map(own, ABSENT))
    with pytest.raises(InputError, match="tells which of adversarial, random"):
        evaluation.score(suites, write("one.jsonl", [{"question_id": i, "text": "No"} for i in range(1, 5)]))


@pytest.mark.parametrize("keys", [("question_id", "prompt", "text"), ("prompt", "text")])
def test_answers_to_questions_that_were_dropped_are_counted_and_left_out(write, keys):
    fewer = split("adversarial").subset(q for q in split("adversarial").questions if q.id != 2)
    found = read_answers(write("a.jsonl", [{k: row[k] for k in keys} for row in merged(llava)[:4]]), fewer)
    assert found.replies.texts == own("adversarial", (1, 3, 4))
    assert found.notes == ["1 answers are left out: adversarial lacks their ids, such as 2."]


def test_spare_answers_that_show_no_question_need_partial(write):
    path = write("a.jsonl", [{"question_id": i, "text": "No"} for i in range(1, 6)])
    with pytest.raises(InputError, match="id 5 is not a question of random; --partial"):
        read_answers(path, split("random"))
    assert len(read_answers(path, split("random"), partial=True).replies.texts) == 4


def test_a_photo_and_a_question_need_no_id_but_a_question_alone_may(write):
    rows = merged(without_ids)[:3:-1]
    numbered = [row | {"id": 100 + i} for i, row in enumerate(rows)]
    assert read_answers(write("a.jsonl", numbered), split("random")).replies.texts == own("random")
    assert read_answers(write("a.jsonl", rows), split("random")).replies.texts == own("random")
    with pytest.raises(InputError, match="needs a `question_id`, or both"):
        read_answers(write("a.jsonl", [row | {"image": ""} for row in rows[:2]]), split("random"), True)


MME = [("count", 2, "Yes"), ("count", 3, "No"), ("color", 2, "Yes"), ("color", 3, "No")]
REPLIES = ["Yes", "No", "Yes", "Yes"]


def mme_scores(suites, path):
    scores = evaluation.score(suites, path).comparisons[0].rows[0]["scores"]
    return scores["count"], scores["color"]


@pytest.mark.parametrize(
    "record",
    [
        lambda task, text, truth, reply: (
            {"input": text, "target": truth, "filtered_resps": [reply]}
            | {"mme_perception_score": {"question_id": f"{task}/0.jpg", "category": task}}
        ),
        lambda task, text, truth, reply: (
            {"image": f"MME/{task}/images/0.jpg", "question": text, "answer": truth, "prediction": reply}
        ),
        lambda task, text, truth, reply: {
            "task": task,
            "image": "0.jpg",
            "text": text,
            "gt": truth,
            "answer": reply,
        },
    ],
)
def test_mme_records_that_hold_the_truth_need_no_questions(write, record):
    pairs = zip(MME, REPLIES, strict=True)
    rows = [record(task, f"Are there {count} spoons?", truth, reply) for (task, count, truth), reply in pairs]
    assert mme_scores([], write("mme.jsonl", rows)) == (200, 50)


@pytest.mark.parametrize("suffix", [None, "", " Be brief."])
def test_an_mme_reply_in_answer_is_never_its_own_truth(write, suffix):
    rows = []
    for (task, count, _), reply in zip(MME, REPLIES, strict=True):
        row = {"category": task, "image": "0.png", "text": f"Are there {count} spoons?", "answer": reply}
        rows.append(row if suffix is None else row | {"prompt": row["text"] + suffix})
    with pytest.raises(InputError, match="holds no true answers"):
        mme_scores([], write("bare.jsonl", rows))
    labelled = [row | {"label": truth} for row, (_, _, truth) in zip(rows, MME, strict=True)]
    assert mme_scores([], write("labelled.jsonl", labelled)) == (200, 50)


def test_a_prompt_with_no_question_mark_is_not_taken_for_the_reply(write):
    things = {"dog": "yes", "cat": "no"}
    questions = [
        {"question_id": i, "image": "a.jpg", "text": f"Is there a {thing}?", "label": label}
        for i, (thing, label) in enumerate(things.items(), 1)
    ]
    rows = [
        {"question_id": i, "text": f"Is there a {thing}. Answer yes or no.", "answer": "No"}
        for i, thing in enumerate(things, 1)
    ]
    suites = evaluation.load("pope", write("questions.jsonl", questions))
    scores = evaluation.score(suites, write("answers.jsonl", rows)).comparisons[0].rows[0]["scores"]
    assert (scores["misses"], scores["false_yeses"]) == (1, 0)


def test_llavas_mme_answers_are_matched_by_task_photo_and_prompt(write, tmp_path):
    for task in ("count", "color"):
        lines = (f"There are {n} spoons. Please answer yes or no.\t{truth}" for _, n, truth in MME[:2])
        write(f"MME/{task}/0.txt", "\n".join(lines))
    suffix = "\nAnswer the question using a single word or phrase."
    rows = [
        {"question_id": f"{task}/0.png", "prompt": f"There are {count} spoons.{suffix}", "text": reply}
        for (task, count, _), reply in zip(MME, REPLIES, strict=True)
    ]
    path, suites = write("mme.jsonl", rows[::-1]), evaluation.load("mme", tmp_path / "MME")
    assert mme_scores(suites, path) == (200, 50)
    with pytest.raises(InputError, match="give MME's folder with --questions"):
        mme_scores([], path)
    with pytest.raises(InputError, match=r"no answer to id count/0.jpg/1"):
        mme_scores(suites, write("other.jsonl", [rows[0] | {"prompt": "There are 9 spoons."}, *rows[1:]]))
