"""Checks a command and its options, and makes of them a batch job that can be warned, stopped and requeued."""

import os
import re
import shutil
import signal
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..._base.debug import swallow
from ..._base.errors import BadValue
from ..._base.files import read_start
from ..._base.text import byte_size, warn
from ..._placement.detect import without_launcher
from .. import log_names
from . import batch_script, sbatch_options
from .sbatch_options import NEXT_COMPONENT, Option, given, names_only

_MOST_SCRIPTS, _HEAD = 16, 64 << 10  # the words that may name a batch script, and the bytes read of each
_LARGEST_REQUEST = 2 << 20  # bytes of options and command, which is what Linux lets a program be given

# Settings of the user or the site, which say nothing about the job that we may be in.
_SETTINGS = re.compile(
    r"SLURM_(CONF|CONF_SERVER|CLUSTERS|JWT|TIME_FORMAT|EXIT_ERROR|DEBUG_FLAGS|MPI_TYPE|HINT|ACCOUNT|QOS)"
    r"|OMPI_(ALLOW_\w+|MCA_(?!orte_|ess|pmix|mpi_oversubscribe|initial_wdir|shmem_RUNTIME)\w+)|PMIX_MCA_\w+"
)
_OF_A_LAUNCH = re.compile(
    r"(TORCHELASTIC|NODEWISE_RUN|PMI|PMIX|OMPI|HYDI|HYDRA_CONTROL)_\w+|MASTER_(ADDR|PORT)"
)
_OF_A_JOB = re.compile(r"(SLURM|SLURMD|SRUN)_\w+")
_OF_A_SHARE = re.compile(
    r"(CUDA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK|\w+_(NUM|MAX|MAXIMUM)_THREADS"
    r"|NODEWISE_(TASK|CPUS)"
)


@dataclass(frozen=True)
class BatchJob:
    options: list[Option]  # the user's
    script: str
    folder: Path  # where the job will run
    env: dict[str, str]


def plan(
    words: Sequence[str],
    command: Sequence[str],
    env: Mapping[str, str],
    variables: Mapping[str, str] | None = None,
    prelude: str = "",
) -> BatchJob:
    """Check the request and write its script, which exports `variables` and runs `prelude`. This changes nothing."""
    options = sbatch_options.parse(words)
    folder = working_folder(options)
    options = _with_folder_escaped(options, folder, env)
    added = sbatch_options.defaults(options, env, job_name(command))
    _warn_of_files(command, folder)
    script = batch_script.render(
        [*added, *options],
        _findable(command, options, env, folder),
        prelude,
        _warning(options, env),
        variables or {},
    )
    return BatchJob(options, script, folder, fresh_environment(env))


def working_folder(options: Sequence[Option]) -> Path:
    return Path(given(options, "chdir") or ".").absolute()


def exports_all(options: Sequence[Option], env: Mapping[str, str]) -> bool:
    return (given(options, "export") or env.get("SBATCH_EXPORT") or "ALL").upper().startswith("ALL")


def check_command(command: Sequence[str]) -> None:
    if not command or not command[0] or command[0].startswith("-"):
        problem = (
            f"{names_only(command[0])!r} is not a command" if command else "There is no command to submit"
        )
        raise BadValue(
            f"{problem}. Put sbatch's options first, then `--`, then the command, as in: "
            "nodewise submit -N2 -- nodewise run train.py"
        )


def check_size(words: Sequence[str]) -> None:
    size = sum(len(word) + 1 for word in words)
    if size > _LARGEST_REQUEST:
        raise BadValue(
            f"The command and its options come to {byte_size(size)}, and the limit is {byte_size(_LARGEST_REQUEST)}. "
            "Put the long part in a file, and have the command read that."
        )


def job_name(command: Sequence[str]) -> str:
    """The script's name, or else the program's. All users can read it, so no part of a setting may get into it."""
    words = []
    for word in command:
        # A word may be a whole line, as in bash -c 'TOKEN=x python train.py'.
        words += word.split() if "=" in word else [word]
    plain = [word for word in words if not re.search(r"^-|=|://", word)]
    scripts = [word for word in plain if word.endswith((".py", ".sh"))]
    script = next(iter(scripts or plain), "")
    if " " in script and "-c" in command:
        script = script.split()[-1]
    return re.sub(r"[^\w.+-]+", "_", Path(script).stem)[:40] or "nodewise"


