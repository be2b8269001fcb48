"""`nodewise run`."""

import sys
from typing import Any

import click

from .._base.arguments import user_path
from .._launch.launcher import run
from .._launch.options import Launch
from .._watch import limits
from .place import place_options, take_place

_COUNT = click.IntRange(min=1)


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("-n", "--per-node", type=_COUNT, help="Ranks on each node. Default: one per GPU, else one.")
@click.option("-m", "module", is_flag=True, help="SCRIPT is a module, as for python -m.")
@click.option(
    "--simulate-nodes", "simulated", type=_COUNT, help="Make this many pretend nodes on this machine."
)
@click.option(
    "--restarts", type=click.IntRange(min=0), default=0, help="Start again after this many failures."
)
@click.option(
    "--spares", type=click.IntRange(min=0), default=0, help="Keep this many nodes to replace lost ones."
)
@click.option("--min-nodes", type=_COUNT, help="With no spare left, go on with as few nodes as this.")
@click.option(
    "--stall-after",
    metavar="SECONDS|off",
    help="This long without progress is a hang. Default: 30 idle minutes.",
)
@click.option(
    "--preload", metavar="MODULE", multiple=True, help="Import this once per node, and fork the ranks."
)
@click.option("--log-dir", type=click.Path(file_okay=False), help="Also keep a log per rank here.")
@place_options
@click.argument("script", type=click.Path(readable=False))
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def command(module: bool, script: str, args: tuple[str, ...], **options: Any) -> None:
    """Start a script's ranks, on this machine, on all nodes of the allocation, or on hosts that you name.

    If one rank fails, all are ended and the first cause is shown. SIGQUIT (Ctrl-\\) prints every rank's stack.

    \b
    Examples:
      nodewise run -n 4 train.py --lr 0.1
      nodewise run --simulate-nodes 2 -n 2 -m mypackage.train
      nodewise run --restarts 3 --log-dir logs train.py
      nodewise run --restarts 10 --spares 1 --stall-after 600 train.py
      nodewise run --hosts gpu1,gpu2,gpu3 --spares 1 train.py
      nodewise run --inside 'apptainer exec --nv image.sif' --python python3 train.py
    """
    preload = ",".join(options["preload"]).split(",")
    options["preload"] = [name for name in preload if name]
    if options["log_dir"]:
        options["log_dir"] = user_path(options["log_dir"], "--log-dir")
    options["stall_after"] = limits.parse(options["stall_after"], "--stall-after")
    words = ["-m", script, *args] if module else [script, *args]
    place = take_place(options)
    sys.exit(run(Launch(words, **options, **place)))
