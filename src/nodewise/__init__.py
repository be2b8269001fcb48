"""One unchanged script, from a laptop to a Slurm cluster.

The names here are the whole public interface, with `nodewise.compat`. Each is imported on first use,
so that `import nodewise` costs nothing and needs no optional dependency.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from ._base.moved import install_stand_ins as _install_stand_ins

__version__ = "0.3.0"

_HOMES = {
    "Diverged": "_base.errors",
    "NodewiseError": "_base.errors",
    "OutOfStep": "_base.errors",
    "RankLost": "_base.errors",
    "Placement": "_placement.placement",
    "detect": "_placement.detect",
    "is_main": "_collective.identity",
    "alone": "_collective.alone",
    "shutdown": "_collective.session",
    "all_gather": "_collective.api",
    "barrier": "_collective.api",
    "broadcast": "_collective.api",
    "ensure": "_once.ensure",
    "filesystem": "_once.filesystem_groups",
    "first": "_once.once",
    "once": "_once.once",
    "spawn": "_launch.spawn",
    "requeue": "_stopping.requeue",
    "should_stop": "_stopping.signals",
    "Job": "_training.init",
    "init": "_training.init",
    "log": "_training.log",
    "prepare": "_training.prepare",
    "reduce": "_training.reduce",
    "Checkpoints": "_checkpoint.api",
    "Hosts": "_schedulers.hosts",
    "Slurm": "_jobs.slurm",
    "Submission": "_jobs.submission",
    "Executor": "_tasks.executor.api",
    "results": "_tasks.api",
    "TasksFailed": "_tasks.api",
    "imap": "_tasks.api",
    "map": "_tasks.api",
    "start": "_tasks.detached.starting",
    "Run": "_tasks.detached.run",
}

_install_stand_ins()

if _TYPE_CHECKING:
    from ._base.errors import Diverged as Diverged
    from ._base.errors import NodewiseError as NodewiseError
    from ._base.errors import OutOfStep as OutOfStep
    from ._base.errors import RankLost as RankLost
    from ._checkpoint.api import Checkpoints as Checkpoints
    from ._collective.alone import alone as alone
    from ._collective.api import all_gather as all_gather
    from ._collective.api import barrier as barrier
    from ._collective.api import broadcast as broadcast
    from ._collective.identity import is_main as is_main
    from ._collective.session import shutdown as shutdown
    from ._jobs.slurm import Slurm as Slurm
    from ._jobs.submission import Submission as Submission
    from ._launch.spawn import spawn as spawn
    from ._once.ensure import ensure as ensure
    from ._once.filesystem_groups import filesystem as filesystem
    from ._once.once import first as first
    from ._once.once import once as once
    from ._placement.detect import detect as detect
    from ._placement.placement import Placement as Placement
    from ._schedulers.hosts import Hosts as Hosts
    from ._stopping.requeue import requeue as requeue
    from ._stopping.signals import should_stop as should_stop
    from ._tasks.api import TasksFailed as TasksFailed
    from ._tasks.api import imap as imap
    from ._tasks.api import map as map
    from ._tasks.api import results as results
    from ._tasks.detached.run import Run as Run
    from ._tasks.detached.starting import start as start
    from ._tasks.executor.api import Executor as Executor
    from ._training.init import Job as Job
    from ._training.init import init as init
    from ._training.log import log as log
    from ._training.prepare import prepare as prepare
    from ._training.reduce import reduce as reduce
else:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'nodewise' has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
