"""What is read from sbatch's options, from Slurm's variables and from its commands' answers."""

import pytest

import nodewise as nw
from nodewise._jobs.slurm import job_cpus
from nodewise._schedulers import current, log_names
from nodewise._schedulers.slurm import answers
from nodewise._schedulers.slurm.sbatch_options import given, parse


@pytest.mark.parametrize(
    ("words", "least", "most"),
    [
        ("", 1, 1),
        ("--nodes=2 --ntasks=8", 8, 8),
        ("-N2 -n8 -c2", 16, 16),
        ("-c 16", 16, 16),
        ("--nodes=2 --ntasks-per-node=4 --cpus-per-task=3", 24, 24),
        ("--nodes=2 --ntasks=6 --ntasks-per-node=4", 6, 6),
        ("--nodes=2-4 -c2", 4, 8),
        ("--nodes=2 --exclusive", 2, 256),
        ("--cpus-per-task=0 --nodes=many", 1, 1),
    ],
)
def test_a_jobs_cpus_are_counted_as_sbatch_counts_them(words, least, most):
    assert job_cpus(nw.Slurm.from_words(words.split())) == (least, most)


@pytest.mark.parametrize(
    ("word", "name", "value"),
    [
        ("--ntasks=8", "ntasks-per-node", None),
        ("--time=8", "time-min", None),
        ("--ntasks-per-n=8", "ntasks-per-node", "8"),
        ("--sig=USR2", "signal", "USR2"),
        ("-xnode1", "exclude", "node1"),
    ],
)
def test_a_name_may_be_cut_short_but_not_into_that_of_another_option(word, name, value):
    assert given(parse([word]), name) == value


def test_a_malformed_count_does_not_hide_the_job():
    job = current.own_job(
        {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": "x", "SLURM_JOB_NUM_NODES": "9" * 5000}
    )
    assert (job.id, job.restarts, job.node_count) == ("7", 0, 1)


def test_squeue_sacct_and_scontrol_give_an_element_the_same_id_and_status():
    queued = answers.from_squeue("7_2|9|FAILED|NonZeroExitCode|1|768|node1|0:05|10:00|1700000000|a|b\n")
    accounted = answers.from_sacct("7_2|9|FAILED|3:0|1700000000|a|b\n")
    (described,) = answers.from_scontrol(
        "JobId=9 ArrayJobId=7 ArrayTaskId=2 JobName=a|b\n"
        "   JobState=FAILED ExitCode=3:0\n   BatchHost=node1\n   StdOut=/logs/%A-%3a-%J-%N-100%%.out\n"
    )
    for job in queued["7_2"], accounted["7_2"], described:
        assert (job.id, job.number, job.whole_id, job.state, job.status) == ("7_2", "9", "7", "FAILED", 3)
    assert described.stdout == "/logs/7-002-9-node1-100%.out"


def test_a_field_with_no_value_matches_any_log_and_other_text_only_itself(tmp_path):
    for name in "[a]-007-node1", "[a]-008-node1", "a-007-node1":
        (tmp_path / name).touch()
    assert log_names.matching(f"{tmp_path}/[a]-%3j-%N", {"j": "7"}) == [f"{tmp_path}/[a]-007-node1"]
