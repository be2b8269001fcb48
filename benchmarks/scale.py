"""The real control code with 64, 256 and 1,024 forked ranks, eight to a node, each limited to 1,024 open files."""

import json
import os
import resource
import socket
import struct
import sys
import tempfile
import time
from pathlib import Path

import psutil

import nodewise as nw
from nodewise._control import session
from nodewise._once import filesystem

CALLS = 20


def root_bytes():
    """Sent and received on the connections of the rank that coordinates, as the kernel counts them."""
    links = set(session.current().tree._links.values())
    infos = [link.sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136) for link in links]
    return sum(sum(struct.unpack_from("QQ", info, 120)) for info in infos)


def timed(call, count=1):
    start = time.perf_counter()
    for _ in range(count):
        call()
    return 1000 * (time.perf_counter() - start) / count


def rank_main(rank, size, folder, gate):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), NODEWISE_HOST=f"node{rank // 8}")
    os.environ["NODEWISE_RENDEZVOUS"] = f"file://{folder}"
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    os.read(gate, 1)
    figures = {"start-up, ms": timed(nw.barrier)}
    before = root_bytes()
    figures["once, ms"] = timed(nw.once(lambda: None), CALLS)
    figures["once, bytes at rank 0"] = (root_bytes() - before) / CALLS
    for kind, path in ("shared", folder / "shared"), ("a disk per node", folder / f"disk{rank // 8}"):
        path.mkdir(exist_ok=True)
        nw.barrier()
        figures[f"filesystem ({kind}), ms"] = timed(lambda path=path: filesystem.leaders(path), 3)
    figures["open files at rank 0"] = psutil.Process().num_fds()
    nw.barrier()
    if rank == 0:
        (folder / "figures").write_text(json.dumps(figures))
    nw.shutdown()


def measure(size):
    with tempfile.TemporaryDirectory() as name:
        gate, opener = os.pipe()
        pids = []
        for rank in range(size):
            if not (pid := os.fork()):
                os.close(opener)
                rank_main(rank, size, Path(name), gate)
                session._linger(session._session.tree)
                os._exit(0)
            pids.append(pid)
        os.close(opener)
        if sum(os.waitpid(pid, 0)[1] for pid in pids):
            sys.exit("a rank failed")
        return json.loads(Path(name, "figures").read_text())


nw.once, nw.barrier  # noqa: B018 (import them before the forks)
small, medium, large = map(measure, (64, 256, 1024))
print(f"{'ranks':36}{64:>9}{256:>9}{1024:>9}   per rank, 1,024 against 64")
for name in small:
    print(
        f"{name:36}{small[name]:9.0f}{medium[name]:9.0f}{large[name]:9.0f}   {large[name] / small[name] / 16:.2f}x"
    )
