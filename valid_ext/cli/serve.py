"""`valid serve`: vLLM's OpenAI-compatible server, with the plug-in."""

import click

from valid_ext.cli.options import COUNT, Command, MethodChoice, method_options


# No `-h`, which click would find inside any of vLLM's one-dash options, such as `-cc.cudagraph_mode`.
@click.command(
    cls=Command, context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]}
)
@click.argument(
    "arguments", metavar="MODEL [VLLM_OPTIONS]...", nargs=-1, required=True, type=click.UNPROCESSED
)
@click.option(
    "--method",
    metavar="METHOD",
    default="valid",
    help="For requests that name none: plain, valid, vcd, m3id, mask or valid+vcd, as in 'valid(alpha=0.5)'.",
)
@method_options
@click.option("--max-streams", type=COUNT, default=8, help="The most that a request may run, with its base.")
def serve(arguments: tuple[str, ...], method: str, choice: MethodChoice, max_streams: int) -> None:
    """Serve MODEL to OpenAI clients, on vLLM.

    Any other option goes to `vllm serve`, and -h lists those. The server listens on 127.0.0.1 unless --host
    says otherwise.
    """
    from valid_ext.vllm import require_vllm
    from valid_ext.vllm.settings import served_method

    default = served_method(choice.build_one(method)[1])
    require_vllm()
    from valid_ext.vllm.server import run

    run(arguments, default, max_streams)
