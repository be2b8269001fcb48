"""Large files lose their names at once, and their space behind the save."""

import os
import threading

from checkpoint.toys import Toy, steps_in

from nodewise._checkpoint.storage import freeing, mounts


def test_wait_returns_before_the_space_of_a_pruned_checkpoint_is_free(tmp_path, monkeypatch):
    may_close, close_all = threading.Event(), freeing._close_all
    monkeypatch.setattr(freeing, "_LARGE", 1)
    monkeypatch.setattr(freeing, "_close_all", lambda: may_close.wait(60) and close_all())
    monkeypatch.setattr(mounts, "is_local_disk", lambda _: True)
    toy = Toy(tmp_path, keep=1).save(1, 2)
    assert steps_in(tmp_path) == [2]
    assert {os.fstat(descriptor).st_nlink for descriptor in freeing._held} == {0}
    may_close.set()
    toy.save(3)
    freeing.wait()
    assert not freeing._held and steps_in(tmp_path) == [3]
