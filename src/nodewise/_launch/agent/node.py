"""What an agent needs to know about its node, and to do to it."""

import importlib
import os
import random
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator

from ..._base import sockets
from ..._base.debug import swallow
from ..._base.errors import BadValue
from ..._base.own_process import allow_open_files
from ..._collective.startup.rendezvous import master_port
from ..._devices import accelerators, torch_private
from ..._devices.gpus import gpu_variables, slice_variables, visible_gpus
from ..._placement.cpus import THREAD_POOLS, usable_cpus
from ..._placement.detect import without_launcher
from ..._placement.launchers.slurm import step_name
from ..._schedulers import current
from ..._schedulers.own_gpus import hide_others_gpus
from .bootstrap import is_runnable, search_folder
from .early_imports import import_early
from .protocol import AgentOptions, Ready

# It is read before any module is preloaded, because one may point the variable at a folder of the user's.
_GIVEN_TMPDIR = os.environ.get("TMPDIR", "")

_listeners: list[socket.socket] = []
_gpus: list[str] = []


def prepare(options: AgentOptions, command: list[str]) -> Ready:
    """Set up what this node's ranks will inherit, and describe the node."""
    host = sockets.host_name()
    if not is_runnable(command[0]):
        raise BadValue(f"{os.path.abspath(command[0])} is not there. Put it on storage that all nodes share.")
    simulated = options.simulated
    hide_others_gpus()
    gpus = visible_gpus()
    if simulated > 1 and len(gpus) >= simulated:
        gpus = gpus[options.pretend_node :: simulated][: len(gpus) // simulated]
        os.environ.update(gpu_variables(gpus))
    _gpus[:] = gpus
    count = options.per_node or len(gpus) or 1
    cpus = str(max(1, usable_cpus() // simulated // count))
    os.environ.setdefault("OMP_NUM_THREADS", cpus)
    # A map has set these to the whole task's share, which its ranks divide.
    if os.environ.get("NODEWISE_TASK"):
        whole = os.environ.get("NODEWISE_CPUS")
        os.environ.update({name: cpus for name in THREAD_POOLS if os.environ.get(name) == whole})
    if simulated > 1 or os.environ.get("NODEWISE_TASK"):
        os.environ["NODEWISE_CPUS"] = cpus
    if gpus:  # A script that starts torch's group itself is watched through that record too.
        os.environ.update(accelerators.gpu().recording_variables(os.environ))
    allow_open_files(5 * count + 64)  # For each rank there are four pipes and its board.
    _preload(options.preload, command)
    if options.may_restart and options.preload:
        _warm_up()
    if not options.launcher:
        return Ready(host, count, 0, sockets.LOOPBACK)
    return Ready(host, count, len(gpus), current.address(current.node_name() or host))


def own_gpus() -> list[str]:
    """Those of this node's ranks, once `prepare` has found them."""
    return list(_gpus)


def open_lifeline() -> sockets.Endpoint:
    """Nothing is ever accepted or read here. The launcher connects only so that our kernel answers its probes."""
    listener = sockets.listen(local=False)
    _listeners.append(listener)
    return sockets.Endpoint(sockets.whereabouts(), listener.getsockname()[1], "")


def _preload(modules: list[str], command: list[str]) -> None:
    sys.path.insert(0, search_folder(command))
    for module in modules:
        try:
            problem = import_early(module)
        except ImportError as error:
            raise BadValue(
                f"--preload {module} failed: {error}. Install it, or leave the option out."
            ) from None
        if problem:
            raise BadValue(f"--preload {module} {problem}. Leave it out of --preload.")


def _warm_up() -> None:
    """Import what each attempt's ranks would import on first use. For an optimizer, that takes seconds."""
    package = sys.modules[__name__.partition(".")[0]]
    names = ["barrier", "should_stop"]
    if "torch" in sys.modules:
        names += ["init", "prepare", "Checkpoints"]
    with swallow(Exception):
        for name in names:
            getattr(package, name)
        if "torch" in sys.modules:
            for module in torch_private.SLOW_IMPORTS:
                importlib.import_module(module)
    if accelerators.gpu().driver_is_started():
        raise BadValue(
            "The parts of torch that --preload imports for restarts have started CUDA here, so no forked rank "
            "could use it. Leave out --preload."
        )


def free_port() -> int:
    # These are below the ephemeral range, so that no outgoing connection takes one before rank 0 does.
    ports = random.sample(range(10000, 20000), 100)
    wanted = master_port(os.environ)
    if wanted:
        ports.insert(0, wanted)
    for port in ports:
        with swallow(OSError), socket.socket() as trial:
            trial.bind(("", port))
            return port
    raise BadValue("No port from 10000 to 19999 is free. Set MASTER_PORT to one that is.")


def rank_environments(
    env: dict[str, str], counts: list[int], node: int
) -> Iterator[tuple[int, dict[str, str]]]:
    common = {**without_launcher(os.environ, keep_slurm=True), **env}
    for local in range(counts[node]):
        rank = sum(counts[:node]) + local
        numbers = {
            "RANK": rank,
            "WORLD_SIZE": sum(counts),
            "LOCAL_RANK": local,
            "LOCAL_WORLD_SIZE": counts[node],
            "NODE_RANK": node,
            "NODEWISE_RUN_NODES": len(counts),
            "NODEWISE_RUN_STEP": step_name(os.environ),
        }
        place = {name: str(value) for name, value in numbers.items()}
        yield rank, {**common, **slice_variables(_gpus, local), **place}


def call_file(call: str) -> int:
    with tempfile.TemporaryFile() as file:
        file.write(call.encode())
        file.seek(0)
        return os.dup(file.fileno())


def reseed() -> None:
    """Forked ranks would otherwise all draw the same numbers. Python's own generator sees to itself."""
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def remove_pretend_disk() -> None:
    """Only for an agent of a pretend node, whose launcher made that folder."""
    shutil.rmtree(_GIVEN_TMPDIR, ignore_errors=True)
    with swallow(OSError):  # Only the last node's agent succeeds.
        os.rmdir(os.path.dirname(_GIVEN_TMPDIR))
