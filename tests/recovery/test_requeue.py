"""Requeues, the sentinel and the memory of losses, on the fake scheduler."""

import contextlib
import os
import signal
import socket
import sys
import threading

import pytest
from fake_scheduler import FakeAllocation, FakeQueue, FakeScheduler, pretend_time
from harness import wait_for
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nodewise._base import sockets
from nodewise._base.sockets import Answer
from nodewise._jobs import record
from nodewise._recovery import hosts, notes, restarts, saves, sentinel, timekeeper
from nodewise._recovery.decision import Cause
from nodewise._recovery.requeue import RequeueOutcome, request
from nodewise._schedulers import current
from nodewise._schedulers.errors import SchedulerSilent
from nodewise._schedulers.slurm import exclusion, queue
from nodewise._stopping import batch


def make_site(home, patch):
    """A scheduler whose clock sleeping moves, and whose lost hosts do not answer. Its first job is number 1."""
    fake = FakeScheduler()
    fake.install(patch)
    fake.drive_time(patch)
    patch.setenv("NODEWISE_HOME", str(home))
    patch.setenv("SLURM_JOB_ID", "1")
    patch.setenv("NODEWISE_RUN_BATCH", "1")
    patch.setenv("NODEWISE_MAX_REQUEUES", "3")
    patch.setattr(hosts, "answer_of", lambda host: Answer.SILENT if fake.is_lost(host) else Answer.ACCEPTED)
    patch.setattr(FakeAllocation, "probe", lambda _, host: hosts.answer_of(host))
    patch.setattr(hosts, "_seen_lost", set())
    patch.setattr(notes, "_LONGEST_WRITE", 120)  # This wait is on the real clock, and the disk may be busy.
    patch.setattr(saves, "_seen", saves._Seen())
    patch.setattr(signal, "signal", lambda *_: None)
    return fake


@contextlib.contextmanager
def fake_site(home):
    with pytest.MonkeyPatch.context() as patch:
        yield make_site(home, patch)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """It shares the test's patches. Two sets would be undone in the wrong order, and leave the fake clock in place."""
    return make_site(tmp_path / "home", monkeypatch)


def run_batch_script(monkeypatch, status):
    monkeypatch.setattr(sys, "argv", ["after-failure", str(status)])
    batch.after_failure()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    causes=st.lists(st.sampled_from(Cause), min_size=1, max_size=4),
    progressed=st.booleans(),
    state=st.sampled_from(["RUNNING", "RUNNING", "RUNNING", "TIMEOUT", "CANCELLED", "PREEMPTED"]),
    requeues=st.integers(0, 4),
    may_requeue=st.booleans(),
    is_exclusive=st.booleans(),
)
def test_whoever_asks_a_job_is_requeued_at_most_once_and_only_if_it_may_be(
    tmp_path, causes, progressed, state, requeues, may_requeue, is_exclusive
):
    losses = {Cause.NODE_LOST: ["b"], Cause.FIRST_NODE_LOST: ["a"]}
    with fake_site(tmp_path / "home") as site:
        job = site.enter(
            hosts=["a", "b", "c"],
            node="c",
            restarts=requeues,
            may_requeue=may_requeue,
            is_exclusive=is_exclusive,
        )
        job.state = state
        for turn, cause in enumerate(causes):
            for host in losses.get(cause, []):
                site.lose(host)
            request(cause, progressed=progressed, lost=losses.get(cause, []), turn=turn)
    has_loss = state == "RUNNING" and any(cause in losses for cause in causes)
    has_stopped = state in ("RUNNING", "TIMEOUT") and bool(
        {Cause.UNFINISHED, Cause.HUNG_AT_WARNING, Cause.TIME_UP} & set(causes)
    )
    if may_requeue and requeues < 3 and (has_loss or (has_stopped and progressed)):
        assert site.requests == [("requeue", "1")]
    elif state == "RUNNING" and Cause.FIRST_NODE_LOST in causes:
        assert site.requests == [("cancel", "1")]
    else:
        assert site.requests == []


def test_an_ordinary_failure_asks_the_scheduler_nothing(site):
    site.enter()
    assert request(Cause.RANK_FAILED) is RequeueOutcome.REFUSED and site.calls == []


