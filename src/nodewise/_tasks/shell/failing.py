"""Makes a command fail when any part of it fails.

`set -e -o pipefail` does most of that. It is too strict with a stage that SIGPIPE ended and with a `grep` that finds
nothing, and it overlooks `a && b; c`, `<(a)`, `echo $(a)` and `a & wait`. A trap that judges a pipeline afterwards
comes too late, because `if`, `&&` and `$(...)` have by then acted on its status. So a few words are put into the
code, around the parts in question. Nothing of the user's is removed or moved, and no line is added.
"""

import os
import re
from itertools import zip_longest
from typing import NamedTuple

from . import syntax
from .syntax import Block, Pipeline, Stage, Statement

_SETTINGS = "set -e -o pipefail; shopt -s inherit_errexit 2>/dev/null || :; "
_PLAIN_BASH = re.compile(r"\s*set \+e \+o pipefail\s*[;\n]")

# A helper that runs before a part of the user's leaves `$?` as it was. Its last argument does the same for `$_`.
_HELPERS = {
    "nodewise_status": "nodewise_status() { return $?; }",
    # The subshell ends well if its status is that of SIGPIPE, or the given one.
    "nodewise_excuse": (
        'nodewise_excuse() { local status=$?; trap "case \\$? in 141|$1) [[ -o pipefail ]] && exit 0; esac" EXIT; '
        "return $status; }"
    ),
    # Python and others ignore SIGPIPE, and end with an error in its place. Only their last words show the cause.
    "nodewise_listen": (
        'nodewise_listen() { local line last; while IFS= read -r line || [[ $line ]]; do printf "%s\\n" "$line"; '
        'last=$line; done >&2; case ${last-} in *"Broken pipe"*|*"by signal 13") return 141; esac; }'
    ),
    # Code that sets up an environment is written for plain bash, so only its last status counts.
    "nodewise_relax": (
        "nodewise_relax() { local status=$?; nodewise_options=:$SHELLOPTS:; set +e +o pipefail; return $status; }; "
        "nodewise_tighten() { local status=$?; [[ $nodewise_options != *:pipefail:* ]] || set -o pipefail; "
        "[[ $nodewise_options != *:errexit:* ]] || set -e; return $status; }"
    ),
    # Bash drops the status of this subshell, so a failure is signalled to the main shell.
    "nodewise_watch": (
        "trap 'echo \"a command in a substitution or in the background failed\" >&2; exit 1' URG; "
        "nodewise_watch() { local status=$?; nodewise_watched=$BASHPID; set -E; "
        "trap '[[ $? = 141 || $- != *e* || $BASHPID != $nodewise_watched ]] || kill -URG $$' ERR; return $status; }"
    ),
}
_WATCH = ' nodewise_watch "$_" && : "$_"; '

_GREP = re.compile(r"(?:z|bz|xz|lz|zstd|pcre2?|u)?[ef]?grep|rg")
# With status 1, these programs answer "no".
_QUESTIONS = {"[", "[[", "((", "test", "let", "expr", "cmp", "diff", "read", "pgrep", "type", "which", "hash"}
_STATUS_READERS = {"", "local", "[", "[[", "((", "test", "case", "exit", "return"}  # "" is an assignment.
_SETUP = {"source", ".", "conda", "mamba", "micromamba", "module", "ml", "spack"}
_WRAPPERS = {"env", "command", "exec", "nice", "nohup", "stdbuf", "time", "timeout", "git"}
_ASSIGNMENT = re.compile(r"\w+(?:\[.*\])?\+?=")
_VARIABLE = re.compile(r'"?\$\{?\w+\}?"?')


def guarded(code: str, text: str) -> str:
    """The code to run. `text` is the command as the user gave it."""
    if _PLAIN_BASH.match(text):
        return code
    try:
        tree = syntax.parse(code)
    except syntax.UnknownSyntax:  # Bash says what is wrong with it, or else runs it with no excuses.
        return _SETTINGS + code
    # A job whose id the command uses must keep that id. Such a command also sees to the job's status itself.
    waits = re.search(r"\bwait\b", code)
    uses_job_ids = re.search(r"\$\{?!|\b(?:p?kill|killall|jobs)\b", code)
    guard = _Guard(code, watches_jobs=bool(waits and not uses_job_ids))
    guard.block(tree, feeds_pipe=False)
    pieces = []
    done = 0
    for addition in sorted(guard.additions, key=lambda addition: addition.place):
        pieces += [code[done : addition.place], addition.text]
        done = addition.place
    added = "".join(addition.text for addition in guard.additions)
    helpers = "".join(f"{helper}; " for name, helper in _HELPERS.items() if name in added)
    return _SETTINGS + helpers + "".join(pieces) + code[done:]


