"""Submitting from Python, and seeing jobs from the login node, on the real cluster."""

import json

import pytest

from nodewise._jobs import logged, receipts, record

SUBMIT = """
    import os, sys, time, nodewise as nw, pytest
    from dataclasses import dataclass

    @dataclass
    class Answer:
        value: int
        host: str

    class Oops(Exception):
        def __init__(self, a, b):
            super().__init__(f"{a} and {b}")

    def add(a, *, fn):
        print("adding")
        return Answer(a + fn, os.uname().nodename)

    def fail():
        raise Oops(1, 2)

    def again():
        if os.environ.get("SLURM_RESTART_COUNT"):
            return "second attempt"
        print("first attempt")
        nw.requeue(progress=1)

    slurm = nw.Slurm(time="5:00", mem="100M", comment="$(touch x); 'a b'", exclusive=False)
    good, bad, requeued = slurm.submit(add, 1, fn=2), slurm.submit(fail), slurm.submit(again)
    killed, command = slurm.submit(os._exit, 3), slurm.submit(["echo", "$HOME", ""])
    ranks = nw.Slurm(nodes=2, mem="100M").submit(nw.spawn, lambda: nw.all_gather(nw.detect().node_rank), per_node=2)
    held, unread = nw.Slurm(hold=True).submit(int), slurm.submit(str, 7)
    exited, gave_up = slurm.submit(sys.exit, 0), slurm.submit(sys.exit, 2)
    assert exited.result() is None
    with pytest.raises(nw.NodewiseError, match="FAILED, status 2"):
        gave_up.result()
    assert good.result() == Answer(3, "node1") and good.state() == "COMPLETED" and good.log() == "adding\\n"
    with pytest.raises(Oops, match="1 and 2") as caught:
        bad.result()
    assert "in fail" in caught.value.__notes__[0] and bad.state() == "FAILED"
    with pytest.raises(nw.NodewiseError, match="FAILED, status 3"):
        killed.result()
    assert command.result() is None and command.log() == "$HOME \\n"
    assert ranks.result() == [[0, 0, 1, 1]] * 4
    assert requeued.result() == "second attempt" and "first attempt" in requeued.log()
    with pytest.raises(TimeoutError, match="PENDING .JobHeldUser"):
        held.result(timeout=0.1)
    held.cancel()
    with pytest.raises(nw.NodewiseError, match="CANCELLED"):
        held.result()
    with pytest.raises(nw.NodewiseError, match="unrecognized option '--nonsense"):
        nw.Slurm(nonsense=1).submit(int)
    with pytest.raises(nw.NodewiseError, match="nodewise jobs"):
        nw.Submission(999).result()
    assert not os.path.exists("x")
    """


@pytest.mark.parametrize("accounting", [False, True])
def test_functions_and_commands_are_submitted_and_outlast_the_controllers_memory(cluster, accounting):
    cluster.write("submit.py", SUBMIT)
    result = cluster.run(
        """
        python submit.py
        sed -i '$a MinJobAge=2' "$SLURM_CONF"; scontrol reconfigure
        is_forgotten() { [[ ! $(squeue -h -t all) ]]; }; wait_for is_forgotten
        python -c 'import nodewise as nw; assert nw.Submission(8).result() == "7"'
        nodewise logs 1 > log
        nodewise jobs --json
        """,
        nodes=2,
        accounting=accounting,
        quick_requeue=True,
    )
    jobs = {job["id"]: job for job in json.loads(result.out)}
    assert [(jobs[id]["name"], jobs[id]["state"], jobs[id]["attempts"]) for id in "1234"] == [
        ("add", "COMPLETED", 1),
        ("fail", "FAILED", 1),
        ("again", "COMPLETED", 2),
        ("_exit", "FAILED", 1),
    ]
    assert jobs["4"]["reason"] == "it exited with status 3" and jobs["7"]["state"] == "CANCELLED"
    assert (cluster.folder / "log").read_text() == "adding\n"


