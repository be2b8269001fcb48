"""A command fails when any part of it fails, and usual shell idioms are no failures."""

import subprocess
import sys
from pathlib import Path

import pytest

from nodewise._tasks.shell import syntax
from nodewise._tasks.shell.command import Command, CommandFailed, run_command
from nodewise._tasks.shell.template import Names, parse_command


@pytest.fixture(autouse=True)
def numbers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("n").write_text("".join(f"{number}\n" for number in range(50_000)))


PYTHON = f"{sys.executable} -S -c"
FAILURES = [
    "cp n backup/n",
    "cat absent | sort",
    "false | true",
    "false | head -1",
    "echo | false | cat",
    "grep x absent | wc -l",
    "cat absent | grep x | wc -l",
    "grep x n",
    "cat n | grep x",
    "(false; true)",
    "{ false; true; } | cat",
    "f() { false; true; }; f",
    "f() { false; true; }; f | cat",
    "cp n backup/n && echo copied",
    "test -e n && cp n backup/n && echo copied",
    "{ false; true; } && true",
    "x=$(cat absent | wc -l)",
    "x=$(false; echo)",
    'echo "$(cat absent | wc -l)"',
    "echo `cat absent`",
    "f() { false; echo; }; echo $(f)",
    "export x=$(cat absent)",
    "for x in $(cat absent); do :; done",
    "sort <(cat absent | grep -v x)",
    "cat absent & true & wait",
    "head -3 n | while read x; do false; true; done",
    "for x in 1 2; do [ $x ] && false; done | cat",
    f"{PYTHON} 'print(1); 1 / 0' | head -1",
    "set +o pipefail; false",
    "coproc true; false | true",
    "x=$(grep -c x absent)",
    "diff n absent | wc -l",
    "diff n /dev/null > changes",
    "cp n backup/n; echo $?",
    "false; s=$?; [ $s = 0 ]",
    "((1 > 2))",
    "false; trap 'echo $?' EXIT",
    "false; x=$(true; echo $?)",
    "source absent",
    "source /dev/null; false | true",
    "source /dev/stdin <<< false",
    "source /dev/stdin <<< 'set -e; false; true'",
    "head -1 n | while read x; do [ $x ] && false; done",
]


@pytest.mark.parametrize("command", FAILURES)
def test_a_failing_part_fails_the_command_and_nothing_follows(command):
    for text in f"{command}; rm {{}}", f": {{}}; {command}":
        with pytest.raises(CommandFailed):
            run_command(text, "n")
    assert Path("n").exists()


