"""Made `own_objects/` at that commit: its journal as `python own_objects.py`, and the rest with the argument `store`.

The task refers to nodewise's own functions and objects, and its results hold some. It leaves a file if it runs.
"""

import importlib
import pickle
import pkgutil
import sys
from pathlib import Path

import nodewise as nw
from nodewise import Slurm, TasksFailed, imap

FOLDER = Path("own_objects")
PLACEMENT = nw.Placement("slurm", 1, 2)
ENGINE = Slurm(time=5, jobs=2)


@nw.once(timeout=60)
def shared():
    return "shared"


def refuse(item):
    raise sys.modules["nodewise._slurm.controller"].SlurmError(f"refused {item}")


def task(item):
    Path(f"ran {item}").touch()
    if item == "objects":
        return [nw.map, imap, nw.results, PLACEMENT, ENGINE, shared()]
    try:
        nw.map(unlucky, [1], workers_per_node=1)
    except TasksFailed as error:
        return error


def unlucky(item):
    importlib.import_module("nodewise._slurm.controller")
    refuse(item)


def submitted(mapper, engine):
    return mapper(abs, [-1], progress=False), engine.words, shared()


def store():
    """The files of three submitted functions, and the names by which a pickle can refer to nodewise."""
    from nodewise._jobs import call

    calls = {"queued": (submitted, nw.map, ENGINE), "returned": (task, "failure"), "raised": (unlucky, 2)}
    for name, (fn, *args) in calls.items():
        folder = FOLDER / name
        folder.mkdir()
        _, function = pickle.loads(call.dumps(fn, tuple(args), {}))
        (folder / call.CALL).write_bytes(pickle.dumps(([], function)))  # It gets no path of this machine.
        if name != "queued":
            sys.argv[1:] = [str(folder)]
            try:
                call.main()
            except nw.NodewiseError as error:
                print(error)
            (folder / call.CALL).unlink()

    things = [getattr(nw, name) for name in nw.__all__]
    for found in pkgutil.walk_packages(nw.__path__, "nodewise."):
        if not found.name.startswith(("nodewise.compat", "nodewise.__main__")):
            for name, value in vars(importlib.import_module(found.name)).items():
                is_error = isinstance(value, type) and issubclass(value, BaseException)
                if (
                    is_error or name in ("_in_file", "_with_cache", "Filesystem")
                ) and "nodewise" in value.__module__:
                    things.append(value)
    things.append(sys.modules["nodewise._farm.failures"]._rebuild)
    names = sorted({f"{thing.__module__} {thing.__qualname__}\n" for thing in things})
    (FOLDER / "names.txt").write_text("".join(names))


if sys.argv[1:] == ["store"]:
    store()
else:
    objects, failed = nw.map(task, ["objects", "failure"], resume=FOLDER / "journal")
    assert objects[:4] == [nw.map, nw.imap, nw.results, PLACEMENT] and objects[4].words == ENGINE.words
    error = failed.failures[0].error
    print(type(error).__name__, error, isinstance(error, nw.NodewiseError))