def test_many_submissions_share_one_query_and_outlast_a_silent_controller(cluster):
    cluster.write(
        "bin/squeue", '#!/bin/sh\necho >> asked; test -e down && rm down && exit 1; exec /usr/bin/squeue "$@"'
    )
    cluster.write(
        "many.py",
        """
        import nodewise as nw, pathlib
        jobs = [nw.Slurm(hold=True).submit(["true"]) for _ in range(20)]
        assert {job.state() for job in jobs} == {"PENDING"} and len(pathlib.Path("asked").read_text()) <= 2
        job = nw.Slurm().submit(abs, -1)
        pathlib.Path("down").touch()
        assert job.result() == 1 and not pathlib.Path("down").exists()
        """,
    )
    cluster.run("chmod +x bin/squeue; PATH=$PWD/bin:$PATH SQUEUE_NAMES=other python many.py", nodes=1)


def test_a_running_job_shows_its_log_its_stacks_and_then_its_attempts(cluster):
    cluster.write(
        "train.py",
        """
        import os, nodewise as nw
        from probe import report, wait_for
        me = nw.detect()
        print("hello from attempt", me.restart_count)
        for _ in range(5):
            nw.barrier()
        if me.restart_count == 0 and me.rank == 1:
            raise ValueError("<b>bad</b> \\x1b[2J")
        nw.barrier()
        def rest_here():
            report(ready=True)
            wait_for(lambda: os.path.exists("go"))
        rest_here()
        """,
    )
    result = cluster.run(
        """
        nodewise submit -Q -N2 -J 'a|b' -o 'logs/%x-%j.out' -- nodewise run --restarts 1 train.py
        nodewise logs -f --rank 1 > followed &
        is_ready() { [[ $(grep -cs ready reports.jsonl) == 2 ]]; }; wait_for is_ready
        nodewise stacks > stacks; touch go; wait $!
        nodewise status 1 --html page.html > text; nodewise jobs > jobs
        if nodewise stacks 1 || nodewise status 77; then exit 1; fi
        nodewise status 1 --json
        mkdir 1; if nodewise status 1; then exit 1; fi
        """,
        nodes=2,
    )
    read = {
        name: (cluster.folder / name).read_text()
        for name in ("followed", "stacks", "page.html", "text", "jobs")
    }
    assert (
        "[rank 1] hello from attempt 0" in read["followed"]
        and "[rank 1] hello from attempt 1" in read["followed"]
    )
    assert "[rank 0]" not in read["followed"] and "rest_here" in read["stacks"]
    facts = json.loads(result.out)
    assert facts["state"] == "COMPLETED" and [each["outcome"] for each in facts["attempts"]] == [
        "failed",
        "finished",
    ]
    assert (facts["attempts"][0]["cause"]["rank"], facts["attempts"][0]["cause"]["host"]) == (1, "node2")
    assert "ValueError: <b>bad</b>" in read["text"] and "\x1b" not in read["text"]
    assert "&lt;b&gt;bad" in read["page.html"] and "<b>" not in read["page.html"]
    assert read["jobs"].splitlines()[1].split() == ["1", "a|b", "COMPLETED", "2"]
    assert all(
        words in result.err for words in ("has no stacks", "There is no job 77", "neither a map's journal")
    )


