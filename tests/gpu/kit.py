"""What a scenario's script does with a real GPU or with the pretend one. Import it before `nw.init()`."""

import contextlib
import functools
import os

import torch
from pretend_device import DEVICE

from nodewise._devices import accelerators

IS_REAL = accelerators.gpu() is not DEVICE

if IS_REAL and "RANK" in os.environ:
    # NCCL refuses two ranks on one card only if it takes them to be on one host.
    os.environ["NCCL_HOSTID"] = f"nodewise-test-{os.environ['RANK']}"


def place(tensor):
    return tensor.cuda() if IS_REAL else DEVICE.place(tensor)


def place_module(module):
    if IS_REAL:
        return module.cuda()
    for parameter in module.parameters():
        DEVICE.place(parameter)
    return module


def holds(tensor):
    return accelerators.gpu().holds(tensor)


def synchronize():
    accelerators.gpu().synchronize()


def launch(work):
    """`work` makes torch's calls on placed tensors. They take effect behind all that is queued."""
    if IS_REAL:
        work()
    else:
        DEVICE.launch(work)


def compute(seconds):
    """Keep the device busy. It returns at once, except that a real GPU's speed is measured at the first call."""
    if IS_REAL:
        torch.cuda._sleep(int(seconds * _cycles_a_second()))
    else:
        DEVICE.compute(seconds)


def hang():
    if IS_REAL:
        compute(600)
    else:
        DEVICE.hang()


def fail():
    """Queue a device-side assert."""
    if IS_REAL:
        torch.zeros(1, device="cuda")[torch.tensor([5], device="cuda")]
    else:
        DEVICE.fail()


def noise(size):
    """From the device's own generator."""
    return torch.rand(size, device="cuda") if IS_REAL else torch.rand(size, generator=DEVICE.generator)


def peak_memory():
    return torch.cuda.max_memory_allocated() if IS_REAL else DEVICE.peak


@contextlib.contextmanager
def extra_memory():
    """Yields a list. It gets the most bytes that the block held on the device beyond those that it kept."""
    extra = []
    if IS_REAL:
        torch.cuda.reset_peak_memory_stats()
        yield extra
        extra.append(peak_memory() - torch.cuda.memory_allocated())
    else:
        DEVICE.peak = DEVICE.allocated
        with _placing_shards():
            yield extra
        extra.append(peak_memory() - DEVICE.allocated)


def place_shards(tensors):
    """The pretend device must be told of sharded tensors that torch has made."""
    for tensor in tensors:
        if not IS_REAL and hasattr(tensor, "to_local"):
            DEVICE.place(tensor._local_tensor)


def _placing_shards():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Placing(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            place_shards([result])
            return result

    return Placing()


def refuse_pins():
    type(accelerators.gpu()).pin = lambda *_: False


@functools.cache
def _cycles_a_second():
    cycles = 200_000_000
    for _ in range(3):  # The first rounds bring the clock up to speed.
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        torch.cuda._sleep(cycles)
        end.record()
        end.synchronize()
    return 1000 * cycles / start.elapsed_time(end)
