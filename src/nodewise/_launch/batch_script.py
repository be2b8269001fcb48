"""The batch script that `nodewise submit` writes. It needs only bash, so that it can be kept and edited."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence

from .sbatch_options import NEXT_COMPONENT, Option

_UNCHANGED = """
# Slurm keeps a copy of this script, but not of the files that it runs.
check() {
  [[ $(sha256sum <"$2") == "$1"* ]] ||
    echo "nodewise: $2 has changed since this job was submitted. Running it as it is now." >&2
}
"""

_RELAY = r"""
catches() {
  local caught=$(sed -n 's/^SigCgt:\s*//p' "/proc/$2/status")
  ((0x${caught:-0} >> ($(kill -l "$1") - 1) & 1))
}

handles() {
  catches "$1" "$2" || return
  # With a trap on EXIT, bash catches every fatal signal, only to die of it. Then its script must tell.
  if [[ $(readlink "/proc/$2/exe") == */bash ]] && catches XCPU "$2"; then
    grep -qsa -D skip "^[^#]*trap .*$1" "/proc/$2/fd/255" "/proc/$2/cmdline"
  fi
}

# Slurm signals only this shell. Pass a signal on to the topmost processes that handle it: it would kill any
# other, such as a wrapper script, torchrun, or Python while it starts.
pass_on() {
  local below child in_step=$3 result=1
  if [[ ! $in_step && $(<"/proc/$2/comm") == srun ]]; then
    # srun hands it to all its tasks. Those on this node show whether they can take it.
    below=($(scontrol listpids "$SLURM_JOB_ID" | awk '$3 $4 ~ /^[0-9]+$/ { print $1 }'))
    in_step=1
    if [[ ! $below ]] || handles "$1" "$below"; then kill -s "$1" "$2"; return; fi
  else
    if handles "$1" "$2"; then kill -s "$1" "$2"; return; fi
    below=($(pgrep -P "$2"))
  fi
  for child in "${below[@]}"; do pass_on "$1" "$child" $in_step && result=0; done
  return $result
} 2>/dev/null

when_heard() { until pass_on "$1" "$job" || [[ ! -e /proc/$job ]]; do sleep 1; done & }

(trap - INT QUIT; work) <&0 &
job=$!
@TRAPS@
# TERM makes srun kill its tasks at once, so it becomes USR1.
trap 'woken=1; pass_on USR1 "$job" || kill "$job" 2>/dev/null' TERM

until woken=; wait "$job"; status=$?; [[ ! $woken ]]; do :; done
exit $status
"""


def render(
    options: Sequence[Option], command: Sequence[str], checksums: Mapping[str, str], warning: str = "USR1"
) -> str:
    """`checksums` are the SHA-256 of files that the command names. `warning` is Slurm's signal."""
    script = "#!/bin/bash\n" + "".join(f"#SBATCH {_directive(option)}\n" for option in options)
    if re.match(r"[A-Za-z_]\w*=", command[0]):
        command = ["env", *command]
    script += f"\nwork() {{\n  exec {' '.join(map(quote, command))}\n}}\n"
    if checksums:
        script += _UNCHANGED + "".join(
            f"check {digest} {quote(path)}\n" for path, digest in checksums.items()
        )
    names = dict.fromkeys(["USR1", "USR2", warning])
    traps = [f"trap 'woken=1; when_heard {name}' {name}" for name in names if name != "TERM"]
    return script + _RELAY.replace("@TRAPS@", "\n".join(traps))


def quote(word: str) -> str:
    """For bash, in printable characters on one line: sbatch refuses a script that holds a CRLF."""
    if word.isprintable():
        return shlex.quote(word)
    plain = set(range(32, 127)) - set(b"'\\")
    return (
        "$'" + "".join(chr(byte) if byte in plain else f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"
    )


def _directive(option: Option) -> str:
    if option == NEXT_COMPONENT:
        return "hetjob"
    return " ".join(map(_quote_for_sbatch, option.words))


def _quote_for_sbatch(word: str) -> str:
    # Unlike a shell, sbatch reads a backslash as an escape inside any quotes, and `#` as a comment anywhere.
    if word and not re.search(r"""[\s"'\\#]""", word):
        return word
    name, value = re.split(r"(?<==)", word, maxsplit=1) if re.match(r"--[\w-]+=", word) else ("", word)
    return name + '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
