"""One running carrier, and its three pipes."""

import ctypes  # noqa: F401  (Or each child would import it, before it could start.)
import os
import signal
import subprocess
from typing import IO

from ..._base.debug import debug
from ..._base.own_process import signal_when_orphaned
from ..._base.processes import STOP_SIGNALS
from . import greeting
from .plan import Carrier, RelayPlan

_LONGEST_LINE = 1 << 20
_MOST_HELD = 1 << 16


class CarrierConnection:
    def __init__(self, plan: RelayPlan, carrier: Carrier, folder: str) -> None:
        self.carrier = carrier
        self.shells: set[int] = set()  # the copies whose shells have begun
        self.greeted: set[int] = set()
        self.has_orders = False
        self.held = bytearray()  # what was printed before that, which may explain a failure
        self.printed_at_login = bytearray()
        self.unsent = bytearray()
        self._rest = bytearray()
        script = greeting.script(plan, carrier, folder)
        if carrier.is_login:
            argv = [*carrier.argv, "sh"]
            # A login script that asks a question gets empty lines.
            self.unsent += os.fsencode("\n" * 5 + script)
        else:
            argv = [*carrier.argv, "/bin/sh", "-c", script]
        # The user's options for a step may hold a secret.
        shown = carrier.argv if carrier.is_login else argv[:1]
        debug(f"starting on {', '.join(carrier.hosts)} by `{' '.join(shown)} ...`")
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            argv, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0, preexec_fn=self._prepare
        )
        assert self.process.stdin and self.process.stdout and self.process.stderr
        self.input: IO[bytes] = self.process.stdin
        self.output: IO[bytes] = self.process.stdout
        self.errors: IO[bytes] = self.process.stderr
        for file in self.input, self.output, self.errors:
            os.set_blocking(file.fileno(), False)

    @property
    def is_ready(self) -> bool:
        return len(self.greeted) == len(self.carrier.hosts)

    @property
    def said(self) -> str:
        return self.held.decode(errors="replace")

    def host(self, number: int) -> str:
        return self.carrier.hosts[number - self.carrier.first]

    def silent_hosts(self) -> list[str]:
        numbered = enumerate(self.carrier.hosts, self.carrier.first)
        return [host for number, host in numbered if number not in self.greeted]

    def hold(self, data: bytes) -> None:
        self.held += data
        del self.held[:-_MOST_HELD]

    def send_some(self) -> None:
        try:
            written = os.write(self.input.fileno(), self.unsent[: 1 << 16])
        except BlockingIOError:
            return
        except BrokenPipeError:
            written = len(self.unsent)
        del self.unsent[:written]

    def read_lines(self) -> list[bytes]:
        """The lines of output that are now whole. At its end, the pipe is closed."""
        data = _read(self.output)
        self._rest += data
        is_overdue = self.output.closed or len(self._rest) > _LONGEST_LINE
        end = len(self._rest) if is_overdue else self._rest.rfind(b"\n") + 1
        *lines, unfinished = bytes(self._rest[:end]).split(b"\n")
        del self._rest[:end]
        return [line + b"\n" for line in lines] + ([unfinished] if unfinished else [])

    def read_errors(self) -> bytes:
        return _read(self.errors)

    def close(self) -> int:
        """After the end of its output. Returns its status."""
        for file in self.input, self.output, self.errors:
            file.close()
        return self.process.wait()

    def _prepare(self) -> None:
        """In the child. The relay ignores the stop signals, but a scheduler's own program must get them."""
        signal_when_orphaned(signal.SIGKILL)
        if self.carrier.number_variable:
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_DFL)


def _read(file: IO[bytes]) -> bytes:
    if file.closed:
        return b""
    try:
        data = os.read(file.fileno(), 1 << 16)
    except BlockingIOError:
        return b""
    if not data:
        file.close()
    return data
