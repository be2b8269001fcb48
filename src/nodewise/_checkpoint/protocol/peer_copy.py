"""Copies data files between filesystems, over connections of their own and a megabyte at a time.

A rank listens only while it has files to give, and gives only those, to callers that hold the job's key.
"""

import contextlib
import errno
import secrets
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from functools import partial
from pathlib import Path

from ..._base import sockets
from ..._base.connection import Connection, Forged, Server, Service, authenticate, read_banner
from ..._base.debug import note_swallowed
from ..._base.text import warn
from ..storage import disk
from ..storage.manifest import Damaged, FileEntry, Name
from ..storage.store import PIECE, pieces_of
from . import plan
from .storage_groups import StorageError, StorageGroups

_POLL = 0.5  # seconds between looks at whether a rank is lost

Held = list[dict[str, FileEntry]]  # for each rank, the files that it vouches for on its filesystem


def spread(
    storage: StorageGroups, checkpoint: Name, held: Held, needed: Sequence[Collection[str]], copies: int
) -> Held:
    """Collective: make the copies that `plan.transfers` asks for, and return who then holds what."""
    rounds = plan.transfers(storage.leaders, held, needed, copies)
    if not rounds:
        return held
    pulls = [pull for pulls in rounds for pull in pulls]
    entries = plan.originals(held)
    session = storage.session
    doing = f"copy {checkpoint} between nodes"
    home = storage.folder / str(checkpoint)
    with contextlib.ExitStack() as stack:

        def listen() -> tuple[str, int, str] | None:
            files = {pull.file for pull in pulls if pull.source == storage.rank}
            if not files:
                return None
            name = secrets.token_hex(16)
            local = sockets.is_loopback(session.address)
            port = stack.enter_context(serving(home, files, Service(name, session.key), local=local))
            return sockets.LOOPBACK if local else session.address, port, name

        def take(pulls: list[plan.Pull]) -> None:
            for pull in (pull for pull in pulls if pull.rank == storage.rank):
                address, port, name = places[pull.source]
                source = f"{pull.file} from rank {pull.source} on {session.hosts[pull.source]}"
                storage.disk.begin(checkpoint)
                data = fetch((address, port), Service(name, session.key), pull.file, source, session.check)
                with contextlib.closing(data):
                    disk.write(home / pull.file, data, entries[pull.file])

        places = storage.step(doing, listen)
        try:
            for each in rounds:
                storage.step(doing, partial(take, each))
        except StorageError:
            # If the stream broke because its sender died, this round raises that instead.
            storage.step(doing, lambda: None)
            raise
    held = [{file: entry for file, entry in files.items() if entry == entries[file]} for files in held]
    for pull in pulls:
        held[pull.rank][pull.file] = entries[pull.file]
    return held


def fetch(
    place: tuple[str, int], service: Service, file: str, source: str, check: Callable[[], None]
) -> Generator[memoryview, None, None]:
    """A file's bytes, each piece signed by the peer. `check` raises if a rank is lost."""
    try:
        with sockets.reach([place], check) as sock:
            sock.settimeout(_POLL)
            sockets.keep_alive(sock, idle_only=True)  # we send only a request
            challenge = read_banner(sock, service, check)
            if not challenge:
                raise Forged
            connection = authenticate(sock, service, challenge, check)
            connection.send(file.encode())
            while piece := connection.receive(PIECE, check):
                yield memoryview(piece)
    except Forged:
        raise Damaged(f"Refused {source}: it is not signed with this job's key.") from None
    except OSError as error:
        raise StorageError(
            error.errno or errno.ETIMEDOUT,
            f"Cannot fetch {source} ({place[0]}, port {place[1]}): {error.strerror or error}. Look in that "
            "rank's log. If the nodes may not connect to each other, keep checkpoints on shared storage.",
        ) from error


@contextlib.contextmanager
def serving(home: Path, files: Collection[str], service: Service, *, local: bool) -> Iterator[int]:
    """Give these files to whoever holds the job's key. Yields the port."""

    def send(connection: Connection) -> bool:
        file = connection.receive().decode(errors="replace")
        if file in files:
            try:
                with disk.open_listed(home / file) as opened:
                    for piece in pieces_of(opened):
                        connection.send(piece)
                connection.send(b"")
            except ConnectionError as error:
                note_swallowed(error)  # The rank that asked has failed, and says why.
            except OSError as error:
                warn(f"Cannot send {home / file} to another node: {error}")
        return False

    listener = sockets.listen(local=local)
    port = listener.getsockname()[1]
    server = Server(listener, service, send)
    try:
        yield port
    finally:
        server.close(hang_up=True)
