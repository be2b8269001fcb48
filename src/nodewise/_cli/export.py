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
@click.argument("out", metavar="OUT")
@click.option(
    "--format",
    "kind",
    type=click.Choice(["safetensors", "dcp"]),
    default="safetensors",
    show_default=True,
    help="One file, which from_pretrained opens, or a folder for torch.distributed.checkpoint.",
)
@click.option("--item", help='An item of the state. The default is "model" for a file, and all for a folder.')
@click.option("--step", metavar="N", help='A step, or "best". The default is the newest.')
def command(folder: str, out: str, kind: str, item: str | None, step: str | None) -> None:
    """Write a checkpoint in another tool's format.

    FOLDER is a checkpoint folder or its mirror. Shards are joined, a few rows at a time.

    \b
    Examples:
      nodewise export runs/gpt gpt/model.safetensors
      nodewise export s3://runs/gpt average.safetensors --item average --step best
      nodewise export runs/gpt gpt-dcp --format dcp
    """
    wanted = arguments.step(_as_number(step))
    store = locate(folder, "FOLDER")
    path = user_path(out, "OUT")
    if is_url(out) or (path.is_dir() and kind != "dcp") or parse_name(path.parent.name):
        shown = credentials.shown(out) if is_url(out) else out
        what = "folder" if kind == "dcp" else "file"
        raise BadValue(
            printable(f"Cannot export to {shown}. Give the path of a {what}, outside the checkpoints.")
        )
    require("torch", "torch", "nodewise export")
    require("numpy", "torch", "nodewise export")
    if kind == "dcp":
        from .._checkpoint.loading import export_dcp

        done = export_dcp.export(store, path, item, wanted)
    else:
        from .._checkpoint.loading.export import export

        item = item or "model"
        done = export(store, path, item, wanted)
    what = repr(item) if item else "all items"
    size = f"{counted(done.tensors, 'tensor')}, {byte_size(done.size)}"
    click.echo(printable(f"Wrote {what} of step {done.step} to {out}: {size}."))


def _as_number(step: str | None) -> int | str | None:
    """Text that is no plain number is left as it is, for the check of a step to take or refuse."""
    if step and re.fullmatch("[0-9]{1,19}", step):
        return int(step)
    return step
