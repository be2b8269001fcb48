"""The ranks' output: whole lines, each with its rank, on the launcher's own streams and in logs."""

import os
import re
import select
import sys
from collections import defaultdict, deque
from io import FileIO
from pathlib import Path

from .._base.debug import note_swallowed, swallow
from .._base.errors import BadValue
from .._base.text import printable, warn

_LONGEST_LINE = 64 << 20  # a longer one is cut, so that output without newlines cannot fill the memory
_MOST_OPEN_LOGS = 128  # well within the usual limit on open files
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\n|\r)")


class Lines:
    """Cuts a stream into lines. A lone carriage return ends one too, so that progress bars move."""

    def __init__(self) -> None:
        self._rest = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        searched = max(0, len(self._rest) - 1)
        self._rest += data
        # A carriage return at the very end may be half of a CRLF.
        end = 1 + max(self._rest.rfind(b"\n", searched), self._rest.rfind(b"\r", searched, -1))
        lines = _LINE.findall(bytes(self._rest[:end]))
        del self._rest[:end]
        if len(self._rest) > _LONGEST_LINE:
            lines += self.finish()
        return lines

    def take_prompt(self) -> bytes:
        """An unfinished line that ends in a space, as a question to the user does."""
        if self._rest.endswith(b" "):
            return self._take_rest()
        return b""

    def finish(self) -> list[bytes]:
        if self._rest:
            return [self._take_rest() + b"\n"]
        return []

    def _take_rest(self) -> bytes:
        rest = bytes(self._rest)
        self._rest.clear()
        return rest


class RankOutput:
    def __init__(self, log_dir: Path | None, signals: deque[int], *, is_labelled: bool = True) -> None:
        self._log_dir = log_dir
        self._is_labelled = is_labelled
        self._signals = signals  # that the launcher has yet to obey
        self._is_stalled = False  # The reader has held up a signal, and has taken nothing since.
        self._lines: dict[tuple[int, str], Lines] = defaultdict(Lines)
        self._tails: dict[int, deque[bytes]] = defaultdict(lambda: deque(maxlen=10))
        self._logs: dict[int, FileIO] = {}
        self._has_warned = False
        self.reader_gone = False
        self.in_a_hurry = False  # a signal has asked the job to end
        if log_dir:
            try:
                log_dir.mkdir(parents=True, exist_ok=True)
                (log_dir / "rank0.log").touch()
            except OSError as error:
                raise BadValue(
                    f"--log-dir {log_dir} cannot be written ({error.strerror}). Give a folder that you may write to."
                ) from None

    def add(self, rank: int, stream: str, data: bytes) -> None:
        self._emit(rank, stream, self._lines[rank, stream].feed(data))

    def finish(self) -> None:
        for (rank, stream), lines in self._lines.items():
            self._emit(rank, stream, lines.finish())

    def begin(self) -> None:
        """A new attempt's last words must not be an old one's."""
        self._tails.clear()

    def close(self) -> None:
        while self._logs:
            _, log = self._logs.popitem()
            with swallow(OSError):
                log.close()

    def say(self, message: str) -> None:
        text = printable(message, keep="\n\t")
        self.show("err", f"nodewise: {text}\n".encode(errors="replace"))

    def last_words(self, rank: int) -> str:
        """The end of what a rank wrote to standard error."""
        self._emit(rank, "err", self._lines[rank, "err"].finish())
        return b"".join(self._tails[rank]).decode(errors="replace").rstrip()

    def show(self, stream: str, data: bytes) -> None:
        file = sys.stdout if stream == "out" else sys.stderr
        if file is None:
            return
        try:
            if id(file) in (id(sys.__stdout__), id(sys.__stderr__)):
                file.flush()
                self._write(file.fileno(), memoryview(data))
            else:  # a notebook's
                file.write(data.decode(errors="replace"))
                file.flush()
        except BrokenPipeError:
            self.reader_gone = True
        except OSError as error:  # A full disk is no reason to end the job.
            note_swallowed(error)

    def show_prompt(self, rank: int) -> None:
        """The rank may have asked a question, which ends in no newline."""
        for stream in "out", "err":
            prompt = self._lines[rank, stream].take_prompt()
            if prompt:
                self._emit(rank, stream, [prompt])

    def _write(self, fd: int, data: memoryview) -> None:
        """Waits for a slow reader. Once that has held up a signal, it drops what the reader will not take."""
        while data:
            _, writable, _ = select.select([], [fd], [], 0 if self._is_stalled else 2)
            if writable:
                written = os.write(fd, data[: select.PIPE_BUF])
                data = data[written:]
                self._is_stalled = False
            elif self.in_a_hurry or self._signals or self._is_stalled:
                self._is_stalled = True
                return

    def _emit(self, rank: int, stream: str, lines: list[bytes]) -> None:
        if not lines:
            return
        label = b"[rank %d] " % rank if self._is_labelled else b""
        self.show(stream, b"".join(label + line for line in lines))
        if stream == "err":
            self._tails[rank].extend(line[-500:] for line in lines[-10:])
        if not self._log_dir:
            return
        try:
            log = self._log_of(rank, self._log_dir)
            data = memoryview(b"".join(lines))
            while data:
                written = log.write(data)
                data = data[written:]
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                warn(f"the logs in {self._log_dir} are missing lines ({error.strerror}). The job goes on.")

    def _log_of(self, rank: int, folder: Path) -> FileIO:
        if rank not in self._logs:
            self._logs[rank] = FileIO(folder / f"rank{rank}.log", "ab")
            if len(self._logs) > _MOST_OPEN_LOGS:
                oldest = next(iter(self._logs))
                self._logs.pop(oldest).close()
        return self._logs[rank]
