"""Runs Slurm's commands. Each is noted in the debug log, with its status and its time."""

import os
import re
import subprocess
import threading
import time
from collections.abc import Sequence
from subprocess import PIPE

from ..._base.debug import debug
from ..._base.redaction import without_secrets
from ..._base.variables import Env
from ..errors import SchedulerError, SchedulerMissing, SchedulerSilent

_PATIENCE = 60  # seconds; Slurm's own commands give up on a silent controller sooner
# squeue and scancel read these variables as filters. A user's own would hide our job from both.
_FILTERS = "SQUEUE_", "SCANCEL_"
_NO_ANSWER = re.compile(
    r"timed out|unable to contact|connection (refused|reset)|temporarily|zero bytes|backup controller",
    re.IGNORECASE,
)

# A loader worker that was forked while another thread starts a command would keep the command's pipes open.
_starting = threading.Lock()
os.register_at_fork(
    before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release
)


# A journal may hold one of these in a pickle, under its name and this module's.
class SlurmError(SchedulerError):
    """One of Slurm's commands failed."""


class SlurmSilent(SlurmError, SchedulerSilent):
    """The controller did not answer."""


class SlurmMissing(SlurmError, SchedulerMissing):
    """One of Slurm's commands is not installed here."""


def ask(*argv: str, env: Env = os.environ) -> str:
    """Run one of Slurm's commands, and return its output. Raises a `SlurmError` if it fails."""
    env = {name: value for name, value in env.items() if not name.startswith(_FILTERS)}
    # A job's comment is the user's text, and may be secret. All the other words are ours.
    shown = " ".join("Comment=***" if word.startswith("Comment=") else word for word in argv)
    done = run(argv, shown, env=env)
    if done.returncode == 0:
        return os.fsdecode(done.stdout)
    said = (done.stderr or done.stdout).decode(errors="replace").strip() or f"status {done.returncode}"
    kind = SlurmSilent if is_no_answer(said) else SlurmError
    raise kind(f"`{shown}` failed: {without_secrets(said, os.environ)}")


def run(
    argv: Sequence[str], shown: str, *, env: Env, stdin: bytes = b"", patience: float | None = _PATIENCE
) -> subprocess.CompletedProcess[bytes]:
    """`shown` stands for the command in errors and in the debug log, so it must hold no value of the user's."""
    began = time.monotonic()
    outcome = "was interrupted"
    try:
        with _starting:
            process = subprocess.Popen(argv, env=env, stdin=PIPE, stdout=PIPE, stderr=PIPE)
        with process:
            try:
                out, err = process.communicate(stdin, patience)
            finally:
                process.kill()
        outcome = f"ended with status {process.returncode}"
        return subprocess.CompletedProcess(argv, process.returncode, out, err)
    except subprocess.TimeoutExpired:
        outcome = "had no answer"
        raise SlurmSilent(f"`{shown}` failed: no answer in {patience} s") from None
    except OSError as error:
        outcome = f"could not be run ({error.strerror})"
        kind = SlurmMissing if isinstance(error, FileNotFoundError) else SlurmError
        raise kind(f"`{shown}` failed: {error}") from None
    finally:
        debug(f"`{shown}` {outcome} after {time.monotonic() - began:.3f} s")


def is_no_answer(said: str) -> bool:
    """Whether a command's message says that it could not get through, and not that it was refused."""
    return bool(_NO_ANSWER.search(said))
