"""A process that imports torch while the first attempt runs, and forks the ranks of later ones.

The agent cannot do that itself, since it would fall silent for as long as the import takes. A rank is forked through
a child that ends at once, so the agent adopts it, and then treats it like any other. Whatever goes wrong here, ranks
start the plain way.
"""

import io
import json
import os
import select
import signal
import socket
import sys
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from ..._base import live_objects
from ..._base.debug import debug, note_swallowed, swallow
from ..._base.files import memory_file
from ..._base.processes import STOP_SIGNALS
from ..._base.text import warn
from ..._placement.detect import without_launcher
from ..._watch import board
from . import bootstrap, node
from .early_imports import WARM_MODULES, import_early

_FORK = b"fork"
_IMPORTS_WITHIN = 1.5  # seconds. The agent is silent while it waits.
_FORKS_WITHIN = 10.0
_MOST_FILES = 8


class ForkServer:
    """The agent's side."""

    def __init__(self, script: str) -> None:
        self.pid: int | None = None
        self._script = script
        self._version = _version_of(script)
        self._socket: socket.socket | None = None
        self._wanted: list[str] = []
        self._refused: set[str] = set()
        self._importing: deque[str] = deque()

    def hear(self, module: str, is_safe: bool) -> None:
        """What a rank has found. One that says no is enough."""
        if not is_safe:
            self.refuse(module)
        elif module not in self._wanted and module not in self._refused:
            self._wanted.append(module)
            with swallow(OSError):
                self._ask_for(module)

    def refuse(self, module: str) -> None:
        debug(f"restarted ranks will import {module} themselves")
        # Those import each other.
        self._refused.update(WARM_MODULES if module == "torch" else WARM_MODULES[1:])
        if self._wanted[1:] or module == "torch":
            has_torch = bool(self._wanted)
            self._close()
            self._wanted = []
            if has_torch:
                self.hear("torch", True)

    def is_ready(self, patience: float = _IMPORTS_WITHIN) -> bool:
        while self._socket and self._importing and _has_spoken(self._socket, patience):
            module = self._importing.popleft()
            answer = b""
            with swallow(OSError):
                answer = self._socket.recv(100)
            if not answer:
                self.refuse(module)
        return self._socket is not None and not self._importing

    def fork(
        self, command: list[str], env: dict[str, str], streams: list[int], passed: list[int]
    ) -> int | None:
        """The new rank's pid, or None. `streams` become its standard ones, and `passed` are for `bootstrap`."""
        if _version_of(self._script) != self._version:  # The first attempt says nothing of an edited script.
            self.refuse("torch")
        if self._socket is None:
            return None
        try:
            with open(memory_file(), "w") as order:
                json.dump([command, env], order)
                order.seek(0)
                socket.send_fds(self._socket, [_FORK], [order.fileno(), *streams, *passed])
            return int(self._socket.recv(100))
        except (OSError, ValueError) as error:
            note_swallowed(error)
            self.refuse("torch")
            return None

    def _ask_for(self, module: str) -> None:
        if self._socket is None:
            self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            self._socket.settimeout(_FORKS_WITHIN)
            nowhere = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
            with theirs:
                self.pid = os.posix_spawn(
                    sys.executable,
                    [sys.executable, "-P", "-m", __name__, self._script],
                    without_launcher(os.environ, keep_slurm=True),
                    file_actions=[(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0), *nowhere],
                )
        self._importing.append(module)
        self._socket.send(module.encode())

    def _close(self) -> None:
        """The process ends when it sees that."""
        if self._socket:
            self._socket.close()
        self._socket = None
        self._importing.clear()
        self.pid = None


def _version_of(script: str) -> tuple[int, int] | None:
    with swallow(OSError):
        facts = os.stat(script)
        return facts.st_size, facts.st_mtime_ns
    return None


def _has_spoken(server: socket.socket, patience: float) -> bool:
    poll = select.poll()
    poll.register(server, select.POLLIN)
    return bool(poll.poll(1000 * patience))


