"""`nodewise run`."""

import sys
from typing import Any

import click

from .._base.arguments import optional_seconds, user_path
from .._launch.launcher import run
from .._launch.options import Launch

_COUNT = click.IntRange(min=1)


@click.command(context_settings={"allow_interspersed_args": False})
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
@click.option("--min-nodes", type=_COUNT, help="With no spare left, shrink no further than this. Default: 1.")
@click.option(
    "--stall-after", metavar="SECONDS", type=float, help="Treat this long without progress as a failure."
)
@click.option(
    "--preload", metavar="MODULE", multiple=True, help="Import this once per node, and fork the ranks."
)
@click.option("--log-dir", type=click.Path(file_okay=False), help="Also keep a log per rank here.")
@click.argument("script", type=click.Path(readable=False))
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def command(module: bool, script: str, args: tuple[str, ...], **options: Any) -> None:
    """Start a script's ranks, on this machine or on all nodes of the allocation.

    If one rank fails, all are ended and the first cause is shown. SIGQUIT (Ctrl-\\) prints every rank's stack.

    \b
    Examples:
      nodewise run -n 4 train.py --lr 0.1
      nodewise run --simulate-nodes 2 -n 2 -m mypackage.train
      nodewise run --restarts 3 --preload torch --log-dir logs train.py
      nodewise run --restarts 10 --spares 1 --stall-after 600 train.py
    """
    preload = ",".join(options["preload"]).split(",")
    options["preload"] = [name for name in preload if name]
    if options["log_dir"]:
        options["log_dir"] = user_path(options["log_dir"], "--log-dir")
    options["stall_after"] = optional_seconds(options["stall_after"], "--stall-after", positive=True)
    words = ["-m", script, *args] if module else [script, *args]
    sys.exit(run(Launch(words, **options)))