IDIOMS = [
    "yes | head -n 1",
    "sort -rn n | cat | head -n 1 && echo then",
    "while :; do echo y; done | head -1",
    "if cat n | grep -q 1; then echo found; else echo absent; fi",
    "cat n | grep -q 1 && echo found || echo absent",
    "grep x n | wc -l && echo then",
    "LC_ALL=C grep x n | env A=1 grep y | \\grep z | timeout 9 egrep w 2> /dev/null | zgrep v | wc -l",
    "x=$(grep x n | wc -l); y=`yes | head -1`; echo $x $y",
    'echo "$(grep -c x n)" "$(which absent)" "$(< /dev/null)" $(false || echo or) $()',
    "(grep x n | wc -l); f() { yes | head -1; }; f; function g { grep x n | cat; }; g",
    "for f in n n; do grep x $f; done | wc -l",
    "{ head -1 n; cat n | grep x; } | cat",
    "for f in n absent; do [ -e $f ] && echo $f; done | cat",
    "for f in n; do if grep -q x $f; then echo wrong; fi; grep -q x $f && echo wrong; done | cat",
    "head -1 <(yes); cat <(grep x n); echo a > >(cat > /dev/null)",
    '[ -n "$(ls absent 2> /dev/null)" ] || echo none',
    "echo $(grep x n | wc -l) $(yes | head -1) $(f() { grep x n | cat; }; f)",
    "echo $(false) || true; if echo $(false); then :; fi",
    'echo "$NOT_SET"',
    "if grep -q x n; then exit 1; elif false; then :; else echo no; fi",
    "false || true; false | true || true; ! true; ! true && echo wrong; echo end",
    "test -e absent && echo wrong; grep -q x n && echo wrong; v=false; $v && echo wrong; echo end",
    "x=$(grep x n) && echo wrong; command -v absent && echo wrong; echo end",
    "false && echo wrong || echo right",
    "f() { false && echo wrong; }; if f; then echo wrong; fi; f || echo $? | cat",
    "mkdir -p d && cd $_ && basename $PWD",
    "head -2 n | while read x; do echo $x; done; while read x; do :; done < /dev/null",
    "set +e; false && echo wrong; echo $?; echo $(false); set -e",
    "set +e +o pipefail; false; false | true; grep x n | cat; echo ${PIPESTATUS[0]}",
    "sleep 60 & kill $!; wait; true && echo a & wait",
    "echo a & wait; time (echo b | cat) 2> /dev/null",
    "case a in a|b) echo one | cat;; (c) ;; *) echo $((1|2)); esac | cat",
    "[[ a =~ ^(a|b)$ && 1 < 2 ]] && echo 'a|b' \"c|d\" e\\|f ${x:-g|h} $'\\'|' >| out; cat out",
    "a=(1 $(echo 2 | cat)); for ((i = 0; i < 2; i++)); do echo ${a[i]} ${#a[@]}; done |& cat",
    "cat <<E | cat && cat <<-'F'\na | b && it's\nE\n\tc | d\n\tF",
    "echo a | # it's | here\n cat &&\n echo b \\\n | cat",
    'echo $( (echo a) | cat ) $(echo b|cat) "`echo c | cat`" done fi',
    f"{PYTHON} 'for n in range(10**6): print(n)' | head -1",
    "yes n | xargs cat | head -1",
    "a=$(grep -c x n); b=`cat n | grep x`; c=$([ -e absent ] && echo y); d=$(expr 1 - 1); echo $a $b $c $d",
    "f() { x=$(grep x n); }; f || echo no; if x=$(grep x n); then echo wrong; fi; x=$(grep x n) || echo no",
    "grep -q x n; if [ $? = 1 ]; then echo no; fi; cmp -s n /dev/null; echo $?; x=$(grep x n); echo $?",
    "false; s=$?; echo $s; false && true; case $? in 1) echo one; esac",
    "diff n /dev/null | wc -l",
    "i=0; ((i++)); let j=0; read -r -d '' text <<< a; echo $i $j $text",
    "head -2 n | while read x; do [ $x = 0 ] && echo $x; done; echo end",
    ". /dev/stdin <<< 'x=$(grep x n | cat); unalias absent; y=1' && echo $y",
    "set +e; source /dev/null; false; echo end",
]


@pytest.mark.parametrize("command", IDIOMS)
def test_a_usual_idiom_gives_what_plain_bash_gives(command):
    syntax.parse(command)
    expected = subprocess.run(["bash", "-c", command], capture_output=True, check=True).stdout
    assert run_command(f": {{}}; {command}", "n") == expected


@pytest.mark.parametrize("command", ["yes | head -1", "grep x n | cat", "echo $NOT_SET"])
def test_strict_excuses_nothing(command):
    with pytest.raises(CommandFailed):
        Command(parse_command(f"{command}; : {{}}", Names()), strict=True)("n")


@pytest.mark.parametrize(
    "command", ["echo token-123 {} )", "true | sh -c 'kill -SEGV $$' token-123 {} | A=token-123 cat"]
)
def test_an_error_does_not_repeat_the_commands_text(command):
    with pytest.raises(CommandFailed) as failed:
        run_command(command, "n")
    assert "token-123" not in f"{failed.value} {failed.value.errors}"
