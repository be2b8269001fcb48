"""What a rank runs: the user's script as Python would run it, and a report of how it failed."""

import builtins
import faulthandler
import importlib.util
import io
import os
import signal
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType
from typing import Any, NoReturn

from ..._base import exit_hooks
from ..._base.debug import swallow
from ..._base.errors import Diverged, NodeFault, RankLost
from ..._collective import identity
from ..._watch import board, progress
from . import debugging
from .early_imports import ImportWatch
from .rank_messages import Importing, Joining, Logged, Milestone, Raised, Returned, send

STACKS = signal.SIGQUIT  # It asks the launcher for the ranks' stacks.
SPAWNED = "--spawned"  # in place of a script
WATCH_IMPORTS = "NODEWISE_RUN_IMPORTS"
OTHER_HOME = "NODEWISE_RUN_OTHER_HOME"  # The ranks may not see the folder that has the job's record.


def search_folder(command: list[str]) -> str:
    """What Python would put first on `sys.path`."""
    if command[0] in ("-m", SPAWNED):
        return os.getcwd()
    return os.path.dirname(os.path.realpath(command[0]))


def is_runnable(script: str) -> bool:
    """A job's snapshot may stand in for a script that has been deleted, and it does so in `io.open_code`."""
    if script in ("-m", SPAWNED):
        return True
    if os.path.exists(script):
        return os.path.isfile(script)
    with swallow(OSError, ValueError), io.open_code(os.path.abspath(script)):
        return True
    return False


def execute(command: list[str], env: dict[str, str]) -> NoReturn:
    os.execve(sys.executable, [sys.executable, "-P", "-m", __name__, *command], env)


def main(command: list[str], warm: Callable[[ImportWatch], object] = lambda _: None) -> None:
    """`warm` is for a rank that has torch already."""
    channel, own_board, typed, *call_file = map(int, os.environ.pop("NODEWISE_RUN_REPORT").split())
    os.set_inheritable(channel, False)
    board.adopt(own_board)
    debugging.install(channel, typed)
    has_other_home = os.environ.pop(OTHER_HOME, "")
    if os.environ["RANK"] == "0":
        progress.listen(lambda what, step: send(channel, Milestone(what, step)))
        if has_other_home:
            from ..._jobs import logged

            logged.route.to_launcher = lambda curves: send(channel, Logged(curves))
    identity.claim(identity.locate())
    identity.before_joining.append(lambda: send(channel, Joining()))
    faulthandler.enable()
    # The signal may be sent to all of a job's processes. Unlike ignoring it, a handler is not inherited by programs.
    signal.signal(STACKS, lambda *_: None)
    exit_hooks.on_failure(lambda error: _report_error(channel, error))
    sys.modules["nodewise launcher"] = sys.modules["__main__"]  # That module's functions are still running.
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module)["__builtins__"] = builtins
    # There multiprocessing finds the script's classes in what children send back.
    if "__mp_main__" in sys.modules:
        sys.modules["__mp_main__"] = module
    if search_folder(command) not in sys.path[:1]:
        sys.path.insert(0, search_folder(command))
    if os.environ.pop(WATCH_IMPORTS, ""):
        warm(ImportWatch(lambda module, is_safe: send(channel, Importing(module, is_safe))))
    own_pid = os.getpid()
    try:
        if command[0] == SPAWNED:
            from .spawned import call

            send(channel, Returned(call(*call_file)))
        else:
            exec(_load(command, module), vars(module))
    except SystemExit as error:
        exit_hooks.note_failure(error)
        raise
    except BaseException as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_code.co_filename == __file__:
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        if os.getpid() == own_pid:
            exit_hooks.note_failure(error)  # A library may have replaced the hook.
        raise SystemExit(130 if isinstance(error, KeyboardInterrupt) else 1) from None
    finally:
        progress.put(has_finished=True)


def _load(command: list[str], module: ModuleType) -> CodeType:
    if command[0] != "-m":
        sys.argv = list(command)
        path = module.__file__ = os.path.abspath(command[0])
        module.__loader__ = SourceFileLoader("__main__", path)
        with io.open_code(path) as file:
            return compile(file.read(), path, "exec", dont_inherit=True)
    sys.argv = ["-m", *command[2:]]
    spec: Any = None
    try:
        spec = importlib.util.find_spec(command[1])
        if spec and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{command[1]}.__main__")
    except ModuleNotFoundError as error:
        if not f"{command[1]}.".startswith(f"{error.name}."):
            raise
    if spec is None:
        raise SystemExit(
            f"-m {command[1]}: there is no such module, or it is a package without __main__.py. Check the name, "
            "and install it or run from the folder that holds it."
        )
    sys.argv[0] = spec.origin
    vars(module).update(__spec__=spec, __file__=spec.origin, __loader__=spec.loader, __package__=spec.parent)
    code: CodeType = spec.loader.get_code(spec.name)
    return code


def _report_error(channel: int, error: BaseException) -> None:
    from ..._base.remote_errors import is_peer_gone, origin, trace_of
    from ..._base.text import clip, printable
    from .counters import counters_in
    from .spawned import dump_error

    rank = int(os.environ.get("RANK", 0))
    chain = error, error.__cause__, error.__context__
    follows = any(isinstance(link, RankLost) or is_peer_gone(link) for link in chain)
    is_victim = follows or origin(error) not in (None, rank)
    if isinstance(error, SystemExit):
        message = "" if isinstance(error.code, int) else str(error.code)
        raised = Raised(printable(clip(message, 20_000), keep="\n\t"), is_victim)
    else:
        is_nodes_fault = not is_victim and any(isinstance(link, NodeFault) for link in chain)
        raised = Raised(trace_of(error), is_victim, dump_error(error, rank), is_nodes_fault)
    raised.counters = counters_in(error)
    for link in chain:
        if isinstance(link, Diverged):
            raised.is_divergence = True
            raised.why_final = raised.why_final or getattr(link, "why_final", None)
    with swallow(OSError):
        send(channel, raised)


if __name__ == "__main__":
    main(sys.argv[1:])
