"""Runs `vllm serve` in this process, with the plug-in added to its options."""

from collections.abc import Sequence

from vllm import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.entrypoints.common.startup import cli_env_setup
from vllm.logger import configure_logging_from_args
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from valid_ext.errors import InputError
from valid_ext.methods import Method
from valid_ext.vllm import OWN_OPTIONS, engine_args
from valid_ext.vllm.checks import checked_settings


def run(arguments: Sequence[str], method: Method, max_streams: int) -> None:
    cli_env_setup()
    command, parser = ServeSubcommand(), FlexibleArgumentParser(prog="valid")
    command.subparser_init(parser.add_subparsers(dest="subparser"))
    options = parser.parse_args(["serve", *arguments])
    given = (*OWN_OPTIONS, "logits_processors", "additional_config")
    vars(options).update(
        engine_args(method, max_streams=max_streams, **{n: getattr(options, n) for n in given})
    )
    options.host = options.host or "127.0.0.1"  # vLLM's default is every interface
    options.model = options.model_tag or options.model
    configure_logging_from_args(options)
    try:  # now, and not from a worker once the weights are loaded
        checked_settings(
            AsyncEngineArgs.from_cli_args(options).create_engine_config(UsageContext.OPENAI_API_SERVER)
        )
        command.validate(options)
    except ValueError as error:
        raise InputError(str(error)) from None
    command.cmd(options)
