"""A shared mount that shows other nodes' files late, as NFS does. There is no NFS here, so each rank pretends."""

import errno
import os
import sys
import time

import pytest
from checkpoint.toys import Toy, steps_in

import nodewise as nw


class LateView:
    """What a node has cached of the files under `root` that it did not make itself.

    A name that was looked up in vain stays absent until its folder is listed, if `refreshed_by_listing`.
    Otherwise any name is absent for `lag` seconds after it is first asked for, though it is listed.
    """

    def __init__(self, root, refreshed_by_listing, lag):
        self.root, self.refreshed_by_listing, self.lag = root, refreshed_by_listing, lag
        self.absent_until, self.own = {}, set()

    def look_up(self, path):
        if isinstance(path, int) or not (path := os.fsdecode(path)).startswith(f"{self.root}/"):
            return
        self.look_up(os.path.dirname(path))
        if path in self.own:
            return
        if self.refreshed_by_listing and not os.access(path, os.F_OK):
            self.absent_until[path] = float("inf")
        elif not self.refreshed_by_listing and os.access(path, os.F_OK):
            self.absent_until.setdefault(path, time.monotonic() + self.lag)
        if time.monotonic() < self.absent_until.get(path, 0):
            raise FileNotFoundError(errno.ENOENT, "No such file or directory (cached)", path)

    def make(self, path):
        if isinstance(path, int):
            return
        self.look_up(os.path.dirname(path))
        if not os.access(path, os.F_OK):
            self.own.add(os.fsdecode(path))

    def audit(self, event, arguments):
        if event == "os.mkdir" or (event == "open" and arguments[2] & os.O_CREAT):
            self.make(arguments[0])
        elif event == "os.rename":
            self.own.add(os.fsdecode(arguments[1]))
        elif event in ("open", "os.listdir", "os.scandir"):
            self.look_up(arguments[0])
        if event in ("os.listdir", "os.scandir") and self.refreshed_by_listing:
            for path in list(self.absent_until):
                if os.path.dirname(path) == os.fsdecode(arguments[0]):
                    del self.absent_until[path]


def show_late(root, *, refreshed_by_listing, lag):
    """Make this process slow to see what others have made under `root`."""
    view, stat = LateView(root, refreshed_by_listing, lag), os.stat
    sys.addaudithook(view.audit)
    os.stat = os.lstat = lambda path, **options: view.look_up(path) or stat(path, **options)


@pytest.mark.parametrize("refreshed_by_listing", [True, False], ids=["until-listed", "for-a-while"])
def test_saves_are_whole_and_visible_on_every_node(jobs, tmp_path, refreshed_by_listing):
    folder = tmp_path / "new/run"

    def job(rank):
        show_late(tmp_path, refreshed_by_listing=refreshed_by_listing, lag=0.03 * (rank + 1))
        toy = Toy(folder, rank, keep=1)
        start = toy.resume()
        for step in (start + 1, start + 2):
            toy.save(step)
            assert nw.Checkpoints.read(folder)["notes"] == {"step": step}
            assert Toy(folder, rank).resume() == step
        return step

    for last in (2, 4):
        outcomes = jobs.run(job, 3)
        assert [(outcome.value, outcome.warnings) for outcome in outcomes] == [(last, [])] * 3
        assert steps_in(folder) == [last] and not list(tmp_path.rglob(".nodewise*"))
