"""Slurm's queue. Only `history` needs an accounting database."""

import os
import re
import shutil
from collections.abc import Collection, Sequence

from ..._base.debug import swallow
from ..._base.variables import Env
from ..._placement.hostlist import expand_hosts
from ..jobs import JobPhase, QueuedJob, phase_of
from ..protocols import Submitted
from . import answers, exclusion
from .controller import SlurmError, ask
from .sbatch import sbatch
from .sbatch_options import parse_time

# From this version on, squeue says that a job may not share its nodes whether or not it is exclusive.
_SAYS_NO_FOR_ALL = 26, 5


class SlurmQueue:
    """A `Queue`."""

    name = "Slurm"

    def __init__(self, cluster: str = "") -> None:
        self._where = ["--clusters", cluster] if cluster else []

    def is_installed(self) -> bool:
        return bool(shutil.which("squeue"))

    def submit(self, script: str, options: Sequence[str], env: Env) -> Submitted:
        return sbatch(script, [*self._where, *options], env)

    def jobs(self) -> dict[str, QueuedJob]:
        which = ["--me", "--all", "--states=all", "--array"]
        text = self._ask("squeue", *which, "--noheader", f"--Format={answers.SQUEUE_FORMAT}")
        return answers.from_squeue(text)

    def history(self, jobs: Collection[str] = ()) -> dict[str, QueuedJob]:
        which = ["-j", ",".join(jobs)] if jobs else ["-S", "now-7days"]
        with swallow(SlurmError):  # Many sites keep no accounts.
            return answers.from_sacct(self._ask("sacct", "-nPX", *which, "-o", answers.SACCT_FORMAT))
        return {}

    def describe(self, job: str) -> list[QueuedJob]:
        try:
            return answers.from_scontrol(self._ask("scontrol", "show", "job", job))
        except SlurmError as error:
            if "Invalid job id" in str(error):
                return []
            raise

    def hosts(self, job: str) -> list[str]:
        return [host for names in self._fields(job, "%N") for host in expand_hosts(names, "squeue's answer")]

    def time_left(self, job: str) -> int | None:
        match self._fields(job, "%T %L"):
            case [state, left, *_] if phase_of(state) is JobPhase.RUNNING:
                return parse_time(left)
        return None

    def script(self, job: str) -> str | None:
        with swallow(SlurmError):
            script = self._ask("scontrol", "write", "batch_script", job, "-")
            if script.startswith("#!"):  # scontrol can exit with 0 when it has none.
                return script
        return None

    def comment(self, job: str) -> str:
        return answers.comment_in(self._ask("scontrol", "show", "job", job))

    def set_comment(self, job: str, comment: str) -> bool:
        try:
            self._ask("scontrol", "update", f"JobId={job}", f"Comment={comment}")
        except SlurmError as error:
            if "already finished" in str(error):
                return False
            raise
        return True

    def has_lost(self, job: str, host: str) -> bool:
        if host not in self.hosts(job):
            return True
        state = re.search(r"(?<!\S)State=(\S+)", self._ask("scontrol", "show", "node", host))
        if state and re.search(r"NOT_RESPONDING|DOWN|\*", state[1]):
            return True
        # Left alone, the controller tries a node only every few minutes. A harmless signal may make it try sooner.
        # While one is on its way, scancel would sleep for five seconds or more, and try again.
        if self._fields(job, "%T") != ["SIGNALING"]:
            self._ask("scancel", "--batch", "--signal=CONT", job)
        return False

    def requeue_must_wait(self, job: str) -> bool:
        """Slurm 22.05 holds an exclusive job for good if it is requeued before its lost node has been given up."""
        may_share_nodes = self._fields(job, "%h")
        if may_share_nodes[:1] != ["NO"]:
            return False
        return answers.version_in(ask("squeue", "--version")) < _SAYS_NO_FOR_ALL

    def requeue(self, job: str, *, if_running: bool = False) -> None:
        condition = ["Incomplete"] if if_running else []
        self._ask("scontrol", "requeue", *condition, job)

    def avoid(self, job: str, hosts: Sequence[str], needed: int) -> list[str]:
        wish = exclusion.wish_in(self._ask("scontrol", "show", "job", job))
        if wish is None:
            return []
        listing = self._ask("sinfo", "-hN", f"--partition={wish.partition}", f"--format={exclusion.FORMAT}")
        chosen = exclusion.dispensable(hosts, needed, wish, listing)
        if chosen:
            self._ask(
                "scontrol", "update", f"JobId={job}", f"ExcNodeList={','.join([*wish.excluded, *chosen])}"
            )
        return chosen

    def end_step(self, job: str, step: str) -> None:
        # Without --ctld, scancel goes to the nodes itself. As part of the step, it may die before it reaches all.
        self._ask("scancel", "--ctld", "--signal=KILL", f"{job}.{step}")

    def cancel(self, *jobs: str) -> None:
        self._ask("scancel", "--quiet", *jobs)

    def cancel_waiting(self, name: str) -> None:
        self._ask("scancel", "--quiet", "--me", "--state=PENDING", f"--name={name}")

    def _fields(self, job: str, fields: str) -> list[str]:
        lines = self._ask("squeue", "--noheader", f"--format={fields}", f"--jobs={job}").splitlines()
        # With --clusters, squeue names the cluster first, even with no header.
        return [word for line in lines if not line.startswith("CLUSTER:") for word in line.split()]

    def _ask(self, program: str, *words: str) -> str:
        """Dates come as seconds since the epoch, whatever the user has chosen."""
        return ask(program, *self._where, *words, env={**os.environ, "SLURM_TIME_FORMAT": "%s"})
