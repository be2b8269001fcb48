"""A stand-in for a GPU, whose work is queued and finishes late.

Its tensors are CPU tensors that `place` has marked, and a thread works through its queue. `pretend_group` joins its
ranks. `ENVIRONMENT` plugs it in, in this process or in those of a job. Like a real `Accelerator`, it imports torch
only when it must.
"""

import os
import queue
import threading
import time
import weakref
from collections import deque
from pathlib import Path

from nodewise._base import sockets
from nodewise._devices.cpu import Cpu
from nodewise._devices.cuda import Cuda
from nodewise._devices.protocol import RankDevice

ENVIRONMENT = {"NODEWISE_TEST_ACCELERATOR": "pretend_device:DEVICE"}
FOLDER = Path(__file__).parent  # A job's processes need it on their PYTHONPATH.
LIST = "PRETEND_VISIBLE_DEVICES"
UNUSABLE_ON = "PRETEND_UNUSABLE_ON"  # hosts, with commas between, that list devices which torch cannot use
MEMORY_FILE = "PRETEND_MEMORY_FILE"  # It holds the number of bytes that the driver reports as in use.

_DEPTH = 64  # With so much work queued, the next launch waits.


def plugged_into(env):
    """These variables, with what gives a program the pretend device."""
    path = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(FOLDER)]))
    return {**env, **ENVIRONMENT, "PYTHONPATH": path}


def is_plugged_in():
    return ENVIRONMENT.items() <= os.environ.items()


def block():
    """Never returns, and runs no signal handler meanwhile."""
    import torch

    torch.futures.Future().wait()


class Kernel:
    """One piece of queued work."""

    def __init__(self, work):
        import torch

        self.work = work
        self.ended_at = None
        self.end = torch.futures.Future()

    def wait(self):
        """Like a wait in CUDA, this one is in C++. It lets go of the GIL, and runs no signal handler."""
        self.end.wait()


class Stream:
    """Runs its kernels in order. After one has raised, the device skips all others."""

    def __init__(self, device):
        self.recent = deque(maxlen=_DEPTH)
        self._device = device
        self._queue = queue.SimpleQueue()
        self._pid = None  # of the process that has the thread

    def submit(self, work):
        if self._pid != os.getpid():
            self._pid = os.getpid()
            threading.Thread(target=self._run, name="pretend-stream", daemon=True).start()
        if len(self.recent) == _DEPTH:
            self.recent[0].wait()
        kernel = Kernel(work)
        self.recent.append(kernel)
        self._queue.put(kernel)
        return kernel

    @property
    def last(self):
        return self.recent[-1] if self.recent else None

    def _run(self):
        import torch

        torch.set_grad_enabled(False)
        while True:
            kernel = self._queue.get()
            try:
                if self._device.error is None:
                    kernel.work()
            except Exception as error:
                self._device.error = str(error)
            kernel.work = None  # It may hold tensors.
            kernel.ended_at = time.monotonic()
            kernel.end.set_result(None)