def fresh_environment(env: Mapping[str, str]) -> dict[str, str]:
    """`env` without what describes the job, step, rank or task that we are submitting from."""
    kept = without_launcher(env)
    stale = [_OF_A_LAUNCH]
    if "SLURM_JOB_ID" in env:  # on a login node, such variables are the user's own settings
        stale += [_OF_A_JOB]
    if {"SLURM_JOB_ID", "LOCAL_RANK", "NODEWISE_TASK"} & env.keys():
        stale += [_OF_A_SHARE]
    elif "NODEWISE_RENDEZVOUS" in env and "RANK" not in env:
        kept["NODEWISE_RENDEZVOUS"] = env["NODEWISE_RENDEZVOUS"]
    return {
        name: value
        for name, value in kept.items()
        if _SETTINGS.fullmatch(name) or not any(pattern.fullmatch(name) for pattern in stale)
    }


def _warn_of_files(command: Sequence[str], folder: Path) -> None:
    """Say now what would otherwise show only after hours in the queue."""
    script = next((word for word in command if re.fullmatch(r"[\w./][\w./-]*\.py", word)), None)
    if script and script != command[0] and not os.path.exists(folder / script):
        warn(f"{script!r} is not a file in {folder}. The job will fail unless it is one when the job starts.")
    for name in command[:_MOST_SCRIPTS]:
        with swallow(OSError, ValueError):
            path = folder / name
            if path.is_file() and re.search(rb"^#SBATCH\s", read_start(path, _HEAD), flags=re.MULTILINE):
                warn(f"The #SBATCH lines in {name!r} have no effect here. Give those options before `--`.")


def _findable(
    command: Sequence[str], options: Sequence[Option], env: Mapping[str, str], folder: Path
) -> list[str]:
    program = command[0]
    if program == "nodewise" and not (exports_all(options, env) and shutil.which(program)):
        return [sys.executable, "-m", "nodewise", *command[1:]]
    if "=" not in program and not shutil.which(folder / program if "/" in program else program):
        advice = f" Did you mean `python {program}`?" if program.endswith(".py") else ""
        warn(
            f"{names_only(program)!r} is not a program here. The job will fail unless it is one on its nodes.{advice}"
        )
    return list(command)


def _warning(options: Sequence[Option], env: Mapping[str, str]) -> str:
    """The name of the signal that warns of the time limit."""
    name, lead = sbatch_options.own_warning(options, env) or ("USR1", 0)
    limit = sbatch_options.time_limit(options, env)
    if limit is not None and lead >= limit:
        warn(
            f"--signal warns {lead} s before the end of a job of {limit} s, so each attempt will be told to "
            "stop as it starts. Shorten that lead, or lengthen --time."
        )
    for known in signal.Signals:
        short_name = known.name.removeprefix("SIG")
        if name in (short_name, str(known.value)):
            return short_name
    return "USR1"


def make_log_folders(job: BatchJob) -> None:
    """Before Slurm 23.02, a job whose log has no folder fails without a word."""
    for pattern in log_patterns(job):
        if "%" not in str(pattern.parent).replace("%%", "") and job.folder.is_dir():
            with swallow(OSError):
                Path(log_names.fill(str(pattern.parent), {})).mkdir(parents=True, exist_ok=True)


def appends(job: BatchJob) -> bool:
    """Whether a new attempt keeps the log of the last."""
    mode = given(job.options, "open-mode") or job.env.get("SBATCH_OPEN_MODE", "append")
    return mode.lower().startswith("a")


def log_patterns(job: BatchJob) -> list[Path]:
    """The job's logs, in sbatch's notation."""
    return [job.folder / name for name in _log_names(job.options, job.env).values()]


def _log_names(options: Sequence[Option], env: Mapping[str, str]) -> dict[str, str]:
    usual = "slurm-%A_%a.out" if given(options, "array") else "slurm-%j.out"
    names = {
        "output": given(options, "output") or env.get("SBATCH_OUTPUT", usual),
        "error": given(options, "error") or env.get("SBATCH_ERROR"),
    }
    return {option: name for option, name in names.items() if name}


def _with_folder_escaped(options: list[Option], folder: Path, env: Mapping[str, str]) -> list[Option]:
    """Slurm puts the working folder before a log's name, and then fills in any field that the folder seems to have."""
    if "%" not in str(folder):
        return options
    escaped = Path(str(folder).replace("%", "%%"))
    logs = [f"--{option}={escaped / name}" for option, name in _log_names(options, env).items()]
    end = options.index(NEXT_COMPONENT) if NEXT_COMPONENT in options else len(options)
    first = [option for option in options[:end] if option.name not in ("output", "error")]
    return [*first, *sbatch_options.parse(logs), *options[end:]]
