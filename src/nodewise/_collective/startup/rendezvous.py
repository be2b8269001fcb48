"""Where a job's ranks meet, and the name that keeps them apart from every other job."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ..._base import sockets
from ..._base.arguments import user_path
from ..._base.debug import swallow
from ..._base.errors import BadValue
from ..._base.files import names_in
from ..._base.own_folders import make_own_folder
from ..._base.sockets import Endpoint
from ..._base.variables import Env, number, shown, text
from ..._placement.detect import is_in_step_shell
from ..._placement.launchers.platforms import sagemaker_hosts
from ..._placement.launchers.slurm import step_hosts, step_name
from ..._placement.placement import Placement
from ..._schedulers import current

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
_SPEAK_PMI = "openmpi", "hydra", "mvapich", "flux", "pals", "jsrun"
_IN_A_SHELL = (
    " This is an `srun --pty` shell with several tasks, and only this one runs your commands. Set "
    "NODEWISE_LAUNCHER=single to run as one process, or use `salloc` and then `srun python`."
)
_ONLY_HERE = (
    " {} reaches only this machine. If the ranks are on several, set it to rank 0's host name on all."
)


class FolderRegistry:
    """One file for each root that is waiting, so that jobs can share the folder."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._prefix = f".nodewise-meeting-{hashlib.sha256(name.encode()).hexdigest()[:16]}-"

    def __str__(self) -> str:
        return f"the folder {self._folder}"

    def post(self, entry: Endpoint) -> None:
        try:
            make_own_folder(self._folder, synced=False)  # a busy disk must not hold up the start
            (self._folder / (self._prefix + entry.token[:8])).write_text(json.dumps(entry))
        except OSError as error:
            raise BadValue(
                f"The ranks are to meet in {self._folder}, but it cannot be written ({error.strerror}). "
                "Set NODEWISE_RENDEZVOUS to file://FOLDER with a writable folder that all nodes share."
            ) from None

    def entries(self) -> list[Endpoint]:
        found = []
        names_in(self._folder.parent)  # NFS may have cached that the folder is missing
        for name in names_in(self._folder):
            if name.startswith(self._prefix):
                with swallow(OSError):
                    found.append(Endpoint.parse((self._folder / name).read_bytes()))
        return list(filter(None, found))

    def withdraw(self, entry: Endpoint) -> None:
        with swallow(OSError):
            (self._folder / (self._prefix + entry.token[:8])).unlink()


class StoreRegistry:
    """The store of a torch group that the script started itself."""

    _KEY = "nodewise/meeting"

    def __init__(self, store: Any) -> None:
        self._store = store

    def __str__(self) -> str:
        return "the store of torch's process group"

    def post(self, entry: Endpoint) -> None:
        self._store.set(self._KEY, json.dumps(entry))

    def entries(self) -> list[Endpoint]:
        if not self._store.check([self._KEY]):
            return []
        entry = Endpoint.parse(self._store.get(self._KEY))
        return [entry] if entry else []

    def withdraw(self, entry: Endpoint) -> None:
        with swallow(RuntimeError):  # its server may have gone with a failed rank
            self._store.set(self._KEY, "")


@dataclass(frozen=True)
class Rendezvous:
    name: str
    is_root: bool
    local: bool  # all ranks are on this machine, so only loopback is opened
    # A rank that was started by hand or over ssh may have no job id. Two ranks that have one must share it.
    job: str = ""
    host: str | None = None  # the root's; without it, the root says where it is in the registry
    port: int | None = None  # the one to try first
    # A stale entry there is harmless, because nobody answers to its token.
    registry: FolderRegistry | StoreRegistry | None = None
    advice: str = ""  # a likely cause, for when ranks are missing
    has_unique_name: bool = False  # as a Slurm step has; two users may well pick the same MASTER_PORT

    @property
    def ports(self) -> list[int]:
        """The root takes the first that is free. None is MASTER_PORT's usual value, or an ephemeral port."""
        digest = hashlib.sha256(self.name.encode()).digest()
        derived = [20000 + int.from_bytes(digest[start : start + 4]) % 9000 for start in range(0, 32, 4)]
        return [self.port, *derived] if self.port else derived


