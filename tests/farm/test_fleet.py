"""Nodes that break, leave and are lost: a real scheduler and fleet, over pretend nodes and on a real cluster."""

import pickle
import time
from collections import Counter, deque

import pytest

import nodewise as nw
from nodewise._tasks.messages import DONE, ID, INDEX, RAISED, STOPPED, UNPREPARED, Drain, Offer, Report
from nodewise._tasks.options import Options
from nodewise._tasks.payloads import dump_task_error
from nodewise._tasks.scheduling import feeder
from nodewise._tasks.scheduling.fleet import Fleet


class Pretend:
    """A link whose nodes answer each order at once. `run(node, item)` gives a status, or None to hold the task."""

    complete = True

    def __init__(self, names, run, cpus=4):
        self.events = deque((name, Offer(name, cpus, [])) for name in names)
        self.tries, self.held, self.aside = [], {}, []
        self._run, self._slots = run, {}

    def send(self, name, order):
        slots = self._slots.setdefault(name, order.start and order.start[1])
        held, now, outcomes = self.held.setdefault(name, {}), time.monotonic(), []
        held |= {id: (pickle.loads(payload), now) for id, payload in order.tasks}
        self.tries += [(name, pickle.loads(payload)) for _, payload in order.tasks]
        for id, (item, start) in list(held.items()):
            if (status := STOPPED if order.grace is not None else self._run(name, item)) is not None:
                payload = (
                    pickle.dumps(item) if status == DONE else dump_task_error(OSError(f"no mount on {name}"))
                )
                outcomes.append((id, status, 0, start, now - start + 1e-4, payload, 0))
                del held[id]
        self.events.append((name, Report(slots, now, outcomes, len(held), ended=order.grace is not None)))

    def receive(self, timeout):
        time.sleep(0.002)
        return [self.events.popleft() for _ in range(len(self.events))]

    def set_aside(self, name):
        self.aside.append(name)

    def wake(self):
        pass

    def close(self):
        pass

    def map(self, count):
        return feeder.collect(Options(abs, progress=False), range(count), lambda work: Fleet(self, work))


@pytest.mark.parametrize("status", [RAISED, UNPREPARED])
@pytest.mark.parametrize("count", [4, 300])
def test_broken_nodes_are_set_aside_though_the_others_take_long_to_finish_anything(status, count, caplog):
    def run(node, item):
        return status if node != "good" else DONE if time.monotonic() > began + 0.7 else None

    link, began = Pretend(["bad1", "bad2", "good"], run), time.monotonic()
    assert link.map(count) == list(range(count))
    assert "bad1" in link.aside and "good" not in link.aside
    assert caplog.text.count("bad1 is set aside") == 1 and "no mount on bad1" in caplog.text


def test_a_broken_node_that_joins_first_waits_for_the_others():
    def run(node, item):
        if len(link.tries) > 4 and not link.complete:
            link.complete = True
            link.events.append(("good", Offer("good", 4, [])))
        return DONE if node == "good" else RAISED

    link = Pretend(["bad"], run)
    link.complete = False
    assert link.map(200) == list(range(200))


def test_a_node_whose_first_items_are_bad_is_kept(caplog):
    link = Pretend("ab", lambda node, item: RAISED if item < 4 else DONE)
    with pytest.raises(nw.TasksFailed) as caught:
        link.map(2000)
    assert [failure.item for failure in caught.value.failures] == [0, 1, 2, 3]
    assert not caplog.text and any(node == "a" and item >= 4 for node, item in link.tries)


def test_what_fails_everywhere_runs_once_and_a_setup_that_fails_everywhere_ends_the_run():
    link = Pretend("abc", lambda node, item: RAISED)
    with pytest.raises(nw.TasksFailed, match="12 of 12"):
        link.map(12)
    assert len(link.tries) == 12
    for count in 1, 500:
        with pytest.raises(nw.NodewiseError, match="The run cannot go on"):
            Pretend("abcdefgh", lambda node, item: UNPREPARED).map(count)


def relay(leave, jobs, count=1):
    """One node at a time, each of which leaves with tasks running. The one after `jobs` of them finishes."""
    since = {}

    def run(node, item):
        if int(node) == jobs:
            return DONE
        if time.monotonic() > since.setdefault(node, time.monotonic()) + 0.1:
            since[node] = float("inf")
            link.events += [
                *((node, event) for event in leave(link, node)),
                (str(int(node) + 1), Offer("a", 1, [])),
            ]
        return None

    link = Pretend(["0"], run, cpus=1)
    return link.map(count)


def test_preemption_costs_no_retry_even_if_the_node_then_vanishes(caplog):
    assert relay(lambda *_: [Drain("preempted", 0, warn=True)], jobs=7) == [0]
    assert relay(lambda *_: [Drain("preempted", 5), "its connection broke"], jobs=7) == [0]
    assert not caplog.text


def test_a_task_that_outlasts_two_whole_jobs_fails_unless_it_saves():
    expiry = Drain("its time is up", 0, warn=True, expires=True)
    assert relay(lambda *_: [expiry], jobs=1) == [0]
    with pytest.raises(nw.TasksFailed, match="outlasted two whole jobs without saving"):
        relay(lambda *_: [expiry], jobs=2)

    def save_and_expire(link, node):
        send = link.send

        def saving(name, order):
            send(name, order)
            link.events[-1] = name, link.events[-1][1]._replace(saved=((0, 0),))

        link.send = saving
        return [expiry]

    assert relay(save_and_expire, jobs=4) == [0]


def test_a_lost_node_charges_only_the_tasks_that_it_had_started():
    link, queue = Pretend("a", lambda node, item: DONE if item < 100 else None, cpus=2), deque()
    fleet = Fleet(link, Options(abs).work())
    queue += [((0, item), pickle.dumps(item)) for item in range(1000)]
    while sum(item >= 100 for _, item in link.tries) < 5:
        fleet.step(queue)
    fleet.step(deque())
    link.events.append(("a", "it is off"))
    *_, report = fleet.step(queue)
    assert sorted(outcome[ID][INDEX] for outcome in report.outcomes) == [100, 101]
    assert sorted(id[INDEX] for id, _ in queue) == list(range(102, 1000))


def test_a_missing_mount_and_a_failed_setup_cost_only_their_nodes(cluster):
    cluster.write(
        "job.py",
        """
        import os, socket, time, nodewise as nw
        from probe import report, wait_for

        def setup():
            if socket.gethostname() == "node3":
                open("failed-setup", "w").close()
                raise RuntimeError("no driver")

        def task(_, x):
            if socket.gethostname() == "node2":
                open("failed-task", "w").close()
                open("/mnt/data/shard")
            wait_for(lambda: os.path.exists("failed-setup") and os.path.exists("failed-task"))
            return time.sleep(0.05) or x

        report(right=nw.map(task, range(80), setup=setup) == list(range(80)))
        """,
    )
    err = cluster.run("srun -N3 python job.py", cpus=1).err
    assert cluster.reports() == [{"right": True}] * 3
    assert Counter(line.split()[1] for line in err.splitlines() if "is set aside" in line) == {
        "node2": 1,
        "node3": 1,
    }
    assert "/mnt/data/shard" in err and "no driver" in err
