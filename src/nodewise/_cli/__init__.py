"""The command line: one file per command, each with a click command named `command`."""

import importlib
import os
import re
import sys
from typing import Any

import click

from .. import __version__
from .._base.errors import NodewiseError, shortage
from .._base.text import printable

_COMMANDS = ["run", "submit", "map", "jobs", "logs", "stacks", "status", "cancel", "export", "doctor"]


class _Commands(click.Group):
    """Imports only the command that is asked for, and shows our errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        _open_closed_streams()
        try:
            return super().invoke(ctx)
        except NodewiseError as error:
            raise click.ClickException(printable(str(error), keep="\n\t")) from None
        except BlockingIOError as error:  # This is how a fork fails.
            raise click.ClickException(
                f"{error}. If `ulimit -u` is low, raise it or end some processes."
            ) from None
        except (OSError, RuntimeError) as error:
            problem = shortage(error)
            if not problem:
                raise
            raise click.ClickException(f"nodewise {problem}") from None


def names_a_job(what: str) -> bool:
    """For an argument FOLDER|JOB. A folder wins over a job of the same name."""
    return bool(re.fullmatch(r"[0-9]+([_+][0-9]+)?|local-\w+", what)) and not os.path.isdir(what)


def _open_closed_streams() -> None:
    """Otherwise the next file or socket that is opened would get all that is printed."""
    for number, name in enumerate(["stdin", "stdout", "stderr"]):
        if getattr(sys, name) is None:
            null = os.open(os.devnull, os.O_RDWR)
            os.dup2(null, number)
            os.set_inheritable(number, True)
            setattr(sys, name, open(number, "w" if number else "r", closefd=False))  # noqa: SIM115


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="nodewise")
def main() -> None:
    """Run one unchanged script anywhere, from a laptop to a Slurm cluster.

    \b
    Examples:
      nodewise run -n 4 train.py
      nodewise submit -N4 --gpus-per-node=4 --time=4:00:00 -- nodewise run train.py
      nodewise map --resume runs/zip 'gzip -k {}' data/*.jsonl
      nodewise status runs/zip
      nodewise logs -f
      srun -N2 nodewise doctor /scratch

    \b
    Shell completion (for zsh or fish, change both words):
      eval "$(_NODEWISE_COMPLETE=bash_source nodewise)"
    """
