"""`nodewise submit` on the real cluster."""

import pytest

ARGUMENTS = ["a b", "", "it's", '"$HOME" `id` $(id)', "--wait", "--", "*", "é\r\n#SBATCH -N9", "back\\"]

SHOW = """
    import os, sys
    import nodewise as nw
    from probe import report

    place = nw.detect()
    cpus = int(os.environ["SLURM_CPUS_ON_NODE"])
    report(rank=place.rank, size=place.world_size, cpus=cpus, job=place.job_id, arguments=sys.argv[1:])
    """


def test_options_and_arguments_arrive_intact_also_from_a_kept_script(cluster):
    cluster.write("show.py", SHOW)
    cluster.write("arguments", "".join(f"{word}\0" for word in ARGUMENTS))
    name = 'my "job" #1 \\ it\'s'
    result = cluster.run(
        """
        mapfile -d '' arguments < arguments
        nodewise submit -N2 -J "$NAME" --wait -- srun python show.py "${arguments[@]}"
        nodewise submit -N2 -J "$NAME" --dry-run -- srun python show.py "${arguments[@]}" > job.sh
        sed -i 's/^#SBATCH -N2/#SBATCH -N3/' job.sh
        sbatch job.sh
        wait_for eval 'scontrol show job 2 | grep -q JobState=COMPLETED'
        squeue -h -t all -o '%D %j' -S i > jobs
        """,
        env={"NAME": name},
    )
    assert (cluster.folder / "jobs").read_text().splitlines() == [f"2 {name}", f"3 {name}"]
    assert [row["arguments"] for row in cluster.reports()] == [ARGUMENTS] * 5
    assert "job 1 ended: COMPLETED" in result.err


def test_a_job_submitted_from_a_one_cpu_step_gets_its_own_cpus_and_ranks(cluster):
    cluster.write("show.py", SHOW)
    cluster.run("""
        RANK=0 WORLD_SIZE=1 OMP_NUM_THREADS=1 srun -N1 -n1 -c1 --mem-per-cpu=100 -w node1 \\
          nodewise submit --wait -N2 --ntasks-per-node=2 -c2 --mem=1000 -- \\
          bash -c 'test -z "$OMP_NUM_THREADS" && srun -c2 python show.py'
    """)
    assert [(row["rank"], row["size"], row["cpus"], row["job"]) for row in cluster.reports()] == [
        (rank, 4, 4, "2") for rank in range(4)
    ]


def test_the_status_is_known_without_sacct_and_a_refusal_is_slurms_own(cluster):
    result = cluster.run("""
        if sacct &>/dev/null; then exit 9; fi
        nodewise submit --wait -o logs/%x.%j.out -e logs/%4j.err -- \\
          sh -c 'echo to out; echo to err >&2; exit 3' || echo "status $?"
        nodewise submit -Q --wait --array=4,6 -- sh -c 'echo element $SLURM_ARRAY_TASK_ID' | sort
        sbatch --mem=1T --wrap true 2> theirs || true
        nodewise submit --mem=1T --wait -- true 2> ours || echo "status $?"
        nodewise submit --parsable --hold -- true > /dev/null
        sbatch --parsable --hold --wrap true > /dev/null
        squeue -h -t pending -o '%c %C %D %m %l %b %h' > asked
    """)
    lines = ["Submitted batch job 1", "to out", "status 3", "element 4", "element 6", "status 1"]
    assert result.out.splitlines() == lines
    assert "to err\n" in result.err and "job 1 ended: FAILED, status 3" in result.err
    assert "not visible" not in result.err
    assert (cluster.folder / "ours").read_text() == (cluster.folder / "theirs").read_text() != ""
    ours, plain = (cluster.folder / "asked").read_text().splitlines()
    assert ours == plain


def test_a_script_that_was_edited_in_the_queue_runs_as_submitted(cluster):
    cluster.write("edited.py", "print('old')")
    cluster.write("same.py", "print('same')")
    cluster.run("""
        nodewise submit --hold --wait -- python edited.py > edited.log &
        wait_for grep -q Submitted edited.log
        echo "print('new')" > edited.py
        scontrol release 1
        wait $!
        nodewise submit --wait -- python same.py > same.log
    """)
    assert (cluster.folder / "edited.log").read_text().endswith("uses it as submitted.\nold\n")
    assert (cluster.folder / "same.log").read_text() == "Submitted batch job 2\nsame\n"


def test_wait_skips_an_old_log_and_leaves_the_job_alone_on_ctrl_c(cluster):
    cluster.write("slurm-1.out", "an earlier job\n")
    result = cluster.run("""
        set -m
        nodewise submit --wait -- sh -c 'echo this job; sleep 1000' > seen &
        wait_for grep -q 'this job' seen
        kill -INT $!
        wait $! || echo "status $?"
        squeue -h -o %T
    """)
    assert result.out.splitlines() == ["status 130", "RUNNING"] and "scancel 1" in result.err
    assert (cluster.folder / "seen").read_text() == "Submitted batch job 1\nthis job\n"


@pytest.mark.parametrize("command", ["srun python job.py", "srun sh -c 'python job.py; exit $?'"])
def test_a_warning_reaches_ranks_behind_srun_and_kills_nothing_on_its_way(cluster, command):
    cluster.write(
        "job.py",
        """
        import os, time
        import nodewise as nw
        from probe import report, wait_for

        rank = nw.detect().rank
        open(f"started{rank}", "w").close()
        wait_for(lambda: os.path.exists("warned"))
        time.sleep(0.5)  # for a warning that was passed on too early to do its harm
        if rank == 0:
            wait_for(lambda: os.path.exists("listening"))
        else:
            with nw.alone():
                nw.should_stop()
            open("listening", "w").close()
        wait_for(nw.should_stop)
        report(rank=rank)
        nw.requeue()
        """,
    )
    script = f"""
        nodewise submit -N2 --no-requeue --wait -- {command} &
        wait_for test -e started0 -a -e started1
        scancel --batch --signal=USR1 1
        touch warned
        wait $!
    """
    assert "without --requeue" in cluster.run(script, status=75, nodes=2).out
    assert cluster.reports() == [{"rank": 0}, {"rank": 1}]