def choose_rendezvous(
    placement: Placement, env: Env, asked: str | None, store: Any, fallback: Path | None
) -> Rendezvous:
    """`store` is that of a live torch group, if there is one. `fallback` is a shared folder, as a last resort."""
    launcher = placement.launcher
    rendezvous = _named_after_launch(placement, env)
    given = asked or text(env, "NODEWISE_RENDEZVOUS")
    if given:
        place = parse_rendezvous(given, "rendezvous" if asked else "NODEWISE_RENDEZVOUS")
        if isinstance(place, Path):
            return replace(rendezvous, registry=FolderRegistry(place, rendezvous.name))
        host, port = place
        return _at(replace(rendezvous, name=f"{rendezvous.name} {port}", port=port), host)
    if store is not None:
        return replace(rendezvous, name="torch group", job="", registry=StoreRegistry(store))
    if launcher == "slurm" and step_hosts(env):
        return _on_first_host(rendezvous, placement, step_hosts(env)[0])
    head = text(env, "MASTER_ADDR") or _platform_head(launcher, env)
    if head:
        return _at_head(rendezvous, placement, env, head)
    if launcher in _SPEAK_PMI:
        from . import pmi

        answer = pmi.ask(placement, env)
        if answer:
            return _at(replace(rendezvous, name=f"{launcher} {answer.launch}", job=""), answer.host)
    if rendezvous.local:
        return _at(rendezvous, sockets.LOOPBACK)
    if fallback:
        return replace(rendezvous, registry=FolderRegistry(fallback, rendezvous.name))
    raise BadValue(
        f"This is rank {placement.rank} of {placement.world_size}, but its launcher ({launcher}) does not say where "
        "rank 0 is, and MASTER_ADDR is not set. On every rank, set NODEWISE_RENDEZVOUS to "
        "tcp://HOST:PORT with rank 0's host, or to file://FOLDER with a folder that all nodes share."
    )


def _named_after_launch(placement: Placement, env: Env) -> Rendezvous:
    """One that has its name, and no place yet."""
    launcher = placement.launcher
    step = step_name(env) if launcher == "slurm" else ""
    name = step or " ".join(env.get(variable, "") for variable in _NAMED_BY.get(launcher, ["MASTER_PORT"]))
    job = placement.job_id or ""
    if launcher in ("torchrun", "nodewise"):  # The name holds the launch's own id already.
        job = ""
    return Rendezvous(
        name=f"{launcher} {name}",
        is_root=placement.rank == 0,
        local=placement.num_nodes == 1,
        job=job,
        advice=_IN_A_SHELL if is_in_step_shell(placement, env) else "",
        has_unique_name=bool(step),
    )


def _on_first_host(rendezvous: Rendezvous, placement: Placement, host: str) -> Rendezvous:
    """MASTER_ADDR is ignored in a step. Scripts set it to the job's first host, which may be outside the step.

    Rank 0 need not be on the step's first host either, so whoever is first there is the root.
    """
    is_first = placement.node_rank == 0 and placement.local_rank == 0
    address = host if is_first or rendezvous.local else current.address(host)
    return _at(replace(rendezvous, is_root=is_first), address)


def _at_head(rendezvous: Rendezvous, placement: Placement, env: Env, head: str) -> Rendezvous:
    if rendezvous.local or placement.launcher == "nodewise" or not sockets.is_loopback(head):
        return _at(rendezvous, head)
    # torch lets rank 0 alone have "localhost", and Kubeflow's older operator gives it that in a pod so named.
    is_kubeflow = text(env, "KUBERNETES_SERVICE_HOST") and env.get("HOSTNAME", "").endswith("-master-0")
    is_spread = placement.num_nodes or placement.local_world_size or is_kubeflow
    advice = _ONLY_HERE.format(shown(env, "MASTER_ADDR"))
    return replace(rendezvous, host=sockets.LOOPBACK, local=not is_spread, advice=advice)


def _at(rendezvous: Rendezvous, host: str) -> Rendezvous:
    local = rendezvous.local or sockets.is_loopback(host)
    return replace(rendezvous, host=sockets.LOOPBACK if local else host, local=local)


def _platform_head(launcher: str, env: Env) -> str | None:
    if launcher == "sagemaker":
        return sagemaker_hosts(env)[0]
    addresses = env.get("SKYPILOT_NODE_IPS", "").split()
    if launcher == "skypilot" and addresses:
        return addresses[0]
    return None


def parse_rendezvous(value: object, source: str) -> Path | tuple[str, int]:
    if isinstance(value, str):
        if value.startswith("file://") and value != "file://":
            return user_path(value.removeprefix("file://"), source)
        with swallow(ValueError):
            url = urlsplit(value)
            if url.scheme == "tcp" and url.hostname and url.port and url.path in ("", "/"):
                url.hostname.encode("idna")
                return url.hostname, url.port
    raise BadValue(
        f"{source}={value!r} is no meeting place. Write tcp://HOST:PORT with rank 0's host, or file://FOLDER "
        "with a folder that all nodes share."
    )


def master_port(env: Env) -> int | None:
    port = number(env, "MASTER_PORT")
    if port is not None and port > 65535:
        raise BadValue(f"{shown(env, 'MASTER_PORT')} is not a port. Use a number up to 65535, or unset it.")
    return port
