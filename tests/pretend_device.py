"""A stand-in for a GPU, whose work is queued and finishes late.

Its tensors are CPU tensors that `place` has marked. Nothing in its queue runs until somebody waits for it, so code
that forgets to wait sees old values every time. `ENVIRONMENT` plugs it in, in this process or in those of a job.
Like a real `Accelerator`, it imports torch only when it must.
"""

import os
from collections import deque
from pathlib import Path

from nodewise._devices.cpu import Cpu
from nodewise._devices.protocol import RankDevice

ENVIRONMENT = {"NODEWISE_TEST_ACCELERATOR": "pretend_device:DEVICE"}
FOLDER = Path(__file__).parent  # A job's processes need it on their PYTHONPATH.
LIST = "PRETEND_VISIBLE_DEVICES"


class PretendDevice(Cpu):
    name = "pretend"
    is_asynchronous = True

    def __init__(self):
        self.reset()

    def reset(self):
        self.refuses_pins = False
        self.pinned = {}  # sizes, by address
        self.copies = {"pinned": 0, "unpinned": 0}
        self._queue = deque()
        self._storages = {}  # by address. They are held, so that no other tensor can get that address.
        self._generator = None

    # What a script does with the device

    def place(self, tensor):
        storage = tensor.untyped_storage()
        self._storages[storage.data_ptr()] = storage
        return tensor

    def launch(self, work):
        self._queue.append(work)

    @property
    def generator(self):
        import torch

        if self._generator is None:
            self._generator = torch.Generator()
        return self._generator

    # What nodewise asks of it

    def visible(self, env):
        return [entry for entry in env.get(LIST, "0,1").split(",") if entry]

    def variables_for(self, entries):
        return {LIST: ",".join(entries)}

    def is_in_use(self):
        return bool(self._storages) or self._generator is not None

    def count(self):
        return len(self.visible(os.environ))

    def select(self, device):
        entry = self.visible(os.environ)[int(device.partition(":")[2])]
        return RankDevice("cpu", gpu=f"pretend-{entry}", sees_one=self.count() == 1)

    def generator_state(self):
        return self.generator.get_state() if self.is_in_use() else None

    def set_generator_state(self, state):
        self.generator.set_state(state)

    def holds(self, tensor):
        return tensor.untyped_storage().data_ptr() in self._storages

    def pin(self, address, size):
        assert address not in self.pinned, "it was pinned twice, or freed while it was pinned"
        if not self.refuses_pins:
            self.pinned[address] = size
        return not self.refuses_pins

    def unpin(self, address):
        del self.pinned[address]

    def copy_out(self, copies):
        for source, target in copies:
            self.copies["pinned" if self._is_pinned(target) else "unpinned"] += 1
            self.launch(lambda source=source, target=target: target.copy_(source))
        return self.synchronize

    def synchronize(self):
        import torch

        with torch.no_grad():
            while self._queue:
                self._queue.popleft()()

    def is_idle(self):
        return not self._queue

    def _is_pinned(self, tensor):
        start = tensor.data_ptr()
        end = start + tensor.nbytes
        return any(address <= start and end <= address + size for address, size in self.pinned.items())


DEVICE = PretendDevice()
