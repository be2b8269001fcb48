"""What a seed stands for."""

import random
from dataclasses import dataclass
from typing import NamedTuple

NODES = "node1", "node2", "node3"
EXTRA = "node4", "node5"  # for a second job, or a requeued one
PER_NODE = 2
ITEMS = 240
SAMPLES = 100  # in an epoch
STALL_AFTER = 5
BUSY_FOR = 14  # seconds of silence from Slurm's controller. Its commands give up after 10.
HOME_HANGS_FOR = 20  # seconds. That is longer than it takes to notice any fault.
MEMORY = 500  # MB on each node, in a job that is to run out of it
TORCH = "torch.distributed.tensor", "torch._dynamo"  # all that a rank would import of it

OF_A_MOUNT = "slow-mount", "hung-mount"
PASSING = "short-cut", "pause", "mirror-down", *OF_A_MOUNT  # the job must not notice these
LOSSES = "power-off", "long-cut", "first-off", "first-cut", "spare-off"
IN_A_RANK = "kill-rank", "crash", "hang", "hold-gil", "stop-rank", "out-of-memory"
PAIR = "two-at-once"

_BASIC = "kill-rank kill-any power-off short-cut long-cut full-disk pause hung-mount slow-mount"
_ANYWHERE = tuple(name for name in IN_A_RANK if name != "out-of-memory")  # That one needs a job's limit.
_LEFT_ALONE = (
    f"{' '.join(_ANYWHERE + LOSSES)} kill-agent stop-agent bad-node power-off {PAIR} {PAIR} {PAIR} {PAIR}"
)
# What comes before a "+" is a twist, which makes the fault harder to get over.
_IN_A_JOB = (
    "warning+edit+crash warning+kill-rank warning+hang warning+kill-agent warning+power-off "
    "warning+busy-controller+crash busy-controller+kill-rank busy-controller+power-off "
    "edit+kill-rank edit+first-off out-of-memory hung-home+kill-rank hung-home+power-off hung-home+hang "
    "warning+hung-home+crash"
)
_IN_TRAINING = "kill-rank power-off mirror-down long-cut hung+mirror-down pause hung-mount slow-mount"


class Kind(NamedTuple):
    share: int  # of any 100 seeds in a row. It is small where each process imports torch or Dask.
    workload: str
    launcher: str  # "srun", "run" for `nodewise run`, "batch" for a batch script, or "slurm" for worker jobs
    is_left_alone: bool  # one job must get over the fault; otherwise a second job picks up after it
    faults: str  # they take turns


KINDS = [
    Kind(1, "map", "batch", False, "hung-mount slow-mount edit-inputs+kill-any"),
    Kind(19, "once", "srun", False, _BASIC),
    Kind(7, "once", "run", False, _BASIC),
    Kind(5, "save", "srun", False, _BASIC),
    Kind(4, "resume", "srun", False, _BASIC),
    Kind(8, "train", "srun", False, _IN_TRAINING),
    Kind(4, "map", "srun", False, f"{_BASIC} edit-inputs+kill-rank edit-inputs+power-off"),
    Kind(2, "map", "run", False, _BASIC),
    Kind(1, "map", "batch", False, "kill-rank kill-any power-off short-cut long-cut"),
    Kind(31, "steps", "run", True, _LEFT_ALONE),
    Kind(7, "steps", "run", True, _IN_A_JOB),
    Kind(1, "train", "run", True, "bad-numbers"),
    Kind(1, "map", "slurm", True, "kill-driver out-of-memory kill-driver"),
    Kind(5, "steps", "srun", True, "hang hold-gil stop-rank power-off first-off long-cut"),
    Kind(1, "train", "run", True, f"hang power-off {PAIR} first-off bad-node"),
    Kind(1, "map", "batch", True, "bad-node first-off out-of-memory edit-inputs+first-off"),
    Kind(1, "map", "run", True, "kill-rank power-off out-of-memory edit-inputs+kill-rank"),
    Kind(1, "map", "slurm", True, "expire cancel bad-node expire power-off"),
]
_PLACES = "", "ssh", "", "container"
_TURNS = [(kind, turn) for kind in KINDS for turn in range(kind.share)]
random.Random(0).shuffle(_TURNS)  # so that the dear kinds do not run side by side


