"""Which ranks see the same checkpoint folder, and how all ranks take a step on their disks together."""

import errno
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..._base.errors import BadValue, NodewiseError
from ..._base.text import byte_size, warn
from ..._collective.protocol.rounds import Combine, to_all
from ..._collective.session import Session
from ..._once import filesystem_groups
from ..storage import mounts
from ..storage.disk import Disk
from ..storage.manifest import Name
from ..storage.runs import Run
from ..storage.store import Chunks
from . import plan


class StorageError(NodewiseError, OSError):
    """A disk or a connection between nodes refused."""


@dataclass(frozen=True)
class StorageGroups:
    session: Session
    folder: Path  # this rank's
    leaders: list[int]  # for each rank, the lowest rank on its filesystem
    channel: str = "main"
    in_memory: bool = False  # on any rank
    run: Run | None = None  # without one, every checkpoint in the folder counts

    @property
    def disk(self) -> Disk:
        return Disk(self.folder, self.run)

    @property
    def rank(self) -> int:
        return self.session.rank

    @property
    def host(self) -> str:
        return self.session.hosts[self.rank]

    @property
    def is_leader(self) -> bool:
        return self.leaders[self.rank] == self.rank

    @property
    def is_first_on_node(self) -> bool:
        """Nodes cache a shared filesystem separately, so each needs one rank to look at it."""
        mine = self.leaders[self.rank]
        return self.rank == min(rank for rank in self.session.node_ranks if self.leaders[rank] == mine)

    @property
    def is_unshared(self) -> bool:
        return any(self.leaders)

    def until_lost(self, chunks: Chunks) -> Iterator[bytes | memoryview]:
        for chunk in chunks:
            self.session.check()
            yield chunk

    def remove(self, names: Collection[Name]) -> None:
        """Collective: remove these checkpoints from every disk."""

        def remove() -> None:
            for name in sorted(names):
                try:
                    self.disk.remove(name)
                except OSError as error:
                    warn(
                        f"Cannot remove {self.folder / str(name)} on {self.host}: {error}. A later save tries again."
                    )

        self.on_leaders("remove checkpoints", remove)

    def check_room(self, doing: str, sizes: Callable[[], Mapping[str, int]], copies: int) -> None:
        """Collective: raise unless each folder in memory has room for the files that ranks are about to write.

        Otherwise the kernel might answer a write by killing the job.
        """
        needed = self.step(doing, sizes, lambda written: plan.bytes_on_disks(self.leaders, written, copies))

        def check() -> None:
            if not mounts.is_in_memory(self.folder):
                return
            room = mounts.room_in_memory(self.folder)
            if needed > room:
                raise StorageError(
                    errno.ENOSPC,
                    f"Cannot {doing} in {self.folder} on {self.host}: No space left in memory, for it needs "
                    f"{byte_size(needed)} and has {byte_size(room)}. Committed checkpoints are intact. Lower "
                    "keep or copies, ask for more memory, or use a folder on a disk.",
                )

        self.on_leaders(doing, check)

    def on_leaders(self, doing: str, action: Callable[[], None]) -> None:
        """Collective: one rank of each filesystem runs `action`, and every rank raises the first error."""
        self.step(doing, lambda: action() if self.is_leader else None)

    def decide(self, doing: str, action: Callable[[], Any], rank: int = 0) -> Any:
        """One rank runs `action`, and every rank gets its result or raises its error."""
        return self.step(
            doing, lambda: action() if self.rank == rank else None, to_all(lambda results: results[rank])
        )

    def step(self, doing: str, action: Callable[[], Any], combine: Combine | None = None) -> Any:
        """`Session.together`, for an action on the disks. `doing` completes the sentence "Cannot ..."."""

        def explained() -> Any:
            try:
                return action()
            except OSError as error:
                if isinstance(error, NodewiseError):
                    raise
                file = f" ({error.filename})" if isinstance(error.filename, str | Path) else ""
                raise StorageError(
                    error.errno,
                    f"Cannot {doing} in {self.folder} on {self.host}: {error.strerror or error}{file}. Committed "
                    "checkpoints are intact. Check that this is a folder that can be written, with room to spare.",
                ) from error

        return self.session.together(doing, explained, combine, channel=self.channel)


def find(session: Session, folder: Path, *, in_memory: bool = False) -> StorageGroups:
    """Collective."""
    if not session.tree:
        return StorageGroups(session, folder, [0], in_memory=in_memory)
    leaders = filesystem_groups.leaders(folder)
    in_memory = session.exchange("Checkpoints", in_memory, to_all(any))
    return StorageGroups(session, folder, leaders, in_memory=in_memory)


def find_readable(
    session: Session, folder: Path, usual_way: Callable[[], StorageGroups] | None = None
) -> tuple[StorageGroups, bool]:
    """Collective, and also for a folder that cannot be written. Says too whether every rank can write it."""
    try:
        storage = usual_way() if usual_way else find(session, folder)
        return storage, storage.step("read the checkpoints", storage.disk.may_write, to_all(all))
    except BadValue:
        # With no way to tell who shares it, each node must find all that it needs in its own view.
        places = session.exchange("Checkpoints", (session.nodes[session.rank], str(folder)))
        return StorageGroups(session, folder, [places.index(place) for place in places]), False
