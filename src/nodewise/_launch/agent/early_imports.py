"""Importing a module before the ranks exist, which is right only if it would have come out the same in each rank."""

import copy
import importlib
import io
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from ..._base import variables
from ..._base.debug import swallow
from ..._base.libraries import is_library_file
from ..._devices import accelerators, torch_private

WARM_MODULES = "torch", *torch_private.SLOW_IMPORTS

_RANK_VARIABLES = {"RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"}
# `nw.init` and torch itself set these, between the import of torch and that of its slow parts. None changes those.
_SET_ON_THE_WAY = "GLOO_SOCKET_IFNAME", "MASTER_", "TORCH_NCCL_", "TORCH_FR_", "CUDA_MODULE_LOADING"
_TORCHS_PACKAGES = {"torch", "torchgen", "functorch"}
# A line of code that changes something which torch would see at its import.
_SETTING = re.compile(
    rb"""^[^#\n]*(
        environ\[.*\]\s*\+?=(?!=) | environ\s*\|= | environ\.(update|setdefault|pop|clear)\b | del\s.*environ\[
        | \b(putenv|unsetenv|load_dotenv|sched_setaffinity)\( | sys\.path\.insert
    )""",
    re.MULTILINE | re.VERBOSE,
)


def import_early(module: str) -> str | None:
    """Import it. Returns what it did that makes it unfit to be forked into ranks, if anything."""
    names: set[str] = set()
    stop_watching = variables.watch_lookups(lambda name, _: names.add(name))
    try:
        importlib.import_module(module)
    finally:
        stop_watching()
    # Merely asking torch whether there is a GPU starts the driver.
    gpu = accelerators.gpu()
    if threading.active_count() > 1 or gpu.is_in_use() or gpu.driver_is_started():
        return "started a thread or CUDA, and neither survives the fork that makes the ranks"
    read = sorted(names & _RANK_VARIABLES)
    if read:
        return f"read {', '.join(read)} as it was imported, and would take every rank for the same one"
    return None


def _has_passed_a_setting(folder: str) -> bool:
    """Whether the user's code has a setting above the point that it has come to, even in a branch not taken.

    A restart may take that branch. The script would then have to be run twice, with all that it had done so far.
    """
    files = [
        vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is ModuleType
    ]
    own = {
        file for file in files if file and file.startswith(os.path.join(folder, "")) and file.endswith(".py")
    }
    own.add(getattr(sys.modules["__main__"], "__file__", None))
    reached: dict[str, int] = {}
    for frame, line in traceback.walk_stack(None):
        file = frame.f_code.co_filename
        reached[file] = max(line or 0, reached.get(file, 0))
    for file in filter(None, own):
        if not is_library_file(file):  # One may lie in the script's folder too.
            with swallow(OSError), io.open_code(file) as source:
                if _SETTING.search(b"".join(source.readlines()[: reached.get(file)])):
                    return True
    return False


class ImportWatch:
    """An import hook in a rank. It tells whether the script has changed anything that torch would see at its import.

    In a rank that was forked with torch imported, it hides torch until the script asks for it. A library may act
    otherwise after a restart, so the question is put again then.
    """

    def __init__(self, tell: Callable[[str, bool], object]) -> None:
        """`tell` gets a module of `WARM_MODULES`, and whether it could have been imported before the script began."""
        self._tell = tell
        self._pid = os.getpid()
        self._variables = dict(os.environ)
        self._path = list(sys.path)
        self._cpus = os.sched_getaffinity(0)
        self._hidden: dict[str, ModuleType] = {}
        self._set_by_torch: dict[str, str] = {}
        self._start_afresh: Callable[[], object] = lambda: None
        sys.meta_path.insert(0, self)

    def hide_torch(self, set_by_torch: dict[str, str], start_afresh: Callable[[], object]) -> None:
        names = [name for name in sys.modules if name.partition(".")[0] in _TORCHS_PACKAGES]
        self._hidden = {name: sys.modules.pop(name) for name in names}
        self._set_by_torch = set_by_torch
        self._start_afresh = start_afresh

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in self._hidden:
            spec = copy.copy(PathFinder.find_spec(name, path)) or ModuleSpec(name, None)
            spec.loader = self  # type: ignore[assignment]
            return spec
        if name in WARM_MODULES and os.getpid() == self._pid:
            may_differ_later = name == "torch" and _has_passed_a_setting(self._path[0])
            self._tell(name, self._is_as_at_start(name) and not may_differ_later)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        """Python gives the importer whatever is in `sys.modules` afterwards."""
        is_the_script = os.getpid() == self._pid and threading.main_thread().is_alive()
        if is_the_script and not self._is_as_at_start("torch"):
            self._tell("torch", False)
            self._start_afresh()
        sys.modules.update(self._hidden)
        self._hidden = {}
        os.environ.update(self._set_by_torch)

    def _is_as_at_start(self, module: str) -> bool:
        changed = {name for name, _ in os.environ.items() ^ self._variables.items()}
        if module != "torch":
            changed = {name for name in changed if not name.startswith(_SET_ON_THE_WAY)}
        if module != "torch" and torch_private.SLOW_IMPORTS[0] in sys.modules:
            changed.discard("TORCHINDUCTOR_CACHE_DIR")  # That module sets it.
        has_same_path = sys.path[: len(self._path)] == self._path
        return not changed and has_same_path and os.sched_getaffinity(0) == self._cpus
