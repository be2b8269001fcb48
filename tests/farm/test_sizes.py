"""Tasks of different sizes: the pure decisions, a real pool, pretend nodes, and the size of a job."""

import heapq
import itertools
import math
import os
import pickle
import random
import time
from collections import deque

import pytest

import nodewise as nw
from nodewise._schedulers.slurm import job_size, sbatch_options
from nodewise._tasks import policy, sizes
from nodewise._tasks.links.worker_jobs.job_policy import larger_places
from nodewise._tasks.links.worker_jobs.sizing import Sizing
from nodewise._tasks.messages import DONE, OUT_OF_MEMORY, OUTLASTED, JobSize, Needs, Offer, Report, Size
from nodewise._tasks.options import Options
from nodewise._tasks.reporting.cost import Peaks, advice, cost_of
from nodewise._tasks.scheduling import feeder
from nodewise._tasks.scheduling.fleet import Fleet
from nodewise._tasks.statistics import PoolStatistics, Statistics
from nodewise._tasks.workers.memory import MemoryKills
from nodewise._tasks.workers.packing_pool import pool_for

GIB = 1 << 30


def simulate(asked, cpus, seed=0):
    """The order in which one node starts tasks of these CPUs, and the share of its cores that they keep busy."""
    draw, backlog, unread = random.Random(seed), sizes.Backlog(), deque(enumerate(asked))
    now, used, free, running, order = 0.0, 0.0, cpus, [], []
    while unread or backlog or running:
        while unread and len(backlog) < max(128, sizes.PATIENCE * cpus):
            index, count = unread.popleft()
            backlog.add(((0, index), b""), Size(cpus=count))
        while task := backlog.take(Size(cpus=free), cpus):
            (_, index), _ = task
            seconds = draw.uniform(0.5, 1.5)
            free, used = free - asked[index], used + seconds * asked[index]
            assert free >= 0
            heapq.heappush(running, (now + seconds, asked[index]))
            order.append(index)
        now, count = heapq.heappop(running)
        free += count
    return order, used / (now * cpus)


@pytest.mark.parametrize(
    ("cpus", "choices"),
    [(4, [1, 1, 2, 4]), (16, [1, 2, 4, 8, 16]), (64, [1, 1, 1, 3, 7, 20]), (16, [1] * 50 + [16])],
)
def test_mixed_sizes_keep_nine_cores_in_ten_busy(cpus, choices):
    asked = random.Random(1).choices(choices, k=3000)
    order, busy = simulate(asked, cpus)
    assert sorted(order) == list(range(3000)) and busy > 0.9


@pytest.mark.parametrize(("many", "one"), [(1, 8), (8, 1), (3, 7)])
def test_no_size_starves(many, one):
    order, _ = simulate([many] * 500 + [one] + [many] * 2000, 8)
    assert order.index(500) <= 500 + (sizes.PATIENCE + 1) * 8


def on_a_node(fn, items, **options):
    """A real pool that is told of four CPUs, three GPUs and 8 GiB."""
    offer = Offer("here", 4, list("567"), memory=8 * GIB)
    options = Options(fn, progress=False, **options)
    return feeder.collect(options, items, lambda work: pool_for(work, policy.divide(offer, work.needs)))


def overlapping(spans):
    return [[other for other in spans if other[0] <= span[0] < other[1]] for span in spans]


@pytest.mark.slow
def test_a_pool_gives_each_task_what_it_asks_for_and_never_more_than_it_has():
    def task(item):
        start = time.monotonic()
        time.sleep(0.05)
        gpus = set(os.environ["CUDA_VISIBLE_DEVICES"].split(",")) - {""}
        return start, time.monotonic(), int(os.environ["OMP_NUM_THREADS"]), gpus, item[2]

    items = [(1, 0, 1), (4, 0, 1), (2, 2, 1), (1, 1, 7), (1, 0, 4), (1, 1, 1)] * 2
    spans = on_a_node(
        task,
        items,
        cpus_per_task=lambda item: item[0],
        gpus_per_task=lambda item: item[1],
        mem_per_task=lambda item: f"{item[2]}G",
    )
    assert [(cpus, len(gpus), memory) for _, _, cpus, gpus, memory in spans] == items
    for together in overlapping(spans):
        gpus = [gpu for span in together for gpu in span[3]]
        assert len(gpus) == len(set(gpus)) and set(gpus) <= set("567")
        assert sum(span[2] for span in together) <= 4 and sum(span[4] for span in together) <= 8


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_task_that_fits_nowhere_or_times_out_costs_only_itself(batch_size):
    def task(item):
        time.sleep(3600 if "slow" in item else 0)
        return item

    with pytest.raises(nw.TasksFailed) as failed:
        on_a_node(
            task,
            ["huge", "a", "b", "c", "slow"],
            batch_size=batch_size,
            mem_per_task=lambda item: "9G" if item == "huge" else None,
            task_timeout=lambda item: 0.2 if item == "slow" else 3600,
        )
    huge, slow = map(str, failed.value.failures)
    assert "it asks for 9 GiB of memory, and the most that here offers is 8 GiB" in huge
    assert "task_timeout=0.2 s" in slow and failed.value.results[1:4] == ["a", "b", "c"]