def test_a_survivor_of_the_last_run_leaves_the_next_one_alone(site):
    job = site.enter(hosts=["a", "b"])
    job.restarts = 1
    assert request(Cause.NODE_LOST, lost=["b"]) is RequeueOutcome.REFUSED
    assert site.requests == [] and record.read(record.own_folder()) == []


def test_an_exclusive_job_is_requeued_only_once_its_lost_node_is_given_up(site):
    site.enter(hosts=["a", "b"], is_exclusive=True)
    site.lose("b")
    assert request(Cause.NODE_LOST, lost=["b"]) is RequeueOutcome.REQUEUED
    assert site.patience <= site.now < site.patience + 10


@pytest.mark.parametrize(
    ("cause", "lost"), [(Cause.UNFINISHED, []), (Cause.HUNG_AT_WARNING, []), (Cause.NODE_LOST, ["b"])]
)
def test_the_batch_script_asks_for_a_command_that_cannot(site, monkeypatch, cause, lost):
    site.enter(hosts=["a", "b"])
    site.is_installed = False
    assert request(cause, lost=lost) is RequeueOutcome.LEFT_TO_SCRIPT
    site.is_installed = True
    run_batch_script(monkeypatch, status=1)  # as from a launcher that hides its ranks' status
    assert site.requests == [("requeue", "1")]
    assert [attempt.cause.host for attempt in record.read(record.own_folder())] == lost


def test_no_request_is_left_by_a_node_that_may_be_cut_off_or_for_no_progress(site):
    site.enter(hosts=["a", "b"])
    site.be_busy()
    assert request(Cause.NODE_LOST, lost=["b"]) is RequeueOutcome.UNANSWERED
    assert request(Cause.UNFINISHED, progressed=False) is RequeueOutcome.REFUSED
    assert notes.find(notes.REQUEUE) is None


def test_the_batch_script_requeues_a_failed_job_only_if_it_has_lost_a_node(site, monkeypatch):
    site.enter(hosts=["a", "b"])
    run_batch_script(monkeypatch, status=1)
    assert site.requests == []
    site.lose("b")
    site.advance(site.patience)
    run_batch_script(monkeypatch, status=1)
    assert site.requests == [("requeue", "1")]


def test_a_sentinel_waits_for_the_scheduler_to_lose_the_first_node_and_says_so_in_the_log(site, tmp_path):
    site.enter(hosts=["a", "b"], node="b", stdout=str(tmp_path / "log"))
    site.lose("a")
    sentinel.see_to_job(1, is_back=lambda: False)
    assert site.requests == [("requeue", "1")] and site.now >= site.patience
    assert "Job 1 has lost a, so asking" in (tmp_path / "log").read_text()


def test_a_sentinel_goes_on_while_only_questions_about_the_lost_node_fail(site, monkeypatch):
    def has_lost(self, job, host):
        if host in self.hosts(job):
            raise SchedulerSilent("that node does not acknowledge")
        return True

    monkeypatch.setattr(FakeQueue, "has_lost", has_lost)
    site.enter(hosts=["a", "b"], node="b")
    site.lose("a")
    sentinel.see_to_job(1, is_back=lambda: False)
    assert site.requests == [("requeue", "1")]


@pytest.mark.parametrize("turn", [1, 9])
@pytest.mark.parametrize(
    "trouble", ["it comes back", "we are cut off", "we were given up", "only we miss it"]
)
def test_a_sentinel_does_not_end_a_job_that_may_be_healthy(site, trouble, turn):
    job = site.enter(hosts=["a", "b"], node="b")
    if trouble != "only we miss it":
        site.lose("a")
    if trouble == "we are cut off":
        site.be_busy()
    if trouble == "we were given up":
        job.hosts = ["a"]
    sentinel.see_to_job(turn, is_back=lambda: trouble == "it comes back" and site.now > 20)
    assert site.requests == []


def test_a_lifeline_that_is_closed_is_made_again_until_the_listener_ends():
    verdicts = []
    with sockets.listen(local=True) as listener:
        place = listener.getsockname()
        thread = threading.Thread(target=lambda: verdicts.append(sentinel.watch([place], 0)), daemon=True)
        thread.start()
        listener.accept()[0].close()
        second, _ = listener.accept()
        assert verdicts == []
    second.close()
    assert wait_for(lambda: verdicts) == [False]


