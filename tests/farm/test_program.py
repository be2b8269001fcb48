"""Workers run the code and the values that the caller had at the call, and each task has its own draws."""

import pytest

from nodewise._tasks import library_settings


def run(shell, script, **modules):
    """What the script passed to `report`, as one dict."""
    for name, text in modules.items():
        shell.write(f"{name}.py", text)
    shell.write("job.py", script)
    shell.run("python -B job.py")
    return {name: value for report in shell.reports() for name, value in report.items()}


def test_tasks_see_what_the_script_did_to_its_modules(shell):
    lib = """
        import dataclasses, functools, json, os, threading
        CONFIG = {"scale": 1}
        SHARED = {"lock": threading.Lock(), "size": 1}
        REGISTRY = {}
        MISSING = object()
        PID = os.getpid()
        codec = json

        @dataclasses.dataclass
        class Settings:
            rate: int = 1
        settings = Settings()

        class Model:
            width = 1
            def run(self): return "old"

        def helper(): return "old"

        @functools.cache
        def cached(): return helper()

        def with_default(n=1): return n

        def look(item):
            with SHARED["lock"]:
                return dict(
                    config=CONFIG["scale"], beside_a_lock=SHARED["size"], attribute=settings.rate, width=Model.width,
                    method=Model().run(), helper=cached(), registered=REGISTRY["new"](), default=with_default(),
                    sentinel=item is MISSING or CONFIG["none"] is MISSING, own_place=PID == os.getpid(),
                    module=codec.__name__,
                )
    """
    script = """
        import lib, pickle, nodewise as nw
        from probe import report
        lib.CONFIG.update(scale=10, none=lib.MISSING)
        lib.SHARED["size"] = lib.settings.rate = lib.Model.width = 10
        lib.Model.run = lambda self: "new"
        lib.helper = lib.REGISTRY["new"] = lambda: "new"
        lib.with_default.__defaults__ = (10,)
        lib.codec = pickle

        def imports_it(_):
            from lib import CONFIG
            return CONFIG["scale"]

        results = nw.imap(lib.look, [0])
        with nw.Executor(workers_per_node=1) as executor:
            report(here=lib.look(0), future=executor.submit(lib.look, 0).result())
            report(imported=nw.map(imports_it, [0], engine=executor))
        lib.CONFIG["scale"] = "too late"
        report(mapped=list(results))
    """
    seen = run(shell, script, lib=lib)
    assert seen["mapped"] == [seen["future"]] == [seen["here"]]
    assert seen["here"]["config"] == 10 and seen["imported"] == [10]


def test_tasks_compute_with_the_precision_that_the_script_chose(shell):
    script = """
        import decimal, mpmath, nodewise as nw
        from probe import report

        def digits(_):
            return [len(str(decimal.Decimal(1) / 3)) - 2, mpmath.mp.dps]

        def choose():
            mpmath.mp.dps = 70

        with nw.Executor(workers_per_node=1, setup=choose) as executor:
            by_call = []
            for decimal.getcontext().prec in 40, 28:
                by_call.append(executor.submit(digits).result())
        report(by_call=by_call, before=nw.map(digits, [0], resume="run"))
        decimal.getcontext().prec = mpmath.mp.dps = 50
        report(after=nw.map(digits, [0], resume="run"))
        report(streamed=list(nw.imap(lambda f: f(0), (lambda n: digits(n) for _ in range(1)))))
    """
    assert run(shell, script) == {
        "by_call": [[40, 70], [28, 70]],
        "before": [[28, 15]],
        "after": [[50, 50]],
        "streamed": [[50, 50]],
    }


