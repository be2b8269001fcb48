"""Help, the version, shell completion and `python -m nodewise`."""

import importlib.metadata
import shlex

import click
import pytest
from click.testing import CliRunner

from nodewise._cli import main

COMMANDS = ["run", "submit", "map", "jobs", "logs", "stacks", "status", "cancel", "export", "doctor"]


@pytest.mark.parametrize("words", [[], *([name] for name in COMMANDS)], ids=" ".join)
def test_help_has_examples_that_the_commands_accept(words):
    result = CliRunner().invoke(main, [*words, "--help"], prog_name="nodewise")
    assert result.exit_code == 0
    assert CliRunner().invoke(main, [*words, "-h"], prog_name="nodewise").output == result.output
    examples = result.output.partition("Examples:\n")[2].partition("\n\n")[0].splitlines()
    assert len(examples) >= 2
    for example in map(shlex.split, examples):
        name, *arguments = example[example.index("nodewise") + 1 :]
        parent = click.Context(main, **main.context_settings)
        command = main.get_command(parent, name)
        try:
            command.make_context(name, arguments, parent=parent).close()
        except click.BadParameter as error:  # an example's files are not here
            assert "does not exist" in str(error) or "No such file" in str(error)


def test_the_program_and_the_module_are_the_same_and_help_needs_no_extra(shell):
    for extra in "torch", "distributed", "dask", "numpy":
        shell.write(f"{extra}.py", "raise SystemExit('imported for --help')")
    version = importlib.metadata.version("nodewise")
    for program in "nodewise", "python -m nodewise":
        assert shell.run(f"{program} --version").out == f"nodewise, version {version}\n"
    listing = shell.run("nodewise --help").out
    assert shell.run("python -m nodewise --help").out == listing
    assert [line.split()[0] for line in listing.partition("Commands:\n")[2].splitlines()] == COMMANDS


def test_an_unknown_command_is_a_usage_error(shell):
    result = shell.run("nodewise sumbit", status=2)
    assert "No such command 'sumbit'" in result.err and "Traceback" not in result.err


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("s", ["submit", "stacks", "status"]),
        ("run --pre", ["--preload"]),
        ("submit -N2 --dr", ["--dry-run"]),
        ("doctor --j", ["--json"]),
    ],
)
def test_completion_in_bash_as_the_help_sets_it_up(shell, typed, offered):
    result = shell.run(f"""
        eval "$(nodewise --help | grep _NODEWISE_COMPLETE)"
        COMP_WORDS=(nodewise {typed}) COMP_CWORD={len(typed.split())}
        $(complete -p nodewise | grep -oP '(?<=-F )\\S+') nodewise
        echo "${{COMPREPLY[@]}}"
    """)
    assert result.out.split() == offered


@pytest.mark.parametrize("name", ["zsh", "fish"])
def test_other_shells_get_a_completion_script(shell, name):
    assert (
        f"_NODEWISE_COMPLETE={name}_complete" in shell.run(f"_NODEWISE_COMPLETE={name}_source nodewise").out
    )
