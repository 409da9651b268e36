"""The `samebits` command."""

import sys

import torch
import typer

from samebits.cli import bench, chat, generate, serve, verify
from samebits.cli.options import with_groups

app = typer.Typer(
    help="Low-latency LLM decoding that gives the same bits in any batch.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (generate.generate, chat.chat, serve.serve, verify.verify, bench.bench, bench.tune):
    app.command()(with_groups(command))


def main() -> None:
    try:
        app()
    except (ValueError, OSError, torch.OutOfMemoryError) as error:
        sys.exit(f"samebits: {error}")
