"""The pretend device's process group, which behaves as torch's group for NCCL does. gloo moves its values.

A collective runs on a stream of its own, once the device has done the work before it. So it overlaps a backward pass.
When a peer is gone it waits for ever. Its counters lag, and it keeps a record only as torch 2.6 does: when asked to.

A call on placed tensors returns at once. Other tensors, such as DDP's buckets, are read by the host's own operations.
Their values are therefore exchanged before the call returns, and only the collective's time is spent on the stream.
"""

import os
import threading
import time

import torch
import torch.distributed as dist
from pretend_device import Stream, block
from torch._C._distributed_c10d import _create_work_from_future

from nodewise._devices.protocol import GroupCounts

_WATCHDOG_PERIOD = 0.1


def register(device):
    def create(store, rank, size, timeout):
        return PretendGroup(device, store, rank, size, timeout)

    dist.Backend.register_backend(device.backend, create, devices=["cpu"])


class PretendGroup(dist.ProcessGroup):
    def __init__(self, device, store, rank, size, timeout):
        super().__init__(rank, size)
        self._device = device
        self._stream = Stream(device)
        self._for_host = dist.ProcessGroupGloo(dist.PrefixStore("host", store), rank, size, timeout)
        self._for_stream = dist.ProcessGroupGloo(dist.PrefixStore("stream", store), rank, size, timeout)
        # The calls that this class does not define go straight to gloo.
        self._register_backend(torch.device("cpu"), self.BackendType.GLOO, self._for_host)
        self._set_default_backend(self.BackendType.GLOO)
        size = os.environ.get("TORCH_FR_BUFFER_SIZE") or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE", 0)
        self._is_recorded = int(size) > 0
        self._is_timed = os.environ.get("TORCH_NCCL_ENABLE_TIMING") == "1"
        self._names = []
        self._started = self._ended = -1
        self._polled = -1, -1  # those two, as the watchdog last saw them
        threading.Thread(target=self._watch, name="pretend-watchdog", daemon=True).start()

    def counts(self):
        started, ended = self._polled
        return GroupCounts(len(self._names), ended, started if self._is_timed else -1)

    def finished(self):
        return self._names[: max(0, self._polled[1])]

    def _get_sequence_number_for_group(self):
        return len(self._names)

    def allreduce(self, tensors, *options):
        return self._queue("all_reduce", tensors, lambda gloo: gloo.allreduce(tensors, *options))

    def broadcast(self, tensors, *options):
        return self._queue("broadcast", tensors, lambda gloo: gloo.broadcast(tensors, *options))

    def allgather(self, outputs, tensors, *options):
        return self._queue("all_gather", tensors, lambda gloo: gloo.allgather(outputs, tensors, *options))

    def barrier(self, opts=None):
        work = self._queue("all_reduce_barrier", [], _meet)
        self._device.synchronize()
        return work

    def _queue(self, name, tensors, call):
        if not all(map(self._device.holds, tensors)):
            _complete(call, self._for_host)
            call = _meet
        if self._is_recorded and not self._names:
            self._device.groups.append(self)
        self._names.append(f"nccl:{name}")
        number = len(self._names)
        inputs = self._device.submit(lambda: None)

        def run():
            inputs.wait()
            self._started = number
            _complete(call, self._for_stream)
            self._ended = number

        collective = self._stream.submit(run)
        if torch._C._current_graph_task_id() == -1:
            self._device.submit(collective.wait)
        else:  # DDP makes the device wait for its buckets only at the end of the backward pass.
            engine = torch.autograd.Variable._execution_engine
            engine.queue_callback(lambda: self._device.submit(collective.wait))
        result = torch.futures.Future()
        result.set_result(tensors)
        return _create_work_from_future(result)

    def _watch(self):
        while True:
            time.sleep(_WATCHDOG_PERIOD)
            self._polled = self._started, self._ended


def _meet(gloo):
    return gloo.allreduce([torch.zeros(1)])


def _complete(call, gloo):
    work = call(gloo)
    try:
        work.wait()
    except RuntimeError:
        block()
