"""Hands a batch script to sbatch."""

import os
import re
import shutil
import sys
from collections.abc import Sequence

from ..._base.variables import Env
from ..protocols import Submitted
from . import sbatch_options
from .controller import SlurmError, SlurmMissing, SlurmSilent, is_no_answer, run

# "7" or "7;cluster". A site's wrapper may leave --parsable out.
_JOB = re.compile(r"(?:Submitted batch job )?(?P<id>\d+)(?:;(?P<cluster>\S+))?")


class Refused(SlurmError):
    """sbatch did not take the job. The message is its own, and `status` is the one that it exited with."""

    status = 1


class Unconfirmed(Refused, SlurmSilent):
    """sbatch had no answer from the controller, which may have taken the job all the same."""


def sbatch(script: str, words: Sequence[str], env: Env) -> Submitted:
    """Whatever sbatch says beside the job's id is passed on to standard error."""
    if not shutil.which("sbatch"):
        raise SlurmMissing(
            "sbatch is not on PATH, so this is no Slurm login node. Run the command directly, or add "
            "--dry-run to see the script."
        )
    options = sbatch_options.parse(words)
    env = {name: value for name, value in env.items() if name != "SBATCH_WAIT"}
    # The user's options are in the script too, but there SBATCH_* variables would override them.
    argv = ["sbatch", "--parsable"]
    shown = list(argv)
    for option in options:
        if option.name == "export":
            # Other users can read sbatch's arguments, in `ps` and in the site's accounts. So this stays in the script.
            env.pop("SBATCH_EXPORT", None)
        else:
            argv += option.words
            shown.append(option.without_value)

    # There is no time limit here, because an sbatch that was killed may have left a job that nobody knows of.
    done = run(argv, " ".join(shown), env=env, stdin=os.fsencode(script), patience=None)
    if done.returncode:
        said = (done.stdout + done.stderr).decode(errors="replace").strip() or "sbatch failed without a word."
        error = Unconfirmed(said) if is_no_answer(said) else Refused(said)
        error.status = done.returncode
        raise error
    sys.stderr.write(done.stderr.decode(errors="replace"))

    submitted = Submitted("")
    for line in os.fsdecode(done.stdout).splitlines():
        found = _JOB.fullmatch(line.strip())
        if found:
            submitted = Submitted(found["id"], found["cluster"] or "")
        else:
            print(line, file=sys.stderr)  # Sites wrap sbatch in scripts that print notices of their own.
    if not submitted.id and sbatch_options.given(options, "test-only") is None:
        raise SlurmSilent("sbatch gave no job id. See whether the job is in `squeue --me`.")
    return submitted
