"""Prints `valid generate`'s finished answers, with the things to distrust."""

import json
from collections.abc import Mapping, Sequence

import click
from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from valid_ext.cli.terminal import printable
from valid_ext.hf.distrusting import Mention

Mentions = Mapping[str, Sequence[Mention]]  # by the method's name; empty if none were asked for


def print_json(answers: Mapping[str, str], mentions: Mentions) -> None:
    records = [
        {"method": name, "answer": text}
        | ({"things": [m._asdict() for m in mentions[name]]} if mentions else {})
        for name, text in answers.items()
    ]
    click.echo(json.dumps(records, indent=2))


def print_answers(answers: Mapping[str, str], mentions: Mentions) -> None:
    parts = [_marked(text, mentions.get(name, ())) for name, text in answers.items()]
    if len(parts) == 1:
        Console().print(parts[0], soft_wrap=True)  # with no line breaks but the answer's own
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, expand=True)
    for name in answers:
        table.add_column(Text(printable(name)), ratio=1, overflow="fold")
    table.add_row(*parts)
    Console().print(table)


def _marked(answer: str, mentions: Sequence[Mention]) -> Group:
    """The answer with a mark on each thing that the model denies, and then every thing's score."""
    text, place = Text(), 0
    for mention in mentions:
        if mention.distrust > 0.5:
            text.append(printable(answer[place : mention.start]))
            text.append(f"{printable(mention.text)}[?]", "bold red")  # a pipe drops the colour
            place = mention.end
    text.append(printable(answer[place:]))
    scores = sorted({(mention.distrust, mention.text.lower()) for mention in mentions}, reverse=True)
    lines = [Text(f"{score:8.2f}  {printable(name)}") for score, name in scores]
    return Group(text, *([Text("\ndistrust  thing", "bold"), *lines] if lines else []))
