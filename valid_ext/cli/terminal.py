"""Text on its way to a terminal."""

import click

from valid_ext.evaluation.text import printable

__all__ = ["echo", "printable"]


def echo(text: object, *, err: bool = False, nl: bool = True) -> None:
    click.echo(printable(text), err=err, nl=nl)
