"""The old names of what has moved, by which the pickles of a release still call it.

A journal's results and a submitted function's files are pickles, which may hold one of our exceptions, classes or
functions. Each old module gets a stand-in in `sys.modules`, so plain `pickle.loads` reads them, even a pickle that
lies inside another. `import nodewise` installs the stand-ins, so this module must import nothing that is slow.

When you move or rename something that can be in such a pickle, add a row. A stand-in hides a real module of its
name, so a name that leaves a module which stays must be imported back into that module instead.
"""

import sys
from importlib import import_module
from types import ModuleType

_PUBLIC = ""  # The name is found in `nodewise` itself.

# Each row has an old module, the module of today, and the names that have gone from the one to the other.
MOVED = [
    # These are the modules of 0.1.0.
    ("_checkpoint.disk", "_checkpoint.storage.store", ["Unreadable"]),
    ("_checkpoint.manifest", "_checkpoint.storage.manifest", ["Damaged", "NewerFormat"]),
    ("_checkpoint.reading", "_checkpoint.storage.catalog", ["NoCheckpoint"]),
    ("_checkpoint.team", "_checkpoint.protocol.storage_groups", ["StorageError"]),
    ("_control.alone", _PUBLIC, ["alone"]),
    ("_control.collectives", _PUBLIC, ["all_gather", "barrier", "broadcast"]),
    ("_control.link", "_base.connection", ["Forged"]),
    ("_control.session", _PUBLIC, ["shutdown"]),
    ("_control.whoami", _PUBLIC, ["is_main"]),
    ("_errors", "_base.errors", ["BadValue", "MissingExtra", "TimedOut"]),
    ("_farm.command", "_tasks.shell.command", ["CommandFailed"]),
    ("_farm.keys", "_tasks.journal.keys", ["NoEncoding"]),
    ("_launch.by_value", "_base.pickling", ["_in_file", "_with_cache"]),
    ("_launch.requeue", _PUBLIC, ["requeue"]),
    ("_launch.scontrol", "_schedulers.slurm.controller", ["SlurmError"]),
    ("_launch.stop", _PUBLIC, ["should_stop"]),
    ("_once.filesystem", "_once.filesystem_groups", ["Filesystem", "filesystem"]),
    ("_training.job", _PUBLIC, ["Job", "init"]),
    # These are the modules of 0.2.0.
    ("_checkpoint.collective.mirror", "_checkpoint.protocol.mirror", ["MirrorError"]),
    ("_checkpoint.collective.storage_groups", "_checkpoint.protocol.storage_groups", ["StorageError"]),
    ("_checkpoint.storage.claim", "_checkpoint.storage.lease", ["InUse"]),
    ("_farm.api", _PUBLIC, ["imap", "map"]),
    ("_farm.executor.service", "_tasks.executor.futures", ["Broken", "ShutDown"]),
    ("_farm.failures", "_tasks.failures", ["Failure", "Stopped", "_rebuild"]),
    ("_farm.journal.keys", "_tasks.journal.keys", ["NoEncoding"]),
    ("_farm.journal.results", _PUBLIC, ["results"]),
    ("_farm.shell.command", "_tasks.shell.command", ["CommandFailed"]),
    ("_slurm.controller", "_schedulers.slurm.controller", ["SlurmError", "SlurmMissing"]),
    ("_slurm.submit", "_schedulers.slurm.sbatch", ["Refused"]),
]

# Python imports a module's folders before the module, so those that are gone need a stand-in too.
GONE_FOLDERS = [
    "_checkpoint.collective",
    "_control",
    "_farm",
    "_farm.executor",
    "_farm.journal",
    "_farm.shell",
    "_slurm",
]


class _StandIn(ModuleType):
    """It answers only for the names in the table, so a tool that goes through `sys.modules` imports nothing."""

    def __getattr__(self, name: str) -> object:
        for old, new, names in MOVED:
            if name in names and _full_name(old) == self.__name__:
                return getattr(import_module(_full_name(new)), name)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


def _full_name(module: str) -> str:
    return "nodewise" if module == _PUBLIC else f"nodewise.{module}"


def install_stand_ins() -> None:
    modules = [old for old, _, _ in MOVED]
    for module in GONE_FOLDERS + modules:
        name = _full_name(module)
        sys.modules[name] = _StandIn(name)
