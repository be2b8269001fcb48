"""What `nw.Slurm` submits for a map: a worker job's options, its script and its log."""

import contextlib
import dataclasses
import json
import math
import os
import re
import secrets
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ...._base.debug import swallow
from ...._base.errors import BadValue
from ...._base.home import home
from ...._base.own_folders import ForeignFolder, make_own_folder
from ...._base.processes import entry_command
from ...._base.text import printable
from ...._jobs import logs, receipts, record, sending
from ...._jobs.slurm import Slurm
from ...._schedulers.errors import SchedulerError, SchedulerMissing
from ...._schedulers.jobs import QueuedJob
from ...._schedulers.slurm import job_size, sbatch_options
from ...._schedulers.slurm.sbatch_options import Option, given, is_chosen
from ...._watch import stack_requests
from ...journal.driver_folder import Succession
from ...messages import Needs, Size
from ...sizes import UNLIMITED
from .sizing import Sizing

_LOGS = "nodewise-logs"
_UNFIT = {
    "array": "Give the number of jobs as jobs=.",
    "wait": "Leave it out.",
    "test-only": "Leave it out.",
    "clusters": "Set SLURM_CLUSTERS instead, which reaches all of Slurm's commands.",
    ":": "A worker job has one component.",
}


def asks_for_gpus(slurm: Slurm) -> bool:
    return any(map(_is_for_gpus, sbatch_options.parse(slurm.words)))


def _is_for_gpus(option: Option) -> bool:
    if re.search(r"(^|[:=])0$", option.value):  # It asks for none.
        return False
    is_generic = option.name in ("gres", "tres-per-task")
    return option.name.startswith("gpus") or (is_generic and "gpu" in option.value)


def check(slurm: Slurm) -> None:
    options = sbatch_options.parse(slurm.words)
    for name, advice in _UNFIT.items():
        if given(options, name) is not None:
            raise BadValue(f"sbatch's option {name!r} cannot be used for the jobs of a map. {advice}")
    if not shutil.which("sbatch"):
        raise SchedulerMissing(
            "engine=nw.Slurm(...) needs sbatch, which is not on PATH. Run this on a login node, or leave out "
            "engine= to use this machine."
        )


def _known(size: job_size.NodeSize) -> Size:
    return Size(*(most if value is None else value for value, most in zip(size, UNLIMITED, strict=False)))  # type: ignore[arg-type]


