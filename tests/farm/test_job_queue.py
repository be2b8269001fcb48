"""Which worker jobs are submitted and cancelled, and when, on the fake scheduler and its clock."""

import math

import pytest

import nodewise as nw
from nodewise._schedulers import current
from nodewise._schedulers.errors import SchedulerError
from nodewise._tasks.links.worker_jobs.job_queue import JobQueue
from nodewise._tasks.links.worker_jobs.sizing import Sizing
from nodewise._tasks.messages import Needs, Size

GIB = 1 << 30


class Source:
    limit = math.inf
    own_name = "ours"

    def __init__(self):
        self.sizing = Sizing(Size(0, 1, GIB, math.inf), Needs(), names_memory=True)
        self.submitted = []

    def submit(self, count, avoid, larger=None):
        if larger and larger.memory > 4 * GIB:
            raise SchedulerError("the policy forbids it")
        self.submitted += [larger] * count
        return [current.queue().submit("", ["--job-name=ours"], {}).id for _ in range(count)]

    def is_final(self, refusal, *, is_queued):
        return not is_queued

    def last_words(self, job):
        return "It left no log."


class Janitor:
    def tell(self, jobs, name):
        self.told = jobs, name


@pytest.fixture
def janitor():
    return Janitor()


@pytest.fixture
def source():
    return Source()


@pytest.fixture
def jobs(scheduler, source, janitor, monkeypatch):
    scheduler.drive_time(monkeypatch)
    return JobQueue(current.queue(), source, 2, janitor)


@pytest.fixture
def run_for(scheduler, jobs):
    def run(seconds):
        for _ in range(int(4 * seconds)):
            jobs.tend()
            scheduler.advance(0.25)

    return run


def states(scheduler):
    return [job.state for job in scheduler.jobs.values()]


def test_queued_jobs_outlast_a_short_lull_but_not_a_long_one(scheduler, jobs, janitor, run_for):
    jobs.want(100, 1, [])
    run_for(1)
    jobs.want(0, 1, [])
    run_for(15)
    assert states(scheduler) == ["PENDING"] * 2 and janitor.told == (["1", "2"], None)
    run_for(10)
    assert states(scheduler) == ["CANCELLED"] * 2 and janitor.told == ([], None)


def test_a_larger_job_takes_the_place_of_a_queued_one_and_gives_it_back(scheduler, source, jobs, run_for):
    jobs.want(100, 1, [])
    run_for(1)
    source.sizing.want(0, [Size(memory=2 * GIB)] * 5)
    run_for(60)
    assert states(scheduler) == ["PENDING", "CANCELLED", "PENDING"]
    source.sizing.want(0, [])
    run_for(5)
    assert states(scheduler) == ["PENDING", "CANCELLED", "CANCELLED", "PENDING"]
    assert source.submitted == [None, None, Size(cpus=1, memory=2 * GIB), None]


def test_a_running_job_makes_way_for_a_larger_one_only_after_a_while(scheduler, source, jobs, run_for):
    jobs.want(100, 1, [])
    run_for(1)
    for name in "12":
        scheduler.start(scheduler.jobs[name])
    jobs.want(100, 1, [jobs.join(name) for name in "12"])
    source.sizing.want(0, [Size(memory=2 * GIB)])
    run_for(20)
    assert jobs.lacks_larger and not jobs.must_make_way
    run_for(20)
    assert jobs.must_make_way and len(source.submitted) == 2


def test_a_refused_size_fails_only_the_tasks_that_need_it(source, jobs, run_for):
    source.sizing.want(0, [Size(memory=8 * GIB), Size(memory=2 * GIB)])
    run_for(2)
    assert source.submitted == [Size(cpus=1, memory=2 * GIB)]
    assert "the policy forbids it" in source.sizing.why_not(Size(memory=9 * GIB))
    assert source.sizing.why_not(Size(memory=3 * GIB)) is None


def test_the_queue_is_asked_ever_more_rarely(scheduler, jobs, run_for):
    jobs.want(100, 1, [])
    run_for(600)
    assert 20 <= scheduler.calls.count("jobs") <= 26


def test_a_job_that_was_taken_without_an_answer_is_found_and_not_doubled(scheduler, jobs, janitor, run_for):
    scheduler.be_busy(60, acts=True)
    jobs.want(1, 1, [])
    run_for(59)
    assert scheduler.calls.count("submit") == 1 and janitor.told == ([], "ours")
    run_for(40)
    assert states(scheduler) == ["PENDING"] and janitor.told == (["1"], "ours")


def test_a_refusal_ends_a_run_that_has_no_job(scheduler, jobs, run_for):
    scheduler.refusal = "no such partition"
    jobs.want(100, 1, [])
    with pytest.raises(nw.NodewiseError, match="refused the worker jobs:\nno such partition"):
        run_for(1)


def test_a_later_refusal_is_tried_again_after_longer_and_longer_pauses(scheduler, jobs, run_for, caplog):
    jobs.want(1, 1, [])
    run_for(1)
    scheduler.start(scheduler.jobs["1"])
    scheduler.refusal = "too many jobs"
    jobs.want(1, 1, [jobs.join("1")])
    run_for(10)
    assert [message.split()[-2] for message in caplog.messages] == ["2", "4", "8"]
    scheduler.refusal = None
    run_for(10)
    assert states(scheduler) == ["RUNNING", "PENDING"]


@pytest.mark.parametrize("another_joins", [False, True])
def test_a_first_death_ends_the_run_unless_another_job_joins(scheduler, jobs, run_for, another_joins):
    jobs.want(100, 1, [])
    run_for(1)
    scheduler.end(scheduler.jobs["1"], "FAILED", exit_code=3)
    scheduler.start(scheduler.jobs["2"])
    run_for(5)
    if another_joins:
        jobs.join("2")
        run_for(20)
        assert states(scheduler) == ["FAILED", "RUNNING", "PENDING"]
    else:
        with pytest.raises(nw.NodewiseError, match="job 1 ended as FAILED, with status 3, before it joined"):
            run_for(20)
