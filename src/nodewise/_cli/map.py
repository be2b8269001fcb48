"""`nodewise map`."""

import re
import shlex
import sys
from functools import partial
from typing import IO, Any

import click

from .._base.text import warn
from .._schedulers.container import container_of
from .._schedulers.hosts import Hosts
from .._tasks.options import Options
from .._tasks.shell.command import run_command
from .._tasks.shell.map_command import MapRequest, map_command
from .._tasks.shell.size_templates import SizeTemplate
from .._tasks.shell.template import Item, values_of
from .place import hosts_option, inside_option, python_option

_COUNT = click.IntRange(min=1)
_NUMBER = click.IntRange(min=0)
_NEGATIVE = re.compile(r"-(\.?[0-9][-+.,:0-9eE]*|inf)\Z")


def _size(plain: Any, ctx: click.Context, param: click.Parameter, value: str | None) -> Any:
    """A value of click's type `plain` for all items, or a text with braces that gives each item its own."""
    if value is None:
        return None
    return SizeTemplate(str(param.name), value) if "{" in value else plain.convert(value, param, ctx)


class _Map(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # click takes a negative number for an option, so each gets a mark that no argument can hold.
        options = [each for each in self.params if isinstance(each, click.Option) and not each.is_flag]
        takes_value = {name for option in options for name in option.opts}
        marked = []
        for before, word in zip(["", *args], args, strict=False):
            is_number = _NEGATIVE.match(word) and (word != "-0" or ":::" in args)
            marked.append(f"\0{word}" if is_number and before not in takes_value else word)
        try:
            rest = super().parse_args(ctx, marked)
        except click.NoSuchOption as error:  # GNU parallel's users type `nodewise map gzip -k {}`.
            advice = "If that option is your command's, put the whole command in quotes, as in 'gzip -k {}'."
            raise click.UsageError(f"{error.format_message()}\n{advice}", ctx) from None
        ctx.params["items"] = tuple(item.removeprefix("\0") for item in ctx.params.get("items") or ())
        return rest


@click.command("map", cls=_Map)
@click.argument("template", metavar="'COMMAND {}'")
@click.argument("items", metavar="[ITEM]...", nargs=-1)
@click.option(
    "--from",
    "lists",
    type=click.File("rb"),
    multiple=True,
    metavar="FILE",
    help="Read items from this file, one a line. - is standard input.",
)
@click.option("-0", "--null", is_flag=True, help="Items are separated by NUL bytes, as from find -print0.")
@click.option(
    "--csv",
    "sheet",
    type=click.File("rb"),
    metavar="FILE",
    help="Each row is an item, and {name} is its column.",
)
@click.option(
    "--output",
    "outputs",
    multiple=True,
    metavar="TEMPLATE",
    help="What the command writes to {out} gets this name once it succeeds. Several are {out1}, {out2} and so on.",
)
@click.option("--dry-run", is_flag=True, help="Print the commands that would run, and run nothing.")
@click.option("--strict", is_flag=True, help="Use plain set -euo pipefail, which excuses nothing.")
@click.option("--halt", type=_COUNT, metavar="N", help="Stop after this many failures.")
@click.option("--resume", metavar="FOLDER", help="Record results here, and skip those that are recorded.")
@click.option(
    "--on-change",
    type=click.Choice(["rerun", "keep", "accept", "error"]),
    help="What to do with recorded results whose command or files have changed.",
)
@click.option(
    "--ignore",
    multiple=True,
    metavar="PATTERN",
    help="Files, variables or packages whose changes do not count.",
)
@click.option(
    "--redo", multiple=True, metavar="TEXT", help="Run the recorded items that contain this text again."
)
@click.option("--adopt", is_flag=True, help="Count an item as done if its --output exists and has no record.")
@click.option("--retries", type=_NUMBER, default=0, metavar="N", help="Try a failed command again.")
@click.option(
    "--task-timeout",
    callback=partial(_size, click.FLOAT),
    metavar="SECONDS",
    help="Kill a command that takes longer.",
)
@click.option("--grace", type=float, metavar="SECONDS", help="Time for running commands after a stop signal.")
@click.option("-j", "--workers-per-node", type=_COUNT, metavar="N", help="Commands at once on each node.")
@click.option(
    "--cpus-per-task", callback=partial(_size, _COUNT), metavar="N", help="CPUs for each command, as {cpus}."
)
@click.option(
    "--gpus-per-task",
    callback=partial(_size, _NUMBER),
    default="0",
    metavar="N",
    help="GPUs for each command.",
)
@click.option(
    "--mem-per-task",
    callback=partial(_size, click.STRING),
    metavar="SIZE",
    help="Memory for each command, such as 8G. This, the CPUs, the GPUs and the timeout may be like '{memory}'.",
)
@click.option(
    "--slurm", metavar="'SBATCH OPTIONS'", help="Submit worker jobs with these options, and run there."
)
@click.option("--slurm-jobs", type=_COUNT, metavar="N", help="Worker jobs at once. The default is 1.")
@click.option(
    "--detach", is_flag=True, help="Start it in a job of its own, and return. Needs --slurm and --resume."
)
@hosts_option
@inside_option
@python_option
@click.option("--log-dir", metavar="FOLDER", help="Keep each item's standard error in a file here.")
@click.option("--progress/--no-progress", default=None, help="Report progress on standard error.")
def command(
    template: str,
    items: tuple[str, ...],
    lists: tuple[IO[bytes], ...],
    sheet: IO[bytes] | None,
    **options: Any,
) -> None:
    """Run a shell command on every item, on all the cores at hand.

    Each {} stands for the item, as one argument whatever it holds. {.} is the item without its extension, {/}
    without its folder, {/.} without both, {//} its folder, and {#} its number. With none of these, the item
    goes at the end.

    Items come from the command line, --from, --csv, or else standard input. Several ::: lists give every
    combination, with {1}, {2} and so on. The outputs are printed in order. The status is 1 if any command failed.

    \b
    Examples:
      nodewise map 'gzip -k {}' data/*.jsonl
      nodewise map --resume runs/sums 'sha256sum {}' --from files.txt > sums.txt
      find data -name '*.wav' -print0 | nodewise map -0 'flac {}'
      nodewise map --output 'wav/{/.}.wav' 'ffmpeg -i {} {out}' audio/*.mp3
      nodewise map 'python fit.py --rate {1} --seed {2}' ::: 0.1 0.01 ::: 1 2 3
      nodewise map --csv samples.csv --slurm '-c 16 -t 2:00:00' --slurm-jobs 10 './align.sh {sample} {reads}'
      nodewise map --detach --resume runs/zip --slurm '-c 16 -t 2:00:00' 'xz {}' --from files.txt
      nodewise submit -N10 --exclusive -- nodewise map --resume runs/zip 'xz {}' --from files.txt
    """
    if not items and not lists and not sheet:
        if not sys.stdin or sys.stdin.isatty():
            raise click.UsageError("There are no items. Name them, give --from FILE, or pipe them in.")
        lists = (sys.stdin.buffer,)

    if "{}" in items and "{}" not in template:
        warn(
            f"the command is only {template!r}, and {{}} is taken as an item. Put the whole command in quotes."
        )

    request = MapRequest(
        template=template,
        arguments=items,
        lists=lists,
        null=options.pop("null"),
        sheet=sheet,
        outputs=options.pop("outputs"),
        strict=options.pop("strict"),
        dry_run=options.pop("dry_run"),
        adopt=options.pop("adopt"),
        detach=options.pop("detach"),
    )
    if request.detach and (options["slurm"] is None or options["resume"] is None):
        raise click.UsageError("--detach needs --slurm, and --resume with a folder that the nodes share.")
    options["redo"] = partial(_contains_any, options["redo"]) if options["redo"] else None
    engine = _engine(*map(options.pop, ["slurm", "slurm_jobs", "hosts", "inside", "python"]))
    try:
        map_command(request, Options(run_command, engine=engine, **options))
    except KeyboardInterrupt:
        sys.exit(130)


def _contains_any(texts: tuple[str, ...], item: Item) -> bool:
    return any(text in value for text in texts for value in values_of(item))


def _engine(
    words: str | None, jobs: int | None, hosts: str | None, inside: str | None, python: str | None
) -> Any:
    if jobs and words is None:
        raise click.UsageError("--slurm-jobs needs --slurm, with the options of each job.")
    if hosts is not None and words is not None:
        raise click.UsageError("--hosts and --slurm each say where the commands run. Give one of them.")
    if hosts is not None:
        return Hosts(hosts, inside=inside, python=python)
    container = container_of(inside, python)
    if words is None:
        if container.is_given:
            raise click.UsageError(
                "--inside and --python need --hosts or --slurm. Here, put the prefix in the command."
            )
        return None
    from .._jobs.slurm import Slurm

    try:
        split = shlex.split(words)
    except ValueError as error:
        raise click.UsageError(f"--slurm {words!r} cannot be split into options: {error}.") from None
    slurm = Slurm.from_words(split, jobs=jobs or 1)
    slurm.container = container
    return slurm
