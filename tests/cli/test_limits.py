"""The commands work, or say what to raise, in a shell that gives them little."""

import errno

import pytest
from click.testing import CliRunner

from nodewise._cli import main
from nodewise._jobs import report


def test_closed_streams_do_no_harm(shell):
    shell.write("job.py", "print('said'); open('ran', 'w').close()")
    shell.run(
        "nodewise run job.py <&- >&-; nodewise map 'echo {}; touch {}' made >&- 2>&-; test -e ran -a -e made"
    )


def test_more_ranks_than_open_files_allow_get_the_limits_name(shell):
    shell.write("job.py", "import time; time.sleep(100)")
    result = shell.run("ulimit -n 32; nodewise run -n 16 job.py", status=1)
    assert "`ulimit -n` is 32" in result.err and "Traceback" not in result.err


@pytest.mark.parametrize(
    ("error", "limit"),
    [
        (OSError(errno.EMFILE, "Too many open files"), "ulimit -n"),
        (OSError(errno.EAGAIN, "Resource temporarily unavailable"), "ulimit -u"),
        (RuntimeError("can't start new thread"), "ulimit -u"),
    ],
)
def test_a_limit_is_named(monkeypatch, error, limit):
    def fail(most):
        raise error

    monkeypatch.setattr(report, "recent", fail)
    result = CliRunner().invoke(main, ["jobs"], catch_exceptions=False)
    assert result.exit_code == 1 and limit in result.output