def test_a_probe_tells_its_three_answers_apart(monkeypatch):
    with sockets.listen(local=True) as listener:
        place = listener.getsockname()
        assert sockets.probe(*place) is Answer.ACCEPTED
    assert sockets.probe(*place) is Answer.REFUSED

    def time_out(*_):
        raise TimeoutError

    monkeypatch.setattr(socket, "create_connection", time_out)
    assert sockets.probe(*place) is Answer.SILENT


def test_a_loss_is_known_to_later_processes_until_the_node_answers_again(site):
    site.enter(hosts=["a", "b", "c"])
    site.lose("b")
    assert hosts.living_hosts(current.allocation()) == ["a", "b", "c"]
    hosts.remember_lost(["b"])
    hosts._seen_lost.clear()  # as in another process of the job
    assert hosts.living_hosts(current.allocation()) == ["a", "c"]
    site.restore("b")
    assert hosts.living_hosts(current.allocation()) == ["a", "b", "c"]


class CommandEnded(Exception):
    pass


LIMIT = 600
EVENTS = st.sampled_from(["save", "save", "warn", "busy", "cancel", "crash", "finish"])
MOMENTS = st.sampled_from([5, 200, 480, 500, 585, 588, 596])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(events=st.lists(st.tuples(MOMENTS, EVENTS), max_size=5), acts_while_busy=st.booleans())
def test_in_any_order_of_events_a_job_goes_on_only_if_it_saved_and_ran_out_of_time(
    tmp_path_factory, events, acts_while_busy
):
    events = sorted(events, key=lambda event: event[0])
    past = []
    with fake_site(tmp_path_factory.mktemp("home")) as site, pytest.MonkeyPatch.context() as patch:
        job = site.enter(limit=LIMIT)

        def sleep(seconds):
            until = site.now + max(seconds, 1e-6)
            while events and events[0][0] <= until:
                moment, name = events.pop(0)
                site.advance(max(0, moment - site.now))
                past.append(name)
                if name == "save":
                    notes.leave(notes.SAVED.format(0))
                elif name == "warn":
                    patch.setenv("NODEWISE_RUN_SIGNAL", "USR1")
                elif name == "busy":
                    site.be_busy(5, acts=acts_while_busy)
                elif name == "cancel":
                    site.end(job, "CANCELLED")
                    patch.setenv("NODEWISE_RUN_SIGNAL", "TERM")
                    raise CommandEnded(143)
                else:
                    raise CommandEnded(int(name == "crash"))
            site.advance(until - site.now)
            if job.state == "TIMEOUT":
                raise CommandEnded(143)

        status = 143
        with pytest.MonkeyPatch.context() as while_it_runs:
            pretend_time(while_it_runs, "sleep", sleep)
            try:
                timekeeper.keep()
            except CommandEnded as ended:
                (status,) = ended.args
        ended_at = site.now
        if status:
            run_batch_script(patch, status)
    is_late = "warn" in past or site.now >= LIMIT - 10
    goes_on = "save" in past and is_late and not {"cancel", "finish"} & set(past)
    assert site.requests == ([("requeue", "1")] if goes_on else [])
    assert site.now - ended_at < 10  # Nothing holds the allocation once the command has ended.
    if goes_on and "busy" not in past:
        assert site.now < LIMIT


def test_a_limit_that_is_raised_puts_the_requeue_off(site, monkeypatch):
    job = site.enter(limit=600)
    saves.note()
    pretend_time(monkeypatch, "sleep", lambda seconds: (setattr(job, "limit", 2000), site.advance(seconds)))
    timekeeper.keep()
    assert site.requests == [("requeue", "1")] and site.now == 1990


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_busy_scheduler_is_asked_again_unless_the_job_was_cancelled_meanwhile(
    site, monkeypatch, is_cancelled
):
    job = site.enter()
    site.be_busy(5)
    if is_cancelled:
        pretend_time(
            monkeypatch, "sleep", lambda seconds: (site.end(job, "CANCELLED"), site.advance(seconds))
        )
    request(Cause.UNFINISHED)
    assert job.state == ("CANCELLED" if is_cancelled else "PENDING")