class _Addition(NamedTuple):
    place: int
    text: str


class _Guard:
    """Collects what to add, and where. Additions at one place are made in the order in which they are noted."""

    def __init__(self, code: str, watches_jobs: bool) -> None:
        self.additions: list[_Addition] = []
        self._code = code
        self._watches_jobs = watches_jobs

    def block(self, block: Block, feeds_pipe: bool, is_asked: bool = False) -> None:
        """With `is_asked`, the code may act on the status of the last statement, which must then stay as it is."""
        for statement, following in zip_longest(block.statements, block.statements[1:]):
            end = statement[-1].stages[-1].end
            if statement[-1].operator == "&":
                self._job(statement, feeds_pipe)
            elif following and self._reads_status(following, statement):
                self._statement(statement, feeds_pipe, may_split=False, ends_asked=True)
                self._add(end, ' && : "$_" ')
            else:
                ends_asked = is_asked and not following
                self._statement(statement, feeds_pipe, may_split=True, ends_asked=ends_asked)
                if not ends_asked and self._only_assigns(statement):
                    self._add(end, " || [[ $? = 1 ]] ")
        if feeds_pipe:
            self._end_well(block)

    def _end_well(self, block: Block) -> None:
        if block.statements and _may_end_with_a_no(block.statements[-1]):
            self._add(block.statements[-1][-1].stages[-1].end, "; :")

    def _reads_status(self, following: Statement, statement: Statement) -> bool:
        """Whether `following` takes over the status of `statement`. Merely to print a failure is not to see to it."""
        stage = following[0].stages[0]
        while stage.conditions and stage.conditions[0].statements:
            stage = stage.conditions[0].statements[0][0].stages[0]
        end = stage.bodies[0].start if stage.bodies else stage.end
        if "$?" not in self._code[stage.start : end] or stage.substitutions:
            return False
        if _program(stage) in ("echo", "printf"):
            return _is_question(statement[-1])
        return _program(stage) in _STATUS_READERS

    def _only_assigns(self, statement: Statement) -> bool:
        """As `((i++))` and `read -d ''` do, whose status of 1 says only that the value is 0, or the text at its end."""
        stage = statement[0].stages[0]
        if len(statement) > 1 or len(statement[0].stages) > 1:
            return False
        text = self._code[stage.start : stage.end]
        if _program(stage) == "read":
            return bool(re.search(r"""-\w*d ?(?:''|"")""", text))
        return _program(stage) in ("((", "let") and bool(re.search(r"\+\+|--|[^=!<>]=(?!=)", text))

    def _job(self, statement: Statement, feeds_pipe: bool) -> None:
        if self._watches_jobs:
            self._add(statement[0].start, "{" + _WATCH)
        self._statement(statement, feeds_pipe, may_split=self._watches_jobs, ends_asked=False)
        if self._watches_jobs:
            self._add(statement[-1].stages[-1].end, "; }")

    def _statement(self, statement: Statement, feeds_pipe: bool, may_split: bool, ends_asked: bool) -> None:
        last_or = max((at for at, each in enumerate(statement) if each.operator == "||"), default=-1)
        for at, pipeline in enumerate(statement):
            is_asked = at <= last_or or (pipeline.operator == "&&" and _is_question(pipeline))
            is_heard = is_asked or pipeline.is_negated or (ends_asked and pipeline is statement[-1])
            self._pipeline(pipeline, feeds_pipe and not is_heard, is_heard)
            if pipeline.operator == "&&" and may_split and not is_asked:
                # `a; nodewise_status && b` means the same as `a && b`, but `set -e` holds for `a`.
                self._add(pipeline.stages[-1].end, '; nodewise_status "$_" ')

    def _pipeline(self, pipeline: Pipeline, feeds_pipe: bool, is_asked: bool) -> None:
        *feeders, last = pipeline.stages
        for at, stage in enumerate(feeders):
            self._excused(stage, may_be_cut=any(map(_stops_reading, pipeline.stages[at + 1 :])))
        if feeds_pipe and _may_find_nothing(last):
            self._excused(last, may_be_cut=False)
        elif not feeders and _sets_up(last):
            self._add(last.start, ' { nodewise_relax "$_" && : "$_"; ')
            self._inside(last, feeds_pipe, is_asked)
            self._add(last.end, '; nodewise_tighten "$_"; } ')
        else:
            self._inside(last, feeds_pipe, is_asked)
        if feeders and not feeds_pipe and not is_asked and last.words == ["while"]:
            self._end_well(last.bodies[0])

    def _excused(self, stage: Stage, may_be_cut: bool) -> None:
        # The inner subshell takes the SIGPIPE of a builtin, and the outer one gives the verdict.
        opening = "( "
        closing = " )"
        if may_be_cut:
            opening = "{ ( "
            closing = " ) 2>&1 >&219 219>&- | nodewise_listen; } 219>&1"
        excused = 1 if _may_find_nothing(stage) else 141
        self._add(stage.start, f' ( nodewise_excuse {excused} "$_" && : "$_"; {opening}')
        self._inside(stage, feeds_pipe=True, is_asked=False)
        self._add(stage.end, f"{closing} ) ")

    def _inside(self, stage: Stage, feeds_pipe: bool, is_asked: bool) -> None:
        is_function = stage.words == ["function"]  # Its callers may ask for its status.
        for block in stage.conditions:
            self.block(block, feeds_pipe=False, is_asked=True)
        for block in stage.bodies:
            self.block(block, feeds_pipe and not is_function, is_asked or is_function)
        for block in stage.substitutions:
            is_watched = _loses_its_status(block, stage)
            if is_watched:
                self._add(block.start, _WATCH)
            self.block(block, feeds_pipe=is_watched or not is_asked, is_asked=is_asked and not is_watched)

    def _add(self, place: int, text: str) -> None:
        self.additions.append(_Addition(place, text))


