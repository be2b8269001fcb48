"""`nodewise map`: runs a command on every item, and prints the outputs in order."""

import contextlib
import itertools
import math
import os
import stat
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from ..._base.debug import swallow
from ..._base.errors import BadValue, NodewiseError
from ..._base.processes import as_bytes, quote
from ..._base.text import listed, printable, warn
from ..._collective.identity import is_main
from ..._schedulers import current
from ..._schedulers.hosts import Hosts
from .. import api
from ..failures import Failure, TasksFailed
from ..journal import records
from ..journal.recorded import Recorded
from ..options import Options
from ..scheduling.item_keys import ItemKeys
from . import item_lists, outputs, sheets
from .command import Command
from .item_logs import ItemLogs
from .named_files import scripts_in
from .size_templates import SizeTemplate
from .spill import Printed, Spill, read_back
from .template import (
    CPUS,
    NUMBER,
    Item,
    Names,
    Slot,
    Template,
    column_key,
    column_keys_in,
    filled,
    out,
    parse_command,
    parse_path,
    spelled_out,
)
from .tracking import CommandTracker


@dataclass
class MapRequest:
    """What the command line says, apart from the options that `nw.map` has too."""

    template: str
    arguments: Sequence[str]
    lists: Sequence[IO[bytes]]
    null: bool
    sheet: IO[bytes] | None
    outputs: Sequence[str]
    strict: bool
    dry_run: bool
    adopt: bool = False
    detach: bool = False


class _MapPlan(NamedTuple):
    template: Template
    outputs: list[Template]
    items: Sequence[Item]
    existing: outputs.Existing


def map_command(request: MapRequest, options: Options) -> None:
    if not request.dry_run:
        with contextlib.ExitStack() as cleanup:
            _run(request, options, cleanup)
    elif is_main():
        plan = _plan(request, options)
        for item in _to_run(request, plan, options):
            others = {out(number): filled(output, item) for number, output in enumerate(plan.outputs)}
            cpus = options.cpus_per_task
            others[CPUS] = str(cpus(item) if callable(cpus) else cpus or 1)
            line = spelled_out(plan.template, item, others)
            _write(as_bytes(f"{line}\n"))


def _to_run(request: MapRequest, plan: _MapPlan, options: Options) -> list[Item]:
    """The items that a real run would run. This writes nothing, and gives the reasons on standard error."""
    items = list(plan.items)
    if options.folder and options.folder.is_dir():
        on_change = options.on_change if options.on_change in ("keep", "accept") else "rerun"
        tracker = _tracker(request, plan.outputs)
        recorded = Recorded(options.folder, records.paths(options.folder), tracker, on_change, options.rules)
        with contextlib.closing(recorded.reader):
            places = recorded.find_all(items, ItemKeys(None).of_all(items))
        recorded.changes.decide(is_dry_run=True)
        items = [item for item, place in zip(items, places, strict=True) if not place]
    adopted = plan.existing.adopted
    return [item for item in items if not (adopted and filled(plan.outputs[0], item) in adopted)]


def _tracker(request: MapRequest, paths: list[Template], logs: ItemLogs | None = None) -> CommandTracker:
    # Journals of earlier releases have one text, or None.
    given = list(request.outputs) if len(paths) > 1 else next(iter(request.outputs), None)
    return CommandTracker(request.template, paths, {"--output": given, "--strict": request.strict}, logs)


def _run(request: MapRequest, options: Options, cleanup: contextlib.ExitStack) -> None:
    def items_of_rank_0() -> Iterator[Item]:
        """Only that rank reads them, and the command depends on a sheet's columns. Its errors reach every rank."""
        template, paths, items, existing = _plan(request, options)
        job = current.own_job()
        in_a_large_job = job is not None and job.node_count > 1
        spill = Spill.make(options.folder, on_many_nodes=collective or in_a_large_job or bool(options.engine))
        if not request.detach:
            cleanup.callback(spill.clear)
        logs = ItemLogs(os.fspath(options.log_dir)) if options.log_dir else None
        options.fn = Command(template, paths, request.strict, spill, *existing, logs)
        if isinstance(options.engine, Hosts):
            options.scripts = scripts_in(template)
        if options.resume:
            options.tracker = _tracker(request, paths, logs)
        yield from items

    collective = api.is_collective()
    if request.detach:
        _detach(options, list(items_of_rank_0()))
        return
    try:
        if collective:
            results = api.collect(options, items_of_rank_0())
            if is_main():
                _print(results)
        else:
            _stream(options, list(items_of_rank_0()))
    except TasksFailed as failed:
        if collective and not is_main():
            sys.exit(0)  # Rank 0 reports it. An error here might get that rank killed before it has.
        assert isinstance(options.fn, Command)
        for failure in failed.failures:
            options.fn.clear_partial_output(failure.item)
        _print(failed.results)
        raise


def _detach(options: Options, items: list[Item]) -> None:
    from ..detached.request import Request
    from ..detached.starting import detach

    assert isinstance(options.fn, Command)
    run = detach(Request(options, items, options.fn.clear_partial_output))
    folder = quote(os.path.relpath(run.folder))
    warn(
        printable(
            f"the map is {run.state()}. `nodewise status {folder}` shows it, and `nodewise cancel {folder}` ends it."
        )
    )


def _stream(options: Options, items: list[Item]) -> None:
    if items:
        with contextlib.closing(api.stream(options, items)) as results:
            _print(results)


