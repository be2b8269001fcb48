"""`nodewise doctor`."""

import sys
from typing import Any

import click

from .place import place_options, take_place


@click.command("doctor")
@click.option("--json", "as_json", is_flag=True, help="Print the report as one line of JSON.")
@click.option("-n", "--per-node", type=click.IntRange(min=1), help="Start this many ranks on each node.")
@place_options
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=click.Path(readable=False))
def command(paths: tuple[str, ...], as_json: bool, per_node: int | None, **options: Any) -> None:
    """Check the job that this runs in: ranks, CPUs, devices, storage and network.

    Start it as you start your script, or give it `nodewise run`'s options. It says which nodes share each PATH
    (default: the working and temporary folders), and exits with status 1 if it finds a problem. It waits 30
    seconds for ranks, disks and the all-reduce, or NODEWISE_CONNECT_TIMEOUT.

    \b
    Examples:
      nodewise doctor
      srun -N2 --ntasks-per-node=4 nodewise doctor /scratch /tmp
      nodewise submit -N2 --wait -- nodewise run -m nodewise doctor
      nodewise doctor --hosts gpu1,gpu2 --inside 'apptainer exec --nv image.sif'
      torchrun --nproc-per-node=2 -m nodewise doctor --json
    """
    place = take_place(options)
    if per_node or place["hosts"] or place["container"].is_given:
        from .._launch import launcher
        from .._launch.options import Launch

        words = ["-m", "nodewise", "doctor", *(["--json"] if as_json else []), "--", *paths]
        sys.exit(launcher.run(Launch(words, per_node, is_a_check=True, **place)))
    from .._doctor.run import run

    sys.exit(run(paths, as_json))
