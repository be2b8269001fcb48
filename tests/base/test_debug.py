"""What nodewise says about its own workings: the debug log, and features that are off."""

import pytest

from nodewise._base import features
from nodewise._base.debug import debug, swallow


@pytest.fixture
def debugging(monkeypatch):
    monkeypatch.setenv("NODEWISE_DEBUG", "1")


@pytest.mark.parametrize("value", ["", "0", "off"])
def test_the_log_is_silent_unless_it_is_asked_for(monkeypatch, capfd, value):
    monkeypatch.setenv("NODEWISE_DEBUG", value)
    debug("a verdict")
    with swallow(KeyError):
        raise KeyError
    assert capfd.readouterr() == ("", "")


def test_a_message_is_one_line_with_no_secret(debugging, monkeypatch, capfd):
    monkeypatch.setenv("NODEWISE_SECRET", "hunter2-hunter2")
    debug("ran sbatch with hunter2-hunter2\n\x1b[2J")
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith("nodewise debug ") and "ran sbatch with" in line
    assert "hunter2" not in line and "\x1b" not in line


def test_a_swallowed_error_leaves_its_kind_and_place_but_not_its_message(debugging, capfd, tmp_path):
    with swallow(OSError):
        (tmp_path / "private-name").read_text()
    said = capfd.readouterr().err
    assert "FileNotFoundError (No such file or directory) at test_debug.py:" in said
    assert "private-name" not in said


def test_other_errors_pass_through(debugging, capfd):
    with pytest.raises(KeyError), swallow(OSError):
        raise KeyError
    assert not capfd.readouterr().err


def test_a_feature_that_is_off_says_so_once_and_is_listed(monkeypatch, caplog):
    monkeypatch.setattr(features, "_declared", [])
    present = features.Feature("pytest", "nothing is lost", lambda: pytest.raises)
    missing = features.Feature("pytest", "hangs go unseen", lambda: pytest._no_such_name)
    features.Feature("a_library_that_is_not_in_use", "nobody cares", lambda: False)
    (listed,) = features.features_that_are_off()
    assert "pytest" in listed and listed.endswith("so hangs go unseen.")
    assert not caplog.records
    assert [present.is_on(), missing.is_on(), missing.is_on()] == [True, False, False]
    assert caplog.messages == [f"nodewise: {listed}"]
    present.turn_off()
    assert not present.is_on() and len(caplog.records) == 2