@pytest.mark.slow
def test_a_worker_gets_torchs_default_dtype():
    torch = pytest.importorskip("torch")
    torch.set_default_dtype(torch.float64)
    try:
        chosen = library_settings.chosen()
        torch.set_default_dtype(torch.float32)
        library_settings.use(chosen)
        assert torch.ones(1).dtype == torch.float64
        library_settings.use({})
        assert torch.ones(1).dtype == torch.float32
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_connection_that_the_script_has_replaced_is_not_taken_from_the_import(shell):
    lib = """
        import os, sqlite3, threading
        SET = sqlite3.connect("default")
        SWITCHED = sqlite3.connect("default")
        UNTOUCHED = sqlite3.connect("default")
        OPTIONAL = None
        LOCK = threading.Lock()

        def switch(path="real"):
            global SWITCHED
            SWITCHED = sqlite3.connect(path)

        def reconnect():
            global UNTOUCHED
            UNTOUCHED = sqlite3.connect("default")

        def name(db): return os.path.basename(db.execute("pragma database_list").fetchone()[2])
        def of_set(*_): return name(SET)
        def of_switched(*_): return name(SWITCHED)
        def of_others(_):
            with LOCK:
                return [name(UNTOUCHED), OPTIONAL]
    """
    script = """
        import sqlite3, threading, lib, nodewise as nw
        from probe import report
        lib.SET = sqlite3.connect("real")
        lib.OPTIONAL = sqlite3.connect("real")
        lib.LOCK = threading.Lock()
        lib.switch()  # and not lib.reconnect()

        def connect():
            lib.SET = sqlite3.connect("real")

        def refusal(call):
            try:
                return call()
            except nw.NodewiseError as error:
                return str(error)

        report(set=refusal(lambda: nw.map(lib.of_set, [0])), others=nw.map(lib.of_others, [0]))
        report(in_setup=nw.map(lib.of_set, [0], setup=connect))
        with nw.Executor(workers_per_node=1, setup=connect) as executor:
            report(switched=refusal(executor.submit(lib.of_switched).result))
            report(in_executors_setup=executor.submit(lib.of_set).result())
    """
    seen = run(shell, script, lib=lib)
    assert "lib.SET is not what importing" in seen["set"] and "setup=" in seen["set"]
    assert "lib.SWITCHED is not what importing" in seen["switched"]
    assert seen["others"] == [["default", None]]
    assert seen["in_setup"] == [seen["in_executors_setup"]] == ["real"]


def test_an_edit_reaches_no_worker_until_the_caller_reloads(shell):
    script = """
        import importlib, os, pathlib, nodewise as nw
        from probe import report
        import early, lib

        def edit(name, new="new"):
            path = pathlib.Path(f"{name}.py")
            path.write_text(path.read_text().replace("old", new))

        def task(n):
            import lazy
            if not os.path.exists("crashed"):
                open("crashed", "w").close()
                edit("lib"), edit("lazy")
                os.kill(os.getpid(), 9)
            return early.f(), lib.f(), lazy.f()

        edit("early")
        report(restarted=nw.map(task, [0], workers_per_node=1))
        with nw.Executor(workers_per_node=1) as executor:
            def both():
                return [*nw.map(lib.f, [0], resume="r", engine=executor), executor.submit(lib.f).result()]
            before = both()
            importlib.reload(lib)
            report(before=before, reloaded=both())
    """
    module = "VALUE = 'old'\ndef f(*_): return VALUE + ' old'\n"
    seen = run(shell, script, early=module, lib=module, lazy=module)
    assert seen == {"restarted": [["old old"] * 3], "before": ["old old"] * 2, "reloaded": ["new new"] * 2}


def test_a_future_sees_what_setup_made_and_nothing_of_earlier_futures(shell):
    lib = """
        SEEN = []
        MODEL = None
        LARGE = bytearray(1 << 20)

        def count():
            SEEN.append(0)
            LARGE[1] += 1
            return len(SEEN), LARGE[0], LARGE[1], MODEL
    """
    script = """
        import os, lib, nodewise as nw
        from probe import report
        FACTOR = 0

        def setup():
            global FACTOR
            FACTOR, lib.MODEL = 10, "loaded"

        def task(state, n):
            return [*lib.count(), FACTOR, os.environ.setdefault("RUN_NAME", str(n))]

        with nw.Executor(setup=setup, workers_per_node=1) as executor:
            report(seen=[executor.submit(task, lib.LARGE[0]).result() for lib.LARGE[0] in (0, 7, 8)])
    """
    assert run(shell, script, lib=lib)["seen"] == [[1, n, 1, "loaded", 10, str(n)] for n in (0, 7, 8)]


