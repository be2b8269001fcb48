"""Where a job's ranks meet, and the name that keeps them apart from every other job."""

import hashlib
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from .._errors import BadValue
from .._placement.placement import Placement
from .._placement.platforms import sagemaker_hosts
from .._placement.slurm import step_hosts, step_name
from .._placement.variables import Env, number, shown, text
from . import net
from .boards import Board, FolderBoard, StoreBoard

# For each launcher, the variables that are the same on all ranks of a launch and differ between launches.
_NAMED_BY = {
    "torchrun": ["TORCHELASTIC_RUN_ID", "MASTER_PORT"],  # not the restart count: nodes can disagree on it
    "nodewise": ["NODEWISE_RUN_ID", "NODEWISE_RUN_RESTARTS"],
    "openmpi": ["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
    "flux": ["FLUX_JOB_ID", "FLUX_JOB_ID_PATH"],
    "pals": ["PALS_APID"],
    "jsrun": ["PMIX_NAMESPACE"],
    "sagemaker": ["TRAINING_JOB_NAME"],
    "skypilot": ["SKYPILOT_TASK_ID"],
}


@dataclass(frozen=True)
class Meeting:
    name: str
    is_root: bool
    local: bool  # all ranks are on this machine, so only loopback is opened
    # A rank that was started by hand or over ssh may have no job id. Two ranks that have one must share it.
    job: str = ""
    host: str | None = None  # the root's; without it, the root says where it is on the board
    port: int | None = None  # the one to try first
    board: Board | None = None

    @property
    def ports(self) -> list[int]:
        """The root takes the first that is free. None is MASTER_PORT's usual value, or an ephemeral port."""
        digest = hashlib.sha256(self.name.encode()).digest()
        derived = [20000 + int.from_bytes(digest[start : start + 4]) % 9000 for start in range(0, 32, 4)]
        return [self.port, *derived] if self.port else derived


def plan(
    placement: Placement, env: Env, rendezvous: str | None, store: Any, fallback: Path | None
) -> Meeting:
    """`store` is that of a live torch group, if there is one. `fallback` is a shared folder, as a last resort."""
    launcher = placement.launcher
    parts = [env.get(name, "") for name in _NAMED_BY.get(launcher, ["MASTER_PORT"])]
    name = step_name(env) if launcher == "slurm" else " ".join(parts)
    job = "" if launcher in ("torchrun", "nodewise") or not placement.job_id else placement.job_id
    meeting = Meeting(f"{launcher} {name}", placement.rank == 0, placement.num_nodes == 1, job)

    if given := rendezvous or text(env, "NODEWISE_RENDEZVOUS"):
        place = parse_rendezvous(given, "rendezvous" if rendezvous else "NODEWISE_RENDEZVOUS")
        if isinstance(place, Path):
            return replace(meeting, board=FolderBoard(place, meeting.name))
        return _at(replace(meeting, name=f"{meeting.name} {place[1]}", port=place[1]), place[0])
    if store is not None:
        return replace(meeting, name="torch group", job="", board=StoreBoard(store))
    if launcher == "slurm" and (hosts := step_hosts(env)):
        # MASTER_ADDR is ignored: scripts set it to the job's first host, which may be outside this step.
        # Rank 0 need not be on the step's first host either, so whoever is first there is the root.
        return _at(replace(meeting, is_root=placement.node_rank == 0 and placement.local_rank == 0), hosts[0])
    if host := text(env, "MASTER_ADDR") or _platform_head(launcher, env):
        return _at(meeting, host)
    if launcher in ("openmpi", "hydra", "mvapich", "flux", "pals", "jsrun"):
        from . import pmi

        if answer := pmi.ask(placement, env):
            return _at(replace(meeting, name=f"{launcher} {answer.launch}", job=""), answer.host)
    if meeting.local:
        return _at(meeting, net.LOOPBACK)
    if fallback:
        return replace(meeting, board=FolderBoard(fallback, meeting.name))
    raise BadValue(
        f"This is rank {placement.rank} of {placement.world_size}, but its launcher ({launcher}) does not say where "
        "rank 0 is, and MASTER_ADDR is not set. On every rank, set NODEWISE_RENDEZVOUS to "
        "tcp://HOST:PORT with rank 0's host, or to file://FOLDER with a folder that all nodes share."
    )


def _at(meeting: Meeting, host: str) -> Meeting:
    local = meeting.local or net.is_loopback(host)
    return replace(meeting, host=net.LOOPBACK if local else host, local=local)


def _platform_head(launcher: str, env: Env) -> str | None:
    if launcher == "sagemaker":
        return sagemaker_hosts(env)[0]
    return next(iter(env.get("SKYPILOT_NODE_IPS", "").split()), None) if launcher == "skypilot" else None


def parse_rendezvous(value: object, source: str) -> Path | tuple[str, int]:
    if isinstance(value, str):
        if value.startswith("file://") and value != "file://":
            return Path(os.path.abspath(os.path.expanduser(value.removeprefix("file://"))))
        try:
            url = urlsplit(value)
            if url.scheme == "tcp" and url.hostname and url.port and url.path in ("", "/"):
                url.hostname.encode("idna")
                return url.hostname, url.port
        except ValueError:
            pass
    raise BadValue(
        f"{source}={value!r} is no meeting place. Write tcp://HOST:PORT with rank 0's host, or file://FOLDER "
        "with a folder that all nodes share."
    )


def master_port(env: Env) -> int | None:
    port = number(env, "MASTER_PORT")
    if port is not None and port > 65535:
        raise BadValue(f"{shown(env, 'MASTER_PORT')} is not a port. Use a number up to 65535, or unset it.")
    return port
