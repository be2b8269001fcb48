"""A shell command as a task. Workers import this, so it must load quickly."""

import contextlib
import functools
import os
import re
import select
import shutil
import signal
import sys
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from ..._base.debug import swallow
from ..._base.errors import NodewiseError
from ..._base.processes import as_bytes, how_it_ended
from ..reads.variables import named_in
from . import publishing
from .item_logs import ItemLogs
from .named_files import words_of
from .spill import Capture, Printed, Spill
from .template import CPUS, OUT, Item, Names, Template, checked, filled, out, parse_command, script, values_of

_KEPT_ERRORS = 4000
_SHOWN_ERRORS = 1000
_LONGEST_ECHO = 1 << 18  # That is twice the longest command, so an echo is never cut and then overlooked.
_NO_BASH = b"/bin/sh"
# Bash repeats the command's text after a syntax error, and when a signal has ended a part of it.
_ECHO = re.compile(
    r"^(?:nodewise map: (?:[-\w ]+: )?line \d+: (?:`| *\d+ [A-Z])| {5,}\d+ .{20,}\| ).*\n?", re.MULTILINE
)


class CommandFailed(NodewiseError):
    returncode = 0  # It is negative for a signal.
    output: Printed = b""
    # The journal keeps the ends of both streams.
    last_output = b""
    errors = b""


class Command:
    """Returns the command's standard output. Its standard error is passed on as it comes, or goes to `logs`.

    `recorded` has the folders that a journal knows as outputs, as `ownership.recorded_outputs` gives them. The
    outputs in `adopted` are taken as they are, and their commands do not run.
    """

    def __init__(
        self,
        template: Template,
        outputs: Sequence[Template] = (),
        strict: bool = False,
        spill: Spill | None = None,
        recorded: Mapping[str, int] | None = None,
        adopted: Container[str] = (),
        logs: ItemLogs | None = None,
    ) -> None:
        from .failing import guarded  # Only the caller makes a command. Workers get its pickle.

        self._logs = logs
        self._adopted = adopted
        self._words = list(words_of(template))
        code, self._slots = script(template)
        if strict:
            self._code = as_bytes(f"set -euo pipefail; {code}")
            self._code_for_sh = self._code
        else:
            text = "".join(part for part in template if isinstance(part, str))
            self._code = as_bytes(guarded(code, text))
            self._code_for_sh = as_bytes(f"set -e; {code}")
        self.named_variables = named_in(code)
        self._outputs = outputs
        self._spill = spill
        self._recorded = recorded or {}

    def __call__(self, item: Item) -> Printed:
        if not self._outputs:
            return self._run(item, [])
        paths = self.named_outputs(item)
        if paths[0] in self._adopted:
            return b""
        outputs = {_as_path(path): self._recorded.get(path) for path in paths}
        return publishing.make(outputs, functools.partial(self._run, item))

    def named_inputs(self, item: Item) -> Iterator[str]:
        """This and the next two are for the `Watcher`."""
        yield from values_of(item)
        if self._outputs and filled(self._outputs[0], item) in self._adopted:
            yield from self.likely_inputs(item)

    def named_outputs(self, item: Item) -> list[str]:
        return [filled(output, item) for output in self._outputs]

    def likely_inputs(self, item: Item) -> Iterator[str]:
        for word in self._words:
            text = filled(word, item)
            yield _on_path(text) if word == [text] and "/" not in text and not os.path.exists(text) else text

    def clear_partial_output(self, item: Item) -> None:
        """A task that is killed cannot do this itself."""
        if self._outputs:
            publishing.clear(list(map(_as_path, self.named_outputs(item))))

    def _run(self, item: Item, paths: list[str]) -> Printed:
        outs = {out(number): path for number, path in enumerate(paths)}
        others = {**outs, CPUS: _cpus()}
        values = []
        for slot in self._slots:
            value = others.get(slot.source) or slot.value(item)
            values.append(as_bytes(checked(slot, value)))
        code = self._code_for_sh if _shell() == _NO_BASH else self._code
        with contextlib.closing(Capture(self._spill)) as capture, self._log(item) as log:
            status, errors = _execute([b"-c", code, b"nodewise map", *values], capture, log)
            lacking = [name for name, path in outs.items() if not os.path.lexists(path)]
            if status or lacking:
                raise _failure(status, errors, capture, " or ".join(lacking) if len(outs) > 1 else OUT)
            return capture.keep()

    def _log(self, item: Item) -> contextlib.AbstractContextManager[IO[bytes]]:
        return self._logs.open(item) if self._logs else contextlib.nullcontext(sys.stderr.buffer)


