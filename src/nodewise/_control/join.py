"""Start-up: finds the root, enters the tree, and learns who else is in the job."""

import contextlib
import errno
import hmac
import math
import os
import secrets
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .._errors import NodewiseError, RankLost, TimedOut, warn
from .._placement.cpus import affinity
from .._placement.placement import Placement
from .._placement.variables import text
from . import door, judge, net
from .boards import Entry
from .call import Call
from .link import Link
from .meeting import Meeting
from .tree import Tree


@dataclass(frozen=True)
class Roster:
    """The whole job, by rank."""

    hosts: list[str]
    nodes: list[int]
    address: str  # this rank's, as the others can reach it
    masks: list[frozenset[int]]  # the affinity masks of the ranks on this node
    key: bytes


def host_name() -> str:
    return text(os.environ, "NODEWISE_HOST") or socket.gethostname()


def join(placement: Placement, size: int, meeting: Meeting, timeout: float | None) -> tuple[Tree, Roster]:
    limit, host = min(door.connect_timeout(), math.inf if timeout is None else timeout), host_name()
    net.lost_after()  # refuse a bad value here, not in a thread
    with contextlib.ExitStack() as stack:
        if meeting.is_root:
            listener, name = _open(meeting, stack)
            parent, root_address, address = None, net.LOOPBACK, net.LOOPBACK
        else:
            relay = stack.enter_context(net.listen(local=meeting.local)) if size > door.FAN_OUT + 1 else None
            hello = {
                "rank": placement.rank,
                "host": host,
                "size": size,
                "port": relay and relay.getsockname()[1],
            }
            parent, name, root_address = _find_parent(meeting, hello, limit)
            listener, address = relay, parent.sock.getsockname()[0]
        tree = Tree(placement.rank, size, host, parent)
        if listener:
            stack.callback(door.Door(listener, tree, meeting, name, size).close)
        try:
            facts = host, placement.node_rank, address, root_address, affinity()
            hosts, nodes, address, masks, nonce = Call(tree, [], "start-up", "start", 0, limit).round(
                facts, _introduce
            )
        except BaseException:
            tree.close()
            raise
    key = hmac.digest(os.fsencode(os.environ.get("NODEWISE_SECRET", "")), nonce, "sha256")
    return tree, Roster(hosts, nodes, address, masks, key)


def _introduce(facts: list[Any]) -> list[Any]:
    hosts, nodes, addresses, root_addresses, masks = map(list, zip(*facts, strict=True))
    if None in nodes or set(nodes) != set(range(len(set(nodes)))):
        labels = hosts if None in nodes else nodes
        order = {label: index for index, label in enumerate(dict.fromkeys(labels))}
        nodes = [order[label] for label in labels]
    # Ranks on the root's node may have come over loopback. They are where the others found the root.
    outside = next((address for address in root_addresses if not net.is_loopback(address)), net.LOOPBACK)
    by_node: dict[int, list[frozenset[int]]] = {}
    for node, mask in zip(nodes, masks, strict=True):
        by_node.setdefault(node, []).append(mask)
    nonce = secrets.token_bytes(32)
    return [
        (hosts, nodes, outside if net.is_loopback(address) else address, by_node[node], nonce)
        for node, address in zip(nodes, addresses, strict=True)
    ]


def _open(meeting: Meeting, stack: contextlib.ExitStack) -> tuple[socket.socket | None, str]:
    """The root's listener, and the name that it answers to."""
    if meeting.board:
        for host, port, name in _candidates(meeting):
            _refuse_twin(host, port, name, meeting)
        listener = stack.enter_context(net.listen(local=meeting.local))
        entry = Entry(net.whereabouts(), listener.getsockname()[1], secrets.token_hex(16))
        meeting.board.post(entry)
        stack.callback(meeting.board.withdraw, entry)
        return listener, entry.token
    for port in meeting.ports:
        try:
            return stack.enter_context(net.listen(port, local=meeting.local)), meeting.name
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise
            _refuse_twin(net.LOOPBACK, port, meeting.name, meeting)
    raise NodewiseError(f"The ports {meeting.ports} are all taken. Set NODEWISE_RENDEZVOUS=tcp://HOST:PORT.")


def _refuse_twin(host: str, port: int, name: str, meeting: Meeting) -> None:
    with contextlib.suppress(OSError, UnicodeError):
        if found := door.knock(host, port, name, meeting.job, 1):
            found[0].close()
            raise NodewiseError(
                f"Another rank 0 is waiting for its ranks at {host}:{port}, and nothing tells its job from this "
                "one. Give each job its own MASTER_PORT or NODEWISE_RENDEZVOUS, and each rank its own RANK."
            )


def _candidates(meeting: Meeting) -> Iterator[tuple[str, int, str]]:
    if meeting.board:
        for entry in meeting.board.entries():
            yield from ((host, entry.port, entry.token) for host in net.routes(entry.names))
    elif meeting.host:
        yield from ((meeting.host, port, meeting.name) for port in meeting.ports)


def _find_parent(meeting: Meeting, hello: dict[str, Any], limit: float) -> tuple[Link, str, str]:
    """The link to this rank's parent, the name that the job answers to, and the root's address."""
    start, warned, problem = time.monotonic(), False, "nothing is there"
    where = f"through {meeting.board}" if meeting.board else f"on {meeting.host}, port {meeting.ports[0]}"
    while True:
        for host, port, name in _candidates(meeting):
            try:
                # A stranger that stays silent costs this long; a root that is slow gets longer each time.
                found = door.knock(host, port, name, meeting.job, min(1 + (time.monotonic() - start) / 8, 10))
            except (OSError, UnicodeError) as error:
                found, problem = None, str(error)
            if found:
                return _enter(*found, name, hello)
            waited = time.monotonic() - start
            if waited > limit or (waited > judge.FIRST_NOTICE and not warned):
                break
        waited = time.monotonic() - start
        if waited > limit:
            raise TimedOut(
                f"Rank {hello['rank']} did not find rank 0 {where} within {limit:g} s ({problem}). Look in rank 0's "
                "log. If it runs, set NODEWISE_RENDEZVOUS on all ranks, to tcp://HOST:PORT with its host and an "
                "open port, or to file://FOLDER. NODEWISE_CONNECT_TIMEOUT, or timeout=, sets the limit."
            )
        if waited > judge.FIRST_NOTICE and not warned:
            warned = True
            warn(f"rank {hello['rank']} has waited {waited:.0f} s for rank 0 {where} ({problem}).")
        time.sleep(min(0.01 + waited / 20, 0.5))


def _enter(sock: socket.socket, challenge: bytes, name: str, hello: dict[str, Any]) -> tuple[Link, str, str]:
    def enter_at(hello: dict[str, Any]) -> tuple[Link, dict[str, Any]]:
        if not (found := door.knock(host, port, name, "", door.connect_timeout())):
            raise ConnectionRefusedError
        return door.enter(*found, name, hello)

    root, (host, port) = "", ("its address", 0)
    try:
        host, port = sock.getpeername()[:2]
        root = host
        link, answer = door.enter(sock, challenge, name, hello)
        if "go" in answer:
            link.close()
            host, port = root if net.is_loopback(answer["go"][0]) else answer["go"][0], answer["go"][1]
            link, answer = enter_at(hello)
        link.rank, link.host = answer["rank"], answer["host"]
        link.lifeline = enter_at({**hello, "lifeline": True})[0].sock
        net.keep_alive(link.lifeline, idle_only=True)
    except OSError as error:
        raise RankLost(
            f"The rank at {host} went away during start-up ({error!r}). Look in its log."
        ) from None
    return link, name, root
