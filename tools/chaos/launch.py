"""One Slurm job that runs a workload, as seen from the cluster's login host."""

import contextlib
import faulthandler
import json
import os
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
from plan import PER_NODE, RANKS, TORCH, Plan

LIMIT = 120  # seconds for anything that should happen soon, on a loaded machine


class Stuck(Exception):
    """Something did not happen within the limit."""


def wait_for(condition: Callable[[], object], what: str, pause: float = 0.02) -> None:
    deadline = time.monotonic() + LIMIT
    while not condition():
        if time.monotonic() > deadline:
            raise Stuck(f"{what} did not happen within {LIMIT} s")
        time.sleep(pause)


def first_process(node: str) -> int:
    return int(Path(os.environ["CLUSTER_DIR"], "pids", node).read_text())


def adopt_environment(text: bytes) -> None:
    """`text` is the output of `env -0`."""
    os.environ.clear()
    os.environb.update(entry.split(b"=", 1) for entry in text.split(b"\0") if entry)


class Launch:
    """Under plain srun, a workload that needs torch is forked onto each node in the place of srun's task.

    Such a rank has the task's real environment, and Slurm cannot end it: it must end by itself.
    """

    def __init__(self, plan: Plan, folder: Path, nodes: Sequence[str], reached: int = -2) -> None:
        self.plan, self.folder, self.nodes = plan, folder, nodes
        self.last = ""  # the process that was the last to end
        self._events: list[dict] = []
        self._forks: list[int] = []
        self._before = set(psutil.pids())
        (folder / "events").touch()
        self._log = (folder / "events").open()
        forked = plan.needs_torch and plan.launcher == "srun"
        preload = " ".join(f"--preload {module}" for module in TORCH) if plan.needs_torch else ""
        command = {
            "batch": '"$CHAOS_PYTHON" "$CHAOS_SCRIPT"',
            "srun": 'srun --no-kill "$CHAOS_PYTHON" "$CHAOS_SCRIPT"',
            "run": f'"$CHAOS_PYTHON" -m nodewise run -n {PER_NODE} {preload} "$CHAOS_SCRIPT"',
        }[plan.launcher]
        if forked:
            publish = "env -0 >new$SLURM_PROCID; mv new$SLURM_PROCID env$SLURM_PROCID"
            command = f"srun --no-kill sh -c '{publish}; exec sleep infinity'"
        own = {"CHAOS_SEED": plan.seed, "CHAOS_LAUNCH": folder, "CHAOS_REACHED": reached}
        own |= {"CHAOS_PYTHON": sys.executable, "CHAOS_SCRIPT": workloads.__file__, "PYTHONFAULTHANDLER": 1}
        options = f"--quiet --no-kill --no-requeue -w {','.join(nodes)} --ntasks-per-node={PER_NODE}"
        subprocess.run(
            ["sbatch", *options.split(), f"-N{len(nodes)}", "--output=log", "--open-mode=append"],
            input=f"#!/bin/bash\n{command}\necho $? >status\n",
            text=True,
            cwd=folder,
            env=os.environ | {name: str(value) for name, value in own.items()},
            check=True,
        )
        for rank in range(RANKS) if forked else ():
            wait_for((folder / f"env{rank}").exists, "the start of srun's tasks")
            node = first_process(nodes[rank // PER_NODE])
            self._forks.append(namespaces.fork_beside(node, partial(self._be_rank, rank)))

    def _be_rank(self, rank: int) -> None:
        adopt_environment((self.folder / f"env{rank}").read_bytes())
        log = os.open(self.folder / "log", os.O_WRONLY | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        faulthandler.enable()
        workloads.main()

    def events(self, kind: str, **wanted: object) -> list[dict]:
        self._events += map(json.loads, self._log.readlines())
        wanted["event"] = kind
        return [event for event in self._events if wanted.items() <= event.items()]

    def processes(self, node: str | None = None) -> list[psutil.Process]:
        """Every live process that is there because of nodewise: not Slurm's, nor the batch script's own."""
        found, table = [], node and os.readlink(f"/proc/{first_process(node)}/ns/pid")
        for pid in sorted(set(psutil.pids()) - self._before):
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                name = process.name()
                is_ours = name.startswith("python") or (name == "srun" and self.plan.launcher != "srun")
                here = table in (None, os.readlink(f"/proc/{pid}/ns/pid"))
                if is_ours and here and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def wait_for_ticks(self, count: int) -> None:
        def is_due() -> bool:
            return (
                len(self.events("tick")) > count or bool(self.events("raised")) or self._status_file.exists()
            )

        self._wait_for(is_due, f"tick {count}")

    def end(self) -> None:
        """Let the workload finish, and wait until none of its processes is left. Nothing is killed."""
        (self.folder / "enough").touch()
        self._wait_for(lambda: self.events("began") or self._status_file.exists(), "the start of the job")
        self._wait_for(self._is_over, "the end of every process", pause=0.2)

    def _is_over(self) -> bool:
        processes = self.processes()
        with contextlib.suppress(psutil.Error):
            if processes and (command := processes[-1].cmdline()):
                self.last = f"{processes[-1].name()} {' '.join(command[1:])[-80:]}"
        return not processes

    def _wait_for(self, condition: Callable[[], object], what: str, pause: float = 0.02) -> None:
        """If it never holds, each process that is left writes its stacks to the log."""
        try:
            wait_for(condition, f"in the {self.folder.name} job, {what}", pause)
        except Stuck as error:
            left = []
            for process in self.processes()[::-1]:
                with contextlib.suppress(psutil.Error):
                    left.append(" ".join(process.cmdline())[-80:])
                    process.send_signal(signal.SIGABRT)
                time.sleep(0.2)
            raise Stuck(f"{error}. Left: {dict(Counter(left))}") from None

    def status(self) -> int:
        """Of the job's command. Only for a job that has lost no node: srun would wait for that."""
        if self._forks:
            return max(map(namespaces.status_of, self._forks))
        wait_for(lambda: self._status_file.exists() and self._status_file.read_text(), "the job's end")
        return int(self._status_file.read_text())

    @property
    def _status_file(self) -> Path:
        return self.folder / "status"
