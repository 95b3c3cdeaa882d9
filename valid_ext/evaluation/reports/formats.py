"""Comparisons as Markdown, LaTeX and CSV. In each, a user's text stays text."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from valid_ext.evaluation.comparing import tables
from valid_ext.evaluation.comparing.comparison import Comparison
from valid_ext.evaluation.comparing.tables import Table
from valid_ext.evaluation.text import one_line

# Markup anywhere; what makes a link of an address; and what starts a list or a rule.
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|&~$#@]|:(?=\S)|(?<=www)\.|^[-+=]|(?<=\d)[.)](?= )")
_LATEX = {
    **{mark: rf"\{mark}" for mark in "&%$#_{}"},
    **{mark: f"{{{mark}}}" for mark in "[]*-'"},  # which `\\` would read, or which join up as ligatures
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"},
    **{"`": r"\textasciigrave{}", '"': r"\texttt{\char34}"},
}
_LATEX_WIDTH = 75  # characters of small type, with two for each gap, that fit an article's line


def _escaped(table: Table, text: Callable[[str], str], figure: Callable[[str], str]) -> Iterator[list[str]]:
    yield list(map(text, table.header))
    for row in table.rows:
        yield [*map(text, row[: table.names]), *map(figure, row[table.names :])]


def _markdown_text(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", one_line(text))


def markdown(comparisons: Sequence[Comparison]) -> str:
    blocks = []
    for comparison in comparisons:
        for place, table in enumerate(comparison.tables()):
            header, *rows = _escaped(table, _markdown_text, str)
            rule = ["---" if i < table.names else "---:" for i in range(len(header))]
            blocks.append(f"{'###' if place else '##'} {_markdown_text(table.title)}")
            blocks.append("\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows)))
        blocks.append("\n".join(f"- {_markdown_text(note)}" for note in comparison.notes))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _latex_text(text: str) -> str:
    return re.sub(r"(?<=\w)\{([-'])\}(?=\w)", r"\1", one_line(text).translate(str.maketrans(_LATEX)))


def latex(comparisons: Sequence[Comparison]) -> str:
    lines = [r"% Needs \usepackage{booktabs}."]
    for comparison in map(Comparison.abbreviated, comparisons):
        for place, table in enumerate(comparison.tables()):
            caption = " ".join([f"{table.title}.", *([] if place else comparison.notes)])
            lines += [
                r"\begin{table}[htbp]",
                r"\centering\footnotesize\setlength{\tabcolsep}{4pt}",
                rf"\caption{{{_latex_text(caption)}}}",
            ]
            for block in tables.split(table, _LATEX_WIDTH):
                cells = _escaped(block, _latex_text, lambda figure: f"${figure}$" if figure else "")
                header, *rows = (" & ".join(row) + r" \\" for row in cells)
                columns = ("l" * block.names).ljust(len(block.header), "r")
                lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows]
                lines += [r"\bottomrule", r"\end{tabular}\par\medskip"]
            lines += [r"\end{table}", ""]
    return "\n".join(lines)


def _csv_cell(value: Any) -> Any:
    if not isinstance(value, str):
        return round(value, 4)
    # A spreadsheet runs a cell that starts as a formula, whichever mark it splits the line at.
    return re.sub(r'(^|[;,]["\s]*)(?=[-+=@＝＋－＠])', r"\1'", one_line(value))  # noqa: RUF001


def comma_separated(comparisons: Sequence[Comparison]) -> str:
    """One table: a line for each method and what it is set against."""
    lines = []
    for comparison in comparisons:
        found, changes = tables.figures(comparison.rows), tables.differences(comparison.rows)
        main, details = tables.columns(found, comparison.metrics)
        published = {row["method"]: tables.published(row) for row in comparison.rows}
        for method, figures in found.items():
            line: dict[str, Any] = {"questions": comparison.title, "method": method, "against": ""}
            line |= {name: figures[name] for name in (*main, *details) if name in figures}
            line |= {
                f"{name}_paper": value for name, value in published.get(method, {}).items() if name in line
            }
            for _, against, each in [c for c in changes if c[0] == method] or [(method, "", {})]:
                lines.append(line | {"against": against})
                for name in filter(each.__contains__, main):
                    values = (each[name]["value"], *(each[name]["interval"] or ()))
                    lines[-1] |= zip(
                        (f"{name}_difference", f"{name}_low", f"{name}_high"), values, strict=False
                    )
    text = io.StringIO()
    writer = csv.DictWriter(text, list({name: None for line in lines for name in line}), lineterminator="\n")
    writer.writerow({name: _csv_cell(name) for name in writer.fieldnames})
    writer.writerows({name: _csv_cell(value) for name, value in line.items()} for line in lines)
    return text.getvalue()
