"""What `nodewise submit` makes of its arguments, and its batch script run by bash alone."""

import os
import signal
import subprocess

import pytest
from harness import wait_for
from hypothesis import given
from hypothesis import strategies as st

from nodewise._base.processes import quote
from nodewise._jobs import following
from nodewise._schedulers import current
from nodewise._schedulers.slurm import answers, sbatch_options, submit


def directives(*words, env=None):
    script = submit.plan(words, ["true"], env or {}).script
    return [line.removeprefix("#SBATCH ") for line in script.splitlines() if line.startswith("#SBATCH")]


def test_we_add_no_resource_option():
    ours = ["--job-name=true", "--requeue", "--no-kill", "--open-mode=append", "--signal=B:USR1@120"]
    assert directives() == ours
    words = ["-N", "2", "--exclusive", "--mem", "4G", "-vp", "gpu", "-c4", ":", "-N1"]
    assert directives(*words) == [*ours, "-N 2", "--exclusive", "--mem=4G", "-vp gpu", "-c4", "hetjob", "-N1"]


def test_each_default_gives_way_to_the_user():
    theirs = ["-Jx", "--no-requeue", "--no-kill=off", "--open-mode=truncate", "--sig=USR2@30"]
    assert directives(*theirs) == theirs
    env = {"SBATCH_SIGNAL": "USR2", "SBATCH_NO_REQUEUE": "1", "SBATCH_JOB_NAME": "x"}
    assert directives(env=env) == ["--no-kill", "--open-mode=append"]


@pytest.mark.parametrize(
    ("words", "seconds"),
    [
        ("-t1", 60),
        ("-t 0:20", 60),
        ("--time 2:30", 180),
        ("--time=4:00:00", 14400),
        ("--time=1-2", 93600),
        ("--time=1-0:1:0", 86460),
        ("--time-min=3 --time=60", 180),
        ("--time=0", None),
        ("--time=UNLIMITED", None),
    ],
)
def test_the_warning_leaves_most_of_a_short_job_for_work(words, seconds):
    assert sbatch_options.time_limit(sbatch_options.parse(words.split()), {}) == seconds
    assert f"--signal=B:USR1@{min(120, (seconds or 480) // 4)}" in directives(*words.split())


def test_a_lead_longer_than_the_job_is_pointed_out(caplog):
    directives("-t1", "--signal=B:USR1@120")
    assert "120 s before the end of a job of 60 s" in caplog.text


@given(st.lists(st.binary().filter(lambda word: b"\0" not in word), min_size=1, max_size=4))
def test_any_argument_survives_bash(words):
    line = "printf '%s\\0' " + " ".join(quote(os.fsdecode(word)) for word in words)
    assert line.isprintable()
    assert subprocess.check_output(["bash", "-c", line]).split(b"\0")[:-1] == words


def test_what_belongs_to_the_submitting_job_is_dropped_and_settings_stay():
    settings = ["SLURM_CONF", "SBATCH_ACCOUNT", "NCCL_DEBUG", "OMPI_MCA_btl", "NODEWISE_LOST_AFTER", "HOME"]
    own_choice = ["SLURM_CPU_BIND", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES", "NODEWISE_RENDEZVOUS"]
    inherited = ["SLURM_JOB_ID", "SLURM_MEM_PER_CPU", "SRUN_DEBUG", "RANK", "MASTER_PORT", "PMIX_SERVER_URI2"]
    inherited += ["TORCHELASTIC_USE_AGENT_STORE", "NODEWISE_RUN_ID", "NODEWISE_TASK", "NODEWISE_CPUS"]
    assert list(submit.fresh_environment(dict.fromkeys(settings + own_choice + inherited, "1"))) == settings
    assert set(submit.fresh_environment(dict.fromkeys(settings + own_choice, "1"))) == {
        *settings,
        *own_choice,
    }


@pytest.mark.parametrize(
    ("state", "code", "status"),
    [
        ("COMPLETED", "0:0", 0),
        ("FAILED", "3:0", 3),
        ("CANCELLED", "0:15", 143),
        ("TIMEOUT", "0:0", 1),
        ("OUT_OF_MEMORY", "0:125", 137),
    ],
)
def test_only_a_completed_job_has_status_zero(state, code, status):
    (job,) = answers.from_scontrol(f"JobId=7 JobState={state} ExitCode={code}")
    assert job.status == status


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-N2 python train.py", "'python' is not an option of sbatch"),
        ("--exclusive job.sh -- true", "'job.sh' is not an option of sbatch"),
        ("-N2", "no command to submit"),
        ("-- -N2 true", "'-N2' is not a command"),
        ("--wrap true -- true", "--wrap='true' is not needed"),
        ("-J $'a\\nb' -- true", "line break"),
    ],
)
def test_bad_arguments_get_one_message(shell, arguments, message):
    result = shell.run(f"nodewise submit --dry-run {arguments}", status=1)
    assert message in result.err and "Traceback" not in result.err and result.out == ""


def test_without_slurm_the_next_step_is_named(shell):
    result = shell.run('PATH=$(dirname "$(command -v nodewise)") nodewise submit -- train.py', status=1)
    assert "sbatch is not on PATH" in result.err and "Did you mean `python train.py`?" in result.err


needs_proc = pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="Slurm's nodes run Linux")


