"""How many worker jobs a map has, and when one leaves."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nodewise as nw
from nodewise._schedulers.slurm.sbatch_options import job_cpus, parse
from nodewise._tasks.links.worker_jobs.job_policy import (
    Standing,
    drain,
    jobs_wanted,
    likely_slots,
    typical_seconds,
)
from nodewise._tasks.links.worker_jobs.job_script import asks_for_gpus
from nodewise._tasks.messages import Needs

HOUR = 3600


@pytest.mark.parametrize(
    ("job", "typical", "expected"),
    [
        (Standing(used=1800, limit=HOUR), 600, None),
        (Standing(used=3100, limit=HOUR), 600, (490, False, True)),
        (Standing(used=5, limit=HOUR), 2 * HOUR, None),  # no other job would have more time
        (Standing(used=3500, limit=HOUR), 1, (90, True, True)),  # though Slurm's warning never came
        (Standing(used=3450, limit=HOUR, signalled=True, is_spared=True), 1, (140, True, True)),
        (Standing(used=3450, limit=HOUR, signalled=True), 1, (140, True, False)),  # cancelled
        (Standing(used=600, limit=HOUR, signalled=True, is_spared=True), 1, (2990, True, False)),  # preempted
        (Standing(used=3000, limit=HOUR, signalled=True, is_spared=True, lead=600), 1, (590, True, True)),
        (Standing(used=600, signalled=True, is_spared=True), 1, (2, True, False)),
        (Standing(used=10**6), HOUR, None),
        (Standing(used=600, idle=19), 1, None),
        (Standing(used=600, idle=21), 1, (0, False, False)),
        (Standing(used=600, idle=100, queued=HOUR), 1, None),
        (Standing(used=600, idle=301, queued=HOUR), 1, (0, False, False)),
    ],
)
def test_when_and_how_a_job_leaves(job, typical, expected):
    leaving = drain(job, typical, None)
    assert (leaving and (leaving.grace, leaving.warn, leaving.expires)) == expected


@given(st.floats(0, 2 * HOUR), st.floats(0, 2 * HOUR), st.booleans(), st.none() | st.floats(0, 10 * HOUR))
def test_a_grace_ends_before_the_time_limit(used, typical, signalled, grace):
    if leaving := drain(Standing(used, HOUR, signalled=signalled), typical, grace):
        assert 0 <= leaving.grace <= max(0, HOUR - used - 1)
        assert not leaving.warn or leaving.grace <= (math.inf if grace is None else grace)
    else:
        assert HOUR - used >= 120 and not signalled


def test_a_few_long_tasks_do_not_retire_jobs_early():
    assert typical_seconds([1] * 95 + [HOUR] * 5) == 1
    assert typical_seconds([1] * 50 + [HOUR] * 50) == HOUR
    assert typical_seconds([]) == 0


def test_jobs_are_wanted_only_for_tasks_without_a_place():
    assert [jobs_wanted(waiting, 2, 4, 5) for waiting in (-7, 0, 1, 4, 5, 1000)] == [2, 2, 3, 3, 4, 5]


@pytest.mark.parametrize(
    ("words", "needs", "slots"),
    [
        ("--exclusive", Needs(), 1),
        ("--cpus-per-task=8", Needs(), 8),
        ("-c8 -N2", Needs(cpus_per_task=4), 4),
        ("--nodes=1-4 --cpus-per-task=0", Needs(), 1),
        ("-c8", Needs(gpus_per_task=1), 1),
        ("-c2", Needs(workers_per_node=50), 50),
    ],
)
def test_the_guess_of_a_jobs_size(words, needs, slots):
    assert likely_slots(job_cpus(parse(words.split())).least, needs) == slots


def test_which_jobs_have_gpus():
    for options in {"gpus": 1}, {"gpus_per_node": "a100:10"}, {"gres": "gpu:2"}:
        assert asks_for_gpus(nw.Slurm(**options))
    for options in {}, {"gpus": 0}, {"gres": "tmp:10G"}, {"partition": "gpu"}, {"gres": "gpu:0"}:
        assert not asks_for_gpus(nw.Slurm(**options))


@pytest.mark.parametrize(
    "options", [{"array": "1-3"}, {"wait": True}, {"test_only": True}, {"clusters": "b"}]
)
def test_options_that_worker_jobs_cannot_have_are_refused(options):
    with pytest.raises(ValueError, match="cannot be used for the jobs of a map"):
        nw.map(abs, [1], engine=nw.Slurm(**options))