def test_each_task_has_its_own_draws_and_the_same_ones_on_any_worker(shell):
    script = """
        import random, sys, lib, numpy as np, nodewise as nw
        from probe import report
        random.seed(0), np.random.seed(0)
        rng = np.random.default_rng(0)
        workers = int(sys.argv[1])

        class Augment:
            def __init__(self): self.rng = random.Random(0)
        augment = Augment()

        def setup(): return np.random.RandomState(0)

        def draw(state, _):
            import lazy
            kinds = random, np.random, rng, augment.rng, lib.rng, lazy.rng, state, rng.spawn(1)[0]
            return [kind.random() for kind in kinds]

        maps = [nw.map(draw, range(6), setup=setup, workers_per_node=workers) for _ in range(2)]
        shared = nw.map(lambda rng: rng.random(), [rng] * 3, workers_per_node=workers)
        with nw.Executor(workers_per_node=workers) as executor:
            futures = [executor.submit(lambda: [rng.random(), random.random()]) for _ in range(3)]
            own = nw.map(lambda rng: rng.random(), map(np.random.default_rng, [1, 2]), engine=executor)
            reseeded = nw.map(lambda n: (random.seed(n), random.random())[1], [1], engine=executor)
        assert own == [np.random.default_rng(seed).random() for seed in (1, 2)]
        assert reseeded == [random.Random(1).random()]
        # The first task of a worker imports `lazy`, and here that is another item each time.
        order = list(range(6))[:: 1 if workers == 1 else -1]
        turned = dict(zip(order, nw.map(draw, order, setup=setup, workers_per_node=1)))
        rows = maps[0] + maps[1] + [turned[n] for n in range(6)]
        report(rows=rows, shared=shared, futures=[future.result() for future in futures])
    """
    for name in "lib", "lazy":
        shell.write(f"{name}.py", "import random\nrandom.seed(5)\nrng = random.Random(__name__)")
    shell.write("job.py", script)
    shell.run("python job.py 1; python job.py 3")
    one, three = shell.reports()
    assert one == three
    for column in *zip(*one["rows"], strict=True), *zip(*one["futures"], strict=True), one["shared"]:
        assert len(set(column)) == len(column)


def test_a_task_may_use_pools_and_the_callers_manager(shell):
    script = """
        import multiprocessing, lib, nodewise as nw
        from probe import report

        def square(x): return lib.SCALE * x * x

        def trial(method, queue):
            with multiprocessing.get_context(method).Pool(1) as pool:
                queue.put(sum(pool.map(square, range(4))))

        if __name__ == "__main__":
            lib.SCALE = 10
            with multiprocessing.Manager() as manager, nw.Executor(workers_per_node=1) as executor:
                queue = manager.Queue()
                nw.map(lambda item: trial(*item), [("fork", queue), ("spawn", queue)], engine=executor)
                executor.submit(trial, "spawn", queue).result()
                report(sums=[queue.get() for _ in range(3)])
    """
    assert run(shell, script, lib="SCALE = 1")["sums"] == [140] * 3


def test_workers_have_the_subclasses_and_the_functions_that_items_bring(shell):
    lib = """
        SCALE = 1
        class Step: pass
        def scaled(): return SCALE
        def __getattr__(name):
            if name == "LATE": return SCALE
            raise AttributeError(name)
    """
    script = """
        import lib, plugin, nodewise as nw
        from probe import report
        lib.SCALE = 10
        class Own(lib.Step): pass

        with nw.Executor(workers_per_node=1) as executor:
            names = lambda _: sorted(kind.__name__ for kind in lib.Step.__subclasses__())
            report(subclasses=nw.map(names, [0], engine=executor))
            report(streamed=list(nw.imap(lambda f: f(), iter([lib.scaled, lambda: lib.LATE]), engine=executor)))
    """
    seen = run(shell, script, lib=lib, plugin="import lib\nclass Plugin(lib.Step): pass")
    assert seen == {"subclasses": [["Own", "Plugin"]], "streamed": [10, 10]}


