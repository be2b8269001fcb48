"""Fails when one of the private names of Dask that we use stops having its effect."""

import asyncio
import socket
import threading
import time

import distributed
import psutil
import pytest

from nodewise._tasks.links import dask_private

LOOPBACK = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
EVENTS = {"started": threading.Event(), "abandoned": threading.Event()}


def listening_ports():
    return {each.laddr.port for each in psutil.Process().net_connections() if each.status == "LISTEN"}


def stay_until_abandoned():
    is_abandoned = dask_private.abandonment_check(distributed.get_worker(), "ours")
    distributed.secede()
    if not is_abandoned():
        EVENTS["started"].set()
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        if is_abandoned():
            EVENTS["abandoned"].set()
            return
        time.sleep(0.01)


def test_no_http_port_opens_and_a_task_sees_that_its_client_has_let_go(tmp_path):
    async def main():
        before = listening_ports()
        async with (
            dask_private.without_http(distributed.Scheduler)(port=0, **LOOPBACK) as scheduler,
            dask_private.without_http(distributed.Worker)(
                scheduler.address, nthreads=1, local_directory=tmp_path, **LOOPBACK
            ) as worker,
            distributed.Client(scheduler.address, asynchronous=True, set_as_default=False) as client,
        ):
            assert listening_ports() - before == {scheduler.port, worker.port}
            task = client.submit(stay_until_abandoned, key="ours")
            assert await asyncio.to_thread(EVENTS["started"].wait, 30)
            task.release()
            assert await asyncio.to_thread(EVENTS["abandoned"].wait, 30)

    asyncio.run(main())


def test_giving_up_on_a_connection_is_recognised():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(OSError) as raised:
            asyncio.run(distributed.comm.connect(address, timeout=0.1))
    assert dask_private.is_connect_timeout(raised.value)
