"""One run of a workload on the cluster, as seen from its login host."""

import contextlib
import faulthandler
import importlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import namespaces
import psutil
import workloads
from plan import MEMORY, PER_NODE, STALL_AFTER, Plan

import nodewise as nw

# `workloads` has put the tests on the path.
BOX = importlib.import_module("boxes").BOX
_SCRIPT = str(Path(__file__).with_name("job.py"))
LIMIT = 180  # seconds for anything that should happen soon, on a loaded machine


class Stuck(Exception):
    """Something did not happen within the limit."""


def first_process(node: str) -> int:
    return int(Path(os.environ["CLUSTER_DIR"], "pids", node).read_text())


def adopt_environment(text: bytes) -> None:
    """`text` is the output of `env -0`."""
    os.environ.clear()
    os.environb.update(entry.split(b"=", 1) for entry in text.split(b"\0") if entry)


class Launch:
    """Under plain srun, most workloads are forked onto each node in the place of srun's task.

    Such a rank has the task's real environment, and Slurm cannot end it: it must end by itself.
    """

    def __init__(self, plan: Plan, folder: Path, nodes: Sequence[str], reached: int = -2) -> None:
        self.plan, self.folder, self.nodes = plan, folder, nodes
        self.has_ranks = plan.launcher in ("srun", "run")
        self.size = PER_NODE * len(nodes) if self.has_ranks else 1  # the copies of the script
        self.job = ""
        self.edited: set[int] = set()  # a map's items whose inputs have changed since the first job began
        self.passing = contextlib.ExitStack()  # Closing it ends the faults that only last for a while.
        self.idlest = 0.0, ""  # the longest time in which nothing was done, and the processes that were there
        self._idle, self._seen, self._left = 0.0, set(), "no process"
        self._events: list[dict] = []
        self._forks: list[int] = []
        self._before = set(psutil.pids())
        (folder / "events").touch()
        (folder / "edited.py").write_text("IS_EDITED = False\n")
        self._log = (folder / "events").open()
        self._unfinished = ""  # A long line can be read while it is being written.
        own = {"CHAOS_SEED": plan.seed, "CHAOS_LAUNCH": folder, "CHAOS_REACHED": reached}
        own["PYTHONFAULTHANDLER"] = 1
        if self._may_stall:
            own["NODEWISE_STALL_AFTER"] = STALL_AFTER
        os.environ.update({name: str(value) for name, value in own.items()})
        os.chdir(folder)
        self._start()
        if self._is_forked:
            for rank in range(self.size):
                self.wait_for((folder / f"env{rank}").exists, "the start of srun's tasks")
                node = first_process(nodes[rank // PER_NODE])
                self._forks.append(namespaces.fork_beside(node, partial(self._be_rank, rank)))

    @property
    def _is_forked(self) -> bool:
        return self.plan.launcher == "srun" and not self.plan.starts_afresh

    @property
    def _may_stall(self) -> bool:
        """On a loaded machine, filling the memory takes longer than the campaign's limit for a stall."""
        return self.plan.is_left_alone and self.plan.workload != "map" and self.plan.fault != "out-of-memory"

    def _command(self) -> list[str]:
        plan = self.plan
        if self._is_forked:
            publish = "env -0 >new$SLURM_PROCID; mv new$SLURM_PROCID env$SLURM_PROCID"
            return ["srun", "--no-kill", "sh", "-c", f"{publish}; exec sleep infinity"]
        if plan.launcher == "srun":
            return ["srun", "--no-kill", sys.executable, _SCRIPT]
        if plan.launcher != "run":
            return [sys.executable, _SCRIPT]
        options = []
        if not plan.starts_afresh:
            options.append("--preload=workloads")
        if plan.needs_torch:
            options.append("--preload=torch")
        if plan.is_left_alone:
            options += ["--restarts=6", "--min-nodes=1", f"--spares={plan.spares}"]
        if plan.place == "ssh":
            options.append(f"--hosts={','.join(self.nodes)}")
        if plan.place == "container":
            options.append(f"--inside={BOX}")
        return [sys.executable, "-m", "nodewise", "run", f"-n{PER_NODE}", *options, _SCRIPT]

    def _start(self) -> None:
        script = f"#!/bin/bash\n{shlex.join(self._command())}\necho $? >status\n"
        size = {"nodes": len(self.nodes), "ntasks_per_node": PER_NODE}
        if self.plan.has_gpus:
            size["gpus_per_node"] = PER_NODE
        if self.plan.fault == "out-of-memory":
            size["mem"] = f"{MEMORY}M"
        # A snapshot lies in the home, and no job can do without the mount that has its code.
        has_snapshot = "hung-home" not in self.plan.twists
        if not self.plan.has_job:
            with open("log", "a") as log:
                subprocess.Popen(["bash", "-c", script], stdout=log, stderr=log)
        elif "warning" in self.plan.twists:  # Only a job that has saved something is requeued.
            options = [*nw.Slurm(**size, output="log", time=5).words, "--checkpoints=saves", "--parsable"]
            options += [] if has_snapshot else ["--no-snapshot"]
            argv = [sys.executable, "-m", "nodewise", "submit", *options, "--", *self._command()]
            self.job = subprocess.check_output(argv, text=True).strip()
        elif self.plan.is_left_alone:  # Slurm gives it the first nodes, and others after a requeue
            self.job = nw.Slurm(**size, output="log", snapshot=has_snapshot).submit(self._command()).id
        else:
            words = nw.Slurm(**size, output="log", nodelist=list(self.nodes), open_mode="append").words
            argv = ["sbatch", "--parsable", "--no-kill", "--no-requeue", *words]
            self.job = subprocess.check_output(argv, input=script, text=True).strip()

    def _be_rank(self, rank: int) -> None:
        adopt_environment((self.folder / f"env{rank}").read_bytes())
        log = os.open(self.folder / "log", os.O_WRONLY | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        faulthandler.enable()
        workloads.main()

    def events(self, kind: str, **wanted: object) -> list[dict]:
        self._read_events()
        found = [event for event in self._events if event["event"] == kind]
        return [event for event in found if wanted.items() <= event.items()]

    def _read_events(self) -> None:
        *fresh, self._unfinished = (self._unfinished + self._log.read()).split("\n")
        if fresh:
            self._events += map(json.loads, fresh)
            self._idle = 0

    def output(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def queue(self) -> list[str]:
        """The jobs that hold nodes or wait for some. Slurm itself keeps one that has lost a node as COMPLETING."""
        rows = map(str.split, subprocess.check_output(["squeue", "-hro", "%i %T"], text=True).splitlines())
        return [job for job, state in rows if self.job in ("", job) and state != "COMPLETING"]

    def processes(self, node: str | None = None) -> dict[int, str]:
        """The state of every live process that is there because of nodewise: not Slurm's, nor the script's own."""
        found = {}
        network = node and os.readlink(f"/proc/{first_process(node)}/ns/net")  # Its containers share that.
        for pid in sorted(set(psutil.pids()) - self._before):
            with (
                contextlib.suppress(OSError),
                open(f"/proc/{pid}/stat") as file,
            ):  # psutil is ten times dearer
                name, _, rest = file.read().partition("(")[2].rpartition(") ")
                is_ours = (
                    name.startswith(("python", "bwrap"))
                    or name == "ssh"
                    or (name == "srun" and self.plan.launcher != "srun")
                )
                if is_ours and rest[0] != "Z" and (not node or network == os.readlink(f"/proc/{pid}/ns/net")):
                    found[pid] = rest[0]
        return found

    def pid_here(self, node: str, own_pid: int) -> int | None:
        """Our number for the process that has this one on that node, or in its container there."""
        for pid in self.processes(node):
            with contextlib.suppress(OSError):
                numbers = re.search(r"NSpid:(.*)", Path(f"/proc/{pid}/status").read_text())[1].split()
                if int(numbers[-1]) == own_pid and len(numbers) == 2 + (self.plan.place == "container"):
                    return pid
        return None

    def wait_for_ticks(self, count: int) -> None:
        def is_due() -> bool:
            return len(self.events("tick")) > count or bool(self.events("raised")) or self.has_ended()

        self.wait_for(is_due, f"tick {count}")

    def wait_for_recovery(self) -> None:
        """Until a later attempt makes steps, or the job has given up."""
        before = len(self.events("tick"))

        def has_recovered() -> bool:
            later = [event for event in self.events("tick")[before:] if any(event["attempt"])]
            return len(later) > (7 if self.plan.workload != "map" else 0) or self.has_ended()

        self._watch(has_recovered, "the recovery")

    def end(self) -> None:
        """Let the workload finish, and wait until its processes and its allocation are gone. Nothing is killed."""
        (self.folder / "enough").touch()
        self.wait_for(lambda: self.events("began") or self.has_ended(), "the start of the job")
        # A plain srun in a plain batch script waits for a lost node, which is no doing of nodewise's.
        may_stay = self.plan.launcher == "srun" and not self.plan.is_left_alone
        cut = self.plan.nodes_with("long-cut", "first-cut")

        def is_over() -> bool:
            left = self.processes().keys() - {pid for node in cut for pid in self.processes(node)}
            return not left and (may_stay or not self.queue())

        self._watch(is_over, "the end of the job")
        # On a node that is cut off, each of Slurm's commands takes up to a minute to give up. That holds nobody up.
        self.wait_for(lambda: not self.processes(), "the end of the processes that were cut off", pause=0.5)

    def _watch(self, condition: Callable[[], object], what: str) -> None:
        """Wait, and count the time in which no process has work to do. So a loaded machine adds nothing to it."""
        pause = 0.25

        def look() -> object:
            self._read_events()
            if not {"R", "D"} & {*(states := self.processes()).values()}:
                self._idle += pause
                if self._idle > self.idlest[0]:
                    self.idlest = self._idle, self._left
            if states.keys() != self._seen:
                self._seen, self._left = set(states), self._names(states)
                with (self.folder / "processes").open("a") as file:
                    print(f"{time.monotonic():.1f}: {self._left}", file=file)
            return condition()

        self.wait_for(look, what, pause)

    def wait_for(self, condition: Callable[[], object], what: str, pause: float = 0.05) -> None:
        """If it never holds, each process that is left writes its stacks to the log."""
        deadline = time.monotonic() + LIMIT
        while not condition():
            if time.monotonic() > deadline:
                left = self._names(pids := self.processes())
                for pid in reversed(pids):
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGABRT)
                    time.sleep(0.2)
                raise Stuck(f"in the {self.folder.name} job, {what} did not come in {LIMIT} s. Left: {left}")
            time.sleep(pause)

    def _names(self, pids: dict[int, str]) -> str:
        names = Counter[str]()
        for pid in pids:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                words = " ".join(process.cmdline()[1:]).replace("import sys;", "")
                known = re.search(r"nodewise run|sentinel|agent\.\w+|import \w+;|killpg", words)
                name = known[0].replace("killpg", "reaper").rstrip(";") if known else "the script"
                names["srun" if process.name() == "srun" else name] += 1
        return ", ".join(f"{count} x {name}" for name, count in names.items()) or "no process"

    def has_ended(self) -> bool:
        return self._status() is not None

    def _status(self) -> int | None:
        is_submitted = self.plan.is_left_alone and self.job
        file = self.record_folder / "exit" if is_submitted else self.folder / "status"
        with contextlib.suppress(FileNotFoundError, ValueError):
            status, *requeues = map(int, file.read_text().split())
            return None if self.plan.is_requeued and not requeues[0] else status
        return None

    def status(self) -> int | None:
        """Of the job's command. Not for a plain srun that has lost a node: it would wait for that."""
        if self._forks:
            return max(map(namespaces.status_of, self._forks))
        if not self.plan.is_left_alone or not self.job:
            self.wait_for(self.has_ended, "the job's end")
        return self._status()

    @property
    def record_folder(self) -> Path:
        jobs = Path(os.environ["NODEWISE_HOME"], "jobs")
        return next(jobs.glob("local-*")) if self.plan.place == "ssh" else jobs / (self.job or "none")
