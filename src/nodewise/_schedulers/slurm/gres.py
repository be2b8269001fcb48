"""What a job holds of Slurm's generic resources (GRES), of which GPUs are one kind."""

import re
from dataclasses import dataclass

from ..._base.variables import Env, text
from ..._placement.hostlist import expand_hosts
from .controller import ask
from .variables import own_job

# "     Nodes=node[1-2] CPU_IDs=0-3 Mem=0 GRES=gpu:a100:2(IDX:0-1),nic:1(IDX:0)"
_NODES = re.compile(r"^ +Nodes=(\S+) CPU_IDs=.* GRES=(\S*)", re.M)
# "gpu:2(IDX:0-1)" or "gpu:a100:2(IDX:0-1)", and "gpu(CNT:2)" where GPUs have no device files.
_GPUS = re.compile(r"(?:^|,)gpu(?::[^:,(]+)?(?::|\(CNT:)(\d+)(?=[,()]|$)")


@dataclass(frozen=True)
class Gres:
    gpus: dict[str, int]  # by Slurm's name for each node
    others: list[str]  # what else it asked for on each node, as --gres takes it


def held(env: Env) -> Gres:
    """Only the controller knows. The job's variables repeat its request, which may have been for less."""
    job = own_job(env)
    if not job:
        return Gres({}, [])
    return parse(ask("scontrol", "--details", "show", "job", job.id), job.number)


def are_withheld(env: Env) -> bool:
    """Whether this node's GPUs are Slurm's to give, and the job has none. Some sites give only whole nodes."""
    node = text(env, "SLURMD_NODENAME")
    if not node or not own_job(env) or text(env, "SLURM_GPUS_ON_NODE", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS"):
        return False
    is_dealt_out = re.search(r"^ +Gres=(\S+,)?gpu[:(,\s]", ask("scontrol", "show", "node", node), re.M)
    return bool(is_dealt_out) and not held(env).gpus.get(node)


def parse(answer: str, job_id: str) -> Gres:
    # A heterogeneous job has a record for each component.
    record = next((part for part in answer.split("\n\n") if part.startswith(f"JobId={job_id} ")), "")
    gpus = {
        host: sum(map(int, _GPUS.findall(gres)))
        for nodes, gres in _NODES.findall(record)
        for host in expand_hosts(nodes, "scontrol's answer")
    }
    # "TresPerNode=gres:gpu:2,gres:nic:1", or with "gres/" in newer versions.
    asked = ",".join(re.findall(r"^ +TresPerNode=(\S+)", record, re.M))
    return Gres(gpus, re.findall(r"(?:^|,)gres[:/](?!gpu\b)([^,]+)", asked))
