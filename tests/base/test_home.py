"""The private state folder, and the secret in it."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from nodewise._base.home import default_secret, home

ENTRY = f"nodewise-{os.geteuid()}"


def mode(path):
    return path.stat().st_mode & 0o7777


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, ".local/state/nodewise"),
        ({"XDG_STATE_HOME": "{}/state"}, "state/nodewise"),
        ({"XDG_STATE_HOME": "relative"}, ".local/state/nodewise"),
        ({"XDG_STATE_HOME": "{}/state", "NODEWISE_HOME": "~/a/b"}, "a/b"),
    ],
)
def test_the_folder_is_made_private(monkeypatch, tmp_path, env, expected):
    for name, value in {"HOME": "{}", "XDG_STATE_HOME": "", "NODEWISE_HOME": "", **env}.items():
        monkeypatch.setenv(name, value.format(tmp_path))
    assert home() == tmp_path / expected
    assert mode(home()) == 0o700


def test_a_folder_for_everyone_is_left_open(monkeypatch, tmp_path):
    tmp_path.chmod(0o1777)
    monkeypatch.setenv("NODEWISE_HOME", str(tmp_path))
    assert (home(), mode(tmp_path)) == (tmp_path / f"nodewise-{os.geteuid()}", 0o1777)


@pytest.mark.parametrize("place", ["/proc/nodewise", "/dev/null", "/dev/null/below", "~nobody-at-all/x"])
def test_without_a_home_the_secret_is_kept_with_the_temporary_files(monkeypatch, tmp_path, place):
    monkeypatch.setenv("NODEWISE_HOME", place)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    tmp_path.chmod(0o1777)
    assert home() is None
    assert default_secret() == (tmp_path / ENTRY / "secret").read_bytes().strip()
    assert mode(tmp_path / ENTRY) == 0o700


@pytest.mark.parametrize("theirs", [0o2775, 0o755, 0o700, 0o777])
def test_a_folder_that_people_use_keeps_its_mode_and_gets_one_private_entry(monkeypatch, tmp_path, theirs):
    team = tmp_path / "team"
    (team / "jobs/17").mkdir(parents=True)
    (team / "jobs/17/results.csv").touch()
    team.chmod(theirs)
    monkeypatch.setenv("NODEWISE_HOME", str(team))
    with ThreadPoolExecutor(8) as pool:
        [secret] = set(pool.map(lambda _: default_secret(), range(8)))
    assert (home(), mode(team), mode(team / ENTRY) & 0o777) == (team / ENTRY, theirs, 0o700)
    assert sorted(os.listdir(team)) == ["jobs", ENTRY]
    monkeypatch.setenv("NODEWISE_HOME", str(home()))  # as in a submitted job
    assert (home(), default_secret()) == (team / ENTRY, secret)


@pytest.mark.parametrize("stored", ["secret", "jobs/7/submission.json", "jobs/7/record-0-0-ab.json"])
def test_a_home_with_no_entry_is_known_by_what_it_holds(monkeypatch, tmp_path, stored):
    for name in stored, "notes.txt":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("a" * 64)
        (tmp_path / name).chmod(0o600)
    tmp_path.chmod(0o2775)
    monkeypatch.setenv("NODEWISE_HOME", str(tmp_path))
    assert (home(), mode(tmp_path)) == (tmp_path, 0o2775)
    assert default_secret() == (tmp_path / "secret").read_bytes().strip()


def test_a_home_stays_where_it_is_when_the_user_adds_files(monkeypatch, tmp_path):
    monkeypatch.setenv("NODEWISE_HOME", str(tmp_path / "home"))
    (home() / "notes.txt").touch()
    assert home() == tmp_path / "home"


def test_all_who_come_at_once_get_one_secret_and_a_spoilt_one_is_passed_over(monkeypatch, tmp_path):
    monkeypatch.setenv("NODEWISE_HOME", str(tmp_path / "home"))
    seen = []
    for name, spoil in (
        ("secret", lambda path: path.chmod(0o644)),
        ("secret.1", lambda path: path.write_text("")),
    ):
        with ThreadPoolExecutor(8) as pool:
            [secret] = set(pool.map(lambda _: default_secret(), range(8)))
        path = tmp_path / "home" / name
        assert (path.read_bytes().strip(), mode(path)) == (secret, 0o600)
        seen.append(secret)
        spoil(path)
    assert len({*seen, default_secret()}) == 3
    assert sorted(os.listdir(home())) == [ENTRY, "secret", "secret.1", "secret.2"]
