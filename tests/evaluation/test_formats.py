import csv
import io
import json
from html import unescape

import pytest
from markdown_it import MarkdownIt

from valid_ext.errors import InputError
from valid_ext.evaluation import Comparison, Report
from valid_ext.evaluation.benchmarks.suite import Replies

NAMES = [
    r"=SUM(1) | <b>*a*</b> _b_ [c](d) `e` ~~f~~ &amp; \input{g} $h$ 100% #^",
    "1. see www.example.org or http://example.org",
    "- a;@b",
]


@pytest.fixture
def make_report(make_suite):
    def make_report(name="other"):
        answers = {"plain": [Replies(["Yes", "No", "Yes", "No"])], name: [Replies(["Yes"] * 4)]}
        return Report([Comparison.of(make_suite([1, 1, 0, 0], name=name), answers, "plain")])

    return make_report


@pytest.mark.parametrize("name", NAMES)
def test_markdown_renders_as_tables_whose_text_is_text(make_report, name):
    reader = MarkdownIt("js-default")
    tokens = reader.parse(make_report(name).markdown())
    assert {child.type for token in tokens for child in token.children or ()} == {"text"}
    page = unescape(reader.render(make_report(name).markdown()))
    assert f"<td>{name}</td>" in page
    assert f"<li>{name}: Warning: every answer is the same.</li>" in page
    assert "http://" not in make_report(name).markdown()


def test_latex_has_a_figure_to_a_cell_and_no_command_of_the_users(make_report):
    text = make_report().only(["f1", "misses"]).latex()
    assert (
        "method & F1 & misses \\\\\n\\midrule\nplain & $50.00$ & $1$ \\\\\nother & $66.67$ & $0$ \\\\" in text
    )
    assert r"other & plain & misses & $-1$ & $-3$ & $+0$ \\" in text
    assert (
        r"=SUM(1) \textbar{} \textless{}b\textgreater{}{*}a{*}\textless{}/b\textgreater{} \_b\_ {[}c{]}(d) "
        r"\textasciigrave{}e\textasciigrave{} "
        r"\textasciitilde{}\textasciitilde{}f\textasciitilde{}\textasciitilde{} "
        r"\&amp; \textbackslash{}input\{g\} \$h\$ 100\% \#\textasciicircum{}."
    ) in make_report(NAMES[0]).latex()


def test_a_long_name_is_short_in_a_narrow_table_and_whole_in_its_note(make_report):
    [short] = map(Comparison.abbreviated, make_report("valid(alpha=0.5,beta=0.1)").comparisons)
    assert [table.rows[-1][0] for table in short.tables()] == ["valid #1"] * 2
    assert short.notes[0] == "valid #1 is valid(alpha=0.5,beta=0.1)."


def test_csv_is_one_table_of_numbers_and_no_formulas(make_report):
    plain, other = csv.DictReader(io.StringIO(make_report("- a;@b").csv()))
    assert (plain["against"], plain["false_yeses"], plain["misses_difference"]) == ("", "1.0", "")
    assert (other["method"], other["against"], other["questions"][:8]) == ("'- a;'@b", "plain", "'- a;'@b")
    assert [float(other[f"misses_{part}"]) for part in ("difference", "low", "high")] == [-1, -3, 0]


def test_saving_replaces_nothing_and_writes_all_or_none(make_report, tmp_path):
    report = make_report()
    report.save(tmp_path / "new/a.json", tmp_path / "a.CSV")
    assert json.loads((tmp_path / "new/a.json").read_text())["comparisons"][0]["rows"][1]["method"] == "other"
    assert (tmp_path / "a.CSV").read_text("utf-8-sig") == report.csv()
    for name, message in {"a.CSV": "exists", "a.pdf": "must end in"}.items():
        with pytest.raises(InputError, match=message):
            report.save(tmp_path / "a.md", tmp_path / name)
    assert not (tmp_path / "a.md").exists()
    with pytest.raises(InputError, match="chair_s is not among this report's metrics: accuracy"):
        report.only(["chair_s"])
