"""A real read, filter and write pipeline, beside datatrove's local executor."""

import json
from collections import Counter

import pytest

TASKS = 12

PIPELINE = f"""
    import os, socket
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.filters import LambdaFilter
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter
    from probe import report, wait_for
    from nodewise.compat.datatrove import NodewisePipelineExecutor

    def make(executor, name, hook=lambda task: None, source="input", **options):
        def note(data, rank, world_size):
            report(run=name, rank=rank, host=socket.gethostname(), pid=os.getpid(), job=os.environ.get("SLURM_JOB_ID"))
            hook(rank)
            yield from data

        steps = [
            JsonlReader(source), note, LambdaFilter(lambda document: "keep" in document.text),
            JsonlWriter(f"{{name}}/output", compression=None),
        ]
        return executor(steps, tasks={TASKS}, **{{"logging_dir": f"{{name}}/logging", **options}})
"""


@pytest.fixture(autouse=True)
def _corpus(tmp_path):
    (tmp_path / "input").mkdir()
    for shard in range(TASKS):
        lines = [
            {"id": f"{shard}-{n}", "text": f"{'drop' if n % 3 else 'keep'} {n}"} for n in range(10 + shard)
        ]
        (tmp_path / f"input/{shard:02}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def run(runner, launcher, body, **options):
    runner.write("pipeline.py", PIPELINE)
    runner.write(
        "main.py", "from pipeline import *\n" + "".join(line.strip() + "\n" for line in body.splitlines())
    )
    return runner.run(launcher, **options)


def outcome(folder):
    """The output's contents, the names in the logging folder, and the merged totals."""
    totals = [
        (
            step["name"],
            {key: each["total"] if isinstance(each, dict) else each for key, each in step["stats"].items()},
        )
        for step in json.loads((folder / "logging/stats.json").read_text())
    ]
    names = sorted(str(path.relative_to(folder)) for path in (folder / "logging").rglob("*"))
    names = [name for name in names if not name.endswith(".journal")]
    return {path.name: path.read_bytes() for path in (folder / "output").iterdir()}, names, totals


def tasks_of(runner, name):
    return [row["rank"] for row in runner.reports(run=name)]


def test_one_job_uses_every_core_of_three_nodes_and_gives_the_local_executors_files(cluster):
    # No task ends until all have begun, which takes every core at once.
    body = f"""
        make(LocalPipelineExecutor, "theirs", workers=1).run()
        os.mkdir("begun")
        meet = lambda task: (os.mkdir(f"begun/{{task}}"), wait_for(lambda: len(os.listdir("begun")) == {TASKS}))
        make(NodewisePipelineExecutor, "ours", meet, mem_per_task=lambda task: (task + 1) << 20).run()
    """
    submit = """
        sbatch -N3 --exclusive -o log --wrap 'python main.py; echo $? >status'
        wait_for test -s status  # sbatch --wait looks ever more rarely
        cat log; exit $(cat status)
    """
    run(cluster, submit, body)
    rows = cluster.reports(run="ours")
    assert Counter(host for host, _ in {(row["host"], row["pid"]) for row in rows}) == {
        f"node{n}": 4 for n in "123"
    }
    assert [(row["rank"], row["job"]) for row in rows] == [(task, "1") for task in range(TASKS)]
    assert outcome(cluster.folder / "ours") == outcome(cluster.folder / "theirs")
    assert len(outcome(cluster.folder / "ours")[0]) == TASKS


def test_it_finishes_a_run_that_another_executor_began_and_one_in_which_a_task_failed(shell):
    body = """
        import pytest, nodewise as nw
        make(LocalPipelineExecutor, "theirs", workers=1).run()
        make(LocalPipelineExecutor, "half", workers=1, local_tasks=5).run()
        assert make(NodewisePipelineExecutor, "half").run().stats[1]["total"].total == sum(range(10, 22))
        assert make(NodewisePipelineExecutor, "half").run() is None
        failing = make(NodewisePipelineExecutor, "failed", lambda task: 1 / (task - 7))
        with pytest.raises(nw.TasksFailed) as caught: failing.run()
        assert [failure.item for failure in caught.value.failures] == [7]
        make(NodewisePipelineExecutor, "failed", on_change="accept").run()
        with pytest.raises(ValueError, match="workers=0"): make(NodewisePipelineExecutor, "refused", workers=0)
    """
    run(shell, "python main.py && merge_stats half/logging/stats -o merged.json", body)
    assert tasks_of(shell, "half") == list(range(TASKS))
    assert tasks_of(shell, "failed") == sorted([*range(TASKS), 7])
    assert (
        outcome(shell.folder / "half") == outcome(shell.folder / "failed") == outcome(shell.folder / "theirs")
    )
    assert len(json.loads((shell.folder / "merged.json").read_text())) == 3


def test_at_the_time_limit_the_job_is_requeued_and_status_opens_the_folder(cluster):
    body = """
        hold = lambda task: task < 6 or "SLURM_RESTART_COUNT" in os.environ or wait_for(bool)
        make(NodewisePipelineExecutor, "ours", hold).run()
    """
    submit = """
        nodewise submit -c2 -o log -- python main.py
        wait_for grep -q '"rank": 7' reports.jsonl
        scancel -b -s USR1 1
        wait_for test -e ours/logging/stats.json
        wait_for sh -c 'scontrol show job 1 | grep -q JobState=COMPLETED'
        nodewise status ours/logging --json
    """
    runs = json.loads(run(cluster, submit, body, nodes=1, quick_requeue=True).out.partition("\n")[2])["runs"]
    assert [(each["state"], each["done"]) for each in runs] == [("stopped", 6), ("finished", 6)]
    assert tasks_of(cluster, "ours") == sorted([*range(TASKS), 6, 7])


def test_worker_jobs_share_the_tasks_within_the_cap_on_workers(cluster):
    body = """
        import functools, nodewise as nw
        os.mkdir("begun")
        meet = lambda task: (os.makedirs(f"begun/{task}", exist_ok=True), wait_for(lambda: os.listdir("begun")[1:]))
        make = functools.partial(make, ignore="begun")
        make(NodewisePipelineExecutor, "ours", meet, workers=2, engine=nw.Slurm(jobs=3, cpus_per_task=2)).run()
        os.unlink("ours/logging/completions/00005")
        make(NodewisePipelineExecutor, "ours", meet).run()
    """
    run(cluster, "python main.py", body, nodes=1)
    assert tasks_of(cluster, "ours") == sorted([*range(TASKS), 5])  # datatrove's marks say what is done
    workers = {(row["job"], row["pid"]) for row in cluster.reports(run="ours") if row["job"]}
    assert len(workers) == len(dict(workers)) == 2 and len(outcome(cluster.folder / "ours")[0]) == TASKS


def test_under_srun_each_task_runs_once_after_its_dependencies_within_the_cap_on_workers(cluster):
    body = """
        first = make(LocalPipelineExecutor, "first", workers=1)
        second = make(NodewisePipelineExecutor, "second", source="first/output", depends=first, workers=1)
        options = {"depends": second, "workers": 2, "logging_dir": None}
        make(NodewisePipelineExecutor, "third", source="second/output", **options).run()
    """
    run(cluster, "srun -N2 --ntasks-per-node=2 python main.py", body, nodes=2)
    for name, cap in ("first", 1), ("second", 1), ("third", 2):
        assert tasks_of(cluster, name) == list(range(TASKS))
        assert len({(row["host"], row["pid"]) for row in cluster.reports(run=name)}) <= cap
    assert outcome(cluster.folder / "second")[0].keys() == outcome(cluster.folder / "first")[0].keys()
    [logging_dir] = (cluster.folder / "logs").iterdir()
    assert len(list((logging_dir / "completions").iterdir())) == TASKS


def test_a_run_goes_on_only_while_each_finished_task_has_the_same_files(shell):
    body = """
        import pytest, shutil
        def ours(): return make(NodewisePipelineExecutor, "run", workers=1)
        ours().run()
        more = ours(); more.tasks += 1
        with pytest.raises(ValueError, match="had tasks=12, not 13"): more.run()
        shutil.copy("input/00.jsonl", "input/00a.jsonl")
        with pytest.raises(ValueError, match="had other input files"): ours().run()
        os.rename("input/00a.jsonl", "input/12.jsonl"); os.remove("run/logging/completions/00000")
        ours().run()
        shutil.rmtree("input")
        assert ours().run() is None
    """
    run(shell, "python main.py", body)
    assert tasks_of(shell, "run") == [0, *range(TASKS)]
    assert "_engine" not in (shell.folder / "run/logging/executor.json").read_text()


def test_an_edit_to_a_step_or_an_input_reruns_its_tasks_and_leaves_no_old_output(shell):
    shell.write(
        "main.py",
        """
        import pathlib, shutil, pytest
        from datatrove.executor import LocalPipelineExecutor
        from datatrove.pipeline.filters import LambdaFilter, SamplerFilter
        from datatrove.pipeline.readers import JsonlReader
        from datatrove.pipeline.writers import JsonlWriter
        from nodewise.compat.datatrove import NodewisePipelineExecutor

        def run(least, executor=NodewisePipelineExecutor, **options):
            # It gives the numbers of the tasks that ran, and of the outputs.
            steps = [
                JsonlReader("input"), SamplerFilter(1.0),
                LambdaFilter(lambda document: int(document.text.split()[1]) >= least), JsonlWriter("output"),
            ]
            before = {path: path.stat().st_mtime_ns for path in pathlib.Path().glob("state/stats/*")}
            executor(steps, tasks=12, workers=1, logging_dir="state", **options).run()
            ran = [path for path in pathlib.Path().glob("state/stats/*") if before.get(path) != path.stat().st_mtime_ns]
            return len(ran), len(list(pathlib.Path("output").iterdir()))

        assert run(0, LocalPipelineExecutor) == (12, 12) and run(0) == (0, 12)
        assert run(1, retries=1) == (12, 12)
        assert run(19) == (12, 2)
        shutil.rmtree("state/logs")
        with open("input/03.jsonl", "a") as file:
            file.write('{"text": "new 50"}\\n')
        assert run(19) == (1, 3)
        pathlib.Path("output/00011.jsonl.gz").unlink()
        assert run(19) == (1, 3) and run(19, redo=lambda task: task < 2) == (2, 3)
        with pytest.raises(Exception, match="least in .* changed"): run(5, on_change="error")
        with pytest.raises(ValueError, match="no option setup"): run(19, setup=print)
        """,
    )
    shell.run("python main.py")
