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

_RELAY = r"""
notes=${NODEWISE_HOME:-${XDG_STATE_HOME:-$HOME/.local/state}/nodewise}/jobs/$SLURM_JOB_ID
if [[ -d $notes && ${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID} != "$SLURM_JOB_ID" && ${SLURM_RESTART_COUNT:-0} == 0 ]]; then
  @TAKE@  # An earlier job had this element's number.
fi
rm -f "$notes"/{exit,requeue,warned,refused,saved-[0-9]*}
if ((${SLURM_RESTART_COUNT:-0} == 0)); then rm -f "$notes"/{avoid,restarts}; fi
if [[ $(cat "$notes/restarts" 2>/dev/null) =~ ^[0-9]+\ ([0-9]+)\ ([0-9]+)$ ]]; then
  export NODEWISE_RUN_EARLIER=$((BASH_REMATCH[1] + BASH_REMATCH[2]))  # for restart_count
fi
element=${notes%/*}/${SLURM_ARRAY_JOB_ID:-none}/element-$SLURM_ARRAY_TASK_ID-$SLURM_JOB_ID  # only in an array
: 2>/dev/null >"$element"

# Slurm signals only this shell. `relay` passes a signal on to the processes that handle it, once there are some.
relay() {
  @RELAY@ "$1" "$job" ||
    kill -s "$1" "$job"  # on a node that lacks that Python
}

# A new file in the folder of --checkpoints counts as a save, unless it is this job's log.
if [[ $NODEWISE_RUN_CHECKPOINTS ]]; then
  export NODEWISE_RUN_CHECKPOINTS=$(realpath -m -- "$NODEWISE_RUN_CHECKPOINTS")
  export NODEWISE_RUN_LOGS=$(readlink /proc/$$/fd/{1,2})
  export NODEWISE_RUN_STAMP=$(@STAMP@)
fi

# Once the job may have saved, the timekeeper has it requeued just before its time limit, whatever it is doing.
keep_time() {
  trap '' @SIGNALS@
  until [[ $NODEWISE_RUN_CHECKPOINTS || -e $notes/saved-${SLURM_RESTART_COUNT:-0} ]]; do
    sleep 2 &>/dev/null
    kill -0 $$ 2>/dev/null || return
  done
  exec @KEEP@
}

(trap - INT QUIT; work) <&0 &
job=$! signal=
for name in @SIGNALS@; do trap "woken=1 signal=$name; relay $name &" "$name"; done
if [[ $SLURM_JOB_ID ]]; then keep_time & keeper=$!; disown; fi
until woken=; wait "$job"; status=$?; [[ ! $woken ]]; do :; done
if [[ $SLURM_JOB_ID ]]; then kill -KILL "$keeper" 2>/dev/null; fi

# The command may want a requeue that it cannot ask for, or may have run out of time or lost a node.
if ((status)) || [[ $signal == TERM ]]; then (trap '' TERM; NODEWISE_RUN_SIGNAL=$signal @AFTER@ $status); fi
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
    prelude: str,
    warning: str = "USR1",
    variables: Mapping[str, str] | None = None,
) -> str:
    """`prelude` runs before the command, and may replace `work`. `warning` is Slurm's signal."""
    script = "#!/bin/bash\n" + "".join(f"#SBATCH {_directive(option)}\n" for option in options)
    script += _COMMON
    for name, value in (variables or {}).items():
        script += f"export {name}={quote(value)}\n"
    if re.match(r"[A-Za-z_]\w*=", command[0]):
        command = ["env", *command]
    script += f"\nwork() {{\n  exec {' '.join(map(quote, command))}\n}}\n"
    script += prelude
    parts = {
        "RELAY": " ".join(map(quote, entry_command("pass-on-signal"))),
        "AFTER": " ".join(map(quote, entry_command("after-failure"))),
        "STAMP": " ".join(map(quote, entry_command("stamp-checkpoints"))),
        "KEEP": " ".join(map(quote, entry_command("keep-time"))),
        "TAKE": " ".join(map(quote, entry_command("take-number"))),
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
