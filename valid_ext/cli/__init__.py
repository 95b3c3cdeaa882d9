"""The `valid` command. Its modules import anything slow inside the command that needs it."""

import io
import re

import click

from valid_ext.cli.evaluate import caption, evaluate
from valid_ext.cli.generate import check, generate
from valid_ext.cli.inspection import inspect
from valid_ext.cli.report import report
from valid_ext.cli.score import score
from valid_ext.cli.serve import serve
from valid_ext.cli.terminal import echo, printable
from valid_ext.cli.tune import tune
from valid_ext.errors import InputError


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="valid-ext")
def valid() -> None:
    """Reduce a vision-language model's hallucinations while decoding, and measure the effect."""


for _command in (generate, serve, check, caption, evaluate, score, report, tune, inspect):
    valid.add_command(_command)


def main() -> None:
    try:
        raise SystemExit(valid(standalone_mode=False))
    except click.ClickException as error:  # It may quote an argument.
        error.show(shown := io.StringIO())
        echo(shown.getvalue(), err=True, nl=False)
        raise SystemExit(error.exit_code) from None
    except click.Abort:
        echo("Aborted!", err=True)
        raise SystemExit(1) from None
    except (InputError, OSError) as error:
        raise SystemExit(f"Error: {printable(error)}") from None
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search("out of memory|can't allocate", str(error)):
            raise
        raise SystemExit(
            "Error: out of memory; try a smaller --batch-size, fewer --layers or --max-image-tokens"
        ) from None
