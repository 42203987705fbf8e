"""The `memruntime` entry point. Each command is the `command` of the module of its name."""

from __future__ import annotations

import importlib
from typing import Any

import click

from memruntime.errors import Error

COMMANDS = ("devices", "roundtrip", "stats", "plan", "bench")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"memruntime.tools.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Error as error:
            raise click.ClickException(str(error)) from error


@click.group("memruntime", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="memruntime")
def main() -> None:
    """Check OpenCL devices, and see where their memory and time go."""
