"""`nodewise submit`."""

import itertools
import os
import stat
import sys

import click

from .._base.debug import swallow
from .._base.errors import BadValue
from .._base.text import warn
from .._jobs import logs, sending
from .._jobs.following import LogCopier, follow
from .._recovery import saves
from .._schedulers.slurm.sbatch import Refused
from .._schedulers.slurm.submit import log_patterns

_CHECKPOINTS = "--checkpoints"


class _Submit(click.Command):
    """Keeps sbatch's options and the command away from click, which would split `-Jwork` into flags."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        names = {name for param in self.get_params(ctx) for name in [*param.opts, *param.secondary_opts]}
        ours = []
        theirs = []
        for before, word in itertools.pairwise(["", *args[:split]]):
            if word in names or before == _CHECKPOINTS or word.startswith(f"{_CHECKPOINTS}="):
                ours.append(word)
            else:
                theirs.append(word)
        super().parse_args(ctx, ours)
        ctx.params.update(options=theirs, words=args[split + 1 :])
        return []

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", "[SBATCH OPTIONS]", "-- COMMAND..."]


@click.command("submit", cls=_Submit)
@click.option("--dry-run", is_flag=True, help="Print the batch script, and submit nothing.")
@click.option(
    "--wait", "-W", is_flag=True, help="Follow the log across requeues; exit with the job's status."
)
@click.option(
    "--snapshot/--no-snapshot", default=True, help="Run the code as it is now (the default), or at the start."
)
@click.option(_CHECKPOINTS, metavar="FOLDER", help="Count a new file in this folder as a save.")
@click.option("--parsable", is_flag=True, help="Print only the job's id.")
@click.option("--quiet", "-Q", is_flag=True, help="Do not print the job's id.")
def command(
    options: list[str],
    words: list[str],
    dry_run: bool,
    wait: bool,
    snapshot: bool,
    checkpoints: str | None,
    parsable: bool,
    quiet: bool,
) -> None:
    """Submit a command as a Slurm job that outlives time limits.

    All other options before `--` go to sbatch. Unless you say otherwise, the job gets --requeue, --no-kill,
    --open-mode=append, and SIGUSR1 two minutes before its time limit (less in a very short job).

    It runs your code and settings as they are now, also after a requeue.

    \b
    Examples:
      nodewise submit -N4 --gpus-per-node=4 --time=4:00:00 -- nodewise run train.py
      nodewise submit -N10 --exclusive --wait -- python filter.py
      nodewise submit -N2 --dry-run -- nodewise run train.py > job.sh
    """
    job, receipt = sending.prepare(options, words, snapshot=snapshot, variables=_saves_in(checkpoints))
    if dry_run:
        click.echo(os.fsencode(job.script), nl=False)
        return
    if words[:2] == ["nodewise", "map"] and _is_piped_in():
        warn(
            "a job cannot read what is piped into `nodewise submit`. Put the items in a file, and give --from FILE."
        )
    offsets = logs.sizes_before(log_patterns(job)) if wait and receipt.appends else {}
    try:
        number = sending.send(job, receipt)
    except Refused as error:
        click.echo(error, err=True)
        sys.exit(error.status)
    if not number:  # sbatch had --test-only.
        return
    cluster = receipt.cluster
    if not quiet:
        click.echo(_announcement(number, cluster, parsable))
    if wait:
        try:
            sys.exit(follow(number, cluster, LogCopier(offsets), receipt.appends))
        except KeyboardInterrupt:
            click.echo(f"\nnodewise: job {number} goes on. To end it: scancel {number}", err=True)
            sys.exit(130)


def _saves_in(folder: str | None) -> dict[str, str]:
    """The batch script resolves the path, because the job may have another working folder."""
    if folder is None:
        return {}
    if not folder or folder.startswith("-") or "://" in folder:
        raise BadValue(
            f"{_CHECKPOINTS} {folder!r} is not a folder's path. Give the folder that the script saves into, as "
            "the job's first node sees it."
        )
    if os.path.isfile(folder):
        raise BadValue(f"{_CHECKPOINTS} {folder!r} is a file. Give the folder that the script saves into.")
    return {saves.FOLDER: os.path.expanduser(folder)}


def _announcement(number: str, cluster: str, parsable: bool) -> str:
    """As sbatch prints it."""
    if parsable:
        return f"{number};{cluster}" if cluster else number
    where = f" on cluster {cluster}" if cluster else ""
    return f"Submitted batch job {number}{where}"


def _is_piped_in() -> bool:
    with swallow(OSError):
        mode = os.fstat(0).st_mode
        return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)
    return False
