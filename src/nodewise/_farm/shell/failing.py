"""Makes a command fail when any part of it fails.

`set -e -o pipefail` does most of that. It is too strict with a stage that SIGPIPE ended and with a `grep` that finds
nothing, and it overlooks `a && b; c`, `<(a)`, `echo $(a)` and `a & wait`. A trap that judges a pipeline afterwards
comes too late, because `if`, `&&` and `$(...)` have by then acted on its status. So a few words are put into the
code, around the parts in question. Nothing of the user's is removed or moved, and no line is added.
"""

import os
import re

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
_WRAPPERS = {"env", "command", "exec", "nice", "nohup", "stdbuf", "time", "timeout", "git"}
_ASSIGNMENT = re.compile(r"\w+(?:\[.*\])?\+?=")
_VARIABLE = re.compile(r'"?\$\{?\w+\}?"?')


def guarded(code: str, text: str) -> str:
    """The code to run. `text` is the command as the user gave it."""
    if _PLAIN_BASH.match(text):
        return code
    try:
        tree = syntax.parse(code)
    except syntax.Unreadable:  # bash says what is wrong with it, or else runs it with no excuses
        return _SETTINGS + code
    # A job whose id the command uses must keep that id. Such a command also sees to the job's status itself.
    only_waits = bool(re.search(r"\bwait\b", code)) and not re.search(
        r"\$\{?!|\b(?:p?kill|killall|jobs)\b", code
    )
    guard = _Guard(only_waits)
    guard.block(tree, feeds_pipe=False)
    pieces, done = [], 0
    for place, addition in sorted(guard.additions, key=lambda pair: pair[0]):
        pieces += [code[done:place], addition]
        done = place
    added = "".join(pieces[1::2])
    helpers = "".join(f"{helper}; " for name, helper in _HELPERS.items() if name in added)
    return _SETTINGS + helpers + "".join(pieces) + code[done:]


class _Guard:
    """Collects what to add, and where. Additions at one place are made in the order in which they are noted."""

    def __init__(self, watches_jobs: bool) -> None:
        self.additions: list[tuple[int, str]] = []
        self._watches_jobs = watches_jobs

    def block(self, block: Block, feeds_pipe: bool) -> None:
        for statement in block.statements:
            is_watched = self._watches_jobs and statement[-1].operator == "&"
            if is_watched:
                self._add(statement[0].start, "{" + _WATCH)
            self._statement(statement, feeds_pipe, is_watched or statement[-1].operator != "&")
            if is_watched:
                self._add(statement[-1].stages[-1].end, "; }")
        if feeds_pipe and block.statements and _may_end_with_a_no(block.statements[-1]):
            self._add(block.statements[-1][-1].stages[-1].end, "; :")

    def _statement(self, statement: Statement, feeds_pipe: bool, may_split: bool) -> None:
        last_or = max((at for at, each in enumerate(statement) if each.operator == "||"), default=-1)
        for at, pipeline in enumerate(statement):
            is_asked = at <= last_or or (pipeline.operator == "&&" and _is_question(pipeline))
            self._pipeline(pipeline, feeds_pipe and not is_asked and not pipeline.is_negated)
            if pipeline.operator == "&&" and may_split and not is_asked:
                # `a; nodewise_status && b` means the same as `a && b`, but `set -e` holds for `a`.
                self._add(pipeline.stages[-1].end, '; nodewise_status "$_" ')

    def _pipeline(self, pipeline: Pipeline, feeds_pipe: bool) -> None:
        *feeders, last = pipeline.stages
        for at, stage in enumerate(feeders):
            self._excused(stage, may_be_cut=any(map(_stops_reading, pipeline.stages[at + 1 :])))
        if feeds_pipe and _is_grep(last):
            self._excused(last, may_be_cut=False)
        else:
            self._inside(last, feeds_pipe)

    def _excused(self, stage: Stage, may_be_cut: bool) -> None:
        # The inner subshell takes the SIGPIPE of a builtin, and the outer one gives the verdict.
        opening, closing = "( ", " )"
        if may_be_cut:
            opening, closing = "{ ( ", " ) 2>&1 >&219 219>&- | nodewise_listen; } 219>&1"
        excused = 1 if _is_grep(stage) else 141
        self._add(stage.start, f' ( nodewise_excuse {excused} "$_" && : "$_"; {opening}')
        self._inside(stage, feeds_pipe=True)
        self._add(stage.end, f"{closing} ) ")

    def _inside(self, stage: Stage, feeds_pipe: bool) -> None:
        for block in stage.conditions:
            self.block(block, feeds_pipe=False)
        for block in stage.bodies:
            self.block(block, feeds_pipe and stage.words != ["function"])
        for block in stage.substitutions:
            is_watched = _loses_its_status(block, stage)
            if is_watched:
                self._add(block.start, _WATCH)
            self.block(block, feeds_pipe=is_watched)

    def _add(self, place: int, text: str) -> None:
        self.additions.append((place, text))


def _program(stage: Stage) -> str:
    """The name of what it runs, past variables and such programs as `env`. It is empty for an assignment."""
    for word in stage.words:
        name = os.path.basename(word.strip("\\'\""))
        if not _ASSIGNMENT.match(word) and name not in _WRAPPERS and not re.match(r"-|[\d.]+[smhd]?\Z", word):
            return name
    return ""


def _is_grep(stage: Stage) -> bool:
    return bool(_GREP.fullmatch(_program(stage)))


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
    is_flag = len(words) == 1 and bool(_VARIABLE.fullmatch(words[0]))  # it holds `true` or `false`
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
    if not last.words or (_asks(last) and not _is_grep(last)):  # bash reads `$(< file)` by itself
        return False
    if substitution.opener in ("<(", ">("):
        return True
    is_assigned = all(map(_ASSIGNMENT.match, stage.words)) and substitution is stage.substitutions[-1]
    return not is_assigned and _program(stage) not in _QUESTIONS