def test_an_executors_tasks_have_the_variables_of_their_call(shell):
    script = """
        import os, nodewise as nw
        from probe import report

        from os import environ

        def mode(*_): return environ.get("MODE")

        with nw.Executor(workers_per_node=1) as executor:
            seen = []
            for value in None, "a", "b", None:
                os.environ.update(MODE=value) if value else os.environ.pop("MODE", None)
                seen += [*nw.map(mode, [0], resume="r", engine=executor), executor.submit(mode).result()]
        report(seen=seen)
    """
    assert run(shell, script)["seen"] == [None, None, "a", "a", "b", "b", None, None]


INDIRECT = """
    import dataclasses, enum, importlib, sys, lib, nodewise as nw
    from probe import report

    @dataclasses.dataclass
    class Job:
        n: int
        def run(self): return self.n * EDITED

    @dataclasses.dataclass
    class Other:
        def run(self):
            report(ran="other")
            return 0

    class Size(enum.Enum):
        BIG = EDITED

    class Step: pass
    class Scale(Step):
        def run(self): return EDITED

    def item(): return EDITED

    lib.SET = EDITED
    with nw.Executor(workers_per_node=1) as executor:
        def mapped(fn, items, folder, **options):
            return nw.map(fn, items, resume=folder, engine=executor, **options)[0]

        report(results=[
            mapped(lambda job: job.run(), [Job(1), Other()], "method"),
            mapped(lambda size: size.value, [Size.BIG], "enum"),
            mapped(lambda fn: fn(), [item], "function", key=lambda fn: fn.__name__),
            mapped(lambda _: Step.__subclasses__()[0]().run(), [0], "subclass"),
            mapped(lambda _: lib.LATE, [0], "getattr"),
            mapped(lambda name: importlib.import_module(name).SET, ["lib"], "imported"),
        ])
"""


def test_an_edit_to_code_that_no_name_leads_to_makes_its_results_stale(shell):
    lib = "SET = 0\ndef __getattr__(name):\n    if name == 'LATE': return EDITED\n    raise AttributeError(name)"
    for value in 1, 2:
        seen = run(shell, INDIRECT.replace("EDITED", str(value)), lib=lib.replace("EDITED", str(value)))
        assert seen["results"] == [value] * 6
    assert len(shell.reports(ran="other")) == 1


def test_attempts_of_one_job_excuse_only_values_that_are_new_at_each_start(shell):
    script = """
        import json, os, time, nodewise as nw
        START = time.time()
        SETTING = json.load(open("setting.json"))
        SCALE = 1

        def task(_): return START, SETTING * SCALE * 1

        with nw.alone():
            print(*nw.map(task, [0], resume="r", on_change=os.environ.get("ON_CHANGE"))[0])
    """
    shell.write("job.py", script)
    attempts = """
        export SLURM_JOB_ID=7 SLURM_RESTART_COUNT=-1
        attempt() { SLURM_RESTART_COUNT=$((SLURM_RESTART_COUNT + 1)); python job.py; }
        echo 1 > setting.json; attempt; attempt
        echo 2 > setting.json; attempt
        sed -i 's/SCALE = 1/SCALE = 3/' job.py; attempt
        sed -i 's/SCALE . 1/SCALE * 5/' job.py; attempt
        ON_CHANGE=rerun attempt
    """
    starts, values = zip(*map(str.split, shell.run(attempts).out.splitlines()), strict=True)
    assert values == ("1", "1", "2", "6", "30", "30")
    assert starts[0] == starts[1] and len(set(starts)) == 5