def _plan(request: MapRequest, options: Options) -> _MapPlan:
    """Whatever can be refused is refused here, before anything runs."""
    try:
        template, paths, items = _read(request, options)
    except MemoryError:
        raise BadValue(
            "The items need more memory than this process may have. Split them, or give it more."
        ) from None
    item_lists.check_sizes(items)
    if not items:
        _say_there_is_nothing(request)
    if request.adopt and not (paths and options.resume):
        raise BadValue("--adopt records outputs that exist already, so it needs both --output and --resume.")
    existing = outputs.Existing({}, set())
    if paths:
        outputs.check_used(template, paths, items)
        existing = outputs.check(template, paths, items, options, request.adopt)
    return _MapPlan(template, paths, items, existing)


def _read(request: MapRequest, options: Options) -> tuple[Template, list[Template], Sequence[Item]]:
    """The command, its outputs and the items. It also prepares the options that are templates."""
    sizes = [each for each in options.size_functions.values() if isinstance(each, SizeTemplate)]
    groups = _groups(request)
    sheet = _read_sheet(request, sizes)
    if sheet:
        names = Names(list(map(column_key, sheet.columns)), sheet.columns)
    elif groups:
        names = Names([str(number + 1) for number in range(len(groups))])
    else:
        names = Names()
    paths = [parse_path(text, names) for text in request.outputs]
    template = parse_command(request.template, names._replace(outputs=len(paths)))
    used = {part.source for part in itertools.chain(template, *paths) if isinstance(part, Slot)}
    for_sizes = {source for size in sizes for source in size.parse(names)}

    items: Sequence[Item]
    if sheet:
        items = sheet.items([key for key in dict.fromkeys(names.sources) if key in used])
    elif len(groups) > 1:
        items = [dict(zip(names.sources, values, strict=True)) for values in itertools.product(*groups)]
    elif groups:
        items = groups[0]
    else:
        items = _listed_items(request)
    rows = sheet.items(for_sizes - {NUMBER}) if sheet and sizes else items
    if NUMBER in used:
        items = _numbered(items, names)
    for size in sizes:
        size.prepare(items, _numbered(rows, names) if NUMBER in for_sizes else rows)
    return template, paths, items


def _read_sheet(request: MapRequest, sizes: list[SizeTemplate]) -> sheets.Sheet | None:
    if not request.sheet:
        return None
    wanted = column_keys_in("\n".join([request.template, *request.outputs, *(size.text for size in sizes)]))
    sheet = sheets.parse(item_lists.read(request.sheet), request.sheet.name, wanted)
    if wanted.isdisjoint(map(column_key, sheet.columns)):
        columns = listed(sheet.columns)
        warn(printable(f"taking line {sheet.header.line} of {sheet.source} for its header: {columns}."))
    return sheet


def _listed_items(request: MapRequest) -> list[str]:
    items = list(request.arguments)
    for file in request.lists:
        items += item_lists.parse(item_lists.read(file), file.name, request.null)
    return items


def _numbered(items: Sequence[Item], names: Names) -> list[Item]:
    """The number is made part of each item, so that a result is not reused under another number."""
    numbered: list[Item] = []
    for number, item in enumerate(items, 1):
        values = {names.sources[0]: item} if isinstance(item, str) else item
        numbered.append({**values, NUMBER: str(number)})
    return numbered


def _groups(request: MapRequest) -> list[list[str]]:
    """The lists that follow each `:::`."""
    arguments = request.arguments
    unknown = {"::::", ":::+", "::::+"}.intersection(arguments)
    if unknown:
        raise BadValue(
            f"{min(unknown)} is not supported. Give --from FILE for a list, or --csv FILE for pairs."
        )
    if request.sheet and (arguments or request.lists):
        raise BadValue(
            "With --csv, the rows are the items. Give no others, and put the whole command in quotes."
        )
    if ":::" not in arguments:
        return []
    if arguments[0] != ":::" or request.lists:
        raise BadValue(
            "With :::, every item must follow a :::. Put the whole command in quotes, and drop --from."
        )
    groups: list[list[str]] = []
    for argument in arguments:
        if argument == ":::":
            groups.append([])
        else:
            groups[-1].append(argument)
    if not all(groups):
        raise BadValue("A ::: has no items after it. Add some, or remove it.")
    count = math.prod(map(len, groups))
    if count > item_lists.MOST_ITEMS:
        raise BadValue(
            f"The ::: lists make {count:,} items, and the most is {item_lists.MOST_ITEMS:,}. Give fewer."
        )
    return groups


def _say_there_is_nothing(request: MapRequest) -> None:
    file = request.sheet or request.lists[0]
    if current.own_job() and file.fileno() == 0 and stat.S_ISCHR(os.fstat(0).st_mode):
        raise BadValue(
            "There are no items, because a batch job has no standard input: what is piped into `nodewise submit` "
            "or sbatch does not reach it. Put the items in a file, and give --from FILE."
        )
    source = "standard input" if file.fileno() == 0 else printable(file.name)
    warn(f"there are no items in {source}, so nothing was run.")


def _print(results: Iterable[Printed | Failure]) -> None:
    for result in results:
        printed = getattr(result.error, "output", b"") if isinstance(result, Failure) else result
        if isinstance(printed, Path):
            for chunk in read_back(printed):
                _write(chunk)
        elif printed:
            _write(printed)


def _write(output: bytes) -> None:
    try:
        sys.stdout.buffer.write(output)
        sys.stdout.buffer.flush()
    except BrokenPipeError:  # This follows a `| head`, and needs no message.
        raise
    except OSError as error:
        with swallow(OSError):  # Python would otherwise try again as it exits.
            sys.stdout.close()
        raise NodewiseError(
            f"Cannot write to standard output: {error.strerror}. Make room or send it elsewhere, and run it "
            "again. With --resume, finished commands are not repeated."
        ) from None
