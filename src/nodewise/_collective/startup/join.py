"""Start-up: finds the root, enters the tree, and learns who else is in the job."""

import contextlib
import errno
import hmac
import json
import math
import os
import secrets
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import filterfalse
from typing import Any, NamedTuple

from ..._base import sockets
from ..._base.connection import Connection, Forged, Service, authenticate, read_banner
from ..._base.debug import swallow
from ..._base.errors import NodewiseError, RankLost, TimedOut, shortage
from ..._base.sockets import Endpoint
from ..._base.text import warn
from ..._base.waiting import Notices, polling
from ..._placement.cpus import affinity
from ..._placement.placement import Placement
from ..protocol.call import Call
from ..protocol.tree import Neighbour, Tree
from . import admission
from .rendezvous import Rendezvous
from .secret import REMEDY, job_secret


@dataclass(frozen=True)
class Roster:
    """The whole job, by rank."""

    hosts: list[str]
    nodes: list[int]
    address: str  # this rank's, as the others can reach it
    masks: list[frozenset[int]]  # the affinity masks of the ranks on this node
    key: bytes


class _Entry(NamedTuple):
    """What a rank learns as it enters the tree."""

    parent: Neighbour | None
    name: str  # that the job answers to
    root_address: str | None = None


def join(
    placement: Placement, size: int, rendezvous: Rendezvous, timeout: float | None
) -> tuple[Tree, Roster]:
    limit = min(sockets.connect_timeout(), math.inf if timeout is None else timeout)
    host, listener, secret = sockets.host_name(), None, job_secret()
    sockets.lost_after()  # refuse a bad value here, not in a thread
    with contextlib.ExitStack() as stack:
        if rendezvous.is_root:
            listener, name = _open(rendezvous, stack)
            entry = _Entry(None, name)
        else:
            if size > admission.FAN_OUT + 1:  # this rank may have to relay for others
                listener = stack.enter_context(sockets.listen(local=rendezvous.local))
            port = listener and listener.getsockname()[1]
            hello = {"rank": placement.rank, "host": host, "size": size, "port": port}
            root, name = _find_root(rendezvous, secret, placement.rank, limit)
            entry = _enter(root, Service(name, secret), hello)
        address = entry.parent.sock.getsockname()[0] if entry.parent else sockets.LOOPBACK
        tree = Tree(placement.rank, size, host, entry.parent)
        try:
            if listener:
                service = Service(entry.name, secret, rendezvous.job)
                door = admission.Admission(
                    listener, tree, service, size, has_unique_name=rendezvous.has_unique_name
                )
                stack.callback(door.close)
            facts = host, placement.node_rank, address, entry.root_address, affinity()
            call = Call(tree, [], "start-up", "start", 0, limit)
            call.advice = rendezvous.advice
            hosts, nodes, address, masks, nonce = call.round(facts, _introduce)
        except BaseException:
            tree.close()
            raise
    return tree, Roster(hosts, nodes, address, masks, hmac.digest(secret, nonce, "sha256"))


def _introduce(facts: list[Any]) -> list[Any]:
    hosts, nodes, addresses, root_addresses, masks = map(list, zip(*facts, strict=True))
    if None in nodes or set(nodes) != set(range(len(set(nodes)))):
        labels = hosts if None in nodes else nodes
        order = {label: index for index, label in enumerate(dict.fromkeys(labels))}
        nodes = [order[label] for label in labels]
    # On the root's own node its name may resolve to an address that no other node can reach. So its ranks are
    # where a rank from another node found the root.
    root_node = nodes[root_addresses.index(None)]
    found = sorted((node == root_node, rank) for rank, node in enumerate(nodes) if root_addresses[rank])
    outside = next(
        filterfalse(sockets.is_loopback, (root_addresses[rank] for _, rank in found)), sockets.LOOPBACK
    )
    by_node: dict[int, list[frozenset[int]]] = {}
    for node, mask in zip(nodes, masks, strict=True):
        by_node.setdefault(node, []).append(mask)
    nonce = secrets.token_bytes(32)
    return [
        (
            hosts,
            nodes,
            outside if node == root_node or sockets.is_loopback(address) else address,
            by_node[node],
            nonce,
        )
        for node, address in zip(nodes, addresses, strict=True)
    ]


def _open(rendezvous: Rendezvous, stack: contextlib.ExitStack) -> tuple[socket.socket, str]:
    """The root's listener, and the name that it answers to."""
    if rendezvous.registry:
        for host, port, name in _candidates(rendezvous):
            _refuse_twin(host, port, name, rendezvous)
        listener = stack.enter_context(sockets.listen(local=rendezvous.local))
        entry = Endpoint(sockets.whereabouts(), listener.getsockname()[1], secrets.token_hex(16))
        rendezvous.registry.post(entry)
        stack.callback(rendezvous.registry.withdraw, entry)
        return listener, entry.token
    for port in rendezvous.ports:
        try:
            return stack.enter_context(sockets.listen(port, local=rendezvous.local)), rendezvous.name
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise
            _refuse_twin(sockets.LOOPBACK, port, rendezvous.name, rendezvous)
    raise NodewiseError(
        f"The ports {rendezvous.ports} are all taken. Set NODEWISE_RENDEZVOUS=tcp://HOST:PORT."
    )


