"""`breakpoint()` on any rank."""

SCRIPT = """
import nodewise as nw
from probe import report

for _ in range(3):
    nw.should_stop()
rank = nw.detect().rank
word = f"word-{rank}"
if rank:
    breakpoint()
report(words=nw.all_gather(word))
"""

# It types each line when a new prompt has come, and the first only after the limit on a stall.
TYPIST = """
import os, pty, sys, time

child, terminal = pty.fork()
if not child:
    os.execvp(sys.argv[1], sys.argv[1:])
lines = [b"word += '-seen'", b"p word.upper()", b"c"] * int(os.environ["STOPS"])
shown = b""
try:
    while data := os.read(terminal, 4096):
        shown += data
        if lines and shown.endswith(b"(Pdb) "):
            time.sleep(float(os.environ.pop("THINKING", 0)))
            os.write(terminal, lines.pop(0) + b"\\n")
except OSError:
    pass
print(shown.decode())
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def test_ranks_take_turns_at_the_terminal_and_waiting_there_is_no_hang(shell):
    shell.write("p.py", SCRIPT)
    shell.write("typist.py", TYPIST)
    result = shell.run("STOPS=2 THINKING=8 python typist.py nodewise run -n 3 --stall-after 4 p.py")
    assert shell.reports()[0]["words"] == ["word-0", "word-1-seen", "word-2-seen"]
    for rank in 1, 2:
        assert f"[rank {rank}] (Pdb) " in result.out
        assert f"[rank {rank}] 'WORD-{rank}-SEEN'" in result.out


def test_a_rank_on_another_node_can_be_debugged_under_salloc(cluster):
    cluster.write("p.py", SCRIPT)
    cluster.write("typist.py", TYPIST)
    cluster.run("STOPS=1 python typist.py salloc -N2 nodewise run p.py", nodes=2)
    assert cluster.reports()[0]["words"] == ["word-0", "word-1-seen"]


def test_with_no_input_a_breakpoint_ends_the_job_unless_it_is_switched_off(shell):
    shell.write("p.py", SCRIPT)
    assert "BdbQuit" in shell.run("nodewise run -n 2 p.py", status=1).err
    shell.run("PYTHONBREAKPOINT=0 nodewise run -n 2 p.py")
    assert shell.reports()[0]["words"] == ["word-0", "word-1"]
