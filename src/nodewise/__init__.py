"""One unchanged script, from a laptop to a Slurm cluster.

The names here are the whole public interface, with `nodewise.compat`. Each is imported on first use,
so that `import nodewise` costs nothing and needs no optional dependency.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

__version__ = "0.1.0"

_HOMES = {
    "NodewiseError": "_errors",
    "OutOfStep": "_errors",
    "RankLost": "_errors",
    "Placement": "_placement.placement",
    "detect": "_placement.detect",
    "is_main": "_control.whoami",
    "alone": "_control.alone",
    "shutdown": "_control.session",
    "all_gather": "_control.collectives",
    "barrier": "_control.collectives",
    "broadcast": "_control.collectives",
    "ensure": "_once.ensure",
    "filesystem": "_once.filesystem",
    "first": "_once.once",
    "once": "_once.once",
    "spawn": "_launch.spawn",
    "requeue": "_launch.requeue",
    "should_stop": "_launch.stop",
    "Job": "_training.job",
    "init": "_training.job",
    "prepare": "_training.prepare",
    "reduce": "_training.reduce",
    "Checkpoints": "_checkpoint.checkpoints",
    "TasksFailed": "_farm.api",
    "imap": "_farm.api",
    "map": "_farm.api",
}

if _TYPE_CHECKING:
    from ._checkpoint.checkpoints import Checkpoints as Checkpoints
    from ._control.alone import alone as alone
    from ._control.collectives import all_gather as all_gather
    from ._control.collectives import barrier as barrier
    from ._control.collectives import broadcast as broadcast
    from ._control.session import shutdown as shutdown
    from ._control.whoami import is_main as is_main
    from ._errors import NodewiseError as NodewiseError
    from ._errors import OutOfStep as OutOfStep
    from ._errors import RankLost as RankLost
    from ._farm.api import TasksFailed as TasksFailed
    from ._farm.api import imap as imap
    from ._farm.api import map as map
    from ._launch.requeue import requeue as requeue
    from ._launch.spawn import spawn as spawn
    from ._launch.stop import should_stop as should_stop
    from ._once.ensure import ensure as ensure
    from ._once.filesystem import filesystem as filesystem
    from ._once.once import first as first
    from ._once.once import once as once
    from ._placement.detect import detect as detect
    from ._placement.placement import Placement as Placement
    from ._training.job import Job as Job
    from ._training.job import init as init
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