class PretendDevice(Cpu):
    name = "pretend"
    backend = "pretend"
    is_asynchronous = True

    def __init__(self):
        self.reset()

    def reset(self):
        self.refuses_pins = False
        self.pinned = {}  # sizes, by address
        self.copies = {"pinned": 0, "unpinned": 0}
        self.synchronizes = 0
        self.error = None  # Once there is one, it sticks.
        self.peak = 0  # bytes. Set it to 0 to begin anew.
        self.busy = 0.0  # the seconds that `compute` has really taken
        self.groups = []  # those that torch's flight recorder would know
        self.stream = Stream(self)
        self._held = []
        self._storages = {}  # the sizes of those that live, by address
        self._generator = None
        self._is_started = False

    # What a script does with the device

    def place(self, tensor):
        self._is_started = True
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._storages:
            self._storages[storage.data_ptr()] = storage.nbytes()
            weakref.finalize(storage, self._storages.pop, storage.data_ptr(), None)
        self.peak = max(self.peak, self.allocated)
        return tensor

    @property
    def allocated(self):
        return sum(list(self._storages.values()))

    def launch(self, work):
        """It is held back until something comes after it, so code that forgets to wait sees old values every time."""
        self._raise_error()
        self._is_started = True
        self._held.append(work)

    def submit(self, work):
        """Queue work that starts as soon as all before it has ended. Returns its `Kernel`."""
        self._raise_error()
        self._is_started = True
        held, self._held = self._held, []
        for earlier in held:
            self.stream.submit(earlier)
        return self.stream.submit(work)

    def compute(self, seconds):
        def work():
            began = time.monotonic()
            time.sleep(seconds)
            self.busy += time.monotonic() - began

        self.submit(work)

    def hang(self):
        self.submit(threading.Event().wait)

    def fail(self, message="device-side assert triggered"):
        """Queue a kernel that breaks the device. This call still returns."""

        def work():
            raise RuntimeError(message)

        self.launch(work)

    @property
    def generator(self):
        import torch

        self._is_started = True
        if self._generator is None:
            self._generator = torch.Generator()
        return self._generator

    # What nodewise asks of it

    def visible(self, env):
        return [entry for entry in env.get(LIST, "0,1").split(",") if entry]

    def variables_for(self, entries):
        return {LIST: ",".join(entries)}

    def recording_variables(self, env):
        return Cuda().recording_variables(env)

    def memory_in_use(self, entries):
        path = os.environ.get(MEMORY_FILE)
        return int(Path(path).read_text()) if path else None

    def is_in_use(self):
        return self._is_started

    def count(self):
        if sockets.host_name() in os.environ.get(UNUSABLE_ON, "").split(","):
            return 0
        return len(self.visible(os.environ))

    def select(self, device):
        import pretend_group

        pretend_group.register(self)
        self._is_started = True
        entry = self.visible(os.environ)[int(device.partition(":")[2])]
        return RankDevice("cpu", gpu=f"pretend-{sockets.host_name()}-{entry}", sees_one=self.count() == 1)

    def generator_state(self):
        return self.generator.get_state() if self.is_in_use() else None

    def set_generator_state(self, state):
        self.generator.set_state(state)

    def holds(self, tensor):
        import torch

        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        return is_plain and tensor.numel() > 0 and tensor.untyped_storage().data_ptr() in self._storages

    def pin(self, address, size):
        assert address not in self.pinned, "it was pinned twice, or freed while it was pinned"
        if not self.refuses_pins:
            self.pinned[address] = size
        return not self.refuses_pins

    def unpin(self, address):
        del self.pinned[address]

    def copy_in(self, tensor, device):
        return self.place(tensor.clone())

    def copy_out(self, copies):
        for source, target in copies:
            self.copies["pinned" if self._is_pinned(target) else "unpinned"] += 1
            self.launch(lambda source=source, target=target: target.copy_(source))
        return self.synchronize

    def read_later(self, tensor):
        values = []
        kernel = self.submit(lambda: values.append(float(tensor)))

        def read():
            kernel.wait()
            return values[0]

        return read

    def synchronize(self):
        self.synchronizes += 1
        self.submit(lambda: None).wait()
        self._raise_error()

    def is_idle(self):
        last = self.stream.last
        return not self._held and (last is None or last.ended_at is not None)

    def mark(self):
        return time.monotonic(), self.stream.last

    def seconds_between(self, first, second):
        times = []
        for made_at, kernel in first, second:
            if kernel and kernel.ended_at is None:
                return None
            times.append(max(made_at, kernel.ended_at) if kernel else made_at)
        return times[1] - times[0]

    def collective_counts(self):
        return [group.counts() for group in self.groups]

    def finished_collectives(self):
        if not self.groups:
            return None
        return [name for group in self.groups for name in group.finished()]

    def _raise_error(self):
        if self.error is not None:
            raise RuntimeError(f"CUDA error: {self.error}")

    def _is_pinned(self, tensor):
        start = tensor.data_ptr()
        end = start + tensor.nbytes
        return any(address <= start and end <= address + size for address, size in self.pinned.items())


DEVICE = PretendDevice()
