"""Chooses among the launchers whose variables are visible."""

import os
from collections.abc import Mapping
from dataclasses import replace

from .._base.errors import BadValue
from .._base.variables import Env, number, shown, text
from .launchers.family import Reading, read
from .launchers.mpi import FLUX, HYDRA, JSRUN, MVAPICH, OPEN_MPI, PALS
from .launchers.platforms import SAGEMAKER, SKYPILOT
from .launchers.slurm import SLURM, step_name
from .launchers.torchlike import NODEWISE, PLAIN, TORCHRUN
from .placement import SINGLE, Placement

_TORCH_STYLE = [TORCHRUN, NODEWISE, PLAIN]
# Innermost first.
_FAMILIES = [*_TORCH_STYLE, OPEN_MPI, MVAPICH, HYDRA, FLUX, PALS, JSRUN, SLURM, SAGEMAKER, SKYPILOT]
_JOB_IDS = "FLUX_JOB_ID", "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "TRAINING_JOB_NAME", "SKYPILOT_TASK_ID"


def detect(env: Mapping[str, str] | None = None) -> Placement:
    """Where this process stands, going by `env` (default `os.environ`). Connects to nothing.

    The innermost launcher supplies every rank field; `NODEWISE_LAUNCHER` overrides that choice.
    Variables that are malformed or contradict each other raise a `NodewiseError` that names them.
    """
    env = os.environ if env is None else env
    claim = _choose(env)
    placement = claim.placement if claim else SINGLE
    return replace(placement, job_id=_job_id(env), restart_count=_restarts(env, placement.launcher))


def explain(env: Env) -> str:
    """Why `detect` chooses the launcher that it does."""
    claim = _choose(env)
    if text(env, "NODEWISE_LAUNCHER"):
        return f"{shown(env, 'NODEWISE_LAUNCHER')} is set"
    return f"the innermost launcher set {claim.evidence(env)}" if claim else "no launcher's variables are set"


def is_in_step_shell(placement: Placement, env: Env = os.environ) -> bool:
    """Whether this process was started by hand under `srun --pty bash`, where the step's other tasks run nothing."""
    return placement.launcher == SLURM.name and bool(text(env, "SLURM_PTY_PORT"))


def may_spread(env: Env) -> bool:
    """Whether this process is neither a launcher's rank nor a map's task, whose shares of a job are fixed."""
    if text(env, "NODEWISE_TASK"):
        return False
    placement = detect(env)
    return placement.launcher in ("single", "env") and placement.world_size == 1  # nw.init() exports RANK=0.


def without_launcher(env: Env, *, keep_slurm: bool = False) -> dict[str, str]:
    """A copy of `env` without what any launcher said about this process."""
    names = {"NODEWISE_LAUNCHER", "NODEWISE_RENDEZVOUS"}
    for family in _FAMILIES:
        if not (keep_slurm and family is SLURM):
            names.update(*family.variables.values(), family.markers)
    return {name: value for name, value in env.items() if name not in names}


def as_single_process(env: Env, cpus: int | None = None) -> dict[str, str]:
    """A copy of `env` in which a child is a job of one, with `cpus` CPUs and no allocation to spread over."""
    # Variables are removed, not overridden, so that the child may itself run a launcher.
    single = {**without_launcher(env), "NODEWISE_TASK": "1"}
    if cpus:
        single["NODEWISE_CPUS"] = str(cpus)
    return single


def _choose(env: Env) -> Reading | None:
    forced = text(env, "NODEWISE_LAUNCHER")
    if forced:
        families = {family.name: family for family in _FAMILIES}
        if forced != "single" and forced not in families:
            raise BadValue(
                f"{shown(env, 'NODEWISE_LAUNCHER')} is not a launcher. Unset it, or use one of: "
                f"{', '.join(families)}, single."
            )
        return None if forced == "single" else read(families[forced], env)

    present = [family for family in _FAMILIES if family.present(env)]
    # These three read the same variables, so only the innermost of them counts.
    for family in [family for family in present if family in _TORCH_STYLE][1:]:
        present.remove(family)
    # Scripts often export WORLD_SIZE for every task and leave the rank to the real launcher.
    if PLAIN in present and len(present) > 1 and not text(env, "RANK"):
        present.remove(PLAIN)
    chosen = None
    for outer in (read(family, env) for family in present):
        if chosen is None or (chosen.family.may_echo(env) and _agree(chosen.placement, outer.placement)):
            chosen = outer
        elif not _agree(chosen.placement, outer.placement) and not _nested(chosen, outer, env):
            raise BadValue(
                f"{outer.evidence(env)} ({outer.family.name}), but also {chosen.evidence(env)} "
                f"({chosen.family.name}), perhaps inherited from the job that submitted this one. Unset the "
                f"variables that are stale, or set NODEWISE_LAUNCHER={outer.family.name} or "
                f"NODEWISE_LAUNCHER={chosen.family.name} to say which launcher started this process."
            )
    if chosen is None and number(env, "SLURM_PROCID"):
        # Rank 0 of such a step looks just like a batch script, so it would never wait for the others.
        raise BadValue(
            f"{shown(env, 'SLURM_PROCID')} makes this one of several tasks, but its step's variables are missing, as "
            "in a container that passes on only some. Pass on all SLURM_* variables, or set NODEWISE_LAUNCHER=slurm "
            "and MASTER_ADDR on every task. For independent tasks, set NODEWISE_LAUNCHER=single."
        )
    return chosen


def _agree(one: Placement, other: Placement) -> bool:
    sizes = one.world_size, other.world_size
    return one.rank == other.rank and (None in sizes or one.world_size == other.world_size)


def _nested(claim: Reading, around: Reading, env: Env) -> bool:
    """Whether the outer launcher can have started the inner one. If not, one of them has leaked."""
    inner = claim.placement
    outer = around.placement
    if around.family is SLURM and text(env, "NODEWISE_RUN_ID"):
        return env.get("NODEWISE_RUN_STEP") == step_name(env)
    if inner.world_size is None:
        return False
    if outer.world_size == 1 or (around.family is SLURM and text(env, "SLURM_PTY_PORT")):
        return True
    if claim.family not in _TORCH_STYLE:
        # An MPI launcher starts one helper on each node, and Open MPI none on its own.
        return outer.local_world_size == 1
    if inner.num_nodes is not None:
        return inner.num_nodes == outer.world_size
    if outer.world_size is None or outer.local_world_size not in (1, None):
        return False
    if inner.node_rank is not None:
        return inner.node_rank == outer.rank
    each, rest = divmod(inner.world_size, outer.world_size)
    return each > 0 and rest == 0 and divmod(inner.rank, each) == (outer.rank, inner.local_rank)


def _job_id(env: Env) -> str | None:
    run_id = text(env, "TORCHELASTIC_RUN_ID", "NODEWISE_RUN_ID")
    return text(env, *_JOB_IDS) or (None if run_id == "none" else run_id)


def _restarts(env: Env, launcher: str) -> int | None:
    """Slurm's requeues, plus the launcher's own restarts, plus those of launchers before the last requeue."""
    own = {"torchrun": "TORCHELASTIC_RESTART_COUNT", "nodewise": "NODEWISE_RUN_RESTARTS"}.get(launcher)
    counts = [number(env, own) if own else None, number(env, "SLURM_RESTART_COUNT")]
    if counts == [None, None] and not text(env, "SLURM_JOB_ID"):
        return None
    return sum(count or 0 for count in [*counts, number(env, "NODEWISE_RUN_EARLIER")])
