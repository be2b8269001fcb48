"""The batch script that `nodewise submit` writes. It can be kept, edited and given to sbatch."""

import re
from collections.abc import Mapping, Sequence

from ..._base.exit_hooks import REQUEUE_WANTED, UNFINISHED
from ..._base.processes import entry_command, quote
from .sbatch_options import NEXT_COMPONENT, Option

_COMMON = r"""
export NODEWISE_SECRET=${NODEWISE_SECRET:-$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')}
export NODEWISE_RUN_BATCH=$SLURM_JOB_ID
"""

_UNCHANGED = """
# Slurm keeps a copy of this script, but not of the files that it runs.
check() {
  [[ $(sha256sum <"$2") == "$1"* ]] ||
    echo "nodewise: $2 has changed since this job was submitted. Running it as it is now." >&2
}
"""

_SNAPSHOT = """
# Python would pass over a folder that is missing, and run the code as it is now.
[[ -e ${PYTHONPATH%%:*}/sitecustomize.py ]] || {
  echo "nodewise: the snapshot ${PYTHONPATH%%:*} is not on $HOSTNAME. Set NODEWISE_HOME to a shared folder." >&2
  exit 1
}
"""

_RELAY = r"""
notes=${NODEWISE_HOME:-${XDG_STATE_HOME:-$HOME/.local/state}/nodewise}/jobs/$SLURM_JOB_ID
rm -f "$notes"/{exit,requeue,warned}
element=${notes%/*}/${SLURM_ARRAY_JOB_ID:-none}/element-$SLURM_ARRAY_TASK_ID-$SLURM_JOB_ID  # only in an array
: 2>/dev/null >"$element"

# Slurm signals only this shell. `relay` passes a signal on to the processes that handle it, once there are some.
relay() {
  @RELAY@ "$1" "$job" ||
    kill -s "$1" "$job"  # on a node that lacks that Python
}

(trap - INT QUIT; work) <&0 &
job=$!
for name in @SIGNALS@; do trap "woken=1; relay $name &" "$name"; done
until woken=; wait "$job"; status=$?; [[ ! $woken ]]; do :; done

# The command may be in a container, where it cannot ask Slurm for a requeue, or may have failed for a lost node.
if ((status)); then @AFTER@ $status; fi
if ((status == @WANTED@)); then status=@UNFINISHED@; fi
# If this node was cut off, the job may have been requeued and have ended meanwhile. That status stays.
for note in "$notes/exit" "$element"; do
  read -r _ last <"$note" && [ "$last" -gt "${SLURM_RESTART_COUNT:-0}" ] ||
    echo "$status ${SLURM_RESTART_COUNT:-0}" >"$note"
done 2>/dev/null
exit $status
"""


def render(
    options: Sequence[Option],
    command: Sequence[str],
    checksums: Mapping[str, str],
    warning: str = "USR1",
    variables: Mapping[str, str] | None = None,
) -> str:
    """`checksums` are the SHA-256 of files that the command names. `warning` is Slurm's signal.

    `variables` are exported, and a PYTHONPATH among them goes before the one that the job gets.
    """
    script = "#!/bin/bash\n" + "".join(f"#SBATCH {_directive(option)}\n" for option in options)
    script += _COMMON
    variables = variables or {}
    for name, value in variables.items():
        inherited = "${PYTHONPATH:+:$PYTHONPATH}" if name == "PYTHONPATH" else ""
        script += f"export {name}={quote(value)}{inherited}\n"
    if "PYTHONPATH" in variables:
        script += _SNAPSHOT
    if re.match(r"[A-Za-z_]\w*=", command[0]):
        command = ["env", *command]
    script += f"\nwork() {{\n  exec {' '.join(map(quote, command))}\n}}\n"
    if checksums:
        script += _UNCHANGED + "".join(
            f"check {digest} {quote(path)}\n" for path, digest in checksums.items()
        )
    parts = {
        "RELAY": " ".join(map(quote, entry_command("pass-on-signal"))),
        "AFTER": " ".join(map(quote, entry_command("after-failure"))),
        "SIGNALS": " ".join(dict.fromkeys(["USR1", "USR2", "TERM", warning])),
        "WANTED": str(REQUEUE_WANTED),
        "UNFINISHED": str(UNFINISHED),
    }
    return script + re.sub("@([A-Z]+)@", lambda found: parts[found[1]], _RELAY)


def _directive(option: Option) -> str:
    return "hetjob" if option == NEXT_COMPONENT else " ".join(map(_quote_for_sbatch, option.words))


def _quote_for_sbatch(word: str) -> str:
    # Unlike a shell, sbatch reads a backslash as an escape inside any quotes, and `#` as a comment anywhere.
    if word and not re.search(r"""[\s"'\\#]""", word):
        return word
    named = re.match(r"--[\w-]+=", word)
    name = named[0] if named else ""
    escaped = re.sub(r'(["\\])', r"\\\1", word.removeprefix(name))
    return f'{name}"{escaped}"'
