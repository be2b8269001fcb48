"""Fixtures that run real programs: on this machine (`shell`) and on a real Slurm cluster (`cluster`)."""

import itertools
import os
import shutil
import signal
import time
from pathlib import Path

import pretend_device
import pytest
from fake_scheduler import FakeScheduler
from harness import HOME, Cluster, Shell
from hypothesis import settings
from hypothesis.internal.conjecture import providers

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")
if not os.environ.get("FUZZ_EXAMPLES"):
    # Hypothesis also draws the constants of those modules of ours that earlier tests happen to have imported.
    providers.is_local_module_file = lambda _: False

# A shell starts its background jobs with Ctrl-C ignored, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # nohup does the same for this one.

_REAL_CLOCK = time.sleep, time.monotonic
_CLUSTER_PROGRAMS = ["slurmctld", "slurmd", "srun", "ip", "mpirun.openmpi", "mpiexec.hydra"]


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        # Linux shares the CPUs out among sessions, and each rank has its own. All workers would get one rank's share.
        os.setsid()
    config.addinivalue_line("markers", "cluster: runs on the test cluster (set by its fixture)")
    config.addinivalue_line("markers", "shell: starts programs of its own (set by its fixtures)")
    config.addinivalue_line("markers", "slow: waits or computes for seconds, so `make quick` leaves it out")
    config.addinivalue_line("markers", "sites: too slow for `make test`; `make test-sites` runs it")
    config.addinivalue_line("markers", "fsdp2: trains with FSDP2, which needs a GPU before torch 2.8")
    config.addinivalue_line("markers", "both_devices: its programs run on the CPU, and on the pretend device")


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("both_devices"):
        metafunc.fixturenames.append("device_of_programs")
        metafunc.parametrize("device_of_programs", ["cpu", "pretend"], indirect=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("fsdp2"):
        import torch

        if torch.__version__ < "2.8":
            pytest.skip("this torch's FSDP2 does not run on CPUs")


def pytest_itemcollected(item):
    for name in "cluster", "shell":
        if name in item.fixturenames:
            item.add_marker(name)
    if "jobs" in item.fixturenames:  # It forks real ranks.
        item.add_marker("shell")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Each worker begins its share with some of the longest tests, so that none is left to run alone at the end."""
    workers = getattr(config, "workerinput", {}).get("workercount", 1)
    longest = [item for item in items if item.get_closest_marker("timeout")]
    shares = [longest[worker::workers] for worker in range(workers)]
    rest = (item for item in items if not item.get_closest_marker("timeout"))
    left = len(items)
    for worker, share in enumerate(shares):
        share += itertools.islice(rest, max(0, left // (workers - worker) - len(share)))
        left -= len(share)
    items[:] = itertools.chain(*shares)


@pytest.fixture(scope="session", autouse=True)
def state_folder_of_shared_fixtures(tmp_path_factory):
    os.environ["NODEWISE_HOME"] = str(tmp_path_factory.getbasetemp() / HOME)


@pytest.fixture(autouse=True)
def own_variables():
    """`nw.init` exports variables such as NODE_RANK, which the programs of later tests would inherit."""
    before = dict(os.environ)
    yield
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)


@pytest.fixture(autouse=True)
def state_folder(own_variables, tmp_path: Path, monkeypatch):
    """No test touches the state folder of the user who runs it."""
    monkeypatch.setenv("NODEWISE_HOME", str(tmp_path / HOME))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown():
    """A pretend clock or an ignored signal that a test leaves behind would break others, far from the cause."""
    result = yield
    assert (time.sleep, time.monotonic) == _REAL_CLOCK
    assert signal.SIG_IGN not in map(signal.getsignal, (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2))
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and report.when == "call":
        for name in "shell", "cluster":
            if name in item.funcargs:
                report.sections.append(("the ends of the newest logs", item.funcargs[name].last_words()))
                break  # Both have the same folder.
    return report


@pytest.fixture
def shell(tmp_path: Path):
    shell = Shell(tmp_path)
    yield shell
    shell.close()


@pytest.fixture
def device_of_programs(request, monkeypatch):
    """Plugs the pretend device into the programs that the test starts."""
    if request.param == "pretend":
        for name in {"shell", "jobs"}.intersection(request.fixturenames):
            starter = request.getfixturevalue(name)
            monkeypatch.setattr(starter, "env", pretend_device.plugged_into(starter.env))


@pytest.fixture
def scheduler(monkeypatch):
    """A scheduler in memory, which nodewise uses in place of Slurm in this process."""
    fake = FakeScheduler()
    fake.install(monkeypatch)
    return fake


@pytest.fixture
def cluster(tmp_path: Path):
    missing = [name for name in _CLUSTER_PROGRAMS if not shutil.which(name)]
    if os.geteuid() != 0 or missing:
        lacking = ", ".join(missing) or "root"
        reason = f"the test cluster needs root and the packages in tools/debian-packages (missing: {lacking})"
        (pytest.fail if os.environ.get("NODEWISE_TEST_NO_SKIP") else pytest.skip)(reason)
    cluster = Cluster(tmp_path)
    yield cluster
    cluster.close()
