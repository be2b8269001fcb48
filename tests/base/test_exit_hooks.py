"""How a process learns that it is failing, with nothing changed in the interpreter."""

import pytest

PROGRAM = """
import contextlib, sys, threading
from nodewise._base import exit_hooks
slot = vars(SystemExit)["code"]
exit_hooks.on_failure(lambda error: print(repr(error)))
assert vars(SystemExit)["code"] is slot
def main(status): sys.exit(status)
"""


@pytest.mark.parametrize(
    ("ending", "failure"),
    [
        ("", ""),
        ("sys.exit(0)", ""),
        ("sys.exit(75)", ""),
        ("main(3)", "SystemExit(3)"),
        ("exit('bad')", "SystemExit('bad')"),
        ("try: main(3)\nfinally: print(end='')", "SystemExit(3)"),
        ("with contextlib.nullcontext(): main(3)", "SystemExit(3)"),
        ("try: main(3)\nexcept SystemExit: pass", ""),
        ("with contextlib.suppress(SystemExit): main(3)\nraise SystemExit", ""),
        ("thread = threading.Thread(target=main, args=[3]); thread.start(); thread.join()", ""),
        ("sys.excepthook = lambda *_: None; raise KeyError(1)", "KeyError(1)"),
        ("try: 1 / 0\nexcept Exception as error: sys.last_value = error", ""),
        ("def f():\n try: main(3)\n except SystemExit: pass\n raise SystemExit\nf()", ""),
        ("raise SystemExit(4)", "SystemExit(4)"),
    ],
)
def test_only_what_ends_the_process_badly_is_a_failure(shell, ending, failure):
    shell.write("job.py", PROGRAM + ending)
    assert shell.run("python job.py", status=None).out.strip() == failure


IN_MAIN = """
import sys, weakref
from nodewise._base import exit_hooks
FAILED, ok = 5, True
def start():
    local = set()
    exit_hooks.on_failure(lambda error: print(repr(error)))
    return weakref.ref(local)
def run(status):
    assert start()() is None
    return status
def main():
    {body}
{ending}
"""


@pytest.mark.parametrize(
    ("body", "ending", "failure"),
    [
        ("start(); return 3", "sys.exit(main())", "SystemExit(3)"),
        ("start(); return FAILED", "raise SystemExit(main())", "SystemExit(5)"),
        ("return run('bad')", "def cli(): sys.exit(main())\ncli()", "SystemExit('bad')"),
        ("start(); raise SystemExit(2)", "sys.exit(main())", "SystemExit(2)"),
        ("start(); return 3", "try: sys.exit(main())\nexcept KeyboardInterrupt: pass", "SystemExit(3)"),
        ("start(); errors = [7]; return 2 if errors else 0", "sys.exit(main())", "SystemExit(2)"),
        ("start(); no = 0; return 1 if no and ok else 0", "sys.exit(main())", ""),
        ("start()", "sys.exit(main())", ""),
        ("return run(0)", "sys.exit(main())", ""),
        ("start(); return 0 if ok else 1", "sys.exit(main())", ""),
        ("start(); sys.exit(0); return 1", "sys.exit(main())", ""),
        ("start(); return 3", "str(main())", ""),
        ("start(); return 3", "try: sys.exit(main())\nexcept SystemExit: pass", ""),
    ],
)
def test_an_exit_that_was_under_way_before_the_first_call_is_seen(shell, body, ending, failure):
    shell.write("job.py", IN_MAIN.format(body=body, ending=ending))
    result = shell.run("python job.py 2> errors || echo failed", status=None)
    assert result.out.split() == ([failure, "failed"] if failure else [])
    assert "Traceback" not in (shell.folder / "errors").read_text()


@pytest.mark.parametrize("last_line", ["return 0", "sys.exit(0)"])
def test_a_file_that_main_left_open_is_closed_before_python_takes_itself_apart(shell, last_line):
    """After that, its layers may be closed in any order, which loses what they hold."""
    check = "exit_hooks.at_exit(lambda: print(open('result').read()))"
    body = f"{check}; file = open('result', 'w'); file.write('whole'); {last_line}"
    shell.write("job.py", IN_MAIN.format(body=body, ending="sys.exit(main())"))
    assert shell.run("python job.py").out.strip() == "whole"
