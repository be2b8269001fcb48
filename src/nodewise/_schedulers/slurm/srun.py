"""Starts one task on each node of an allocation, with all the CPUs, GPUs and memory that the job has there."""

import os
import re
import shutil
from collections.abc import Sequence

from ..._base.errors import NodewiseError
from ..._base.text import listed, warn
from ..._base.variables import Env
from . import gres
from .controller import SlurmError, ask

# srun reads these as options. They describe the job's own tasks, and would shrink, divert or stop our step.
_NOT_FOR_OUR_STEP = re.compile(
    r"SLURM_(NTASKS.*|NPROCS|TASKS_PER_NODE|(CPUS|TRES|GPUS)_PER_TASK|(CPUS|MEM)_PER_GPU|GPUS_PER_SOCKET"
    r"|(CPU|GPU|MEM|TRES)_BIND.*|DISTRIBUTION|DIST_PLANESIZE|HOSTFILE|ARBITRARY_NODELIST|EXACT|EXCLUSIVE|OVERLAP"
    r"|OVERCOMMIT|IMMEDIATE|TIMELIMIT|BCAST|REMOTE_CWD|WORKING_DIR|SRUN_MULTI|DEBUG|LABELIO|UNBUFFEREDIO"
    r"|STD(IN|OUT|ERR)MODE)(_HET_GROUP_\d+)?|SRUN_(CPUS_PER_TASK|INPUT|OUTPUT|ERROR)"
)
_GRES_REQUEST = "SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_GRES", "SLURM_GRES_FLAGS", "SLURM_STEP_GRES"
_MEMORY = "SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU"


def per_node_step(all_hosts: list[str], hosts: list[str], name: str) -> tuple[list[str], dict[str, str]]:
    """The start of a command, and its environment. It warns if the step cannot have all the job's GPUs.

    The step outlives a failed task or node: the caller decides what then happens to the rest.
    """
    if not shutil.which("srun"):
        raise NodewiseError(
            f"This is Slurm job {os.environ.get('SLURM_JOB_ID')}, but srun is not on PATH. Add it, or unset "
            "SLURM_JOB_ID to use this machine alone. For a container, start nodewise outside it, with --inside."
        )
    argv, env = _with_gpus(_one_task_each(all_hosts, hosts), step_environment(os.environ), hosts)
    argv.append("--input=all")
    if name:
        argv.append(f"--job-name={name}")
    return argv, env


def beside_step(all_hosts: list[str], hosts: list[str]) -> list[str]:
    """The start of a command for a small helper on each node, which takes nothing from the job's other steps."""
    unset = [word for name in _GRES_REQUEST for word in ("-u", name)]
    options = ["--overlap", "--gres=none", "--input=none", "--job-name=nodewise-sentinel"]
    return ["env", *unset, *_one_task_each(all_hosts, hosts), *options]


def _one_task_each(all_hosts: list[str], hosts: list[str]) -> list[str]:
    argv = ["srun", f"--nodes={len(hosts)}", f"--ntasks={len(hosts)}", "--ntasks-per-node=1"]
    left_out = sorted(set(all_hosts) - set(hosts))
    if left_out:
        # Without --exclude, Slurm 22.05 refuses a step whose GPUs would not fit on those nodes too.
        argv += [f"--nodelist={','.join(hosts)}", f"--exclude={','.join(left_out)}"]
    argv += ["--whole", "--cpu-bind=none", "--mpi=none", "--export=ALL"]
    return [*argv, "--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--quiet"]


def step_environment(env: Env) -> dict[str, str]:
    kept = {name: value for name, value in env.items() if not _NOT_FOR_OUR_STEP.fullmatch(name)}
    # srun refuses both, and one is then inherited from another job. With neither, a step has all the job's memory.
    if all(name in kept for name in _MEMORY):
        kept = _without(kept, _MEMORY)
    return kept | {"SLURM_OOM_KILL_STEP": "0"}  # one task that runs out of memory must not end the others


def _with_gpus(argv: list[str], env: dict[str, str], hosts: list[str]) -> tuple[list[str], dict[str, str]]:
    """Ask for the GPUs by number. Left alone, Slurm would apply the job's request to our one task per node."""
    try:
        held = gres.held(env)
    except SlurmError as error:
        if any(name.startswith(("SLURM_GPUS", "SLURM_JOB_GPUS")) for name in os.environ):
            warn(f"some of this job's GPUs may be idle, because Slurm did not say which it holds: {error}")
        return [*argv, "--overlap"], env
    counts = [held.gpus.get(host, 0) for host in hosts]
    if not any(held.gpus.values()):
        return [*argv, "--overlap"], env
    fewest = min(counts)
    plain = _without(env, _GRES_REQUEST)
    others = [f"--gres={','.join(held.others)}"] if held.others else []
    if fewest < max(counts):
        # Only a total can be uneven, and Slurm deals a total out rightly only to a step that overlaps no other.
        # That step would wait while another one runs, so try first whether it can be had.
        uneven = [*argv, *others, f"--gpus={sum(counts)}"]
        try:
            ask(*uneven, "--immediate=5", "--job-name=nodewise-probe", "true", env=plain)
            return uneven, plain
        except SlurmError:
            _warn_of_idle_gpus(hosts, counts)
    if not fewest:
        return [*argv, "--overlap", *(others or ["--gres=none"])], plain
    # Options win over variables, so these two can stay for the scripts that read them.
    plain |= {name: env[name] for name in ("SLURM_GPUS", "SLURM_GPUS_PER_NODE") if name in env}
    return [*argv, "--overlap", *others, f"--gpus-per-node={fewest}", f"--gpus={fewest * len(hosts)}"], plain


def _warn_of_idle_gpus(hosts: list[str], counts: list[int]) -> None:
    fewest = min(counts)
    idle = [
        f"{count - fewest} on {host}" for host, count in zip(hosts, counts, strict=True) if count > fewest
    ]
    cause = "another step of this job may be running" if fewest else "some of its nodes have none"
    warn(
        f"{sum(counts) - fewest * len(hosts)} of this job's {sum(counts)} GPUs will be idle ({listed(idle)}). They "
        f"are spread unevenly, and Slurm would not give them all to one step: {cause}. Ask for GPUs with "
        "--gpus-per-node."
    )


def _without(env: Env, names: Sequence[str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name not in names}