@pytest.mark.parametrize(
    ("before", "is_requeued"), [("", True), ("refused", False), ("folder", False), ("new file", True)]
)
def test_status_75_asks_for_a_requeue_unless_the_job_is_seen_to_have_saved_nothing(
    site, monkeypatch, tmp_path, before, is_requeued
):
    site.enter()
    if before == "refused":
        request(Cause.UNFINISHED, progressed=False)
    elif before:
        monkeypatch.setenv(saves.FOLDER, str(tmp_path / "saves"))
        monkeypatch.setenv("NODEWISE_RUN_STAMP", " ".join(map(str, saves.stamp())))
    if before == "new file":
        (tmp_path / "saves").mkdir()
        (tmp_path / "saves/last.pt").touch()
    run_batch_script(monkeypatch, 75)
    assert bool(site.requests) == is_requeued


def test_a_new_or_rewritten_file_is_a_save_and_a_removal_a_log_or_a_record_is_not(
    site, monkeypatch, tmp_path
):
    site.enter()
    monkeypatch.setenv(saves.FOLDER, str(tmp_path))
    monkeypatch.setenv("NODEWISE_RUN_LOGS", str(tmp_path / "log"))
    for name in "old", "last.pt":
        (tmp_path / name).write_text("1")
    first = saves.stamp()
    (tmp_path / "log").write_text("a line")
    notes.leave(notes.WARNED)
    assert saves.stamp() == first
    (tmp_path / "old").unlink()
    second = saves.stamp()
    assert not second.has_more_than(first)
    os.utime(tmp_path / "last.pt", (1, 1))  # as from a node whose clock is behind
    assert saves.stamp().has_more_than(second)


@pytest.mark.parametrize("named", ["runs", "scratch/last.pt"])
def test_a_save_behind_a_link_or_in_the_named_place_itself_is_seen(site, monkeypatch, tmp_path, named):
    site.enter()
    for name in "runs", "scratch":
        (tmp_path / name).mkdir()
    for name, target in {"one": "../scratch", "up": ".", "circle": "circle", "latest": "one/last.pt"}.items():
        (tmp_path / "runs" / name).symlink_to(target)
    monkeypatch.setenv(saves.FOLDER, str(tmp_path / named))
    first = saves.stamp()
    (tmp_path / "scratch/last.pt").write_text("1")
    assert saves.stamp().has_more_than(first) and saves.stamp().files == 1
    (tmp_path / "scratch/last.pt").unlink()
    assert saves.stamp() == first


def test_a_save_before_the_last_requeue_does_not_count(site):
    job = site.enter()
    notes.leave(notes.SAVED.format(0))
    assert saves.has_saved()
    job.restarts = 1
    site.enter(job)
    assert not saves.has_saved()


def test_restarts_add_up_over_requeues(site):
    job = site.enter()
    earlier = []
    for made in 2, 0, 1, 0:
        earlier.append(restarts.earlier())
        restarts.note(made)
        assert restarts.earlier() == earlier[-1]
        job.restarts += 1
        site.enter(job)
    assert earlier == [0, 2, 2, 3]


def test_nodes_that_broke_the_job_are_avoided_at_its_requeue(site):
    job = site.enter(hosts=["a", "b", "c"])
    hosts.remember_to_avoid(["c"])
    request(Cause.NODE_LOST, lost=["b"])
    assert job.excluded == ["b", "c"]


@pytest.mark.parametrize(
    ("facts", "third", "avoided"),
    [
        ("", "idle|gpu", ["n2"]),
        ("", "down*|gpu", []),
        ("", "idle|cpu", []),
        ("ReqNodeList=n[1-2]", "idle|gpu", []),
        ("ExcNodeList=n3", "idle|gpu", []),
    ],
)
def test_a_node_is_avoided_only_if_the_job_can_do_without_it(facts, third, avoided):
    wish = exclusion.wish_in(f"JobId=1 JobName=a Partition=q\n JobState=COMPLETING Partition=p {facts}")
    assert exclusion.dispensable(["n2"], 2, wish, f"n1|comp|gpu\nn2|alloc|gpu\nn3|{third}\n") == avoided


@pytest.mark.parametrize(("version", "must_wait"), [("slurm-wlm 22.05.8", True), ("slurm 26.05.1", False)])
def test_only_an_old_slurm_makes_a_requeue_wait_for_the_lost_node(monkeypatch, version, must_wait):
    monkeypatch.setattr(queue, "ask", lambda *words, **_: version if "--version" in words else "NO")
    assert queue.SlurmQueue().requeue_must_wait("1") == must_wait