class _Forked(NamedTuple):
    command: list[str]
    env: dict[str, str]
    passed: list[int]
    folder: str
    cpus: set[int]


def main() -> None:
    os.setsid()  # conda's Python cannot have posix_spawn do this.
    for number in (*STOP_SIGNALS, signal.SIGINT, bootstrap.STACKS):
        signal.signal(number, signal.SIG_IGN)
    sys.path.insert(0, bootstrap.search_folder(sys.argv[1:]))
    before = dict(os.environ)
    rank = _serve(socket.socket(fileno=os.dup(0)))
    set_by_torch = dict(os.environ.items() - before.items())
    kept = [os.dup(fd) for fd in rank.passed]
    os.environ.clear()
    os.environ.update(rank.env, NODEWISE_RUN_REPORT=" ".join(map(str, rank.passed)))
    node.reseed()
    bootstrap.main(
        rank.command, lambda watch: watch.hide_torch(set_by_torch, lambda: _start_afresh(rank, kept))
    )


def _serve(agent: socket.socket) -> _Forked:
    """It returns only in a new rank."""
    with agent:
        while True:
            order, files, _, _ = socket.recv_fds(agent, 1000, _MOST_FILES)
            if order == _FORK:
                rank = _fork(agent, files)
                if rank:
                    return rank
            elif order and import_early(order.decode()) is None:
                # Otherwise each rank copies most of torch's pages, as soon as the collector or a search for the
                # script's schedulers walks over their objects. None of those is the script's.
                live_objects.freeze()
                agent.send(order)
            else:
                os._exit(0)  # torch's exit handlers are the ranks' to run.


def _fork(agent: socket.socket, files: Sequence[int]) -> _Forked | None:
    """The agent gets the pid only once the rank is its child, and can take signals."""
    heard, said = os.pipe()
    middle = os.fork()
    if middle == 0:
        if os.fork():
            os._exit(0)
        rank = _enter(files)
        os.write(said, b"%d" % os.getpid())
        os.close(heard)
        os.close(said)
        return rank
    for fd in (said, *files):
        os.close(fd)
    pid = os.read(heard, 100)
    os.close(heard)
    os.waitpid(middle, 0)
    agent.send(pid or b"none")
    return None


def _enter(files: Sequence[int]) -> _Forked:
    order, stdin, out, err, *passed = files
    os.setsid()
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for standard, fd in enumerate([stdin, out, err]):
        os.dup2(fd, standard)
        os.close(fd)
    for name in "stdin", "stdout", "stderr":
        stream = _reopened(getattr(sys, f"__{name}__"))
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    with open(order) as file:
        command, env = json.load(file)
    return _Forked(command, env, passed, os.getcwd(), os.sched_getaffinity(0))


def _reopened(old: io.TextIOWrapper) -> io.TextIOWrapper:
    """A stream remembers whether its first file could seek. If that is wrong, even `reconfigure` fails."""
    raw = io.FileIO(old.fileno(), old.mode, closefd=False)
    raw.name = old.name
    binary = raw if isinstance(old.buffer, io.FileIO) else type(old.buffer)(raw)  # type: ignore[call-arg]
    new = io.TextIOWrapper(binary, old.encoding, old.errors, "\n", old.line_buffering, old.write_through)
    new.mode = old.mode  # type: ignore[misc]
    return new


def _start_afresh(rank: _Forked, passed: list[int]) -> NoReturn:
    """Run the script from its first line in a new Python, which has yet to import torch."""
    warn("the script now changes what torch would see at its import, so it starts again in a new Python.")
    for fd in passed:
        os.set_inheritable(fd, True)
    for call in passed[3:]:
        os.lseek(call, 0, os.SEEK_SET)
    signal.signal(board.STACKS_SIGNAL, signal.SIG_IGN)
    os.chdir(rank.folder)
    os.sched_setaffinity(0, rank.cpus)
    bootstrap.execute(rank.command, {**rank.env, "NODEWISE_RUN_REPORT": " ".join(map(str, passed))})


if __name__ == "__main__":
    main()