class JobScript:
    """A `JobSource`. `folder` is where the caller was, and `log_dir` and `resume` are the map's own options."""

    def __init__(
        self,
        slurm: Slurm,
        needs: Needs,
        folder: str,
        log_dir: str | None,
        resume: str | None = None,
        succession: Succession | None = None,
    ) -> None:
        self._resume = resume
        self._driver = succession.job if succession else None
        options = self._options = sbatch_options.parse(slurm.words)
        self.credentials: dict[str, Any] = {}
        self.limit: float = sbatch_options.time_limit(options, {}) or math.inf
        self.lead = _lead(options)
        self._container = slurm.container
        asked = _known(job_size.asked(options)._replace(seconds=self.limit))
        self.sizing = Sizing(asked, needs, names_memory=job_size.names_memory(options, os.environ))

        tag = self._group = succession.group if succession else f"nodewise-map-{secrets.token_hex(4)}"
        self.own_name = None if is_chosen(options, "job-name", os.environ) else tag
        usual = Path(folder, _LOGS)
        self._made_parent = not log_dir and not os.path.lexists(usual)
        self._logs = None if is_chosen(options, "output", os.environ) else _log_folder(log_dir or usual, tag)

        self._words = [*slurm.words, f"--chdir={Path(folder, given(options, 'chdir') or '')}"]
        if self.own_name:
            self._words.append(f"--job-name={tag}")
        if given(options, "requeue") is None:
            # A new job starts sooner than a requeued one, which Slurm holds back for two minutes.
            self._words.append("--no-requeue")
        self._command = entry_command("worker-job")
        self._snapshot = slurm.snapshot and sending.take_snapshot(
            sbatch_options.parse(self._words), self._command
        )
        self._first_job = ""
        self._answering = contextlib.ExitStack()

    def prepare(self) -> None:
        nodes = []
        with swallow(SchedulerError):  # Then a job that is too large is known by its refusal.
            nodes = job_size.limits(self._options, os.environ)
        self.sizing.prepare(list(map(_known, nodes)))

    def size_of(self, job: QueuedJob) -> Size | None:
        receipt = receipts.read(job.whole_id)
        return Size(*receipt.size) if receipt and receipt.size else None

    def is_final(self, refusal: str, *, is_queued: bool) -> bool:
        return job_size.will_never_start(refusal) if is_queued else not job_size.is_refused_for_now(refusal)

    def _sized_words(self, larger: Size | None) -> list[str]:
        raised = self.sizing.raised
        size = larger._replace(memory=larger.memory or raised.memory) if larger else raised
        if larger and any(map(_is_for_gpus, self._options)):  # Their partition may take no job without one.
            size = size._replace(gpus=max(1, size.gpus))
        if not any(size):
            return list(self._words)
        wanted = job_size.NodeSize(size.gpus, size.cpus, size.memory, size.seconds)
        return job_size.resized(sbatch_options.parse(self._words), wanted, one_node=bool(larger))

    def submit(self, count: int, avoid: Collection[str], larger: Size | None = None) -> list[str]:
        """Several jobs go as one array."""
        words = self._sized_words(larger)
        if count > 1:
            words.append(f"--array=0-{count - 1}")
        if avoid:
            excluded = filter(None, [given(self._options, "exclude"), *avoid])
            words.append(f"--exclude={','.join(excluded)}")
        if self._logs:
            log = "%A_%a.log" if count > 1 else "%j.log"
            words.append(f"--output={str(self._logs).replace('%', '%%')}/{log}")
        job, receipt = sending.prepare(words, self._command, snapshot=self._snapshot)
        receipt.answered_in = self._first_job
        receipt.map = self._resume
        receipt.group = self._group
        receipt.driver = self._driver
        receipt.size = (larger.gpus, larger.cpus, larger.memory, larger.seconds) if larger else None
        settings = {**self.credentials, "container": self._container}
        # Slurm keeps a script from other users, and brings it to nodes that share no disk with us.
        keys = f"exec <<'CREDENTIALS'\n{json.dumps(settings)}\nCREDENTIALS\n"
        # The keys go before the first line that is no comment, since sbatch reads options only up to there.
        script = re.sub(r"^(?!#)", lambda _: keys, job.script, count=1, flags=re.MULTILINE)
        number = sending.send(dataclasses.replace(job, script=script), receipt)
        if not self._first_job:
            self._first_job = number
            folder = record.folder(number)
            if folder:
                self._answering.enter_context(stack_requests.answering(stack_requests.of_all_maps, folder))
        return [f"{number}_{index}" for index in range(count)] if count > 1 else [number]

    def last_words(self, job: str) -> str:
        paths = list(logs.find(job))
        if not paths:
            where = self._logs or "the folder of its output="
            return f"It left no log. Can its node write to {where}?"
        tail = logs.tail(job, 20).strip()
        if not tail:
            return f"Its log, {paths[0]}, is empty."
        return f"Its log, {paths[0]}, ends:\n" + printable(tail, keep="\n\t")

    def close(self, jobs_stay: bool) -> None:
        """Stop answering `nodewise stacks`, and remove the logs that will stay empty."""
        self._answering.close()
        with swallow(OSError):
            if self._logs and not jobs_stay:
                for log in self._logs.iterdir():
                    if re.fullmatch(r"[0-9_]+\.log", log.name) and not log.stat().st_size:
                        log.unlink()
                self._logs.rmdir()
                if self._made_parent and self._logs.parent.name == _LOGS:
                    self._logs.parent.rmdir()


def _lead(options: list[Option]) -> int:
    """How many seconds before its time limit a job is to be warned."""
    with_ours = [*sbatch_options.defaults(options, os.environ, ""), *options]
    warning = sbatch_options.own_warning(with_ours, os.environ)
    return warning.lead if warning else 0


def _log_folder(usual: str | Path, name: str) -> Path:
    root = home()
    parents = [usual, root / _LOGS] if root else [usual]
    for parent in parents:
        # Where another user has the folder, as they may if both start in /tmp, the home takes its place.
        with swallow(OSError, ForeignFolder):
            folder = Path(parent, name)
            make_own_folder(folder)
            return folder
    raise BadValue(
        f"Cannot make {usual}, for the logs of the worker jobs. Give log_dir= a folder that nodes share."
    )
