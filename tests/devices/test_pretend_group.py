"""The pretend device's group is as awkward as NCCL's, in the ways that the other tests rely on."""

import os
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from harness import wait_for
from pretend_device import ENVIRONMENT, PretendDevice

import nodewise as nw


def test_collectives_return_at_once_and_their_counts_lag(jobs):
    def job(rank):
        from harness import wait_for
        from pretend_device import DEVICE

        os.environ.update(ENVIRONMENT, TORCH_NCCL_TRACE_BUFFER_SIZE="9", TORCH_NCCL_ENABLE_TIMING="1")
        assert nw.init().backend == "pretend"
        model = nw.prepare(torch.nn.Linear(1, 1, bias=False))
        model(torch.tensor([1.0 + rank])).sum().backward()
        assert model.module.weight.grad.item() == 1.5
        dist.barrier()
        [before] = wait_for(lambda: [one for one in DEVICE.collective_counts() if one.ended == one.begun])

        gate = threading.Event()
        DEVICE.submit(gate.wait if rank == 1 else lambda: None)
        values = DEVICE.place(torch.ones(1))
        dist.all_reduce(values)
        wait_for(lambda: rank == 1 or DEVICE.collective_counts()[0].started > before.started)
        [counts] = DEVICE.collective_counts()
        early = values.item()
        nw.barrier()
        gate.set()
        DEVICE.synchronize()
        changes = [now - then for now, then in zip(counts, before, strict=True)]
        return early, values.item(), changes, DEVICE.finished_collectives()[before.ended - 1]

    barrier = "nccl:all_reduce_barrier"
    assert jobs.values(job, 2) == [(1, 2, [1, 0, 1], barrier), (1, 2, [1, 0, 0], barrier)]


def test_a_synchronize_runs_no_signal_handler():
    device = PretendDevice()
    order = []
    main = threading.main_thread().ident

    def signal_and_go_on():
        wait_for(lambda: sys._current_frames()[main].f_code is torch.futures.Future.wait.__code__)
        time.sleep(0.05)
        signal.pthread_kill(main, signal.SIGUSR2)
        time.sleep(0.05)
        order.append("work")

    previous = signal.signal(signal.SIGUSR2, lambda *_: order.append("handler"))
    try:
        device.launch(signal_and_go_on)
        device.synchronize()
    finally:
        signal.signal(signal.SIGUSR2, previous)
    assert order == ["work", "handler"]


def test_an_error_shows_late_and_sticks():
    device = PretendDevice()
    assert not device.is_in_use()
    device.fail()
    for call in device.synchronize, device.synchronize, lambda: device.compute(0):
        with pytest.raises(RuntimeError, match="device-side assert"):
            call()


def test_a_tensors_memory_is_counted_while_it_lives():
    device = PretendDevice()
    view = device.place(torch.zeros(100))[:5]
    device.place(torch.zeros(10))
    assert (device.holds(view), device.allocated, device.peak) == (True, 400, 440)
