"""How nodes are divided, and how the fleet shares tasks among them."""

import os
import threading
import time
from collections import deque
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodewise._placement.cpus import node_cpus
from nodewise._tasks import policy
from nodewise._tasks.links.ranks import hosts_of_pools
from nodewise._tasks.messages import Needs, Offer
from nodewise._tasks.options import Options
from nodewise._tasks.scheduling import feeder
from nodewise._tasks.scheduling.fleet import Fleet
from nodewise._tasks.workers.remote_pool import RemotePool


@pytest.mark.parametrize(
    ("cpus", "gpus", "needs", "threads", "shares"),
    [
        (4, "01", Needs(), 1, [""] * 4),
        (8, "", Needs(cpus_per_task=3), 3, [""] * 2),
        (8, "", Needs(workers_per_node=2), 4, [""] * 2),
        (2, "", Needs(workers_per_node=5), 1, [""] * 5),
        (4, "", Needs(workers_per_node=5, cpus_per_task=2), 2, [""] * 2),
        (16, "01234", Needs(gpus_per_task=2), 8, ["0,1", "2,3"]),
        (1, "01", Needs(gpus_per_task=1), 1, ["0", "1"]),
        (2, "01", Needs(cpus_per_task=2, gpus_per_task=1), 2, ["0"]),
        (2, "", Needs(cpus_per_task=3), 3, []),
    ],
)
def test_dividing_a_node(cpus, gpus, needs, threads, shares):
    slots = policy.divide(Offer("a", cpus, list(gpus)), needs)
    assert (slots.threads, slots.gpus) == (threads, shares)


@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.integers(1, 8), st.integers(0, 4)), max_size=6),
    st.integers(1, 5),
)
def test_pools_on_one_host_share_its_limit_and_never_a_gpu(offers, limit):
    pools = []
    for host, cpus, gpus in offers:
        offer = Offer(host, cpus, list("0123"[:gpus]))
        pools.append((offer, policy.divide(offer, Needs(limit, None, 1), pools)))
    for host in "ab":
        used = [gpu for offer, slots in pools if offer.host == host for gpu in slots.gpus]
        assert len(used) == len(set(used)) <= limit


@pytest.mark.parametrize(
    ("masks", "quota", "granted", "cpus"),
    [
        ([range(64)], None, None, 64),
        ([range(64)] * 3, 8.0, None, 8),
        ([range(64)] * 2, None, 16, 16),
        ([range(64)] * 2, 8.0, 16, 8),
        ([[0, 1], [2, 3]], None, 64, 4),
        ([[0]] * 3, None, None, 3),
    ],
)
def test_the_cpus_of_a_nodes_ranks(masks, quota, granted, cpus):
    assert node_cpus(masks, 64, quota, {"SLURM_CPUS_ON_NODE": str(granted or "")}) == cpus


def test_ranks_with_gpus_of_their_own_each_keep_a_pool():
    def ranks(*gpus):
        return [[Offer("a", 1, list(own)), Offer("a", 2, list(own))] for own in gpus]

    assert {rank: offer.cpus for rank, offer in hosts_of_pools(ranks("01", "01"), [0, 0]).items()} == {0: 2}
    assert {rank: offer.cpus for rank, offer in hosts_of_pools(ranks("0", "1"), [0, 0]).items()} == {
        0: 1,
        1: 1,
    }


def test_quick_tasks_go_many_at_a_time_and_slow_and_last_ones_singly():
    assert [policy.next_pace(1000, 100, seconds) for seconds in (1e-4, 0.1, 100)] == [1000, 40, 1]
    assert policy.next_pace(1, 1, 1e-6) == 4
    assert policy.fair_share(3, 1, 2) == 0
    assert policy.reserve(100, 10, 10 * 600, 0.5, 100) == 0
    assert policy.reserve(4, 4, 4 * 0.2, 0.03, 3) == 5
    assert policy.reserve(100, 10_000, 0.01, 0.5, 100) == 1600


class Nearby:
    """A link to real nodes in this process."""

    complete = True

    def __init__(self, names, cpus=(1, 1, 1)):
        self._events = deque((name, Offer(name, count, [])) for name, count in zip(names, cpus, strict=True))
        self._nodes, self._asked = {}, []

    def send(self, name, order):
        if order.start:
            self._nodes[name] = RemotePool(*order.start)
            threading.Thread(target=self._nodes[name].serve).start()
        self._nodes[name].take(order)
        self._asked.append(name)

    def receive(self, timeout):
        time.sleep(0.002)
        events = [*self._events, *((name, self._nodes[name].report()) for name in self._asked)]
        self._events, self._asked = [], []
        return events

    def wake(self):
        pass

    def close(self):
        pass


def test_slow_items_in_one_nodes_reserve_move_to_idle_nodes(tmp_path):
    def task(x):
        if x < 0:  # each waits for the other two
            (tmp_path / str(x)).touch()
            while len(os.listdir(tmp_path)) < 3:
                time.sleep(0.01)
        return x

    items = [*range(10_000), -1, -2, -3, *range(3000)]
    options = Options(task, task_timeout=60, progress=False)
    assert feeder.collect(options, items, partial(Fleet, Nearby("abc"))) == items


@pytest.mark.slow
def test_a_task_that_waits_for_a_hung_setup_moves_and_a_node_that_is_too_small_is_named(tmp_path, caplog):
    def setup():
        if not os.listdir(tmp_path):
            (tmp_path / "first").touch()
            time.sleep(600)

    link = Nearby("abc", cpus=[4, 4, 1])
    options = Options(lambda _, x: x, setup=setup, cpus_per_task=2, progress=False)
    assert feeder.collect(options, [7], partial(Fleet, link)) == [7]
    assert caplog.text.count("no task fits on c") == 1
