"""Folders in places where everyone can write."""

import os
import pwd
import stat

import pytest

from nodewise._base.own_folders import ForeignFolder, make_own_folder, refuse_foreign

STRANGER = pwd.getpwnam("nobody").pw_uid
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make another user's files")


def folder(path, mode, owner=-1, group=-1):
    path.mkdir()
    os.chown(path, owner, group)
    path.chmod(mode)
    return path


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def public(tmp_path):
    before = os.umask(0o002)
    yield folder(tmp_path / "public", 0o1777)
    os.umask(before)


def test_what_is_made_where_everyone_can_write_is_private_and_no_mode_is_changed(public):
    make_own_folder(public / "a" / "b")
    make_own_folder(folder(public / "mine", 0o775) / "run")
    make_own_folder(public / "mine")
    assert [mode_of(public / name) for name in ("a", "mine", "mine/run")] == [0o700, 0o775, 0o700]


def test_elsewhere_the_umask_decides(public, tmp_path):
    (public / "link").symlink_to(folder(folder(tmp_path / "home", 0o700) / "runs", 0o755))
    make_own_folder(public / "link" / "run")
    assert mode_of(tmp_path / "home/runs/run") == 0o775


@as_root
@pytest.mark.parametrize(
    "name", ["theirs", "theirs/a/b", "their_link", "their_link/a", "our_link/a", "open/a"]
)
def test_another_users_folder_or_link_is_refused_by_name(public, tmp_path, name):
    theirs = folder(public / "theirs", 0o775, STRANGER)
    folder(public / "open", 0o777, STRANGER)
    ours = folder(tmp_path / "ours", 0o700)
    (public / "our_link").symlink_to("theirs")
    (public / "their_link").symlink_to(ours)
    os.lchown(public / "their_link", STRANGER, -1)
    for action in make_own_folder, refuse_foreign:
        with pytest.raises(ForeignFolder, match=r"another user \(nobody\).*a name of your own"):
            action(public / name)
    assert not os.listdir(theirs) + os.listdir(ours) + os.listdir(public / "open")


@as_root
def test_a_teams_folder_stays_shared_but_another_teams_is_refused(public):
    team = folder(folder(public / "leader", 0o755, STRANGER) / "team", 0o2775, STRANGER, os.getegid())
    make_own_folder(folder(team / "theirs", 0o2775, STRANGER - 1) / "run")
    assert mode_of(team / "theirs/run") & 0o777 == 0o775
    with pytest.raises(ForeignFolder):
        make_own_folder(folder(public / "others", 0o2775, STRANGER, 54321))
