"""Only the job that left Lightning's pointer follows it, although Slurm uses a job's id again."""

import pytest

pytest.importorskip("fsspec")

from nodewise.compat._lightning_files import read_pointer, write_pointer


@pytest.mark.parametrize(
    ("cluster", "attempts", "is_followed"),
    [
        ("a", [(1, 200)], True),  # a requeue
        ("a", [(0, 100)], True),  # the script runs again in its allocation
        ("a", [(0, 900), (1, 950)], False),  # a later job with that id, and its requeue
        ("b", [(1, 200)], False),
    ],
)
def test_the_pointer_is_followed_by_its_own_job_alone(tmp_path, monkeypatch, cluster, attempts, is_followed):
    def become(cluster, restarts, start):
        names = "JOB_ID", "CLUSTER_NAME", "RESTART_COUNT", "JOB_START_TIME"
        for name, value in zip(names, (7, cluster, restarts, start), strict=True):
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    pointer = str(tmp_path / "pointer")
    become("a", 0, 100)
    write_pointer(pointer, "last.ckpt", 5)
    for attempt in attempts:
        become(cluster, *attempt)
        assert read_pointer(pointer) == (("last.ckpt", 5) if is_followed else (None, 0))
