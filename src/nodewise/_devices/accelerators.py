"""Which `Accelerator` answers for this machine's GPUs, for a device type, or for one of torch's groups."""

import os
import sys
from pathlib import Path
from typing import Any

from .._base.errors import BadValue
from .._base.variables import Env, shown, text
from .cpu import Cpu
from .cuda import Cuda
from .mps import Mps
from .protocol import Accelerator
from .rocm import Rocm, is_amd

# It names an `Accelerator` as MODULE:NAME, which then stands in for the machine's GPUs. Being a variable, it reaches
# every agent, rank and worker of a test's job.
STAND_IN = "NODEWISE_TEST_ACCELERATOR"

CPU: Accelerator = Cpu()
MPS: Accelerator = Mps()


def gpu(env: Env = os.environ, root: Path = Path("/")) -> Accelerator:
    """The kind of GPU that is dealt out to ranks and workers. The machine need not have any.

    It looks at the driver's files, so a loop over tensors should ask once.
    """
    stand_in = text(env, STAND_IN)
    if stand_in:
        return _load(stand_in, env)
    if is_amd(env, root):
        return Rocm(root)
    return Cuda()


def beside_cpu() -> list[Accelerator]:
    return [gpu(), MPS]


def of_type(device_type: str) -> Accelerator:
    """A type that we do not know is treated like the CPU: its copies are awaited, and its generator is left alone."""
    if device_type == CPU.name:
        return CPU
    for accelerator in beside_cpu():
        if accelerator.name == device_type:
            return accelerator
    return CPU


def of_group(group: Any) -> Accelerator:
    """The one whose backend runs this group's collectives. In a group with two backends, that is the GPU."""
    # `get_backend` says "undefined" for a group that was started without naming one.
    backends = sys.modules["torch.distributed"].get_backend_config(group)
    accelerator = gpu()
    return accelerator if accelerator.backend in backends else CPU


def _load(name: str, env: Env) -> Accelerator:
    import pkgutil

    try:
        accelerator: Accelerator = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise BadValue(
            f"{shown(env, STAND_IN)} cannot be imported: {error}. It is for nodewise's own tests, so unset it."
        ) from error
    return accelerator
