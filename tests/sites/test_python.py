"""conda's Python is built for an old libc, so it lacks parts of `os`."""

import pytest

pytestmark = pytest.mark.sites


def test_a_restart_works_where_the_agent_has_a_fork_server(shell):
    shell.write(
        "job.py",
        """
        import os, psutil, torch, nodewise as nw
        from probe import report, wait_for

        def is_served():
            return any("fork_server" in " ".join(one.cmdline()) for one in psutil.Process().parent().children())

        restarts = nw.detect().restart_count
        report(restarts=restarts)
        if not restarts:
            wait_for(is_served)
            os._exit(1)
        """,
    )
    shell.run("nodewise run -n 1 --restarts 1 job.py")
    assert shell.reports() == [{"restarts": 0}, {"restarts": 1}]


def test_a_map_sees_what_a_tasks_program_reads(shell):
    shell.write("show.sh", "cat factor")
    shell.write(
        "job.py",
        """
        import subprocess, nodewise as nw

        def scaled(item):
            return item * int(subprocess.check_output(["sh", "show.sh"]))

        print(nw.map(scaled, [1, 2], resume="journal"))
        """,
    )
    result = shell.run("echo 1 > factor; python job.py; echo 10 > factor; python job.py")
    assert result.out.splitlines() == ["[1, 2]", "[10, 20]"]
