import dataclasses
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nodewise as nw
from nodewise._placement.detect import as_single_process
from nodewise._schedulers.current import allocation, unused_tasks

ROWS = [
    json.loads(line)
    for line in (Path(__file__).parents[1] / "data/launcher-envs.jsonl").read_text().splitlines()
]
FIELDS = ["rank", "world_size", "local_rank", "local_world_size", "node_rank", "num_nodes"]


def recorded(case, rank=0):
    return next(row["env"] for row in ROWS if row["case"] == case and row["truth"]["rank"] == rank)


def variables(text):
    return dict(pair.split("=", 1) for pair in text.split())


def summary(env):
    placement = nw.detect(env)
    return (placement.launcher, *(getattr(placement, field) for field in FIELDS))


def test_every_recorded_process():
    assert len(ROWS) == 75
    for row in ROWS:
        expected = dict(row["truth"])
        if row["case"] in (
            "sbatch-openmpi",
            "sbatch-hydra",
        ):  # MPI does not say; ranks learn it when they meet
            expected.update(node_rank=None, num_nodes=None)
        placement = nw.detect(row["env"])
        assert {field: getattr(placement, field) for field in FIELDS} == expected, row["case"]
        assert placement.job_id == row["env"].get("SLURM_JOB_ID", placement.job_id)


def test_what_init_exports_changes_nothing():
    for row in ROWS:
        exported = {name.upper(): str(value) for name, value in row["truth"].items()}
        assert summary({**row["env"], **exported})[1:] == summary(row["env"])[1:]
        if row["truth"]["world_size"] > 1:
            assert nw.detect({**row["env"], **exported}).launcher == nw.detect(row["env"]).launcher


def test_a_task_is_a_job_of_one_with_no_allocation():
    for row in ROWS:
        env = as_single_process(row["env"])
        assert summary(env) == ("single", 0, 1, 0, 1, 0, 1)
        assert allocation(env) is None and unused_tasks(env) is None


N = None


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ("", ("single", 0, 1, 0, 1, 0, 1)),
        ("RANK= WORLD_SIZE= LOCAL_RANK=-1 MASTER_ADDR=a", ("single", 0, 1, 0, 1, 0, 1)),
        ("PBS_JOBID=1.a PBS_TASKNUM=2 LSB_JOBID=3 JOB_COMPLETION_INDEX=2", ("single", 0, 1, 0, 1, 0, 1)),
        ("RANK=2 WORLD_SIZE=3", ("env", 2, 3, N, N, N, N)),
        ("RANK=2 LOCAL_RANK=0", ("env", 2, N, 0, N, N, N)),
        (
            "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_SIZE=4 CROSS_RANK=1 CROSS_SIZE=2",
            ("env", 5, 8, 1, 4, 1, 2),
        ),
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 NODE_RANK=1", ("env", 5, 8, 1, 4, 1, N)),
        (
            "MV2_COMM_WORLD_RANK=3 MV2_COMM_WORLD_SIZE=4 MV2_COMM_WORLD_LOCAL_RANK=1 "
            "MV2_COMM_WORLD_LOCAL_SIZE=2 PMI_RANK=3 PMI_SIZE=4",
            ("mvapich", 3, 4, 1, 2, N, N),
        ),
        ("PMI_ID=3 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2", ("hydra", 3, N, 1, 2, N, N)),
        (
            "FLUX_TASK_RANK=3 FLUX_JOB_SIZE=4 FLUX_TASK_LOCAL_ID=1 FLUX_JOB_NNODES=2 PMI_RANK=3 PMI_SIZE=4 "
            "PALS_RANKID=3",
            ("flux", 3, 4, 1, N, N, 2),
        ),
        ("PALS_RANKID=3 PALS_LOCAL_RANKID=1 PALS_NODEID=1 PMI_RANK=3 PMI_SIZE=4", ("pals", 3, 4, 1, N, 1, N)),
        ("PALS_RANKID=3 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=2", ("pals", 3, N, 1, 2, N, N)),
        ("JSM_NAMESPACE_RANK=3 JSM_NAMESPACE_SIZE=4 JSM_NAMESPACE_LOCAL_RANK=1", ("jsrun", 3, 4, 1, N, N, N)),
        ('SM_HOSTS=["a","b"] SM_CURRENT_HOST=b', ("sagemaker", 1, 2, 0, 1, 1, 2)),
        ("SKYPILOT_NODE_RANK=1 SKYPILOT_NUM_NODES=3", ("skypilot", 1, 3, 0, 1, 1, 3)),
        (
            "SKYPILOT_NODE_RANK=1 SKYPILOT_NUM_NODES=2 RANK=3 WORLD_SIZE=4 LOCAL_RANK=1",
            ("env", 3, 4, 1, N, N, N),
        ),
        ("NODEWISE_LAUNCHER=single RANK=2 WORLD_SIZE=3", ("single", 0, 1, 0, 1, 0, 1)),
    ],
)
def test_launchers_known_by_their_variables(env, expected):
    assert summary(variables(env)) == expected


