"""Goodput, the page at its largest, pruning, and `nw.Slurm`'s words."""

import datetime
import os
import random
import resource
import sys
from html.parser import HTMLParser

import msgspec
import pytest

import nodewise as nw
from nodewise._base.files import replace
from nodewise._base.home import home
from nodewise._jobs import logs, receipts, record, report, sending, submission
from nodewise._jobs.record import Attempt, Event, Save, Split
from nodewise._recovery import notes
from nodewise._reports import job_page, job_text
from nodewise._schedulers.slurm import submit
from nodewise._watch.watcher import Watcher

ROW = {"id": "7", "name": "x", "state": "COMPLETED", "step": 9, "tasks_done": None, "maps": 0, "reason": None}


def attempt(started, seen, outcome, *saves, requeue=0, resumed=0):
    """It takes 10 s to start."""
    times = {"started": started, "first_step": started + 10, "last_progress": seen, "seen": seen}
    return Attempt(
        requeue=requeue, outcome=outcome, resumed=resumed, saves=[Save(*each) for each in saves], **times
    )


@pytest.mark.parametrize(
    ("attempts", "kept", "seconds"),
    [
        ([attempt(0, 100, "finished")], 90, 100),
        ([attempt(0, 100, "failed"), attempt(100, 200, "finished")], 90, 200),
        ([attempt(0, 100, "failed", (4, 50)), attempt(110, 200, "finished", resumed=4)], 40 + 80, 200),
        (
            [attempt(0, 100, "failed", (4, 50), (8, 90)), attempt(100, 200, "finished", resumed=4)],
            40 + 90,
            200,
        ),
        (
            [attempt(0, 100, "unfinished", (9, 100)), attempt(900, 1000, "finished", requeue=1, resumed=9)],
            180,
            200,
        ),
        ([attempt(0, 100, "unfinished", (9, 100)), attempt(900, 1000, "finished", requeue=1)], 90, 200),
        ([attempt(0, 100, None, (4, 50))], 40, 100),
    ],
    ids=["unbroken", "no save", "restart", "last save lost", "queue time", "disks wiped", "killed"],
)
def test_goodput_counts_only_steps_that_were_kept(attempts, kept, seconds):
    facts = report.with_attempts(ROW, attempts)
    assert facts["seconds"] == seconds and facts["goodput"] == pytest.approx(kept / seconds)


def test_an_orderly_stop_is_recorded_before_its_requeue_can_end_the_launcher(tmp_path):
    writer = record.Writer(tmp_path)
    watcher = Watcher(60, writer, 0, print)
    watcher.hear_news("unfinished", 0)
    writer.close()
    (stored,) = record.read(tmp_path)
    assert job_text.ending_of(msgspec.to_builtins(stored), False) == "stopped in good order"
    stored.cause = record.event("signal", "It got SIGUSR1.")
    assert job_text.ending_of(msgspec.to_builtins(stored), False) == "stopped in good order. It got SIGUSR1."


def test_the_page_of_1000_ranks_and_100_attempts_is_small_and_names_the_slow_node():
    rng, attempts = random.Random(0), []
    for number in range(100):
        saves = [(10 * number + step, 1000 * number + 90 * step) for step in range(1, 11)]
        each = attempt(1000 * number, 1000 * number + 990, "failed", *saves, resumed=10 * number)
        each.hosts = [f"node{rank // 8}" for rank in range(1000)]
        each.splits = [
            Split(1, 95, 4, 0) if rank == 333 else Split(1, 40 + rng.random(), 59, 0) for rank in range(1000)
        ]
        each.cause = Event("error", each.seen, "rank 9 on <script> failed:\n  KeyError: 1", 9, "<script>")
        attempts.append(each)
    body = job_page.render("7", report.with_attempts(ROW, attempts))
    parser, tags = HTMLParser(), set()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.feed(body)
    assert len(body) < 150_000 and not tags & {"script", "a", "img", "link"}
    assert "waited for 1 rank on node41" in body and "&lt;script&gt; (100 times)" in body


def test_old_jobs_are_pruned_unless_they_are_live_or_have_a_result_to_collect(tmp_path):
    for job, files in {
        "1": [],
        "2": [],
        "3": ["outcome.pickle"],
        "4": ["outcome.pickle", "collected"],
        "5": [],
    }.items():
        (tmp_path / job).mkdir()
        for name in files:
            (tmp_path / job / name).touch()
        receipts.write(job, receipts.Receipt("x", 0, [], {}, True, call=str(tmp_path / job)), reused=False)
        (record.folder(job) / "exit").write_text("0 0")
        if job != "5":
            os.utime(record.folder(job), (0, 0))
    receipts.prune(live={"2"})
    assert sorted(receipts.known_jobs()) == ["2", "3", "5"] and not (tmp_path / "4").exists()


