"""The debug log, which NODEWISE_DEBUG=1 turns on, for reports from sites that we cannot reach.

It goes straight to standard error, so that it needs no set-up of `logging` and works in a forked child and at exit.
Callers pass only what is known to hold no secret: names, counts and decisions, and never a user's values.
"""

import os
import time
from types import TracebackType


def is_debugging() -> bool:
    return os.environ.get("NODEWISE_DEBUG", "").strip().lower() not in ("", "0", "false", "no", "off")


def debug(message: str) -> None:
    if not is_debugging():
        return
    from .redaction import without_secrets

    now = time.time()
    clock = f"{time.strftime('%H:%M:%S', time.localtime(now))}.{int(now % 1 * 1000):03d}"
    # The escapes keep it to one line, which cannot steer a terminal.
    text = without_secrets(message, os.environ)[:1000].encode("unicode_escape").decode()
    line = f"nodewise debug {clock} {os.uname().nodename} {os.getpid()}: {text}\n"
    try:
        os.write(2, line.encode(errors="replace"))
    except OSError:
        return  # A closed or full standard error must not change what the job does.


def note_swallowed(error: BaseException) -> None:
    """Log an error that was caught and goes no further. Its message may quote a secret, so that is left out."""
    if not is_debugging():
        return
    what = type(error).__name__
    if isinstance(error, OSError) and error.errno:
        what += f" ({os.strerror(error.errno)})"
    trace = error.__traceback__
    where = f" at {os.path.basename(trace.tb_frame.f_code.co_filename)}:{trace.tb_lineno}" if trace else ""
    debug(f"went on after {what}{where}")


class swallow:
    """`contextlib.suppress` that leaves a trace in the debug log."""

    def __init__(self, *kinds: type[BaseException]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        if not isinstance(error, self._kinds):
            return False
        note_swallowed(error)
        return True
