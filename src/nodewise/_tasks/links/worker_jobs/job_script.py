"""What `nw.Slurm` submits for a map: a worker job's options, its script and its log."""

import dataclasses
import json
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
from ...._jobs import logs, sending, snapshot
from ...._jobs.slurm import Slurm
from ...._schedulers.slurm import sbatch_options
from ...._schedulers.slurm.controller import SlurmError
from ...._schedulers.slurm.sbatch_options import given, is_chosen

_LOGS = "nodewise-logs"
_UNFIT = {
    ("array", "a"): "Give the number of jobs as jobs=.",
    ("wait", "W", "test-only"): "Leave it out.",
    ("clusters", "M"): "Set SLURM_CLUSTERS instead, which reaches all of Slurm's commands.",
    (":",): "A worker job has one component.",
}


def asks_for_gpus(slurm: Slurm) -> bool:
    return any(
        option.name.startswith(("gpus", "G"))
        or (option.name in ("gres", "tres-per-task") and "gpu" in option.value)
        for option in sbatch_options.parse(slurm.words)
        if not re.search(r"(^|[:=])0$", option.value)
    )


def check(slurm: Slurm) -> None:
    options = sbatch_options.parse(slurm.words)
    for names, advice in _UNFIT.items():
        for name in names:
            if given(options, name) is not None:
                raise BadValue(f"sbatch's option {name!r} cannot be used for the jobs of a map. {advice}")
    if not shutil.which("sbatch"):
        raise SlurmError(
            "engine=nw.Slurm(...) needs sbatch, which is not on PATH. Run this on a login node, or leave out "
            "engine= to use this machine."
        )


class JobScript:
    """`folder` is where the caller was, and `log_dir` the map's own option."""

    def __init__(self, slurm: Slurm, folder: str, log_dir: str | None) -> None:
        self.options = sbatch_options.parse(slurm.words)
        self.credentials: dict[str, Any] = {}
        tag = f"nodewise-map-{secrets.token_hex(4)}"
        # Only a name of our own tells the run's jobs from all others.
        self.own_name = None if is_chosen(self.options, "job-name", os.environ) else tag
        usual = Path(folder, _LOGS)
        self._made_parent = not log_dir and not os.path.lexists(usual)
        self._logs = (
            None if is_chosen(self.options, "output", os.environ) else _log_folder(log_dir or usual, tag)
        )
        self._words = [*slurm.words, f"--chdir={Path(folder, given(self.options, 'chdir') or '')}"]
        self._words += [f"--job-name={tag}"] * bool(self.own_name)
        # A new job starts sooner than a requeued one, which Slurm holds back for two minutes.
        self._words += ["--no-requeue"] * (given(self.options, "requeue") is None)
        self._variables = snapshot.take([], Path(folder)) if slurm.snapshot else {}

    def submit(self, count: int, avoid: Collection[str]) -> list[str]:
        """Several jobs go as one array. `avoid` names nodes."""
        words = [*self._words, *[f"--array=0-{count - 1}"] * (count > 1)]
        if avoid:
            words.append(f"--exclude={','.join(filter(None, [given(self.options, 'exclude'), *avoid]))}")
        if self._logs:
            words.append(
                f"--output={str(self._logs).replace('%', '%%')}/{'%A_%a' if count > 1 else '%j'}.log"
            )
        command = entry_command("worker-job")
        job, receipt = sending.prepare(words, command, frozen=False, variables=self._variables)
        # Slurm keeps a script from other users, and brings it to nodes that share no disk with us.
        keys = f"exec <<'CREDENTIALS'\n{json.dumps(self.credentials)}\nCREDENTIALS\n"
        script = re.sub(r"^(?!#)", lambda _: keys, job.script, count=1, flags=re.MULTILINE)
        number = sending.send(dataclasses.replace(job, script=script), receipt)
        return [f"{number}_{index}" for index in range(count)] if count > 1 else [number]

    def last_words(self, job: str) -> str:
        """The end of a job's log, as the end of a message."""
        if not (paths := logs.find(job)):
            where = self._logs or "the folder of its output="
            return f"It left no log. Can its node write to {where}?"
        if not (tail := logs.tail(job, 20).strip()):
            return f"Its log, {next(iter(paths))}, is empty."
        return f"Its log, {next(iter(paths))}, ends:\n" + printable(tail, keep="\n\t")

    def remove_empty_logs(self) -> None:
        with swallow(OSError):
            if self._logs:
                for log in self._logs.iterdir():
                    if re.fullmatch(r"[0-9_]+\.log", log.name) and not log.stat().st_size:
                        log.unlink()
                self._logs.rmdir()
                if self._made_parent and self._logs.parent.name == _LOGS:
                    self._logs.parent.rmdir()


def _log_folder(usual: str | Path, name: str) -> Path:
    for parent in filter(None, [usual, (root := home()) and root / _LOGS]):
        # Where another user has the folder, as they may if both start in /tmp, the home takes its place.
        with swallow(OSError, ForeignFolder):
            folder = Path(parent, name)
            make_own_folder(folder)
            return folder
    raise BadValue(
        f"Cannot make {usual}, for the logs of the worker jobs. Give log_dir= a folder that nodes share."
    )