class Fault(NamedTuple):
    name: str
    node: str


@dataclass(frozen=True)
class Plan:
    seed: int
    workload: str
    launcher: str
    is_left_alone: bool
    faults: tuple[Fault, ...]
    storage: str  # "shared", "local" or "lagging"
    spares: int
    second_size: int  # the nodes of the second job
    wiped: str  # the node whose own disk is emptied before each resume
    lost_after: int  # NODEWISE_LOST_AFTER
    ticks: int  # the fault comes after so many steps or tasks,
    delay: float  # and this much later,
    lasts: float  # and for this long, unless it is for good
    gap: float  # between two faults
    pick: int  # which of the victim's processes is hit, and the like
    place: str = ""  # of `nodewise run`'s agents: "ssh", "container", or empty for a plain step
    twists: tuple[str, ...] = ()

    @property
    def fault(self) -> str:
        return self.faults[0].name

    @property
    def victim(self) -> str:
        return self.faults[0].node

    @property
    def label(self) -> str:
        return PAIR if self.faults[1:] else self.fault

    def nodes_with(self, *names: str) -> list[str]:
        return [fault.node for fault in self.faults if fault.name in names]

    @property
    def lost(self) -> list[str]:
        return self.nodes_with(*LOSSES)

    @property
    def is_requeued(self) -> bool:
        needs_all = self.launcher == "srun" and bool(self.lost)
        must_leave = needs_all or NODES[0] in self.lost or "warning" in self.twists
        return self.is_left_alone and self.has_job and must_leave

    @property
    def kills_a_task(self) -> bool:
        """Whether the kernel ends one of a map's workers, which is no failure of a rank or a node."""
        return (self.workload, self.fault) == ("map", "out-of-memory")

    @property
    def has_job(self) -> bool:
        """Whether it runs as a Slurm job. Otherwise it is started on the login host."""
        return self.launcher != "slurm" and self.place != "ssh"

    @property
    def cluster(self) -> tuple[str, ...]:
        """Only the nodes that are needed, since each takes time to start."""
        if self.is_requeued:
            return NODES + EXTRA[: len(self.lost)]
        if self.is_left_alone:
            return NODES
        return NODES + EXTRA[: max(0, self.second_size + len(self.lost) - len(NODES))]

    @property
    def is_resized(self) -> bool:
        return self.second_size != len(NODES)

    @property
    def starts_afresh(self) -> bool:
        """Whether each rank is a new Python. That takes most of a run's time, so most ranks are forks."""
        return not self.needs_torch and (
            self.pick % 12 == 0 or (self.launcher == "srun" and self.is_left_alone)
        )

    @property
    def needs_torch(self) -> bool:
        return self.workload in ("save", "resume", "train")

    @property
    def has_gpus(self) -> bool:
        """Whether the ranks use the tests' pretend device, on which they block for good when a peer is gone."""
        return self.needs_torch and sum(divmod(self.seed, len(_TURNS))) % 2 == 0  # in every second lap

    def __str__(self) -> str:
        words = [self.workload, self.launcher, self.storage]
        if self.is_left_alone:
            words.append("left-alone")
        if self.place:
            words.append(self.place)
        if self.has_gpus:
            words.append("pretend-gpu")
        if self.spares:
            words.append("spare")
        if self.is_resized:
            words.append(f"resized to {self.second_size}")
        if self.twists:
            words.append(f"with {' and '.join(self.twists)}")
        return f"seed {self.seed}: {', '.join(words)}, {' + '.join(map(' '.join, self.faults))}"