def test_pruning_and_a_reused_id_leave_the_users_files_in_the_home_alone():
    root = home()
    theirs = [
        "jobs/mine/exit",
        "jobs/5/tasks",
        "jobs/6/results.csv",
        "jobs/7/results.csv",
        "snapshots/best/a.pt",
    ]
    theirs += [f"snapshots/{'b' * 24}/a.pt", "named_by_a_receipt/a.pt"]
    ours = ["jobs/6/exit", "jobs/local-ab/record-0-0-ab.json", f"snapshots/{'a' * 24}/sitecustomize.py"]
    for name in theirs + ours:
        replace(root / name, b"0 0")
    receipt = receipts.Receipt("x", 0, [], {}, True, call=str(root / "named_by_a_receipt"))
    receipts.write("6", receipt, reused=False)
    receipts.write("7", receipt, reused=True)
    (root / "jobs/7/exit").write_text("0 0")
    for path in root.glob("*/*"):
        os.utime(path, (0, 0))
    receipts.prune(live=[])
    assert {str(path.relative_to(root)) for path in root.glob("*/**/*") if path.is_file()} == set(theirs)


def test_a_job_from_plain_sbatch_does_not_take_an_earlier_jobs_notes_for_its_own(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("NODEWISE_RUN_BATCH", "7")
    notes.leave(notes.PROGRESS, "900")
    notes.leave("exit", "0 0")
    assert notes.find(notes.PROGRESS) == "900"
    monkeypatch.delenv("NODEWISE_RUN_BATCH")
    assert notes.find(notes.PROGRESS) is None
    notes.leave(notes.PROGRESS, "1")
    assert notes.find(notes.PROGRESS) == "1"


def test_a_function_that_does_not_fit_in_the_home_leaves_nothing():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    root = home()
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, before[1]))
    try:
        with pytest.raises(nw.NodewiseError, match="Cannot store the function"):
            submission._store(bytes(2 << 20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert os.listdir(root / "calls") == []


def test_a_log_or_a_command_beyond_its_limit_is_refused(tmp_path):
    with open(tmp_path / "log", "wb") as log:
        log.seek(logs.MOST_BYTES)
        log.write(b"\nlast line")
    receipts.write("7", receipts.Receipt("x", 0, [log.name], {}, True), reused=False)
    with pytest.raises(nw.NodewiseError, match=r"256 MiB.*nodewise logs 7"):
        logs.text("7")
    assert logs.tail("7", 1) == "last line"
    with pytest.raises(nw.NodewiseError, match="the limit is 2 MiB"):
        sending.prepare([], ["bash", "-c", "x " * (2 << 20)], snapshot=False)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (["TOKEN=hunter2", "python", "-m", "train"], "python"),
        (["python", "-m", "train", "--token=hunter2.sh"], "python"),
        (["bash", "-c", "export KEY=hunter2; python train.py"], "train"),
        (["bash", "-c", "login --password hunter2 && python train.py"], "train"),
        (["python", "src/my train.py", "--token", "hunter2"], "my_train"),
        (["python", "lr=0.1/train.py"], "python"),
    ],
)
def test_a_jobs_name_holds_no_setting(command, name):
    assert submit.job_name(command) == name


def test_errors_and_records_name_settings_without_their_values(monkeypatch):
    assert repr(nw.Slurm(export="ALL,A=hunter2", mem="1G")).endswith("--export=ALL,A=*** --mem=1G>")
    for refused in (
        lambda: nw.Slurm(export={"A": "hunter2"}),
        lambda: nw.Slurm(export="A=hunter2\n"),
        lambda: nw.Slurm(wrap="login --password hunter2"),
        lambda: nw.Slurm.from_words(["A=hunter2"]),
        lambda: nw.Slurm().submit(["login", "hunter2", 3]),
        lambda: sending.prepare([], ["--token=hunter2"], snapshot=False),
    ):
        with pytest.raises(nw.NodewiseError) as caught:
            refused()
        assert "hunter2" not in str(caught.value)
    monkeypatch.setenv("HF_TOKEN", "variable")
    monkeypatch.setattr(sys, "argv", ["run", "--token=joined", "--password", "separate", "--model", "resnet"])
    text = record.event("error", "resnet: variable joined separate https://me:pass@host/a").text
    assert text == "resnet: *** *** *** https://***@host/a"


def test_keywords_become_sbatchs_words():
    hour = datetime.timedelta(hours=1, seconds=5)
    slurm = nw.Slurm(
        cpus_per_task=4, exclusive=True, hold=False, qos=None, nice=0, partition=["a", "b"], time=hour
    )
    assert slurm.words == ["--cpus-per-task=4", "--exclusive", "--nice=0", "--partition=a,b", "--time=60:05"]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: nw.Slurm(jobs=0), "jobs=0"),
        (lambda: nw.Slurm(comment="a\n#SBATCH -N9"), "line break"),
        (lambda: nw.Slurm(mem={"a": 1}), "mem="),
        (lambda: nw.Slurm().submit("python train.py"), "a command such as"),
        (lambda: nw.Slurm().submit(print, (each for each in "a")), "Cannot pickle print"),
        (lambda: nw.Slurm(array="0-9").submit(print), "nw.map"),
        (lambda: nw.Submission("../x"), "a job's number"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_submitted(call, words):
    with pytest.raises(nw.NodewiseError, match=words):
        call()
