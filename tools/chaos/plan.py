"""What a seed stands for."""

import random
from dataclasses import dataclass

WORKLOADS = "once", "save", "resume", "map"
FAULTS = "kill-rank", "kill-any", "power-off", "short-cut", "long-cut", "full-disk"
NODES = "node1", "node2", "node3"
SPARE = "node4"
PER_NODE = 2
RANKS = PER_NODE * len(NODES)
ITEMS = 240
TORCH = "torch.distributed.tensor", "torch._dynamo"  # all that a rank would import of it


@dataclass(frozen=True)
class Plan:
    seed: int
    workload: str
    fault: str
    launcher: str  # "srun", "run" for `nodewise run`, or "batch" for plain Python in a batch script
    storage: str  # "shared", "local" or "lagging"
    victim: str
    wiped: str  # the node whose own disk is emptied before each resume
    lost_after: int  # NODEWISE_LOST_AFTER
    ticks: int  # the fault comes after so many steps or tasks,
    delay: float  # and this much later,
    lasts: float  # and for this long, unless it is for good
    pick: int  # which of the victim's processes is killed

    @property
    def loses_node(self) -> bool:
        return self.fault in ("power-off", "long-cut")

    @property
    def needs_torch(self) -> bool:
        return self.workload in ("save", "resume")

    def __str__(self) -> str:
        return (
            f"seed {self.seed}: {self.workload}, {self.launcher}, {self.storage}, {self.fault} {self.victim}"
        )


def plan_of(seed: int) -> Plan:
    """Any 24 seeds in a row put every workload with every fault."""
    rng = random.Random(seed)
    workload, fault = WORKLOADS[seed % len(WORKLOADS)], FAULTS[seed // len(WORKLOADS) % len(FAULTS)]
    # `nodewise run` imports torch afresh on each node, which costs more than all the rest of a run.
    launchers = {"once": ["srun", "run"], "map": ["batch", "batch", "srun", "run"]}
    # A journal is on one disk, so nothing is promised about one on a node that is lost.
    storages = ["shared", "shared", "lagging"] + ([] if workload == "map" else ["local"] * 3)
    # Only a cut of 8 s or more makes the kernel forget the node's address, and refuse new connections.
    lost_after = rng.choice([5, 20]) if fault == "short-cut" else 5
    return Plan(
        seed=seed,
        workload=workload,
        fault=fault,
        launcher=rng.choice(launchers.get(workload, ["srun"] * 11 + ["run"])),
        storage=rng.choice(storages),
        victim=rng.choice(NODES),
        wiped=rng.choice(NODES),
        lost_after=lost_after,
        ticks=rng.randrange(ITEMS * 3 // 4 if workload == "map" else 5),
        delay=rng.uniform(0, 0.25),
        lasts=rng.uniform(0.3, 0.9) * lost_after,
        pick=rng.randrange(840),
    )