@needs_proc
@pytest.mark.parametrize("first", [":", "trap : EXIT"])
def test_an_early_warning_waits_for_a_listener_behind_a_wrapper(shell, first):
    shell.write(
        "job.py",
        """
        import os
        import nodewise as nw
        from probe import report, wait_for

        report(started=True)
        wait_for(lambda: os.path.exists("warned"))
        wait_for(nw.should_stop)
        nw.requeue()
        """,
    )
    job = shell.start(f"""
        nodewise submit --dry-run -- bash -c '{first}; python job.py; exit $?' > job.sh
        exec bash job.sh
    """)
    wait_for(shell.reports)
    os.kill(job.pid, signal.SIGUSR1)
    shell.write("warned", "")
    job.wait(status=75)


def test_a_script_that_outlives_the_requeued_job_leaves_its_status_alone(shell):
    out = shell.run("""
        mkdir -p $NODEWISE_HOME/jobs/7
        outlive='test $SLURM_RESTART_COUNT = 1 || ! SLURM_RESTART_COUNT=1 bash job.sh'
        nodewise submit --no-snapshot --dry-run -- sh -c "$outlive" > job.sh
        SLURM_JOB_ID=7 SLURM_RESTART_COUNT=0 bash job.sh || cat $NODEWISE_HOME/jobs/7/exit
    """).out
    assert out == "0 1\n"


@needs_proc
def test_a_wrapper_with_a_trap_of_its_own_gets_the_warning(shell):
    shell.write("own.sh", "trap : EXIT\ntrap 'exit 7' USR1\ntouch started\nwhile :; do sleep 0.05; done")
    job = shell.start("nodewise submit --dry-run -- bash own.sh > job.sh; exec bash job.sh")
    wait_for((shell.folder / "started").exists)
    os.kill(job.pid, signal.SIGUSR1)
    job.wait(status=7)


@needs_proc
def test_a_command_that_does_not_listen_outlives_warnings_but_not_term(shell):
    command = "touch started; until test -e go; do sleep 0.05; done; touch alive; exec sleep 1000"
    job = shell.start(f"nodewise submit --dry-run -- bash -c '{command}' > job.sh; exec bash job.sh")
    wait_for((shell.folder / "started").exists)
    os.kill(job.pid, signal.SIGUSR1)
    os.kill(job.pid, signal.SIGUSR2)
    shell.write("go", "")
    wait_for((shell.folder / "alive").exists)
    os.kill(job.pid, signal.SIGTERM)
    job.wait(status=143)


@pytest.mark.parametrize(
    ("sacct", "status", "message"),
    [("echo '7|7|CANCELLED by 0|0:9|true'", 137, "ended: CANCELLED"), ("exit 1", 1, "status is unknown")],
)
def test_wait_outlasts_a_silent_controller_and_a_forgotten_job(shell, sacct, status, message):
    # The test cluster keeps no accounts and forgets no job, so these three are stand-ins.
    shell.write("bin/sbatch", "#!/bin/sh\necho 'Your site says hello'; echo 7")
    shell.write("bin/sacct", f"#!/bin/sh\n{sacct}")
    shell.write(
        "bin/squeue",
        """
        #!/bin/sh
        if mkdir asked 2>/dev/null; then echo 'Unable to contact slurm controller' >&2; exit 1; fi
        """,
    )
    result = shell.run("chmod +x bin/*; PATH=$PWD/bin:$PATH nodewise submit --wait -- true", status=status)
    assert result.out == "Submitted batch job 7\n"
    assert all(text in result.err for text in ("says hello", "Unable to contact", message))


def test_a_users_filters_for_squeue_and_scancel_do_not_hide_our_job(shell, monkeypatch):
    shell.write("squeue", '#!/bin/sh\n[ "$SQUEUE_PARTITION" ] || echo "node[1-2]"')
    shell.write("scancel", '#!/bin/sh\n[ "$SCANCEL_STATE" ] || touch "$0.done"')
    shell.run("chmod +x squeue scancel")
    monkeypatch.setenv("PATH", f"{shell.folder}:{os.environ['PATH']}")
    monkeypatch.setenv("SQUEUE_PARTITION", "other")
    monkeypatch.setenv("SCANCEL_STATE", "PENDING")
    assert current.queue().hosts("7") == ["node1", "node2"]
    current.queue().cancel("7")
    assert (shell.folder / "scancel.done").exists()


def test_a_failed_element_of_an_array_counts_after_the_controller_has_forgotten_it(scheduler, monkeypatch):
    scheduler.drive_time(monkeypatch)
    scheduler.memory = 10
    running = scheduler.add(id="71_0")
    scheduler.start(running)
    scheduler.end(scheduler.add(id="71_1"), "FAILED", exit_code=3)
    scheduler.kill_wait = 60
    scheduler.end(running)
    assert following.follow("71", "", following.LogCopier({}), appends=True) == 3


@pytest.mark.parametrize(
    ("command", "warning"),
    [
        ("bash job.sh", "#SBATCH lines in 'job.sh' have no effect"),
        ("env A=1 python trian.py", "'trian.py' is not a file"),
        ("env train.py --out new.py", None),
        ("env --config=new.py", None),
    ],
)
def test_a_mistake_is_pointed_out_before_the_job_has_queued(tmp_path, caplog, command, warning):
    (tmp_path / "job.sh").write_text("#!/bin/bash\n#SBATCH -N4\n")
    (tmp_path / "train.py").write_text("pass")
    submit.plan(["-D", str(tmp_path)], command.split(), {})
    assert warning in caplog.text if warning else not caplog.text
