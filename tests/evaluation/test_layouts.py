import json

import pytest

from valid_ext.errors import InputError
from valid_ext.evaluation.readers.records import read_records

ROWS = [{"question_id": "1", "text": 'Yes, a "dog";\nbig'}, {"question_id": "2", "text": ""}]
QUOTED = '"Yes, a ""dog"";\nbig"'


def fields(path, bare=None):
    return [record.fields for record in read_records(path, bare)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", f"question_id,text\n1,{QUOTED}\n2,\n"),
        ("a.csv", f"\ufeffQuestion ID;Text;;\r\n1;{QUOTED};;\r\n;;;\r\n2;;;\r\n"),
        ("a.CSV", f"sep=;\nquestion_id;text\n1;{QUOTED}\n2\n"),
        ("a.csv", f"My answers, first try,\n\n,question_id,text\n0,1, {QUOTED}\n1,2,\n"),
        ("a.csv", f"question_id,text\n1,{QUOTED}\nquestion_id,text\n2,"),
        ("a.txt", f"question_id\ttext\n1\t{QUOTED}\n2\t\n"),
        ("a.json", "\n".join(json.dumps(row, indent=4) for row in ROWS)),
        ("a.json", json.dumps({"sentences": ROWS, "overall_metrics": {"CHAIRs": 0}}, indent=2)),
        ("a.json", json.dumps({"args": {}, "tasks": ["pope"], "logs": ROWS})),
    ],
)
def test_each_layout_gives_the_same_records(write, name, text):
    assert fields(write(name, text)) == ROWS


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "id,text\n1,Yes\n2,No, none\n", "csv:3: 3 cells under 2 names"),
        ("a.csv", 'id,text\n1,"Yes\n2,No\n', "csv:2: a quoted cell is broken"),
        ("a.csv", "id,text,Text\n1,Yes,No\n", "two columns are named `text`"),
        ("a.csv", "id,text\n", "holds no records"),
        ("a.json", '{\n"a": 1\n}\n{\n"a": }', "json:5: not valid JSON"),
        ("a.json", '{"plain": [{"text": ""}], "ours": [{"text": ""}]}', r"several lists \(plain, ours\)"),
    ],
)
def test_a_doubtful_layout_is_refused_with_its_place(write, name, text, message):
    with pytest.raises(InputError, match=message):
        read_records(write(name, text))


@pytest.mark.parametrize("text", ["a b.jpg\n\nc.jpg\n", '["a b.jpg", "c.jpg"]', "Image\na b.jpg\nc.jpg"])
def test_a_list_needs_no_names(write, text):
    assert fields(write("list.txt", text), "image") == [{"image": "a b.jpg"}, {"image": "c.jpg"}]


def test_both_generations_of_lmms_eval_logs_are_flattened_and_ordered(write):
    new = {"doc_id": 1, "input": "A?", "filtered_resps": "No", "f1": {"question_id": "7", "prediction": "no"}}
    old = {"doc_id": 0, "doc": {"question_id": "6", "question": "B?"}, "filtered_resps": ["Yes"]}
    assert fields(write("samples.jsonl", [new, old])) == [
        {"doc_id": 0, "question_id": "6", "input": "B?", "response": "Yes"},
        {"doc_id": 1, "question_id": "7", "input": "A?", "response": "No"},
    ]