def test_an_array_fails_with_an_element_that_slurm_has_forgotten_and_has_only_its_own_logs(cluster):
    cluster.write("logs/999.out", "another job's")
    # An earlier job had the number that the first element will get.
    receipts.write("2", receipts.Receipt("earlier", 0, [], {}, True), reused=False)
    logged.CurveFile(record.folder("2")).write(logged.Curves({"earlier": [(1, 1.0)]}))
    cluster.write(
        "job.sh",
        'python -c "import nodewise as nw; nw.log(7, loss=$SLURM_ARRAY_TASK_ID + 0.5)"\n'
        'echo "element $SLURM_ARRAY_TASK_ID"; ((SLURM_ARRAY_TASK_ID)) || exit 3\n'
        "until test -e go; do sleep 0.1; done",
    )
    result = cluster.run(
        """
        nodewise submit -Q --array=0-1 --mem=10M -o 'logs/%j.out' -- bash job.sh
        is_forgotten() { [[ $(squeue -h -r -t all -o %i) == 1_1 ]]; }; wait_for is_forgotten
        touch go
        if python -c 'import nodewise as nw; nw.Submission(1).result()'; then exit 1; fi
        is_empty() { [[ ! $(squeue -h -t all) ]]; }; wait_for is_empty
        nodewise logs 1 | sort; nodewise logs 1_1
        nodewise status 1 --json --html page.html > status; nodewise status 1 > text; nodewise jobs --json > jobs
        python -c 'import nodewise as nw; nw.Submission("1_1").result()'
        """,
        nodes=1,
        conf=["MinJobAge=2"],
    )
    assert "FAILED, status 3" in result.err and result.out == "element 0\nelement 1\nelement 1\n"
    read = {name: (cluster.folder / name).read_text() for name in ("status", "text", "jobs", "page.html")}
    for rows in json.loads(read["status"])["elements"], json.loads(read["jobs"]):
        assert [(row["id"], row["state"], row["last_logged"]) for row in rows] == [
            ("1_0", "FAILED", {"loss": 0.5}),
            ("1_1", "COMPLETED", {"loss": 1.5}),
        ]
    assert read["text"].splitlines()[-1].split() == ["1_1", "COMPLETED", "1", "step", "7", "1.5"]
    assert read["page.html"].count('class="line run') == 2


def test_a_job_from_plain_sbatch_is_not_taken_for_an_earlier_one_with_its_id(cluster):
    cluster.write(
        "first.py",
        """
        import os, nodewise as nw
        slurm = nw.Slurm(output="old-%j.log", export="ALL,A=hunter2")
        jobs = [slurm.submit(lambda: print("old") or os.environ["A"]) for _ in range(3)]
        assert [job.result() for job in jobs] == ["hunter2"] * 3
        """,
    )
    script = (
        "python first.py; scontrol write batch_script 1 - | grep -c hunter2; ! grep -r hunter2 .state/jobs"
    )
    assert cluster.run(script, nodes=1).out == "1\n"
    script = """
        for job in 1 2 3; do sbatch -Q --wrap 'echo new'; done
        python -c 'import nodewise as nw; print(nw.Submission(1).result(), nw.Submission(2).result())'
        while squeue -h | grep -q .; do sleep 0.1; done
        nodewise logs 3

        # A requeue renews Slurm's time of submission, and the job is still the same.
        python -c 'import nodewise as nw; nw.Slurm().submit(str, "kept").result()'
        ended=$(date +%s); until (($(date +%s) > ended)); do sleep 0.1; done
        scontrol requeuehold 4
        nodewise jobs > /dev/null
        grep -c '"confirmed": [1-9]' .state/jobs/4/submission.json
    """
    assert cluster.run(script, nodes=1).out.splitlines() == ["None None", "new", "1"]


def test_a_folder_named_like_a_logs_field_and_an_earlier_jobs_log_hide_nothing(cluster):
    cluster.write("run%j 100%/slurm-1.out", "an earlier job\n")
    script = """
        cd run*
        nodewise submit -Q --wait -- echo one; nodewise logs 1
        nodewise submit -Q --wait -o logs/%j.txt -- echo two; nodewise logs; cat logs/2.txt
    """
    assert cluster.run(script, nodes=1).out.split() == ["one"] * 2 + ["two"] * 3


def test_a_driver_shows_all_its_maps_and_a_worker_job_its_stacks(cluster):
    cluster.write(
        "driver.py",
        """
        import os, nodewise as nw
        from probe import wait_for

        def rest_here(item):
            open("started", "w").close()
            wait_for(lambda: os.path.exists("go"))

        nw.map(abs, range(3), progress=False)
        nw.map(rest_here, range(2), engine=nw.Slurm(mem="500M"), progress=False)
        nw.map(abs, [], progress=False)
        print("all done")
        """,
    )
    result = cluster.run(
        """
        nodewise submit -Q --wait --mem=500M -- python driver.py > /dev/null &
        wait_for test -e started
        nodewise stacks 2 > stacks; touch go; wait $!
        nodewise logs; nodewise status 1
        """,
        nodes=2,
    )
    assert "in rest_here" in (cluster.folder / "stacks").read_text()
    assert result.out.startswith("all done\n") and "COMPLETED: 5/5 tasks, 2 maps" in result.out
