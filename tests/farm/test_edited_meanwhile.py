"""An input that is edited between a task's reading it and the recording of its result."""

import os

from nodewise._tasks.journal.recording import Recorder
from nodewise._tasks.reads import uses
from nodewise._tasks.reads.present import Present


def test_an_edit_after_the_stamp_was_taken_does_not_pass_for_what_was_read(tmp_path):
    path = tmp_path / "input"
    path.write_text("old")
    before = os.stat(path)
    path.write_text("edited")
    assert not uses.is_unchanged(str(path), uses.state_of(str(path), before))


def test_an_edit_in_shared_scratch_is_not_taken_for_another_nodes_own_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    for folder in "project", "scratch/shared", "scratch/own":
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    recorder = Recorder(None, Present(), {})

    def use_of(name, afterwards=None):
        path = tmp_path / "scratch" / name
        path.write_text("as it was read")
        use = uses.FILE, str(path), uses.state_of(str(path), os.stat(path))
        if afterwards:
            path.write_text(afterwards)
        return use

    unsteady = *use_of("shared/unsteady")[:2], uses.UNSTEADY
    ours = [unsteady, use_of("shared/unchanged"), use_of("shared/edited", afterwards="new")]
    theirs = use_of("own/namesake", afterwards="this node's")
    assert recorder._checked([*ours, theirs], from_afar=True) == ours
