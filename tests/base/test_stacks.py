"""The one reader of faulthandler's dumps, and the one grouping of stacks."""

import os

from nodewise._base import stacks


def test_a_real_dump_is_read_for_its_main_thread_and_for_all(shell):
    shell.write(
        "job.py",
        """
        import faulthandler, os, signal, threading
        def helper(): started.set(); threading.Event().wait()
        def inner(): os.kill(os.getpid(), signal.SIGSEGV)
        def outer(): inner()
        started = threading.Event()
        threading.Thread(target=helper, daemon=True).start()
        started.wait()
        faulthandler.enable()
        outer()
        """,
    )
    dump = shell.run("ulimit -c 0; exec python job.py", status=None).err
    names = [line.split()[-1] for line in stacks.of_main_thread(dump).splitlines()]
    assert names == ["<module>", "outer", "inner"]
    assert stacks.of_main_thread(dump, started_by=["in outer"]).count("File") == 1
    everything = stacks.of_all_threads(dump, hidden=[f"{os.sep}threading.py"])
    assert everything.startswith("Fatal Python error: Segmentation fault\n\nThread (most recent call first):")
    assert "in helper" in everything and "threading.py" not in everything and "0x" not in everything
    end = dump.index("<module>\n") + len("<module>\n")
    assert [size for size in range(end + 1) if stacks.is_whole(dump[:size])] == [end]


def test_no_dump_is_no_stack():
    assert stacks.of_main_thread("") == stacks.of_all_threads("") == ""


def test_the_rarest_stack_comes_last():
    found = [(0, "odd"), (1, "usual"), (2, "other"), (3, "usual")]
    assert stacks.grouped(found) == [("usual", [1, 3]), ("odd", [0]), ("other", [2])]
