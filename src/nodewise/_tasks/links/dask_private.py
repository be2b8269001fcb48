"""All the private names of Dask that nodewise uses. `tests/farm/test_dask_private.py` fails when one changes."""

from collections.abc import Callable
from typing import Any

from ..._base.features import Feature


def _has_http_hook() -> bool:
    import distributed

    return all(hasattr(server, "start_http_server") for server in (distributed.Scheduler, distributed.Worker))


_NO_HTTP = Feature(
    "distributed",
    "a map's own Dask cluster may open an HTTP port, which has no pages",
    probe=_has_http_hook,
)
_ABANDONED_TASKS = Feature(
    "distributed", "a map's processes stay on a Dask worker after their caller has been killed"
)


def without_http(server: Any) -> Any:
    """A subclass of Dask's scheduler or worker that opens no HTTP port.

    Even with no dashboard, Dask would open one that asks for no certificate. It has no setting to prevent that.
    """
    if not _NO_HTTP.is_on():
        return server
    return type(server.__name__, (server,), {"start_http_server": lambda *_, **__: None})


def abandonment_check(worker: Any, key: str) -> Callable[[], bool]:
    """For a running task: a function that says whether its client has let go of it, or has died."""
    try:
        tasks = worker.state.tasks
        state = tasks[key].state
    except (AttributeError, KeyError):
        state = None
    if not isinstance(state, str):
        _ABANDONED_TASKS.turn_off()
        return lambda: False

    def is_abandoned() -> bool:
        task = tasks.get(key)
        return task is None or task.state not in ("executing", "long-running")

    return is_abandoned


def is_connect_timeout(error: OSError) -> bool:
    """Whether Dask has given up connecting to a worker. Only a hint about firewalls depends on it."""
    return "Timed out trying to connect" in str(error)
