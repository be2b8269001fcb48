"""Made `journal/` at that commit. Each task that runs leaves a file, and item 3 fails until `mended` exists."""

import functools
import os

import nodewise as nw


def task(item, scale):
    open(f"ran {item}", "w").close()
    if item == 3 and not os.path.exists("mended"):
        raise ValueError("three is bad")
    return nw.Placement("slurm", 1, 2) if item == "ours" else item * scale


try:
    print(nw.map(functools.partial(task, scale=2), [1, "a", (2, 3), "ours", 3], resume="journal"))
except nw.TasksFailed as error:
    print(error.failures[0].error)