def _program(stage: Stage) -> str:
    """The name of what it runs, past variables and such programs as `env`. It is empty for an assignment."""
    for word in stage.words:
        name = os.path.basename(word.strip("\\'\""))
        if not _ASSIGNMENT.match(word) and name not in _WRAPPERS and not re.match(r"-|[\d.]+[smhd]?\Z", word):
            return name
    return ""


def _is_grep(stage: Stage) -> bool:
    return bool(_GREP.fullmatch(_program(stage)))


def _may_find_nothing(stage: Stage) -> bool:
    """Whether a status of 1 only repeats what its output says."""
    return _is_grep(stage) or _program(stage) in ("diff", "expr")


def _sets_up(stage: Stage) -> bool:
    return bool(stage.words) and stage.words[0] in _SETUP


def _stops_reading(stage: Stage) -> bool:
    if _is_grep(stage):
        return any(re.match(r"-[a-zA-Z]*[qml]|--quiet|--max-count", word) for word in stage.words)
    return _program(stage) == "head"


def _is_question(pipeline: Pipeline) -> bool:
    return pipeline.is_negated or _asks(pipeline.stages[-1])


def _asks(stage: Stage) -> bool:
    """Whether a status of 1 is its answer, and no failure."""
    words = stage.words
    if words in (["{"], ["("]) or (not _program(stage) and stage.substitutions):
        statements = [*stage.bodies, *stage.substitutions][0].statements
        return bool(statements) and any(map(_is_question, statements[-1]))
    is_flag = len(words) == 1 and bool(_VARIABLE.fullmatch(words[0]))  # It holds `true` or `false`.
    is_probe = words[:2] in (["command", "-v"], ["kill", "-0"])
    return is_flag or is_probe or _is_grep(stage) or _program(stage) in _QUESTIONS


def _may_end_with_a_no(statement: Statement) -> bool:
    """As `[ -s "$f" ] && cat "$f"` does, which would otherwise fail the loop that it ends."""
    asks = any(each.operator == "&&" and _is_question(each) for each in statement)
    return asks and statement[-1].operator != "&"


def _loses_its_status(substitution: Block, stage: Stage) -> bool:
    """Whether it may fail with nobody to notice."""
    if not substitution.statements:
        return False
    last = substitution.statements[-1][-1].stages[-1]
    if not last.words or (_asks(last) and not _is_grep(last)):  # Bash reads `$(< file)` by itself.
        return False
    if substitution.opener in ("<(", ">("):
        return True
    is_assigned = all(map(_ASSIGNMENT.match, stage.words)) and substitution is stage.substitutions[-1]
    return not is_assigned and _program(stage) not in _QUESTIONS
