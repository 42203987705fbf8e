"""The `memruntime` entry point. Each command is the `command` of a module, loaded when it runs."""

import contextlib
import importlib
import os
import sys
from typing import Any

import click

from memruntime.errors import Error

COMMANDS = {
    "devices": "devices",
    "roundtrip": "roundtrip.command",
    "run": "run",
    "stats": "stats.command",
    "plan": "plan",
    "bench": "bench.command",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"memruntime.tools.{COMMANDS[cmd_name]}")
        command: click.Command = module.command
        return command

    def main(self, *args: Any, **kwargs: Any) -> Any:
        """Every failure is one line. Click itself ends quietly when the reader of a pipe leaves."""
        try:
            return super().main(*args, **kwargs)
        except Error as error:
            message = str(error)
        except MemoryError:
            message = "the host is out of memory"
        except OSError as error:
            subject = error.filename or _drop_unwritable_output()
            message = f"{subject}: " * bool(subject) + (error.strerror or str(error))
        with contextlib.suppress(OSError):
            click.ClickException(message).show()
        sys.exit(1)


def _drop_unwritable_output() -> str | None:
    """Names it, if it is. Python would try again at exit, and complain."""
    try:
        click.echo(nl=False)
    except OSError:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        return "cannot write the standard output"
    return None


@click.group("memruntime", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="memruntime")
def main() -> None:
    """Check OpenCL devices, and see where their memory and time go."""
