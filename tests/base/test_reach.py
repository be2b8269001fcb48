from types import SimpleNamespace

import pytest

from nodewise._base import sockets, waiting


@pytest.mark.parametrize("addresses", [1, 2, 3, 4])
@pytest.mark.parametrize("lost_after", [2, 5, 20])
def test_a_silent_node_is_given_up_as_soon_with_several_addresses_as_with_one(
    monkeypatch, addresses, lost_after
):
    clock = SimpleNamespace(now=0.0)
    last_tried = {}

    def sleep(seconds):
        clock.now += seconds

    def connect(host, _port, timeout):
        last_tried[host] = clock.now
        sleep(timeout)
        raise TimeoutError

    monkeypatch.setenv("NODEWISE_LOST_AFTER", str(lost_after))
    monkeypatch.setattr(waiting, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep))
    monkeypatch.setattr(sockets, "connect", connect)
    with pytest.raises(TimeoutError):
        sockets.reach([(f"address-{number}", 1) for number in range(addresses)])

    limit = lost_after + sockets.RECOVERY
    assert len(last_tried) == addresses
    assert min(last_tried.values()) >= limit  # so a shorter cut is survived, whichever address works
    assert clock.now <= limit + 4.2  # the round that was under way, a pause, and the last round
