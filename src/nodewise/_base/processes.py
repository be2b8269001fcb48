"""Starting, signalling and ending processes."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

from .debug import swallow
from .sockets import private
from .waiting import polling

STOP_SIGNALS = signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2


def python_running(module: str, function: str) -> list[str]:
    """A command that calls one of our functions in a new interpreter, however nodewise was found."""
    home = f"import sys; sys.path.append({str(Path(__file__).parents[2])!r})"
    return [sys.executable, "-P", "-c", f"{home}; from nodewise.{module} import {function}; {function}()"]


def entry_command(name: str) -> list[str]:
    """A command for a batch script, which may run after an upgrade. `name` is one of those in `nodewise._entry`."""
    return [*python_running("_entry", "main"), name]


def as_bytes(word: str) -> bytes:
    """An argument or a path as a program gets it."""
    try:
        return os.fsencode(word)
    except UnicodeError:  # a batch job's locale may be plain ASCII
        return word.encode("utf-8", "surrogateescape")


def quote(word: str) -> str:
    """For bash, in printable characters on one line. sbatch refuses a script that holds a CRLF."""
    if word.isprintable():
        return shlex.quote(word)
    plain = set(range(32, 127)) - set(b"'\\")
    escaped = "".join(chr(byte) if byte in plain else f"\\x{byte:02x}" for byte in as_bytes(word))
    return f"$'{escaped}'"


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


def how_it_ended(status: int) -> str:
    """`status` is negative for a signal, as `subprocess` gives it."""
    return f"exited with status {status}" if status >= 0 else f"was killed by {signal_name(-status)}"


def handles(pid: int, number: int) -> bool:
    """Whether a process has a handler for a signal. Where that cannot be known, yes."""
    with swallow(OSError):
        status = Path(f"/proc/{pid}/status").read_bytes()
        caught = re.search(rb"^SigCgt:\s*(\w+)", status, re.MULTILINE)
        if caught:
            mask = int(caught[1], 16)  # Its lowest bit is for signal 1.
            return bool(mask & (1 << (number - 1)))
    return True


def signal_group(leader: int, number: int) -> None:
    with swallow(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def end_tree(process: subprocess.Popen[bytes], grace: float, *, session: bool = False) -> int:
    """End a child that leads a session, and its process group. Returns its status.

    It has `grace` seconds to end by itself, and then one more after SIGTERM. With no grace it is killed at once.
    `session` also finds programs that have left the group, as `timeout` does, by looking at every process.
    """
    if grace:
        with swallow(subprocess.TimeoutExpired):
            return process.wait(grace)
        signal_group(process.pid, signal.SIGTERM)
        with swallow(subprocess.TimeoutExpired):
            return process.wait(1)
    signal_group(process.pid, signal.SIGKILL)
    if session:
        import psutil

        for pid in psutil.pids():
            with swallow(OSError):
                if os.getsid(pid) == process.pid:
                    signal_group(os.getpgid(pid), signal.SIGKILL)
    return process.wait()


def end_descendants(*, spare: int | None = None) -> None:
    """SIGTERM comes first. multiprocessing's tracker ignores it, and frees shared memory once the rest have gone."""
    import psutil

    for number, patience in (signal.SIGTERM, 1), (signal.SIGKILL, 10):
        for _ in polling(patience, 0.01):
            with swallow(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
            descendants = [one for one in psutil.Process().children(recursive=True) if one.pid != spare]
            if not descendants:
                return
            for process in descendants:
                with swallow(psutil.Error):
                    process.send_signal(number)


_REAPER = """
import os, signal, sys
for name in "SIGHUP", "SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2":
    signal.signal(getattr(signal, name), signal.SIG_IGN)
groups = {}
for line in sys.stdin:
    group, number = map(int, line.split())
    groups[group] = number
for group, number in groups.items():
    try:
        if number:
            os.killpg(group, number)
    except OSError:
        pass
# A program such as `timeout` makes a group of its own, but stays in the session.
for pid in map(int, filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else [])):
    try:
        if groups.get(os.getsid(pid)) == signal.SIGKILL:
            os.kill(pid, signal.SIGKILL)
    except OSError:
        pass
"""


class Reaper:
    """Ends our children if we are killed. Start each with `start_new_session=True`, then `watch` its pid.

    A parent-death signal would reach only direct children, and only on Linux. Instead a tiny process reads a
    socket of ours, and kills whole process groups when that closes.
    """

    def __init__(self) -> None:
        theirs, self._socket = map(private, socket.socketpair())
        command = [sys.executable, "-I", "-S", "-c", _REAPER]
        nowhere = subprocess.DEVNULL
        with theirs:
            self._process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=nowhere, stderr=nowhere, start_new_session=True
            )

    def watch(self, group: int, how: int = signal.SIGKILL) -> None:
        with swallow(OSError):
            self._socket.sendall(b"%d %d\n" % (group, how))

    def forget(self, group: int) -> None:
        """Call this once a group has ended, because its number may be used again."""
        self.watch(group, 0)

    def close(self) -> None:
        """Kill the groups that are still watched."""
        if self._socket.fileno() >= 0:  # a forked child has closed it already
            self._socket.close()
            self._process.wait()

    def __enter__(self) -> "Reaper":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
