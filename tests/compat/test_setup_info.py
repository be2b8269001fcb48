"""SetupInfo and SlurmSetup connect, whatever an earlier run has left in the working directory."""

import pytest

from nodewise.compat.setup_info import SetupInfo, SlurmSetup


def test_slurm_setup_connects_beside_a_stale_store_file(cluster):
    cluster.write(
        "guide.py",
        """
        import dataclasses, os, torch
        from probe import report
        from nodewise.compat.setup_info import SlurmSetup

        setup = SlurmSetup()
        # What the guides' own class leaves when it crashes: a store that holds an address where nobody listens.
        if setup.is_main_process():
            for name in "communication", f"communication_{setup.job_id}":
                store = torch.distributed.FileStore(name, -1)
                store.set("0/rank_0", "stale")
        setup.establish_communication()
        total = torch.tensor(setup.rank + 1)
        torch.distributed.all_reduce(total)
        report(**dataclasses.asdict(setup), total=total.item(), backend=torch.distributed.get_backend())
        """,
    )
    cluster.run("srun -N2 -n2 python guide.py")
    common = {
        "job_id": "1",
        "world_size": 2,
        "local_rank": 0,
        "thread_count": 1,
        "total": 3,
        "backend": "gloo",
    }
    assert cluster.reports() == [{"rank": rank, **common} for rank in range(2)]
    assert (cluster.folder / "communication_1").stat().st_size


def test_ranks_made_by_hand_meet_in_the_working_directory_after_a_crash(cluster):
    cluster.write(
        "by_hand.py",
        """
        import sys
        from probe import report
        from nodewise.compat.setup_info import SetupInfo

        rank = int(sys.argv[1])
        SetupInfo("run/7", 2, rank, 0, 1).establish_communication()
        import torch
        total = torch.tensor(rank + 1)
        torch.distributed.all_reduce(total)
        report(rank=rank, total=total.item())
        """,
    )
    cluster.run(
        """
        python by_hand.py 0 &
        left() { test -s .nodewise-setup-*/.nodewise-meeting-*; }
        wait_for left
        kill -KILL $!
        node run node1 python by_hand.py 0 &
        node run node2 python by_hand.py 1
        wait $!
        """,
        nodes=2,
    )
    assert cluster.reports() == [{"rank": 0, "total": 3}, {"rank": 1, "total": 3}]


def test_thread_count_is_what_slurm_was_asked_for(cluster):
    show = "from nodewise.compat.setup_info import SlurmSetup; print(SlurmSetup().thread_count)"
    assert cluster.run(f"srun -n1 -c3 python -c '{show}'", nodes=1).out == "3\n"


def test_fields_that_do_not_fit_are_refused(monkeypatch):
    with pytest.raises(ValueError, match="RANK=2 does not fit WORLD_SIZE=2"):
        SetupInfo("1", 2, 2, 0, 1).establish_communication()
    assert (SlurmSetup().world_size, SlurmSetup().is_main_process()) == (1, True)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="made this rank 1 of 2"):
        SetupInfo("1", 2, 0, 0, 1).establish_communication()
