"""`memruntime run`: a pyopencl program, unmodified, under `install()`."""

from __future__ import annotations

import sys

import click

from memruntime.dropin.installation import install
from memruntime.tools.scripts import run_as_main


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("--limit", metavar="SIZE", help='The most to hold on each device: "2GiB" or "80%".')
@click.option("-m", "is_module", is_flag=True, help="PROGRAM is a module, as for `python -m`.")
@click.argument("program")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(limit: str | None, is_module: bool, program: str, arguments: tuple[str, ...]) -> None:
    """Run a pyopencl program with pooled arrays and fast transfers.

    All that follows PROGRAM is passed to it, and the exit status is its own.
    """
    install(limit)
    sys.exit(run_as_main(program, arguments, is_module))
