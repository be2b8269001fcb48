"""The `SetupInfo` class that university cluster guides hand out."""

import os
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import nodewise as nw

from .._base.debug import swallow
from .._base.errors import BadValue
from .._base.variables import text
from .._placement.cpus import cpu_share, cpus_of_task
from . import _core

__all__ = ["SetupInfo", "SlurmSetup"]


@dataclass
class SetupInfo:
    job_id: str | int | None
    world_size: int
    rank: int
    local_rank: int
    thread_count: int

    def is_main_process(self) -> bool:
        return self.rank == 0

    def establish_communication(self) -> None:
        """Start torch's default group on gloo. Every rank must call it.

        The ranks meet where their launcher says. Without one, they meet through a file under the working
        directory. Files left by other runs are ignored.
        """
        placement = _core.locate()
        if placement.world_size == 1 and self.world_size != 1:  # The caller has made the ranks itself.
            fields = {"RANK": self.rank, "WORLD_SIZE": self.world_size, "LOCAL_RANK": self.local_rank}
            env = {name: str(value) for name, value in fields.items()}
            placement = nw.detect({**os.environ, **env})  # This refuses a bad rank before it is exported.
            os.environ.update(env)
        if (self.rank, self.world_size) != (placement.rank, placement.world_size):
            raise BadValue(
                f"SetupInfo has rank={self.rank} and world_size={self.world_size}, but the launcher "
                f"({placement.launcher}) made this rank {placement.rank} of {placement.world_size}. "
                "Use SlurmSetup(), which asks the launcher."
            )
        if placement.launcher != "env" or text(os.environ, "MASTER_ADDR", "NODEWISE_RENDEZVOUS"):
            nw.init(backend="gloo")
            return
        folder = Path(f".nodewise-setup-{quote(str(self.job_id), safe='')}").absolute()
        nw.init(backend="gloo", rendezvous=f"file://{folder}")
        with swallow(OSError):
            folder.rmdir()


class SlurmSetup(SetupInfo):
    """A `SetupInfo` filled from Slurm, or from whichever launcher started this process."""

    def __init__(self) -> None:
        placement = _core.locate()
        asked = cpus_of_task()
        super().__init__(
            job_id=placement.job_id,
            world_size=_core.position("world_size"),
            rank=placement.rank,
            local_rank=_core.position("local_rank"),
            # Under torchrun or mpirun, Slurm's task is the whole node's launcher and not this rank.
            thread_count=asked if asked and placement.launcher == "slurm" else cpu_share(placement),
        )