@functools.cache
def _cpus() -> str:
    """A pool starts each worker with its tasks' share."""
    return _environment().get(b"NODEWISE_CPUS", b"1").decode()


def _failure(status: int, errors: bytes, capture: Capture, lacking: str) -> CommandFailed:
    said = without_echoes(errors.decode(errors="replace"))[-_KEPT_ERRORS:]
    reason = said[-_SHOWN_ERRORS:].strip()
    if not status:
        error = CommandFailed(f"the command succeeded, but wrote nothing to {lacking}.")
    elif reason:
        error = CommandFailed(f"the command {how_it_ended(status)}: {reason}")
    else:
        error = CommandFailed(f"the command {how_it_ended(status)}.")
    error.returncode = status
    error.errors = said.encode()
    error.output = capture.lend()
    error.last_output = capture.end
    return error


def without_echoes(errors: str) -> str:
    """What may be stored of a command's standard error. The command's text may hold a token."""
    return _ECHO.sub("", errors)


def _as_path(path: str) -> Path:
    return Path(os.fsdecode(as_bytes(path)))


def run_command(template: str, item: str) -> Printed:
    """Journals know every map of commands by this function's name."""
    return Command(parse_command(template, Names()))(item)


@functools.cache
def _on_path(word: str) -> str:
    return shutil.which(word) or word


@functools.cache
def _shell() -> bytes:
    return os.fsencode(shutil.which("bash") or _NO_BASH)


@functools.cache
def _environment() -> dict[bytes, bytes]:
    return dict(os.environb)


def _execute(arguments: list[bytes], capture: Capture, log: IO[bytes]) -> tuple[int, bytes]:
    """The status, and the end of the standard error. `subprocess` costs a fifth more."""
    shell = _shell()
    # These are pipes, because a program that opens /dev/stdout would empty a file.
    output_pipe, their_output = os.pipe()
    error_pipe, their_errors = os.pipe()
    try:
        try:
            pid = os.posix_spawn(
                shell,
                [shell, *arguments],
                _environment(),
                file_actions=[(os.POSIX_SPAWN_DUP2, their_output, 1), (os.POSIX_SPAWN_DUP2, their_errors, 2)],
                setsigdef=[signal.SIGPIPE, signal.SIGXFSZ],  # Python ignores these, and the command must not.
            )
        finally:
            os.close(their_output)
            os.close(their_errors)
        try:
            errors = _drain(output_pipe, error_pipe, capture, log)
        except NodewiseError:
            _kill(pid)
            raise
    finally:
        os.close(output_pipe)
        os.close(error_pipe)
    _, wait_status = os.waitpid(pid, 0)
    return os.waitstatus_to_exitcode(wait_status), errors


def _drain(output_pipe: int, error_pipe: int, capture: Capture, log: IO[bytes]) -> bytes:
    errors = b""
    still_open = 2
    poll = select.poll()
    poll.register(output_pipe, select.POLLIN)
    poll.register(error_pipe, select.POLLIN)
    while still_open:
        for pipe, _ in poll.poll():
            data = os.read(pipe, 1 << 16)
            if not data:
                poll.unregister(pipe)
                still_open -= 1
            elif pipe == output_pipe:
                capture.add(data)
            else:
                with swallow(OSError):  # A log is not worth a result.
                    log.write(data)
                    log.flush()
                errors = (errors + data)[-_LONGEST_ECHO:]
    return errors


def _kill(pid: int) -> None:
    """Ends a shell and all that it has started. They share their process group with the worker."""
    import psutil

    shell = psutil.Process(pid)
    for process in [shell, *shell.children(recursive=True)]:
        with swallow(psutil.Error):
            process.kill()
    os.waitpid(pid, 0)
