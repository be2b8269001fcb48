"""Start-up: finds the root, enters the tree, and learns who else is in the job."""

import contextlib
import errno
import hmac
import json
import os
import secrets
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..._base import sockets
from ..._base.connection import Connection, Forged, Service, authenticate, read_banner
from ..._base.debug import note_swallowed, swallow
from ..._base.errors import NodewiseError, RankLost, TimedOut, shortage
from ..._base.sockets import Endpoint
from ..._base.text import warn
from ..._base.waiting import Notices, polling
from ..._placement.cpus import affinity
from ..._placement.placement import Placement
from ..protocol.call import Call
from ..protocol.messages import START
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


class _Whereabouts(NamedTuple):
    """What each rank says of itself in the first round."""

    host: str
    node: int | None  # if its launcher says
    address: str  # from which it reached its parent
    root_address: str | None  # at which it found the root; None for the root itself
    mask: frozenset[int]


def join(
    placement: Placement, size: int, rendezvous: Rendezvous, timeout: float | None
) -> tuple[Tree, Roster]:
    limit = sockets.connect_timeout()
    if timeout is not None:
        limit = min(limit, timeout)
    host = sockets.host_name()
    secret = job_secret()
    listener = None
    sockets.lost_after()  # refuse a bad value here, not in a thread
    with contextlib.ExitStack() as stack:
        if rendezvous.is_root:
            listener, name = _open(rendezvous, stack)
            entry = _Entry(None, name)
        else:
            if size > admission.FAN_OUT + 1:  # this rank may have to relay for others
                listener = stack.enter_context(sockets.listen(local=rendezvous.local))
            port = listener and listener.getsockname()[1]
            hello = {
                "rank": placement.rank,
                "host": host,
                "size": size,
                "port": port,
                "protocol": admission.PROTOCOL,
            }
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
            facts = _Whereabouts(host, placement.node_rank, address, entry.root_address, affinity())
            call = Call(tree, [], "start-up", START, 0, limit)
            call.advice = rendezvous.advice
            hosts, nodes, address, masks, nonce = call.round(facts, _introduce)
        except BaseException:
            tree.close()
            raise
    return tree, Roster(hosts, nodes, address, masks, hmac.digest(secret, nonce, "sha256"))


def _introduce(ranks: list[_Whereabouts]) -> list[Any]:
    """For each rank: all hosts, all nodes, its own address, its node's masks, and the job's nonce."""
    hosts = [one.host for one in ranks]
    nodes = _number_nodes(ranks)
    root_node = next(node for one, node in zip(ranks, nodes, strict=True) if one.root_address is None)
    root_address = _root_address(ranks, nodes, root_node)
    masks: dict[int, list[frozenset[int]]] = {}
    for one, node in zip(ranks, nodes, strict=True):
        masks.setdefault(node, []).append(one.mask)
    nonce = secrets.token_bytes(32)
    answers = []
    for one, node in zip(ranks, nodes, strict=True):
        is_beside_root = node == root_node or sockets.is_loopback(one.address)
        address = root_address if is_beside_root else one.address
        answers.append((hosts, nodes, address, masks[node], nonce))
    return answers


def _number_nodes(ranks: list[_Whereabouts]) -> list[int]:
    """The launcher's numbers if they run from 0 without a gap. Otherwise nodes are numbered as they first appear."""
    given = [one.node for one in ranks if one.node is not None]
    labels: list[Any] = given
    if len(given) < len(ranks):
        labels = [one.host for one in ranks]
    elif set(given) == set(range(len(set(given)))):
        return given
    order = {label: index for index, label in enumerate(dict.fromkeys(labels))}
    return [order[label] for label in labels]


def _root_address(ranks: list[_Whereabouts], nodes: list[int], root_node: int) -> str:
    """On the root's own node, its name may resolve to an address that no other node can reach.

    So the address at which a rank from another node found the root is preferred.
    """
    elsewhere = [one for one, node in zip(ranks, nodes, strict=True) if node != root_node]
    for one in [*elsewhere, *ranks]:
        if one.root_address and not sockets.is_loopback(one.root_address):
            return one.root_address
    return sockets.LOOPBACK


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
    """Each host and port at which the root may be, with the name that it would answer to."""
    if rendezvous.registry:
        for entry in rendezvous.registry.entries():
            for host, port in entry.places():
                yield host, port, entry.token
    elif rendezvous.host:
        for port in rendezvous.ports:
            yield rendezvous.host, port, rendezvous.name


def _find_root(rendezvous: Rendezvous, secret: bytes, rank: int, limit: float) -> tuple[Connection, str]:
    """A connection to the root, and the name that the job answers to."""
    start = time.monotonic()
    notices = Notices()
    problem = "nothing is there"
    if rendezvous.registry:
        where = f"through {rendezvous.registry}"
    else:
        where = f"on {rendezvous.host}, port {rendezvous.ports[0]}"

    def is_in_time() -> bool:
        """It also says, now and then, what this rank is waiting for."""
        waited = time.monotonic() - start
        if waited < limit and notices.is_due(waited):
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
                note_swallowed(error)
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
            challenge = read_banner(sock, service)
            if not challenge:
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
        answer = json.loads(connection.receive())
        if "refused" in answer:
            connection.sock.close()
            raise NodewiseError(answer["refused"])
        return connection, answer

    host = "its address"
    patience = sockets.connect_timeout()
    try:
        host, port = root.sock.getpeername()[:2]
        root_address = host
        connection, answer = greet(root)
        if answer.get("protocol") != admission.PROTOCOL:
            root.sock.close()
            raise NodewiseError(admission.other_version(answer["rank"], answer["host"]))
        if "go" in answer:
            root.sock.close()
            relay_host, port = answer["go"]
            if not sockets.is_loopback(relay_host):  # Otherwise it is on the root's node.
                host = relay_host
            connection, answer = greet(_connect(host, port, service, patience))
        parent = Neighbour(connection, answer["rank"], answer["host"])
        lifeline, _ = greet(_connect(host, port, service, patience), lifeline=True)
        parent.lifeline = lifeline.sock
        sockets.keep_alive(parent.lifeline, idle_only=True)
    except OSError as error:
        if shortage(error):
            raise
        raise RankLost(
            f"The rank at {host} went away during start-up ({error!r}). Look in its log."
        ) from None
    return _Entry(parent, service.name, root_address)
