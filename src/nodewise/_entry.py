"""The one way in for batch scripts: `python -m nodewise._entry NAME ARGUMENT...`.

A script may wait in the queue, or be kept, while nodewise is upgraded. So this module, its `main`, the names below
and the arguments of each must stay as they are. The functions behind the names are free to move.
"""

import sys
from importlib import import_module

# The module and the function for each name. The function finds its own arguments in `sys.argv[1:]`.
PROGRAMS = {
    "pass-on-signal": ("_stopping.batch", "pass_on_signal"),  # SIGNAL PID
    "after-failure": ("_stopping.batch", "after_failure"),  # STATUS
    "stamp-checkpoints": ("_stopping.batch", "stamp_checkpoints"),
    "keep-time": ("_stopping.batch", "keep_time"),
    "take-number": ("_jobs.reuse", "take_number"),
    "as-submitted": ("_jobs.snapshots.start", "main"),  # It reads what was submitted from standard input.
    "submitted-function": ("_jobs.call", "main"),  # FOLDER
    "worker-job": ("_tasks.links.daemons", "worker_job"),  # It reads the run's keys from standard input.
    "map-driver": ("_tasks.detached.driver", "main"),  # FOLDER REQUEST
}


def main() -> None:
    name = sys.argv.pop(1) if len(sys.argv) > 1 else ""
    if name not in PROGRAMS:
        sys.exit(
            f"nodewise: this job's script calls {name!r}, which the installed nodewise does not have. The script "
            "may be from a later version. Submit the job again with this one."
        )
    module, function = PROGRAMS[name]
    getattr(import_module(f"nodewise.{module}"), function)()


if __name__ == "__main__":
    main()