def _refuse_twin(host: str, port: int, name: str, rendezvous: Rendezvous) -> None:
    with swallow(OSError, UnicodeError), sockets.connect(host, port, 1) as sock:
        if read_banner(sock, Service(name, b"", rendezvous.job)):
            raise NodewiseError(
                f"Another rank 0 is waiting for its ranks at {host}:{port}, and nothing tells its job from this "
                "one. Give each job its own MASTER_PORT or NODEWISE_RENDEZVOUS, and each rank its own RANK."
            )


def _candidates(rendezvous: Rendezvous) -> Iterator[tuple[str, int, str]]:
    if rendezvous.registry:
        for entry in rendezvous.registry.entries():
            yield from ((host, entry.port, entry.token) for host in sockets.routes(entry.names))
    elif rendezvous.host:
        yield from ((rendezvous.host, port, rendezvous.name) for port in rendezvous.ports)


def _find_root(rendezvous: Rendezvous, secret: bytes, rank: int, limit: float) -> tuple[Connection, str]:
    """A connection to the root, and the name that the job answers to."""
    start, notices, problem = time.monotonic(), Notices(), "nothing is there"
    where = f"on {rendezvous.host}, port {rendezvous.ports[0]}"
    where = f"through {rendezvous.registry}" if rendezvous.registry else where

    def is_in_time() -> bool:
        if (waited := time.monotonic() - start) < limit and notices.is_due(waited):
            warn(f"rank {rank} has waited {waited:.0f} s for rank 0 {where} ({problem}).{rendezvous.advice}")
        return waited <= limit

    for waited in polling(limit, 0.01, 0.5):
        # Another user's job may have the first port, so a refusal counts only once all places are tried.
        was_refused = False
        for host, port, name in _candidates(rendezvous):
            try:
                # A stranger that stays silent costs this long; a root that is slow gets longer each time.
                root = _connect(host, port, Service(name, secret, rendezvous.job), min(1 + waited / 8, 10))
                if root:
                    return root, name
            except Forged:
                was_refused = True
            except (OSError, UnicodeError) as error:
                if shortage(error):
                    raise
                problem = str(error)
            if not is_in_time():
                break
        if was_refused:
            raise NodewiseError(f"This rank found a rank 0 {where}, but {_how_secrets_differ()}. {REMEDY}")
        is_in_time()
    raise TimedOut(
        f"Rank {rank} did not find rank 0 {where} within {limit:g} s ({problem}). Look in rank 0's "
        "log. If it runs, set NODEWISE_RENDEZVOUS on all ranks, to tcp://HOST:PORT with its host and an "
        f"open port, or to file://FOLDER. NODEWISE_CONNECT_TIMEOUT, or timeout=, sets the limit.{rendezvous.advice}"
    )


def _how_secrets_differ() -> str:
    if os.environ.get("NODEWISE_SECRET"):
        return "NODEWISE_SECRET differs between them"
    return "its secret is not the one in this rank's home"


def _connect(host: str, port: int, service: Service, patience: float) -> Connection | None:
    """None if something else listens there. Raises `Forged` if it has another secret."""
    while True:
        with contextlib.ExitStack() as stack:
            sock = stack.enter_context(sockets.connect(host, port, patience))
            if not (challenge := read_banner(sock, service)):
                return None
            sock.settimeout(sockets.connect_timeout())
            # A crowded listener drops those who are slow to answer.
            with swallow(ConnectionResetError, BrokenPipeError):
                connection = authenticate(sock, service, challenge)
                stack.pop_all()
                return connection


def _enter(root: Connection, service: Service, hello: dict[str, Any]) -> _Entry:
    def greet(connection: Connection | None, **more: bool) -> tuple[Connection, dict[str, Any]]:
        if not connection:
            raise ConnectionRefusedError
        connection.send(json.dumps(hello | more).encode())
        if "refused" in (answer := json.loads(connection.receive())):
            connection.sock.close()
            raise NodewiseError(answer["refused"])
        return connection, answer

    host, port, patience = "its address", 0, sockets.connect_timeout()
    try:
        host, port = root.sock.getpeername()[:2]
        root_address = host
        connection, answer = greet(root)
        if "go" in answer:
            root.sock.close()
            host, port = host if sockets.is_loopback(answer["go"][0]) else answer["go"][0], answer["go"][1]
            connection, answer = greet(_connect(host, port, service, patience))
        parent = Neighbour(connection, answer["rank"], answer["host"])
        parent.lifeline = greet(_connect(host, port, service, patience), lifeline=True)[0].sock
        sockets.keep_alive(parent.lifeline, idle_only=True)
    except OSError as error:
        if shortage(error):
            raise
        raise RankLost(
            f"The rank at {host} went away during start-up ({error!r}). Look in its log."
        ) from None
    return _Entry(parent, service.name, root_address)
