"""The options that say where processes run, for the commands that start them."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from .._schedulers.container import container_of
from .._schedulers.hosts import host_names

F = TypeVar("F", bound=Callable[..., Any])

hosts_option = click.option("--hosts", metavar="A,B,C", help="Use these machines, through your own ssh.")
inside_option = click.option(
    "--inside",
    metavar="'PREFIX'",
    help="Start Python behind this prefix, such as 'apptainer exec --nv image.sif'.",
)
python_option = click.option(
    "--python", metavar="PATH", help="The Python there. Default: the path of this one."
)
_srun_option = click.option(
    "--srun", metavar="'OPTIONS'", help="More options for srun, such as '--container-image=image.sqsh'."
)


def place_options(command: F) -> F:
    return hosts_option(inside_option(python_option(_srun_option(command))))


def take_place(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the values of `place_options`, and give them as the arguments of a `Launch`."""
    hosts = options.pop("hosts")
    container = container_of(options.pop("inside"), options.pop("python"), options.pop("srun"))
    return {
        "hosts": [] if hosts is None else host_names(hosts),
        "container": container._replace(takes_pickles=False),
    }