def plan_of(seed: int) -> Plan:
    rng = random.Random(seed)
    lap, place = divmod(seed, len(_TURNS))
    kind, turn = _TURNS[place]
    choices = kind.faults.split()
    *twists, name = choices[(lap * kind.share + turn) % len(choices)].split("+")
    may_have_spare = kind.is_left_alone and kind.launcher == "run"
    spares = int(may_have_spare and (name in ("bad-node", "spare-off") or rng.random() < 0.5))
    if name == PAIR:
        faults = _pair(kind, spares, rng)
    else:
        victim = rng.choice(_targets(kind, name, spares))
        faults = (Fault(name, victim),)

    # A journal is on one disk, so nothing is promised about one on a node that is lost.
    storages = {"map": ["shared", "shared", "lagging"], "steps": ["shared"]}
    storage = rng.choice(storages.get(kind.workload, ["shared", "shared", "lagging"] + ["local"] * 3))
    if kind.launcher == "slurm":
        storage = "shared"
    elif "mirror-down" in dict(faults):
        storage = "local"
    elif name in OF_A_MOUNT and storage == "shared":  # Only a mount that has a server can be held up.
        storage = "lagging"
    # The other workloads have state for each rank, which needs the same number of them.
    may_resize = kind.workload in ("train", "map") and not kind.is_left_alone
    # Only a cut of 8 s or more makes the kernel forget the node's address, and refuse new connections.
    lost_after = rng.choice([5, 20]) if name == "short-cut" else 5
    lasts = rng.uniform(0.3, 0.9) * lost_after
    if name == "pause":  # a rank may stand still for any time, but an agent or a Dask worker may not
        lasts = lasts * 2.5 if kind.launcher == "srun" else lasts / 2
    elif name in OF_A_MOUNT:  # longer than a node may be silent
        lasts = lost_after + 2.5 * lasts
    ticks = rng.randrange(5)
    if kind.workload in ("train", "steps"):
        ticks += 8  # The first steps do not count towards a stall.
    return Plan(
        seed=seed,
        workload=kind.workload,
        launcher=kind.launcher,
        is_left_alone=kind.is_left_alone,
        faults=faults,
        storage=storage,
        spares=spares,
        second_size=rng.choice([1, 2, 2, 3, 4]) if may_resize else len(NODES),
        wiped=rng.choice(NODES),
        lost_after=lost_after,
        ticks=rng.randrange(ITEMS * 3 // 4) if kind.workload == "map" else ticks,
        delay=rng.uniform(0, 0.25),
        lasts=lasts,
        gap=rng.choice([0, rng.uniform(0, 1), rng.uniform(0, 8)]),
        pick=rng.randrange(840),
        place=_PLACES[(lap + turn) % len(_PLACES)] if kind.faults == _LEFT_ALONE else "",
        twists=tuple(twists),
    )


def _targets(kind: Kind, name: str, spares: int) -> tuple[str, ...]:
    """The nodes that this fault may hit."""
    working = NODES[: 2 if kind.launcher == "slurm" else len(NODES) - spares]
    if name.startswith(("first-", "spare-")):
        return NODES[:1] if name.startswith("first-") else NODES[len(working) :]
    return working[1:] if name in LOSSES and kind.is_left_alone else working


def _pair(kind: Kind, spares: int, rng: random.Random) -> tuple[Fault, Fault]:
    names = [*_ANYWHERE, "kill-agent", "stop-agent", "first-off", "spare-off", *["power-off", "long-cut"] * 2]
    while True:
        one, other = (Fault(rng.choice(names), rng.choice(NODES)) for _ in range(2))
        if one.node != other.node and all(
            each.node in _targets(kind, each.name, spares) for each in (one, other)
        ):
            if kind.workload != "train":
                return one, other
            if other.name in ("kill-rank", "power-off"):  # the restart must do without the mirror
                return Fault("mirror-down", one.node), other
