"""The `Distributor` of `qadence.ml_tools.train_utils`. It does not need Qadence."""

import functools
import os
import socket
import zlib
from enum import StrEnum

import torch

import nodewise as nw

from .._base.errors import BadValue
from .._base.variables import text
from .._devices import accelerators
from .._devices.choice import choose_device
from .._placement.launchers.slurm import step_hosts, step_name
from .._schedulers import current
from . import _core

__all__ = ["Distributor", "Execution", "ExecutionType", "detect_execution"]

_PORTS = range(10000, 20000)  # below the ephemeral ports, and those at which nodewise's own ranks meet


class ExecutionType(StrEnum):
    TORCHRUN = "torchrun"
    DEFAULT = "default"


class Execution:
    """Where and in which types one process computes. The devices are "cpu" until its rank is set up."""

    def __init__(
        self, compute_setup: str, log_setup: str, backend: str, dtype: torch.dtype | None = None
    ) -> None:
        if compute_setup not in ("auto", "gpu", "cpu"):
            raise BadValue(f'compute_setup={compute_setup!r} is not supported. Give "auto", "gpu" or "cpu".')
        if log_setup not in ("auto", "cpu"):
            raise BadValue(f'log_setup={log_setup!r} is not supported. Give "auto" or "cpu".')
        has_gpu = compute_setup != "cpu" and accelerators.gpu().count() > 0
        self.compute = "gpu" if has_gpu else "cpu"
        if compute_setup == "gpu" and self.compute != "gpu":
            raise RuntimeError(
                'compute_setup="gpu", but torch sees no CUDA device. Ask Slurm for GPUs, install a CUDA build '
                'of torch, or use compute_setup="auto".'
            )
        self.compute_setup = compute_setup
        self.log_setup = log_setup
        self.backend = backend
        self.device = self.log_device = "cpu"
        self.dtype = dtype
        self.data_dtype = dtype.to_real() if dtype is not None and dtype.is_complex else dtype
        self.node_name = text(os.environ, "NODEWISE_HOST") or current.node_name() or socket.gethostname()
        self._env = dict(os.environ)  # as it was before any rank was exported

    @functools.cached_property
    def launch(self) -> nw.Placement:
        """The launcher's own processes, each of which may go on to spawn several ranks."""
        return nw.detect(self._env)

    @property
    def job_id(self) -> str:
        return self.launch.job_id or "Unknown"

    @property
    def node_rank(self) -> int:
        return _core.position("node_rank") if self.launch.node_rank is None else self.launch.node_rank

    @property
    def num_nodes(self) -> int:
        return self.launch.num_nodes or _core.position("num_nodes")

    def get_world_size(self, process_rank: int, nprocs: int) -> int:
        return max(nprocs, self.launch.world_size or 1)

    def set_device(self, local_rank: int) -> None:
        if self.compute == "gpu":
            gpu = accelerators.gpu()
            self.device = choose_device("cuda", local_rank, gpu.count())
            gpu.select(self.device)
        self.log_device = self.device if self.log_setup == "auto" else "cpu"


def detect_execution(
    compute_setup: str, log_setup: str, backend: str, dtype: torch.dtype | None = None
) -> tuple[Execution, ExecutionType]:
    kind = ExecutionType.TORCHRUN if "TORCHELASTIC_RUN_ID" in os.environ else ExecutionType.DEFAULT
    return Execution(compute_setup, log_setup, backend, dtype), kind


