"""The public names are a promise: this list may grow, and nothing on it may change."""

import inspect

import nodewise as nw

MAP = (
    "fn items * resume key on_change version ignore redo setup batch_size retries task_timeout grace "
    "workers_per_node cpus_per_task gpus_per_task mem_per_task log_dir engine progress"
)
FUNCTIONS = {
    "Checkpoints": "folder state * per_rank keep best copies keep_every mirror mirror_every skip_bad",
    "Executor": "engine",
    "Hosts": "hosts * inside python",
    "Run": "folder",
    "Slurm": "* jobs snapshot inside python",
    "Submission": "id",
    "all_gather": "value",
    "alone": "",
    "barrier": "* timeout",
    "broadcast": "value src",
    "detect": "env",
    "ensure": "path build * overwrite",
    "filesystem": "path",
    "first": "* per timeout",
    "imap": MAP,
    "init": "* device backend group_timeout rendezvous watchdog",
    "is_main": "",
    "log": "step",
    "map": MAP,
    "once": "fn * per timeout",
    "prepare": "objects * even split mesh",
    "reduce": "values op",
    "requeue": "* progress",
    "results": "folder",
    "should_stop": "",
    "shutdown": "",
    "spawn": "fn args * per_node simulate_nodes restarts spares min_nodes stall_after hosts inside python",
    "start": "fn items * resume engine",
}
ERRORS = ["Diverged", "NodewiseError", "OutOfStep", "RankLost", "TasksFailed"]


def test_the_public_names_and_their_arguments():
    assert sorted(nw.__all__) == sorted([*FUNCTIONS, *ERRORS, "Job", "Placement"])
    assert all(issubclass(getattr(nw, name), nw.NodewiseError) for name in ERRORS)
    for name, wanted in FUNCTIONS.items():
        parameters = inspect.signature(getattr(nw, name)).parameters.values()
        positional = [
            each.name for each in parameters if each.kind not in (each.KEYWORD_ONLY, each.VAR_KEYWORD)
        ]
        keywords = [each.name for each in parameters if each.kind == each.KEYWORD_ONLY]
        assert [*positional, *(["*", *keywords] if keywords else [])] == wanted.split(), name


def test_importing_changes_nothing_and_one_process_needs_no_extra(shell):
    shell.write(
        "job.py",
        """
        import atexit, os, signal, sys, threading

        def state():
            handlers = [signal.getsignal(number) for number in signal.valid_signals()]
            files = os.listdir("/proc/self/fd")
            return dict(os.environ), handlers, files, threading.enumerate(), atexit._ncallbacks(), sys.excepthook

        before, modules = state(), set(sys.modules)
        import nodewise as nw
        assert state() == before
        assert {name.partition(".")[0] for name in set(sys.modules) - modules} - sys.stdlib_module_names == {"nodewise"}

        nw.once(nw.barrier)()
        assert nw.map(abs, [-1]) == [1] and nw.ensure("made", os.mkdir).is_dir()
        assert not {"torch", "dask", "distributed"} & set(sys.modules)
        """,
    )
    shell.run("python job.py")
