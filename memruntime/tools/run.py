"""`memruntime run`: a pyopencl program, unmodified, under `install()`."""

import os
import signal
import subprocess
import sys

import click

from memruntime.dropin.installation import install
from memruntime.tools.scripts import check_script
from memruntime.tools.stats import child


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("--limit", metavar="SIZE", help='The most to hold on each device: "2GiB" or "80%".')
@click.option("-m", "is_module", is_flag=True, help="PROGRAM is a module, as for `python -m`.")
@click.argument("program")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(limit: str | None, is_module: bool, program: str, arguments: tuple[str, ...]) -> None:
    """Run a pyopencl program with pooled arrays and fast transfers.

    All that follows PROGRAM is passed to it, and the exit status is its own.
    """
    install(limit).undo()  # a bad limit is refused before the program starts
    if not is_module:
        check_script(program)
    # A fresh Python, since NumPy and pyopencl have read the environment that the program may set.
    line = child.command_line("install", (limit,), program, arguments, is_module)
    if os.name == "posix":
        os.execv(line[0], line)
    signal.signal(signal.SIGINT, lambda *_: None)  # the program gets it too
    sys.exit(subprocess.call(line))
