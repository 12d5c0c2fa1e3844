"""The `jitkit` program. Commands import torch only when they run, so that `--help` answers at once."""

import importlib

import click

import jitkit

_COMMANDS = ("demo", "train", "eval", "predict", "convert", "compare", "bench", "inspect", "doctor", "new")
"""Each is a module of this package with a click command called `command`."""


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"jitkit.cli.{cmd_name}").command
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(jitkit.__version__, prog_name="jitkit")
@click.option("--debug", is_flag=True, help="Show the traceback of an error.")
def program(debug: bool) -> None:
    """Fine-tune, evaluate and convert TorchScript and ONNX models without their source."""


def main() -> None:
    program(prog_name="jitkit")
