"""`nodewise export`."""

import re

import click

from .._base.arguments import require, user_path
from .._base.errors import BadValue
from .._base.text import byte_size, counted, printable
from .._checkpoint import arguments
from .._checkpoint.storage import credentials
from .._checkpoint.storage.manifest import parse_name
from .._checkpoint.storage.remote import is_url, locate


@click.command("export")
@click.argument("folder")
@click.argument("out", metavar="OUT.safetensors")
@click.option("--item", default="model", show_default=True, help="The item's name in the checkpoint's state.")
@click.option("--step", metavar="N", help='A step, or "best". The default is the newest.')
def command(folder: str, out: str, item: str, step: str | None) -> None:
    """Write one item of a checkpoint as a safetensors file, which from_pretrained opens.

    FOLDER is a checkpoint folder or its mirror. Shards are joined, a few rows at a time.

    \b
    Examples:
      nodewise export runs/gpt gpt/model.safetensors
      nodewise export s3://runs/gpt average.safetensors --item average --step best
    """
    wanted = arguments.step(_as_number(step))
    store = locate(folder, "FOLDER")
    path = user_path(out, "OUT")
    if is_url(out) or path.is_dir() or parse_name(path.parent.name):
        shown = credentials.shown(out) if is_url(out) else out
        raise BadValue(
            printable(f"Cannot export to {shown}. Give the path of a file, outside the checkpoints.")
        )
    require("torch", "torch", "nodewise export")
    require("numpy", "torch", "nodewise export")
    from .._checkpoint.loading.export import export

    done = export(store, path, item, wanted)
    size = f"{counted(done.tensors, 'tensor')}, {byte_size(done.size)}"
    click.echo(printable(f"Wrote {item!r} of step {done.step} to {out}: {size}."))


def _as_number(step: str | None) -> int | str | None:
    """Text that is no plain number is left as it is, for the check of a step to take or refuse."""
    if step and re.fullmatch("[0-9]{1,19}", step):
        return int(step)
    return step
