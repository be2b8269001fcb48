"""Real ranks in a tenth of a second: a server imports torch once, and forks each job's processes."""

import atexit
import contextlib
import logging
import os
import pickle
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from dataclasses import dataclass, field
from pathlib import Path

import cloudpickle

LIMIT = 150


@dataclass
class Outcome:
    """What became of one rank. `status` is negative if a signal killed it."""

    status: int
    value: object = None
    error: BaseException | None = None
    trace: str = ""
    warnings: list[str] = field(default_factory=list)


def start_rank(function, env, result):
    """Fork a process that calls `function`, and leaves what happened in the file `result`."""
    if pid := os.fork():
        return pid
    try:
        signal.alarm(LIMIT)
        os.environ.update(env)
        facts = {"warnings": []}
        handler = logging.Handler()
        handler.emit = lambda record: facts["warnings"].append(record.getMessage())
        logging.getLogger("nodewise").addHandler(handler)
        try:
            facts["value"] = function()
        except Exception as error:
            facts.update(error=error, trace=traceback.format_exc())
            sys.excepthook(type(error), error, error.__traceback__)
        Path(result).write_bytes(cloudpickle.dumps(facts))
        threading._shutdown()
        atexit._run_exitfuncs()
        os._exit(int("error" in facts))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(2)


def finish_rank(pid, result):
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return Outcome(status, **(pickle.loads(Path(result).read_bytes()) if Path(result).exists() else {}))


def _run_job(function, size, variables):
    folder = tempfile.mkdtemp()  # not TemporaryDirectory, which each rank would remove as it exits
    try:
        env = {"WORLD_SIZE": str(size), "NODEWISE_RENDEZVOUS": f"file://{folder}/meet", "LOCAL_RANK": "0"}
        results = [f"{folder}/{rank}" for rank in range(size)]
        pids = [
            start_rank(
                lambda rank=rank: pickle.loads(function)(rank),
                {**env, **variables, "RANK": str(rank), "NODEWISE_HOST": f"node{rank}"},
                results[rank],
            )
            for rank in range(size)
        ]
        return [finish_rank(pid, result) for pid, result in zip(pids, results, strict=True)]
    finally:
        shutil.rmtree(folder)


def _serve():
    import pytest  # noqa: F401
    import s3fs  # noqa: F401
    import torch
    import torch.distributed.fsdp

    import nodewise as nw

    torch.set_num_threads(1)
    torch.optim.Adam([torch.zeros(1, requires_grad=True)]).step()  # the first optimizer imports much more
    assert nw.Checkpoints and nw.prepare
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    with contextlib.suppress(EOFError):
        while True:
            answers.write(cloudpickle.dumps(_run_job(*pickle.load(sys.stdin.buffer))))


class Jobs:
    """Runs `function(rank)` on every rank of a new job. Each rank is a node of its own."""

    def __init__(self):
        self.env = {}  # what the ranks get besides their own variables
        self._server = None

    def outcomes(self, function, size):
        if not self._server:
            foreign = ("SLURM", "NODEWISE_", "RANK", "LOCAL_", "WORLD_SIZE", "MASTER_")
            env = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
            env.update(PYTHONPATH=str(Path(__file__).parent.parent), OMP_NUM_THREADS="1")
            self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            argv = [sys.executable, "-c", "from checkpoint.rig import _serve; _serve()"]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
            self._server = subprocess.Popen(argv, env=env, process_group=0, **pipes)
        cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
        self._log.seek(0)
        self._log.truncate()
        try:
            pickle.dump((cloudpickle.dumps(function), size, self.env), self._server.stdin)
            self._server.stdin.flush()
            assert select.select([self._server.stdout], [], [], LIMIT + 30)[0], "the job never ended"
            outcomes = pickle.load(self._server.stdout)
        except BaseException:
            print(self.stderr)
            self.close()
            raise
        return outcomes

    def run(self, function, size):
        """The outcomes of a job in which every rank must succeed."""
        outcomes = self.outcomes(function, size)
        assert [outcome.status for outcome in outcomes] == [0] * size, self.stderr
        return outcomes

    def values(self, function, size):
        return [outcome.value for outcome in self.run(function, size)]

    @property
    def stderr(self):
        """Of the last job."""
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    def close(self):
        if self._server:
            with self._server, self._log:
                os.killpg(self._server.pid, signal.SIGKILL)
            self._server = None
