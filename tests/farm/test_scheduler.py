"""The scheduler of tasks, with runs that the test feeds by hand."""

import pickle

import nodewise as nw
from nodewise._tasks.fingerprint.reach import track
from nodewise._tasks.journal.resume import Journal
from nodewise._tasks.links.choose import choose_engine
from nodewise._tasks.options import Options
from nodewise._tasks.scheduling.item_keys import ItemKeys
from nodewise._tasks.scheduling.scheduler import Scheduler
from nodewise._tasks.scheduling.task_run import TaskRun
from nodewise._tasks.statistics import Statistics


def test_a_run_with_no_sink_keeps_its_results_in_its_journal(tmp_path):
    items = [-1, -2, -3]
    options = Options(abs, resume=tmp_path, workers_per_node=1, progress=False)
    statistics = Statistics(len(items))
    journal = Journal(tmp_path, track(abs, None, None, True), None, statistics)
    assert journal.begin()
    run = TaskRun(options.work(), options, statistics, journal)
    for index, key in enumerate(ItemKeys(None).of_all(items)):
        run.submit((index, items[index], key, pickle.dumps(items[index])))
    run.no_more = True
    Scheduler(choose_engine(options), run)
    run.wait()
    assert run.error is None
    assert list(nw.results(tmp_path)) == [1, 2, 3]


def test_a_long_map_leaves_turns_for_futures_and_for_other_maps():
    def endless():
        while True:
            yield -1

    with nw.Executor(workers_per_node=1) as executor:
        results = nw.imap(abs, endless(), engine=executor)
        assert next(results) == 1
        assert executor.submit(abs, -2).result() == 2
        assert nw.map(abs, range(-50, 0), engine=executor) == list(range(50, 0, -1))
        assert next(results) == 1
        results.close()


def test_a_stop_signal_ends_a_map_on_an_executor_and_leaves_its_futures(shell):
    shell.write(
        "job.py",
        """
        import os, signal, nodewise as nw
        from probe import report, wait_for

        def task(caller):
            os.kill(caller, signal.SIGTERM)
            wait_for(nw.should_stop)

        with nw.Executor(workers_per_node=2) as executor:
            future = executor.submit(lambda: wait_for(lambda: os.path.exists("stopped")) or "kept")
            try:
                nw.map(task, [os.getpid()], engine=executor)
            except nw.NodewiseError as error:
                open("stopped", "w").close()
                report(error=str(error), future=future.result())
        """,
    )
    shell.run("python job.py")
    (row,) = shell.reports()
    assert "A stop signal ended the run after 0 tasks" in row["error"] and row["future"] == "kept"
