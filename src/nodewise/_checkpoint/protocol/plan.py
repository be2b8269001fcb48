"""Who writes what, and who copies what from whom. Pure functions.

`leaders` gives, for each rank, the lowest rank on its filesystem. That rank also names the filesystem.
"""

import heapq
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from ..storage.manifest import FileEntry, is_replicated, writer_of

FAN_OUT = 4  # copies that one holder of a file serves at a time


class Pull(NamedTuple):
    rank: int
    file: str
    source: int


def groups(leaders: Sequence[int]) -> dict[int, list[int]]:
    """The ranks on each filesystem."""
    members: dict[int, list[int]] = {}
    for rank, leader in enumerate(leaders):
        members.setdefault(leader, []).append(rank)
    return members


def split(sizes: Sequence[int], count: int) -> list[list[int]]:
    """Deal the indices of `sizes` into `count` bins of nearly equal total size."""
    bins: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        load, number = loads[0]
        bins[number].append(index)
        heapq.heapreplace(loads, (load + sizes[index], number))
    return [sorted(indices) for indices in bins]


def parts_of(rank: int, leaders: Sequence[int], sizes: Sequence[int]) -> dict[int, list[int]]:
    """The parts of the replicated tensors that `rank` writes, by number.

    The parts are the same on every filesystem, so that any one can serve another. There are enough
    for each rank of the largest group to have one, and each group deals them out among its ranks.
    """
    members = groups(leaders)
    parts = [part for part in split(sizes, max(map(len, members.values()))) if part]
    mates = members[leaders[rank]]
    shares = split([sum(sizes[index] for index in part) for part in parts], len(mates))
    # From the highest rank down: the lowest also has the manifest, and the pruning.
    return {number: parts[number] for number in shares[mates[::-1].index(rank)]}


def carriers(
    sizes: Mapping[str, int], leaders: Sequence[int], has: Mapping[int, Collection[str]] | None = None
) -> list[list[str]]:
    """For each rank, the files that it carries to or from the mirror. Each file has one carrier.

    `has` gives each filesystem's files, where only those can be sent. A file that none has gets no carrier.
    """
    members, loads = groups(leaders), [0] * len(leaders)
    shares: list[list[str]] = [[] for _ in leaders]
    # A rank's own files come first, so that the others go to whoever then has least.
    for file in sorted(sizes, key=lambda file: (writer_of(file) is None, -sizes[file], file)):
        rank = writer_of(file)
        if rank is None or rank >= len(leaders) or (has and file not in has[leaders[rank]]):
            able = [each for disk in members if not has or file in has[disk] for each in members[disk]]
            rank = min(able, key=loads.__getitem__, default=None)
        if rank is not None:
            shares[rank].append(file)
            loads[rank] += sizes[file]
    return shares


def bytes_on_disks(leaders: Sequence[int], written: Sequence[Mapping[str, int]], copies: int) -> list[int]:
    """For each rank, what its filesystem will hold once the files that ranks write, by size, have their copies."""
    held = [{file: FileEntry(size, "") for file, size in files.items()} for files in written]
    entries, totals = originals(held), dict.fromkeys(leaders, 0)
    for rank, files in enumerate(written):
        totals[leaders[rank]] += sum(files.values())
    for pull in itertools.chain(*transfers(leaders, held, [()] * len(held), copies)):
        totals[leaders[pull.rank]] += entries[pull.file].size
    return [totals[leader] for leader in leaders]


def originals(held: Sequence[Mapping[str, FileEntry]]) -> dict[str, FileEntry]:
    """Each file that some rank holds. Where copies differ, the lowest rank's is the right one."""
    entries: dict[str, FileEntry] = {}
    for files in reversed(held):
        entries.update(files)
    return entries


def first_held_by(rank: int, held: Sequence[Mapping[str, FileEntry]]) -> set[str]:
    """The files that this rank holds, and no lower one does."""
    return set(held[rank]).difference(*held[:rank])


def transfers(
    leaders: Sequence[int],
    held: Sequence[Mapping[str, FileEntry]],
    needed: Sequence[Collection[str]],
    copies: int,
) -> list[list[Pull]]:
    """Rounds of copying, given the files that each rank vouches for and those that it needs.

    Afterwards replicated files are on every filesystem, others are on at least `copies` (if there are
    that many), and every rank has what it needs on its own. A copy serves the rounds after its own.
    """
    members, entries = groups(leaders), originals(held)
    holders: dict[str, dict[int, int]] = {file: {} for file in entries}  # file: {filesystem: rank}
    wanted: dict[str, set[int]] = {file: set() for file in entries}
    for rank, leader in enumerate(leaders):
        for file, entry in held[rank].items():
            if entry == entries[file]:
                holders[file].setdefault(leader, rank)
        for file in needed[rank]:
            wanted[file].add(leader)

    ring = list(members)
    place = {leader: index for index, leader in enumerate(ring)}
    turns = {leader: itertools.cycle(ranks) for leader, ranks in members.items()}
    rounds: list[list[Pull]] = []
    for file in sorted(entries, key=lambda file: (-entries[file].size, file)):
        sources = list(holders[file].values())
        homes = wanted[file] | set(holders[file])
        count = len(ring) if is_replicated(file) else min(len(ring), copies)
        index = place[leaders[sources[0]]]
        while len(homes) < count:
            index += 1
            homes.add(ring[index % len(ring)])
        takers = [next(turns[leader]) for leader in sorted(homes - set(holders[file]))]
        for number, pulls in enumerate(_fan_out(file, sources, takers)):
            if number == len(rounds):
                rounds.append([])
            rounds[number] += pulls
    return rounds


def _fan_out(file: str, sources: list[int], takers: list[int]) -> Iterator[list[Pull]]:
    """The rounds in which these ranks get a file. Each then serves it too."""
    while takers:
        room = FAN_OUT * len(sources)
        served = takers[:room]
        yield [Pull(rank, file, source) for rank, source in zip(served, itertools.cycle(sources))]
        sources = sources + served
        takers = takers[room:]
