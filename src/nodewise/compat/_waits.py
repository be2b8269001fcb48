"""Waits around code that runs on every rank, as other libraries have them."""

import itertools
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from .._collective.api import barrier
from .._collective.protocol.call import Call
from .._collective.session import current

_POLL = 0.02
_file_waits = itertools.count()


def all_or_none(name: str) -> AbstractContextManager[None]:
    """Every rank runs the block and then waits for the rest. If one raises, all raise that."""
    return current().block(name)


@contextmanager
def after_file(name: str, path: Path, *, is_leader: bool) -> Iterator[None]:
    """Leaders enter the block at once. The others enter when every leader has its file, and leave after them.

    A leader may make the file before the block, in it, or after it, and may wait for the others in it. So a
    thread answers for the leader, in two rounds: "the file is there" and "my block has ended".
    """
    session = current()
    if not session.tree:
        yield
        return
    barrier()
    call = session.call(name, channel=f"file {next(_file_waits)}")  # An earlier wait may still be open.
    with _leading(call, path) if is_leader else _following(call):
        yield


@contextmanager
def _following(call: Call) -> Iterator[None]:
    call.round()
    try:
        yield
    except BaseException as error:
        call.fail(error)
    call.round()


@contextmanager
def _leading(call: Call, path: Path) -> Iterator[None]:
    block: Future[None] = Future()
    outcome: Future[None] = Future()
    found = threading.Event()

    def await_file() -> None:
        while not (path.exists() or found.wait(_POLL)):
            if block.done():
                block.result()  # If the block has raised, no file will come.
        found.set()

    def answer() -> None:
        try:
            for stage in await_file, block.result:
                call.attempt(stage)
                call.round()
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=answer, name="nodewise-file-wait", daemon=True).start()
    try:
        yield
    except BaseException as error:
        block.set_exception(error)
        outcome.result()
        raise
    if path.exists():
        found.set()
    block.set_result(None)
    if found.is_set():  # Otherwise the file comes after the block, which must therefore end now.
        outcome.result()
