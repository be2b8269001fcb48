"""Ends the processes that we started when we are killed, even by SIGKILL.

A parent-death signal would reach only direct children, and only on Linux. Instead a tiny process
reads a pipe from us, and kills whole process groups when that pipe closes.
"""

import contextlib
import os
import signal
import subprocess
import sys

_PROGRAM = """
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
    """Watches process groups. Start each child with `start_new_session=True`, then `watch` its pid."""

    def __init__(self) -> None:
        read, self._pipe = os.pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _PROGRAM],
            stdin=read,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        os.close(read)
        _open.add(self)

    def watch(self, group: int, how: int = signal.SIGKILL) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._pipe, b"%d %d\n" % (group, how))

    def forget(self, group: int) -> None:
        """Call this once a group has ended, because its number may be used again."""
        self.watch(group, 0)

    def close(self) -> None:
        """Kill the groups that are still watched."""
        if self in _open:
            _open.remove(self)
            os.close(self._pipe)
            self._process.wait()

    def __enter__(self) -> "Reaper":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_open: set[Reaper] = set()


def _close_in_child() -> None:
    # A forked child that kept the pipe open would hide our death.
    while _open:
        os.close(_open.pop()._pipe)


os.register_at_fork(after_in_child=_close_in_child)