class Distributor:
    """Gives each process its rank, device and group. `nprocs` is the total, over all nodes.

    The caller spawns the processes, an equal share from each of the launcher's: one on a single machine, or one
    on each node of a Slurm step. Where the launcher has made all the ranks, those are used.
    """

    rank: int
    world_size: int
    local_rank: int
    master_addr: str | None
    master_port: str | None

    def __init__(
        self, nprocs: int, compute_setup: str, log_setup: str, backend: str, dtype: torch.dtype | None = None
    ) -> None:
        if not isinstance(nprocs, int) or nprocs < 1:
            raise BadValue(f"nprocs={nprocs!r} is not a count. Give a whole number from 1 up.")
        self.execution, self.execution_type = detect_execution(compute_setup, log_setup, backend, dtype)
        self.nprocs = 1 if self.execution_type == ExecutionType.TORCHRUN else nprocs

    def setup_process(self, process_rank: int) -> None:
        """Every process calls this, with its index among those that its parent spawned."""
        self.setup_process_rank_environment(process_rank)
        self.start_process_group()

    def setup_process_rank_environment(self, process_rank: int) -> dict[str, int]:
        """Work out this process's ranks and device, and export them. Returns RANK, WORLD_SIZE and LOCAL_RANK."""
        launch = self.execution.launch
        is_spawned = self.nprocs not in (1, launch.world_size)
        ranks = self._spawned_ranks(process_rank) if is_spawned else self._launched_ranks(process_rank)
        os.environ.update({name: str(value) for name, value in ranks.items()})
        self.rank = ranks["RANK"]
        self.world_size = ranks["WORLD_SIZE"]
        self.local_rank = ranks["LOCAL_RANK"]
        if is_spawned or launch.launcher in ("slurm", "single"):
            _export_meeting_place(launch)
        self._note_meeting_place()
        self.execution.set_device(self.local_rank)
        return {name: ranks[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")}

    def start_process_group(self) -> None:
        """Every process calls this. One that is alone gets no group."""
        if self.world_size > 1:
            device = "cuda" if self.execution.compute == "gpu" else "cpu"
            nw.init(backend=self.execution.backend, device=device)
            self._note_meeting_place()

    def finalize(self) -> None:
        """Destroy torch's group, if there is one. `setup_process` may follow."""
        dist = _core.live_group()
        if dist:
            dist.destroy_process_group()

    def _note_meeting_place(self) -> None:
        self.master_addr = os.environ.get("MASTER_ADDR")
        self.master_port = os.environ.get("MASTER_PORT")

    def _launched_ranks(self, process_rank: int) -> dict[str, int]:
        launch = self.execution.launch
        local_rank = _core.position("local_rank")
        if process_rank not in (0, local_rank, launch.rank) and self.execution_type != ExecutionType.TORCHRUN:
            raise BadValue(
                f"process_rank={process_rank!r}, but with nprocs={self.nprocs} the launcher ({launch.launcher}) has "
                "already made every rank. Spawn no more processes, or start one task on each node."
            )
        return {"RANK": launch.rank, "WORLD_SIZE": _core.position("world_size"), "LOCAL_RANK": local_rank}

    def _spawned_ranks(self, process_rank: int) -> dict[str, int]:
        launch = self.execution.launch
        if launch.launcher == "nodewise":
            raise BadValue(
                f"nprocs={self.nprocs}, but the ranks of `nodewise run` cannot spawn more ranks. Give nprocs=1, and "
                "the number for each node with `nodewise run -n`."
            )
        each, rest = divmod(self.nprocs, launch.world_size or 1)
        if rest or launch.local_world_size != 1:
            raise BadValue(
                f"nprocs={self.nprocs} cannot be spawned evenly from the {launch.world_size} tasks that the launcher "
                f"({launch.launcher}) made, {launch.local_world_size} of them on this node. Start one task on each "
                "node, and make nprocs a multiple of the number of nodes."
            )
        if process_rank not in range(each):
            raise BadValue(
                f"process_rank={process_rank!r}, but nprocs={self.nprocs} is the total, which makes {each} on each "
                f"node. Give a number from 0 to {each - 1}."
            )
        return {
            "RANK": launch.rank * each + process_rank,
            "WORLD_SIZE": self.nprocs,
            "LOCAL_RANK": process_rank,
            "LOCAL_WORLD_SIZE": each,
            "NODE_RANK": launch.rank,
        }


def _export_meeting_place(launch: nw.Placement) -> None:
    """Siblings may each make their own Distributor, so the place follows from what they share: step or parent."""
    if launch.world_size == 1:
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
        os.environ.setdefault("MASTER_PORT", str(_PORTS[os.getppid() % len(_PORTS)]))
        return
    hosts = step_hosts(os.environ) if launch.launcher == "slurm" else []
    if hosts:
        os.environ["MASTER_ADDR"] = hosts[0]  # A script's own value may be a host outside this step.
        port = _PORTS[zlib.crc32(step_name(os.environ).encode()) % len(_PORTS)]
        os.environ.setdefault("MASTER_PORT", str(port))