@pytest.mark.parametrize("call", [nw.map, lambda *args, **options: next(nw.imap(*args, **options))])
@pytest.mark.parametrize(
    ("option", "bad"),
    [
        *[("cpus_per_task", bad) for bad in (0, 1.5, "two", True)],
        *[("mem_per_task", bad) for bad in (500, "8", math.nan)],
        ("gpus_per_task", -1),
        ("task_timeout", 0),
    ],
)
def test_a_bad_size_is_refused_with_its_item_before_anything_runs(tmp_path, call, option, bad):
    items = [str(tmp_path / name) for name in map(str, range(200))]
    with pytest.raises(nw.NodewiseError, match=rf"For item 199 .*199.*{option}=.* cannot be used"):
        call(os.mkdir, items, **{option: lambda item: bad if item == items[-1] else None})
    assert not any(map(os.path.exists, items))


def test_a_size_function_that_raises_names_its_item_and_an_executor_takes_none():
    with pytest.raises(nw.NodewiseError, match=r"cpus_per_task failed on item 1 \(0\): ZeroDivisionError"):
        nw.map(abs, [1, 0], cpus_per_task=lambda item: 2 / item)
    with pytest.raises(nw.NodewiseError, match="cannot be a function"):
        nw.Executor(mem_per_task=len)


class Nodes:
    """A link whose nodes end one task at each order."""

    complete = True

    def __init__(self, **cpus):
        self.events = [(name, Offer(name, count, [])) for name, count in cpus.items()]
        self.held = {name: deque() for name in cpus}
        self.slots = {}

    def send(self, name, order):
        slots = self.slots.setdefault(name, order.start and order.start[1])
        held = self.held[name]
        held += order.tasks
        ended = [held.popleft()] if held else []
        outcomes = [(id, DONE, 0, 0.0, 100.0, pickle.dumps(name), 0) for id, _ in ended]
        self.events.append((name, Report(slots, 0.0, outcomes, len(held), ended=order.grace is not None)))

    def receive(self, timeout):
        time.sleep(0.001)
        events, self.events = self.events, []
        return events

    def wake(self):
        pass

    close = wake


def test_a_fleet_sends_each_task_to_a_node_that_holds_it():
    link, items = Nodes(small=2, large=8), [1, 8, 2, 9, 4] * 8
    with pytest.raises(nw.TasksFailed, match="9 CPUs, and the most that any node offers is 8 CPUs") as failed:
        feeder.collect(Options(abs, progress=False, cpus_per_task=int), items, lambda work: Fleet(link, work))
    hosts = {count: set(failed.value.results[place::5]) for place, count in enumerate(items[:5])}
    assert hosts[8] == hosts[4] == {"large"} and "small" in hosts[1] | hosts[2]
    assert [failure.item for failure in failed.value.failures] == [9] * 8


@pytest.mark.parametrize(
    ("status", "field", "most", "steps"),
    [
        (OUT_OF_MEMORY, "memory", 1000, [20, 40, 80]),
        (OUT_OF_MEMORY, "memory", 30, [20, 30]),
        (OUTLASTED, "seconds", math.inf, [20, 40, 80]),
        (OUTLASTED, "seconds", 10, []),
    ],
)
def test_a_task_doubles_three_times_at_most_and_within_the_limit(status, field, most, steps):
    job = JobSize(Size(**{field: 10}), Size(**{field: 10}), Size(**{field: most}))
    seen = []
    while growth := sizes.grown(Size(), status, job):
        seen.append(getattr(growth, field))
        job = job._replace(has=growth)
    assert seen == steps


