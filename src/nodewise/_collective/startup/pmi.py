"""Asks an MPI launcher which host has rank 0, without MPI and without getting in MPI's way."""

import os
import secrets
import select
import socket
import stat
import sys
from collections.abc import Iterator
from typing import NamedTuple

from ..._base import exit_hooks
from ..._base.debug import swallow
from ..._base.errors import NodewiseError, TimedOut
from ..._base.sockets import connect_timeout
from ..._base.text import warn
from ..._base.variables import Env, number, text
from ..._base.waiting import Notices, polling
from ..._placement.placement import Placement

_PMIX_STRING = 3


class PmiAnswer(NamedTuple):
    host: str
    launch: str  # differs between launches


def ask(placement: Placement, env: Env) -> PmiAnswer | None:
    fd = number(env, "PMI_FD")
    with swallow(OSError):
        if fd is not None and stat.S_ISSOCK(os.fstat(fd).st_mode):
            return _ask_hydra(fd, placement)
    launch = text(env, "PMIX_NAMESPACE")
    if launch and any(name.startswith("PMIX_SERVER_URI") for name in env):
        # Rank 0 asks too: Open MPI fails a job in which only some ranks have spoken to it.
        host = socket.gethostname() if placement.num_nodes == 1 else _ask_pmix(env)
        return PmiAnswer(host, launch) if host else None
    return None


def _ask_hydra(fd: int, placement: Placement) -> PmiAnswer:
    """Put, barrier, get, in version 1 of the PMI wire protocol."""
    if not _mpi_is_started():
        _command(fd, "init pmi_version=1 pmi_subversion=1")
    exit_hooks.at_exit(lambda: _finalize(fd))
    space = _command(fd, "get_my_kvsname")["kvsname"]
    if placement.rank == 0:
        _command(fd, f"put kvsname={space} key=nodewise value={secrets.token_hex(8)}@{socket.gethostname()}")
    _command(fd, "barrier_in")
    launch, _, host = _command(fd, f"get kvsname={space} key=nodewise")["value"].partition("@")
    return PmiAnswer(host, launch)


def _command(fd: int, command: str) -> dict[str, str]:
    os.write(fd, f"cmd={command}\n".encode())
    limit = connect_timeout()
    notices = Notices()
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    for waited in polling(limit, 0):
        if poll.poll(100):
            break
        if notices.is_due(waited):
            warn("still waiting for all ranks to start. The MPI launcher does not say which are missing.")
    else:
        raise TimedOut(
            f"Not all ranks started within {limit:g} s (NODEWISE_CONNECT_TIMEOUT). Look in their logs, or set "
            "NODEWISE_RENDEZVOUS to learn which are missing."
        )
    reply = b""
    while not reply.endswith(b"\n"):
        byte = os.read(fd, 1)  # What follows the line may be meant for MPI.
        if not byte:
            break
        reply += byte
    fields = {}
    for field in reply.decode(errors="replace").split():  # such as "cmd=get_result rc=0 value=node1"
        name, _, value = field.partition("=")
        fields[name] = value
    if not fields or fields.get("rc", "0") != "0":
        raise NodewiseError(
            f"The MPI launcher answered {reply!r} to {command.split()[0]!r}. Set NODEWISE_RENDEZVOUS on every "
            "rank, to tcp://HOST:PORT or file://FOLDER, so that it need not be asked."
        )
    return fields


def _finalize(fd: int) -> None:
    # Hydra ends the job when a rank that spoke to it exits without this. If MPI runs, it is MPI's to send.
    if not _mpi_is_started():
        with swallow(OSError, NodewiseError):
            _command(fd, "finalize")


def _mpi_is_started() -> bool:
    import ctypes

    for path in _libraries(os.getpid(), "libmpi"):
        with swallow(OSError, AttributeError):
            flag = ctypes.c_int()
            ctypes.CDLL(path).MPI_Initialized(ctypes.byref(flag))
            if flag.value:
                return True
    mpi = sys.modules.get("mpi4py.MPI")
    return bool(mpi and mpi.Is_initialized())


def _libraries(pid: int, prefix: str) -> set[str]:
    with swallow(OSError), open(f"/proc/{pid}/maps") as maps:
        return {line.split(maxsplit=5)[-1].strip() for line in maps if f"/{prefix}" in line}
    return set()


def _pmix_libraries() -> Iterator[str]:
    """A launcher's own copy may be on no search path, but the launcher has it loaded."""
    yield "libpmix.so.2"
    import psutil

    with swallow(psutil.Error):
        for ancestor in psutil.Process().parents():
            yield from _libraries(ancestor.pid, "libpmix.so.2")


def _ask_pmix(env: Env) -> str | None:
    """`PMIx_Get` of rank 0's host name."""
    import ctypes

    class PmixProcess(ctypes.Structure):
        _fields_ = [("namespace", ctypes.c_char * 256), ("rank", ctypes.c_uint32)]

    class PmixValue(ctypes.Structure):
        _fields_ = [("type", ctypes.c_uint16), ("string", ctypes.c_char_p)]

    for path in _pmix_libraries():
        with swallow(OSError):
            library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
            break
    else:
        return None
    process = PmixProcess()
    value = ctypes.POINTER(PmixValue)()
    no_options = None, ctypes.c_size_t(0)  # an array and its length
    if library.PMIx_Init(ctypes.byref(process), *no_options) != 0:
        return None
    process.rank = 0
    status = library.PMIx_Get(ctypes.byref(process), b"pmix.hname", *no_options, ctypes.byref(value))
    host = value.contents.string.decode() if status == 0 and value.contents.type == _PMIX_STRING else None
    # A later MPI_Init must work. Open MPI 4's launcher, ORTE, forgets a rank that has finalized. Open MPI 5
    # never learns its own rank if it finds PMIx started.
    if any(name.startswith("OMPI_MCA_orte_") for name in env):
        exit_hooks.at_exit(lambda: library.PMIx_Finalize(*no_options))
    else:
        library.PMIx_Finalize(*no_options)
    return host
