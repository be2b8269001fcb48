"""Runs shell commands in a test's folder, and collects what their processes report."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
HOME = ".state"  # NODEWISE_HOME, in each test's folder

# Seconds until Slurm gives a silent node up, for tests that wait for that. A round of pings waits 10 s for a dead
# node, and only then counts the others' answers. With a limit near that, Slurm sometimes gives healthy nodes up too.
SHORT_PATIENCE = 25

# Importable by every program under test, as `from probe import report, wait_for`.
_PROBE = '''
import json, os, time

def report(**facts):
    """Hand facts to the test, from any process on any node."""
    line = json.dumps(facts, default=str) + "\\n"
    with open(os.path.join(os.path.dirname(__file__), "reports.jsonl"), "ab", buffering=0) as file:
        file.write(line.encode())

def wait_for(condition, limit=120):
    deadline = time.monotonic() + limit
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
'''

# The same for shell scripts: `wait_for test -e ready`.
_PRELUDE = """
wait_for() {
  for _ in $(seq 2400); do "$@" && return; sleep 0.05; done
  [[ ! ${CLUSTER_DIR:-} ]] || tail -n 8 "$CLUSTER_DIR/log/slurmctld" >&2  # It goes with the cluster.
  echo "never: $*" >&2
  exit 99
}
"""

# Where the tests' programs and jobs leave their output.
_LOGS = [
    ".err*",
    "err*",
    "*said",
    "log",
    "*.log",
    "slurm-*.out",
    "logs/*",
    "nodewise-logs/*/*",
    "reports.jsonl",
]

_SWITCHES = {
    "users": "-u",
    "accounting": "-a",
    "cgroups": "-m",
    "quick_requeue": "-r",
    "aliases": "-A",
    "ssh": "-s",
}


def wait_for(condition, limit=120):
    deadline = time.monotonic() + limit
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def examples(page):
    """The Python blocks of a Markdown page."""
    return re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _end_of(path):
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 2000))
        return "\n".join(file.read(2000).decode(errors="replace").splitlines()[-15:])


@dataclass
class Result:
    status: int
    out: str
    err: str


class Process:
    """A started shell script. Its output goes to files, so that it never blocks."""

    def __init__(self, argv, folder, env, number):
        self._out, self._err = folder / f".out{number}", folder / f".err{number}"
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self._popen = subprocess.Popen(
                argv, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=err, process_group=0
            )
        self.pid = self._popen.pid

    @property
    def out(self):
        return self._out.read_bytes().decode(errors="replace")

    @property
    def err(self):
        return self._err.read_bytes().decode(errors="replace")

    def wait(self, status=0, limit=200):
        """Wait for the end, and check the exit status unless `status` is None."""
        try:
            actual = self._popen.wait(limit)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {limit} s\n{self.out}\n{self.err}") from None
        assert status in (None, actual), f"exit status {actual}\n{self.out}\n{self.err}"
        return Result(actual, self.out, self.err)

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._popen.wait()


class Shell:
    """Runs bash scripts in `folder`, where `python`, `nodewise` and `torchrun` are this environment's."""

    def __init__(self, folder):
        self.folder = folder
        self._processes = []
        (folder / "probe.py").write_text(_PROBE)
        (folder / "tmp").mkdir(exist_ok=True)
        inherited = ("SLURM", "NODEWISE_", "RANK", "LOCAL_", "WORLD_SIZE", "MASTER_", "OMP_", "PYTEST_")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(inherited)}
        self.env["PATH"] = f"{Path(sys.executable).parent}:{self.env['PATH']}"
        self.env["PYTHONPATH"] = str(folder)
        self.env["NODEWISE_HOME"] = str(folder / HOME)
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)  # or every rank compiles our source anew

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def start(self, script, env=None, **options):
        """Start a script. Begin its last command with `exec` to make that the process with `.pid`."""
        argv = [*self._prefix(**options), "bash", "-ec", _PRELUDE + textwrap.dedent(script)]
        process = Process(argv, self.folder, {**self.env, **(env or {})}, len(self._processes))
        self._processes.append(process)
        return process

    def run(self, script, status=0, limit=200, **options):
        return self.start(script, **options).wait(status, limit)

    def reports(self, **wanted):
        """What was passed to `probe.report` with these values, by rank where there is one."""
        path = self.folder / "reports.jsonl"
        rows = [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
        rows = [row for row in rows if all(row.get(name) == value for name, value in wanted.items())]
        return sorted(rows, key=lambda row: row.get("rank") or 0)

    def last_words(self):
        """The ends of the newest logs, for the report of a test that has failed."""
        paths = {path for pattern in _LOGS for path in self.folder.glob(pattern) if path.is_file()}
        written = [path for path in paths if path.stat().st_size]
        newest = sorted(written, key=lambda path: path.stat().st_mtime)[-8:]
        return "\n".join(f"==> {path.relative_to(self.folder)} <==\n{_end_of(path)}" for path in newest)

    def close(self):
        for process in self._processes:
            process.close()

    def _prefix(self):
        return []


class Cluster(Shell):
    """Runs each script on the login host of a new Slurm cluster: see `tools/minicluster`.

    All nodes see the test's folder. `$LOCAL_DIR` is a different disk on each.
    """

    def __init__(self, folder):
        super().__init__(folder)
        self._root = tempfile.mkdtemp(prefix="nw")  # short, because Slurm makes sockets in it

    def close(self):
        super().close()
        shutil.rmtree(self._root, ignore_errors=True)

    def _prefix(self, nodes=3, cpus=4, gpus=0, patience=300, clock=0, conf=(), user=None, **switches):
        """`cpus` and `gpus` may be lists, with a number for each node. With `user`, that user runs the script."""
        argv = ["env", f"TMPDIR={self._root}", str(ROOT / "tools/minicluster"), f"-n{nodes}", f"-t{patience}"]
        for flag, counts in ("-c", cpus), ("-g", gpus):
            argv += [flag, ",".join(map(str, [counts] if isinstance(counts, int) else counts))]
        argv += [f"-x{line}" for line in conf] + ([f"-k{clock}"] if clock else [])
        if user or switches.get("users"):
            switches["users"] = True
            (self.folder / "reports.jsonl").touch()
            for path in self._root, self.folder, self.folder / "tmp", self.folder / "reports.jsonl":
                os.chmod(path, 0o777)
        argv += [_SWITCHES[name] for name, is_on in switches.items() if is_on]
        return [*argv, "become", user] if user else argv
