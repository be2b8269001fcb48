"""`Run`: a map, as any process can see it through its `resume` folder."""

import math
import os
from collections.abc import Iterator
from typing import Any

from ..._base.arguments import optional_seconds, user_path
from ..._base.errors import BadValue, NodewiseError, TimedOut
from ..._base.text import printable, warn
from ..._base.waiting import Notices, polling
from ..._jobs import logs
from ..failures import TasksFailed
from ..journal.results import results
from ..reporting import rows
from .cancelling import cancel_map
from .state import GOING, Standing, look

_RAREST = 30.0  # seconds between questions to the queue, during a long wait


class Run:
    """The latest map with this `resume` folder, whether `nw.start` began it or not. Any process can make one."""

    __module__ = "nodewise"

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = user_path(folder, "nw.Run").absolute()

    def state(self) -> str:
        """One of queued, running, finished, failed, cancelled, stopped and interrupted.

        A run is finished once every item has a result or has failed.
        """
        return self._look(1.0).state

    def result(self, timeout: float | None = None) -> list[Any]:
        """Wait for the end, across requeues, and return or raise what `nw.map` would have.

        After `timeout` seconds it raises a `TimeoutError`, and the map goes on.
        """
        timeout = optional_seconds(timeout, "timeout")
        standing = self._wait(math.inf if timeout is None else timeout)
        has_failed_tasks = standing.outcome is not None and standing.outcome.how == "tasks failed"
        if standing.state != "finished" and not has_failed_tasks:
            raise NodewiseError(printable(self._why_unfinished(standing), keep="\n"))
        found = []
        try:
            for result in results(self.folder):
                found.append(result)
        except TasksFailed as failed:
            failed.results = found
            raise
        return found

    def cancel(self) -> None:
        """End the map and all its jobs. What it has recorded stays, and one that has ended is left as it is."""
        cancel_map(self.folder)

    def records(self) -> Iterator[dict[str, Any]]:
        """Yield a dict for each item, in order, with item, result, error, seconds, peak_memory and host.

        It does not wait. `error` is None for an item that has a result, and otherwise says why there is none. The
        results are pickles, so read only a folder that you trust.
        """
        self._look(_RAREST)
        return rows.rows(self.folder)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    def _look(self, freshness: float) -> Standing:
        standing = look(self.folder, freshness)
        if not standing.state:
            raise BadValue(
                printable(f"{self.folder} holds no map. Give the folder that was passed to resume=.")
            )
        return standing

    def _wait(self, limit: float) -> Standing:
        notices = Notices()
        for waited in polling(limit, 0.1, 2):
            standing = self._look(min(1 + waited / 10, _RAREST))
            if standing.state not in GOING:
                return standing
            why = f" ({standing.reason})" if standing.reason else ""
            news = printable(f"the map in {self.folder} is {standing.state}{why}")
            if notices.is_due(waited):
                warn(f"after {waited:.0f} s, {news}.")
        raise TimedOut(f"After timeout={limit:g} s, {news}. It goes on; call result() again to wait.")

    def _why_unfinished(self, standing: Standing) -> str:
        how = "has failed" if standing.state == "failed" else f"was {standing.state}"
        text = f"The map in {self.folder} {how}. Start it again to carry on."
        if standing.outcome and standing.outcome.error:
            return f"{text} {standing.outcome.error}"
        if standing.driver and standing.driver.job and standing.state != "cancelled":
            end = logs.tail(standing.driver.job, 20)
            said = f"ends:\n{end}" if end else "is missing or empty. Do the nodes share that folder?"
            return f"{text} The log of its job, {standing.driver.job}, {said}"
        return text
