"""Checks a command and its options, and makes of them a batch job that can be warned, stopped and requeued."""

import hashlib
import os
import re
import shlex
import shutil
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..._base.debug import swallow
from ..._base.errors import BadValue
from ..._base.text import byte_size, warn
from ..._placement.detect import without_launcher
from . import batch_script, sbatch_options
from .sbatch_options import Option, given, names_only

# Larger files, and longer lists of them, are data. Reading them would delay every start.
_LARGEST_WATCHED = 4 << 20
_MOST_WATCHED = 16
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
    is_frozen: Callable[[Path], bool] = lambda path: False,
) -> BatchJob:
    """Check the request and write its script, which exports `variables`. This changes nothing.

    The script points out edits to the files that the command names, unless the job has its own `is_frozen` copy.
    """
    options = sbatch_options.parse(words)
    if not command or not command[0] or command[0].startswith("-"):
        problem = (
            f"{names_only(command[0])!r} is not a command" if command else "There is no command to submit"
        )
        raise BadValue(
            f"{problem}. Put sbatch's options first, then `--`, then the command, as in: "
            "nodewise submit -N2 -- nodewise run train.py"
        )
    folder = Path(given(options, "chdir") or ".").absolute()
    added = sbatch_options.defaults(options, env, job_name(command))
    watched = checksums(command, folder)
    _warn_of_files(command, watched, folder)
    watched = {name: digest for name, digest in watched.items() if not is_frozen(folder / name)}
    script = batch_script.render(
        [*added, *options],
        _findable(command, options, env, folder),
        watched,
        _warning(options, env),
        variables or {},
    )
    return BatchJob(options, script, folder, fresh_environment(env))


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


def checksums(command: Sequence[str], folder: Path) -> dict[str, str]:
    """The small files that the command names, such as its script and its configuration."""
    found: dict[str, str] = {}
    for name in _possible_files(command):
        path = folder / name
        with swallow(OSError, ValueError):
            if path.is_file() and 0 < path.stat().st_size <= _LARGEST_WATCHED:
                content = path.read_bytes()
                if not content.startswith(b"\x7fELF"):  # an interpreter may differ from node to node
                    found[name] = hashlib.sha256(content).hexdigest()
        if len(found) == _MOST_WATCHED:
            break
    return found


def _possible_files(command: Sequence[str]) -> Iterator[str]:
    for before, word in zip(["", *command], command, strict=False):
        yield from (word, word.partition("=")[2])
        if before == "-m":
            yield from (word.replace(".", "/") + end for end in (".py", "/__main__.py"))
        elif re.fullmatch(r"-\w*c", before):  # bash -c 'python train.py'
            words = shlex.shlex(word, posix=True, punctuation_chars=True)
            words.whitespace_split = True
            with swallow(ValueError):
                yield from _possible_files(list(words))


def _warn_of_files(command: Sequence[str], watched: Iterable[str], folder: Path) -> None:
    """Say now what would otherwise show only after hours in the queue."""
    script = next((word for word in command if re.fullmatch(r"[\w./][\w./-]*\.py", word)), None)
    if script and script != command[0] and not os.path.exists(folder / script):
        warn(f"{script!r} is not a file in {folder}. The job will fail unless it is one when the job starts.")
    for name in watched:
        with swallow(OSError):
            if re.search(rb"^#SBATCH\s", (folder / name).read_bytes(), flags=re.MULTILINE):
                warn(f"The #SBATCH lines in {name!r} have no effect here. Give those options before `--`.")


def _findable(
    command: Sequence[str], options: Sequence[Option], env: Mapping[str, str], folder: Path
) -> list[str]:
    program = command[0]
    exported = (given(options, "export") or env.get("SBATCH_EXPORT") or "ALL").upper().startswith("ALL")
    if program == "nodewise" and not (exported and shutil.which(program)):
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
        if "%" not in str(pattern.parent) and job.folder.is_dir():
            with swallow(OSError):
                pattern.parent.mkdir(parents=True, exist_ok=True)


def appends(job: BatchJob) -> bool:
    """Whether a new attempt keeps the log of the last."""
    mode = given(job.options, "open-mode") or job.env.get("SBATCH_OPEN_MODE", "append")
    return mode.lower().startswith("a")


def log_patterns(job: BatchJob) -> list[Path]:
    """The job's logs, in sbatch's notation."""
    usual = "slurm-%A_%a.out" if given(job.options, "array") else "slurm-%j.out"
    output = given(job.options, "output") or job.env.get("SBATCH_OUTPUT", usual)
    error = given(job.options, "error") or job.env.get("SBATCH_ERROR")
    return [job.folder / name for name in (output, error) if name]