@pytest.mark.parametrize(
    ("cgroup", "file"), [("0::/job", "job/memory.events"), ("4:memory:/job", "memory/job/memory.oom_control")]
)
def test_only_a_kill_that_the_cgroup_counts_is_one_for_memory(tmp_path, cgroup, file):
    for name, text in {
        "proc/self/cgroup": cgroup,
        f"sys/fs/cgroup/{file}": "under_oom 0\noom_kill 3\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    kills, start = MemoryKills(tmp_path), time.monotonic()
    assert not kills.explains(start, was_killed=True)
    (tmp_path / "sys/fs/cgroup" / file).write_text("oom_kill 4\n")
    assert kills.explains(start, was_killed=True) and not kills.explains(start, was_killed=False)
    assert not kills.explains(time.monotonic() + 1, was_killed=True)


@pytest.mark.parametrize(
    ("words", "size"),
    [
        ("", (0, 1, None)),
        ("-c8 --mem=4G --gres=nic:1,gpu:a100:2", (2, 8, 4 * GIB)),
        ("-N2 -n8 --mem-per-cpu=1024 --gpus=4", (2, 4, 4 * GIB)),
        ("--exclusive --mem=0", (None, None, None)),
        ("--gpus-per-node=2 --cpus-per-gpu=3 --mem-per-gpu=1G", (2, 6, 2 * GIB)),
    ],
)
def test_what_options_ask_for_each_node(words, size):
    assert job_size.asked(sbatch_options.parse(words.split()))[:3] == size


def test_a_resized_job_keeps_all_other_options():
    options = sbatch_options.parse(
        ["-N2", "-c", "8", "--mem-per-cpu=1G", "-G", "a100:2", "--gres=nic:1", "-t", "5", "-p", "long"]
    )
    assert job_size.resized(options, job_size.NodeSize(4, 2, GIB + 1, 601), one_node=True) == (
        [
            "-p",
            "long",
            "--nodes=1",
            "--ntasks-per-node=1",
            "--cpus-per-task=2",
            "--mem=1025M",
            "--time=11",
            "--gres=nic:1,gpu:a100:4",
        ]
    )


def test_a_partitions_limits():
    partitions = (
        "PartitionName=cpu Default=YES MaxTime=1-00:00:00 MaxCPUsPerNode=UNLIMITED MaxMemPerNode=2048\n"
        "PartitionName=gpu Default=NO MaxTime=UNLIMITED MaxCPUsPerNode=16 MaxMemPerNode=UNLIMITED\n"
    )
    nodes = "cpu|64|1024|(null)\ncpu|32|8192|(null)\ngpu|64|4096|gpu:a100:4(S:0-1),shard:8\n"
    assert job_size.limits_in(partitions, nodes, None) == [(0, 64, GIB, 86400), (0, 32, 2 * GIB, 86400)]
    assert job_size.limits_in(partitions, nodes, "gpu") == [(4, 16, 4 * GIB, None)]


def test_larger_jobs_hold_just_their_tasks_and_those_that_need_only_time_share_one():
    sizing = Sizing(Size(0, 4, 8 * GIB, 600), Needs(), names_memory=True)
    sizing.prepare([Size(0, 16, 64 * GIB, 3600)])
    sizing.want(0, [Size(memory=16 * GIB), *[Size(seconds=1200)] * 5])
    assert sizing.plan([], 9) == (set(), [Size(0, 1, 16 * GIB), Size(0, 4, 0, 1200), Size(0, 1, 0, 1200)])
    assert sizing.plan([Size(0, 1, 0, 60), Size(0, 1, 32 * GIB)], 1) == ({1}, [Size(0, 4, 0, 1200)])
    assert "the most that a job can have is 64 GiB" in sizing.why_not(Size(memory=65 * GIB))
    assert [sizing.as_asked(Size(timeout=each)).seconds for each in (60, 900, 9000)] == [0, 1080, 3600]


def test_the_usual_job_is_raised_to_hold_a_task_unless_no_job_can():
    sizing = Sizing(Size(0, 1, sizes.ANY, 600), Needs(None, 4, 1, GIB), names_memory=False)
    sizing.prepare([Size(2, 16, 64 * GIB, 3600)])
    assert sizing.raised == Size(1, 4, GIB + (512 << 20))
    with pytest.raises(nw.NodewiseError, match="4 CPUs, and the most that a job can have is 2 CPUs"):
        sizing.prepare([Size(2, 2, 64 * GIB, 3600)])


def test_both_kinds_of_job_get_places():
    for most, usual, larger, has_usual in itertools.product(range(1, 6), range(7), range(7), [False, True]):
        places = larger_places(most, min(usual, most), larger, has_usual=has_usual, waited=0)
        assert places <= min(most, larger) and (places or not larger or most == 1)
        assert places < most or not usual or most == 1
    assert [larger_places(1, 1, 1, has_usual=True, waited=waited) for waited in (0, 3600)] == [0, 1]


def test_cost_and_advice():
    statistics, peaks = Statistics(), Peaks()
    for number in range(4):  # These jobs follow one another, and each keeps one of its four cores busy.
        pool = PoolStatistics(number, cpus=4, memory=8 * GIB, left=3600.0 * (number + 1))
        statistics.pools[str(number)] = pool
        statistics.add_tasks(pool, 1, 3600.0 * number, pool.left, 3600.0)
    statistics.memory_seconds = 4 * 3600.0 * GIB
    for peak in [GIB] * 99 + [5 * GIB]:
        peaks.add(peak)
    assert statistics.share_busy() == 0.25 and list(cost_of([statistics]).values()) == [4, 12, 4, 28]
    assert list(advice([(statistics, peaks)], 3600).values()) == [1.25 * GIB, 6 * GIB, 75, 1]
