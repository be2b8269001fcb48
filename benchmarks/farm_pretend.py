"""The real caller, journal and scheduler, with 100 pretend nodes of 100 slots each. Needs root.

Each node is a real Dask worker under TLS. Only its pool is pretend: it works out when sleeping tasks would have ended.
All of it shares this machine's cores.
"""

import asyncio
import contextlib
import heapq
import json
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

import nodewise as nw
from nodewise._tasks.links import daemons, dask_private, own_cluster, tls
from nodewise._tasks.messages import DONE, INDEX, Offer, Report
from nodewise._tasks.workers import remote_pool

HERE = Path(__file__).resolve()
NODES, SLOTS = 100, 100
# The seconds of a task, and how many there are. The last run is too quick for the caller, and shows its limit.
RUNS = [(1.0, 30 * NODES * SLOTS), (0.05, 60 * NODES * SLOTS)]


class PretendPool:
    def __init__(self, work, slots):
        self.news, self._slots, self._ended = threading.Event(), slots, threading.Event()
        self._waiting, self._running = deque(), []
        self._free = deque([0.0] * slots.size)  # since when each idle slot has been so
        self._outcomes, self._returned = [], []

    def serve(self, is_abandoned):
        self._ended.wait()

    def take(self, order):
        self._advance(now := time.monotonic())
        self._waiting.extend((id, pickle.loads(payload), now) for id, payload in order.tasks)
        self._advance(now)
        if order.give_back and not order.tasks:
            self._returned += [self._waiting.pop()[0] for _ in range(len(self._waiting))]
        if order.grace is not None:
            self._ended.set()
        self.news.set() if self._outcomes or self._returned or self._ended.is_set() else self.news.clear()

    def report(self):
        self._advance(now := time.monotonic())
        outcomes, returned, self._outcomes, self._returned = self._outcomes, self._returned, [], []
        running, ended = len(self._running), self._ended.is_set()
        return Report(self._slots, now, outcomes, running, returned=tuple(returned), ended=ended)

    def _advance(self, now):
        while True:
            while self._waiting and self._free:
                id, seconds, arrived = self._waiting.popleft()
                heapq.heappush(self._running, (max(arrived, self._free.popleft()) + seconds, id, seconds))
            if not self._running or self._running[0][0] > now:
                return
            end, id, seconds = heapq.heappop(self._running)
            self._outcomes.append((id, DONE, id[INDEX] % SLOTS, end - seconds, seconds, pickle.dumps(end), 0))
            self._free.append(end)


async def nodes(credentials):
    names = iter(range(10**6))
    remote_pool.RemotePool = PretendPool
    remote_pool.offer = lambda *_: Offer(f"node{next(names)}", SLOTS, [])
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(NODES))
    worker = dask_private.without_http(daemons._load_dask().Worker)
    options = {
        "host": "127.0.0.1",
        "protocol": "tls",
        "security": tls.security(credentials),
        "dashboard": False,
    }
    address = "tls://{}:{}".format(*credentials["places"][0])
    workers = [await worker(address, nthreads=1, memory_limit=0, data={}, **options) for _ in range(NODES)]
    await workers[0].finished()


def measure():
    with contextlib.ExitStack() as stack:
        pretend = subprocess.Popen([sys.executable, HERE, "nodes"], stdin=subprocess.PIPE, text=True)
        client = own_cluster.start_scheduler(
            stack, lambda keys: print(json.dumps(keys), file=pretend.stdin, flush=True)
        )
        stack.callback(pretend.kill)
        client.wait_for_workers(NODES)
        me = psutil.Process()
        (scheduler,) = [child for child in me.children() if "scheduler()" in " ".join(child.cmdline())]
        processes = {"caller": me, "scheduler": scheduler, "nodes": psutil.Process(pretend.pid)}
        for seconds, count in RUNS:
            before = {name: sum(each.cpu_times()[:2]) for name, each in processes.items()}
            began, first, last, sizes = time.monotonic(), float("inf"), 0.0, []
            items = (seconds for _ in range(count))
            for done, end in enumerate(
                nw.imap(float, items, engine=client, resume=f"run{seconds}", progress=False), 1
            ):
                first, last = min(first, end - seconds), max(last, end)
                if done % (count // 3) == 0:
                    sizes.append(
                        "{:.0f}+{:.0f}".format(*(each.memory_info().rss / 2**20 for each in (me, scheduler)))
                    )
            wall, busy = time.monotonic() - began, seconds * count / (NODES * SLOTS * (last - first))
            loads = [
                f"{name} {(sum(each.cpu_times()[:2]) - before[name]) / wall:.0%}"
                for name, each in processes.items()
            ]
            print(
                f"{count:,} tasks of {seconds:g} s: {busy:.1%} busy from the first start to the last end, ",
                end="",
            )
            print(f"{count / (last - first):,.0f} a second")
            print(
                f"  share of a core: {', '.join(loads)}; MiB of caller+scheduler at each third: {', '.join(sizes)}"
            )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["nodes"]:
            asyncio.run(nodes(json.loads(sys.stdin.readline())))
        case ["measure"]:
            measure()
        case _:
            with (
                tempfile.TemporaryDirectory() as folder
            ):  # the test cluster keeps the scheduler's ports private
                cluster = [HERE.parent.parent / "tools/minicluster", "-n1"]
                subprocess.run([*cluster, sys.executable, HERE, "measure"], cwd=folder, check=True)
