"""The `memruntime` entry point. Each command is the `command` of a module, loaded when it runs."""

from __future__ import annotations

import importlib
from typing import Any

import click

from memruntime.errors import Error

COMMANDS = {
    "devices": "devices",
    "roundtrip": "roundtrip.command",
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

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Error as error:
            raise click.ClickException(str(error)) from error


@click.group("memruntime", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="memruntime")
def main() -> None:
    """Check OpenCL devices, and see where their memory and time go."""