@pytest.mark.parametrize("step", ["4294967290", "-6", "-5"])
def test_an_interactive_or_batch_step_is_one_process(step):
    env = {**recorded("sbatch-shell"), "SLURM_STEP_ID": step, "SLURM_STEP_NUM_TASKS": "1"}
    assert summary(env) == ("single", 0, 1, 0, 1, 0, 1)
    assert "the other 11 are unused" in unused_tasks(env)
    assert allocation(env).hosts == ["node1", "node2", "node3"]


def test_slurms_mpi_plugins_do_not_look_like_other_launchers():
    env = {**recorded("srun-even", 3), **variables("PMI_RANK=3 PMI_SIZE=6 PALS_RANKID=3 WORLD_SIZE=6")}
    assert summary(env) == ("slurm", 3, 6, 1, 2, 1, 3)


def test_restarts_add_up():
    assert nw.detect({}).restart_count is None
    assert nw.detect(recorded("srun-even")).restart_count == 0
    counts = variables("SLURM_RESTART_COUNT=2 TORCHELASTIC_RESTART_COUNT=1")
    assert nw.detect({**recorded("srun-torchrun-c10d"), **counts}).restart_count == 3


@pytest.mark.parametrize(
    ("base", "env", "words"),
    [
        (None, "RANK=two WORLD_SIZE=3", ["RANK=two"]),
        (None, "RANK=-1 WORLD_SIZE=3", ["RANK=-1"]),
        (None, "RANK=3 WORLD_SIZE=3", ["RANK=3", "WORLD_SIZE=3"]),
        (None, "RANK=0 WORLD_SIZE=0", ["WORLD_SIZE=0"]),
        (None, "WORLD_SIZE=4", ["RANK is not set", "WORLD_SIZE=4"]),
        (None, "RANK=0 WORLD_SIZE=4 LOCAL_RANK=2 LOCAL_WORLD_SIZE=2", ["LOCAL_RANK=2", "LOCAL_WORLD_SIZE=2"]),
        (None, "NODEWISE_LAUNCHER=lsf", ["lsf", "slurm"]),
        (None, "NODEWISE_LAUNCHER=slurm", ["SLURM_PROCID is not set"]),
        (None, "SM_HOSTS=[ SM_CURRENT_HOST=a", ["SM_HOSTS"]),
        (None, "RANK=\x1b[2J WORLD_SIZE=3", [r"\x1b"]),
        ("srun-even", "RANK=5", ["RANK=5", "SLURM_STEP_NUM_TASKS=6", "NODEWISE_LAUNCHER=slurm"]),
        ("srun-even", "RANK=0 WORLD_SIZE=12 LOCAL_RANK=0", ["WORLD_SIZE=12", "SLURM_STEP_NUM_TASKS=6"]),
        ("srun-even", "TORCHELASTIC_RUN_ID=a RANK=1 WORLD_SIZE=2 GROUP_WORLD_SIZE=1", ["RANK=1", "torchrun"]),
        ("srun-even", "NODEWISE_RUN_ID=a RANK=1 WORLD_SIZE=2", ["RANK=1", "nodewise"]),
        ("srun-even", "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2", ["OMPI_COMM_WORLD_RANK=1"]),
        ("srun-even", "SLURM_STEP_TASKS_PER_NODE=2(x2)", ["SLURM_STEP_TASKS_PER_NODE", "NUM_TASKS=6"]),
        ("srun-even", "SLURM_STEP_NODELIST=node[1-3", ["SLURM_STEP_NODELIST", "bracket"]),
        ("srun-even", "SLURM_STEP_NODELIST=n[1-9999999999]", ["SLURM_STEP_NODELIST", "1,000,000"]),
        ("openmpi-local", "RANK=2 WORLD_SIZE=8", ["RANK=2", "OMPI_COMM_WORLD_RANK=0"]),
    ],
)
def test_bad_variables_are_named(base, env, words):
    with pytest.raises(nw.NodewiseError) as caught:
        nw.detect({**(recorded(base) if base else {}), **variables(env)})
    assert all(word in str(caught.value) for word in words), caught.value


def test_the_override_settles_a_conflict():
    env = {**recorded("srun-even", 1), **variables("RANK=5 WORLD_SIZE=8")}
    assert nw.detect({**env, "NODEWISE_LAUNCHER": "slurm"}).rank == 1
    assert nw.detect({**env, "NODEWISE_LAUNCHER": "env"}).rank == 5


def test_a_placement_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        nw.detect({}).rank = 1


@given(st.sampled_from(ROWS), st.data())
def test_any_damage_gives_a_consistent_answer_or_our_error(row, data):
    names = st.sampled_from([*sorted(row["env"]), "RANK", "WORLD_SIZE", "LOCAL_RANK", "SM_HOSTS"])
    damage = data.draw(st.dictionaries(names, st.text(max_size=6) | st.integers(-2, 9).map(str), max_size=12))
    try:
        placement = nw.detect({**row["env"], **damage})
    except nw.NodewiseError as error:
        assert "=" in str(error)
    else:
        assert 0 <= placement.rank < (placement.world_size or placement.rank + 1)
