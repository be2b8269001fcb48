"""Ends a rank that would otherwise wait, in code that is not ours, for a rank that is gone."""

import threading
import time

from .._errors import RankLost, warn
from . import ending
from .tree import Tree


def arm_watchdog(tree: Tree, patience: float) -> None:
    def watch() -> None:
        tree.failed.wait()
        time.sleep(patience)
        if tree.failure and not tree.told and not tree.finished:
            try:
                warn(
                    f"rank {tree.rank} on {tree.host} is exiting, {patience:g} s after it learnt this "
                    f"(nw.init's watchdog): {tree.failure.message}"
                )
                ending.ending_badly(RankLost(*tree.failure))
            finally:
                ending.exit_now(1)

    threading.Thread(target=watch, name="nodewise-watchdog", daemon=True).start()
