import pytest

from valid_ext.errors import InputError
from valid_ext.evaluation.readers import records
from valid_ext.evaluation.readers.records import Record, read_records


@pytest.mark.parametrize(
    "text",
    [
        '\n{"a": "x\u2028],"}\n\n{"a": 2}',
        '\ufeff\r\n{"a": "x\u2028],"}\r\n  \r\n{"a": 2}\r\n\r\n',
        '\ufeff [\n{"a":\n"x\u2028],"},\n {"a": 2}]\n',
    ],
)
def test_lines_and_arrays_give_the_same_records_with_their_lines(write, text):
    path = write("file.txt", text)
    assert read_records(path) == [Record({"a": "x\u2028],"}, f"{path}:2"), Record({"a": 2}, f"{path}:4")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{}\n{"a": \n{}\n3\n', r"(?s)2 problems.*json:2: not valid JSON.*json:4: expected an object"),
        ('[{},\n{"a"}]', "json:2: not valid JSON"),
        ("[{},\nnull]", "json:2: expected an object"),
        ("x\n" * 25, r"(?s)25 problems.*json:10:[^\n]*\n  and 15 more$"),
        ("\n", "no records"),
        ("[]", "no records"),
    ],
)
def test_bad_files_are_reported_by_line(write, text, message):
    with pytest.raises(InputError, match=message):
        read_records(write("bad.json", text))


def test_other_encodings_and_huge_files_are_refused(tmp_path, monkeypatch):
    path = tmp_path / "wide.json"
    path.write_text("{}", encoding="utf-16")
    with pytest.raises(InputError, match="save it as UTF-8"):
        read_records(path)
    monkeypatch.setattr(records, "MAX_FILE_BYTES", 1)
    with pytest.raises(InputError, match="larger than the limit"):
        read_records(path)


def test_fields_are_read_as_people_write_them():
    assert [Record({"id": value}, "").id("id") for value in (7, 7.0, " 7 ", 0)] == [7, 7, "7", 0]
    assert [Record({"label": value}, "").label("label") for value in ("YES", " No ")] == [True, False]


@pytest.mark.parametrize(
    ("reader", "value"),
    [("id", True), ("id", 1.5), ("id", None), ("label", "maybe"), ("text", 3), ("text", " ")],
)
def test_a_bad_field_is_named(reader, value):
    with pytest.raises(InputError, match="file:3: `field` must be"):
        getattr(Record({"field": value}, "file:3"), reader)("field")
