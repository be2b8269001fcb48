"""Each private name of torch is tested for the effect that we need, and so is doing without it.

A failure means that `_devices/torch_private.py` must be adapted to the new version.
"""

import importlib
import inspect
import sys

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.data import DataLoader

import nodewise as nw
from nodewise._base.features import Feature, features_that_are_off
from nodewise._devices import torch_private
from nodewise._training.data import workers

RUN = "nodewise run -n 2 --preload torch job.py"


def test_collectives_are_counted_and_a_receive_that_times_out_closes_gloos_connections(shell):
    shell.write(
        "job.py",
        """
        import os, torch, torch.distributed as dist, nodewise as nw, pytest
        from nodewise._collective.leaving import hang_up_torch
        from nodewise._devices import torch_private
        from probe import wait_for
        job, groups = nw.init(group_timeout=60), [None, dist.new_group()]
        assert len(torch_private.process_groups()) == 2, "hang_up_torch no longer finds the groups"
        assert hasattr(dist.distributed_c10d, torch_private._GROUP_MAKER)
        dist.all_reduce(torch.ones(1))
        dist.broadcast(torch.ones(1), 0)
        assert torch_private.sequence_number(dist.group.WORLD) == 2
        assert torch_private.default_store().add("ranks", 1) in (1, 2)
        if torch.__version__ >= "2.8":  # An older gloo has no flight recorder.
            wait_for(lambda: torch_private.recorded_names("gloo") == ["gloo:all_reduce", "gloo:broadcast"])
            wait_for(lambda: (2, 2) in [counts[:2] for counts in torch_private.recorded_counts("gloo")])
        nw.barrier()
        if job.rank == 0:
            hang_up_torch()
            wait_for(lambda: os.path.exists("told"))
        else:
            for group in groups:
                with pytest.raises(RuntimeError, match="closed by peer|reset by peer"):  # else see hang_up_torch
                    dist.all_reduce(torch.ones(1), group=group)
            open("told", "w").close()
        """,
    )
    shell.run(RUN)


def test_ddps_buckets_are_laid_out_before_the_first_step_and_last_layer_first(shell):
    shell.write(
        "job.py",
        """
        import torch, nodewise as nw
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
        model = nw.prepare(torch.nn.Sequential(*(torch.nn.Linear(700, 700) for _ in range(4))))
        names, steps = {id(each): name for name, each in model.module.named_parameters()}, []

        def hook(state, bucket):
            steps[-1].append([names[id(each)] for each in bucket.parameters()])
            return allreduce_hook(None, bucket)

        model.register_comm_hook(None, hook)
        for _ in range(3):
            steps.append([])
            model(torch.ones(700)).sum().backward()
        assert steps[0] == steps[1] == steps[2] and len(steps[0]) > 1, f"see FixedBuckets: {steps}"
        assert steps[0][0][0].startswith("3."), f"see _build_params_for_reducer: {steps}"
        """,
    )
    shell.run(RUN)


def test_multiprocessing_can_still_end_workers_that_ignore_sigterm(shell):
    shell.write(
        "job.py",
        """
        import multiprocessing, os, signal, torch, nodewise as nw
        loader = torch.utils.data.DataLoader(range(99), num_workers=1, multiprocessing_context="fork")
        batches = iter(nw.prepare(loader))
        next(batches)
        (worker,) = multiprocessing.active_children()
        os.kill(worker.pid, signal.SIGTERM)
        assert [int(next(batches)) for _ in range(9)] == list(range(1, 10))
        worker.terminate()  # as multiprocessing does at exit, before it waits for ever
        worker.join(60)
        assert worker.exitcode == 0, "terminate() no longer goes through _popen: see _base/python_internals.py"
        """,
    )
    shell.run("python job.py")


def test_no_feature_is_off():
    assert not [line for line in features_that_are_off() if "of torch" in line]


def test_the_names_of_modules_and_files():
    assert all(importlib.import_module(name) for name in torch_private.SLOW_IMPORTS)
    assert inspect.unwrap(torch.distributed.all_reduce).__code__.co_filename.endswith(
        torch_private.COLLECTIVES_FILE
    )
    compiled = torch.compile(nn.Linear(1, 1), backend="eager")
    assert list(dict(compiled.named_children())) == [torch_private.COMPILED_CHILD]
    recomputed = checkpoint_wrapper(torch.nn.Linear(1, 1))
    assert list(dict(recomputed.named_children())) == [torch_private.RECOMPUTED_CHILD]


def test_a_worker_can_be_hidden(monkeypatch):
    monkeypatch.setattr(sys.modules[torch.utils.data.get_worker_info.__module__], "_worker_info", "a worker")
    with torch_private.outside_worker():
        assert torch.utils.data.get_worker_info() is None
    assert torch.utils.data.get_worker_info() == "a worker"


def test_a_loaders_copy_does_not_share_its_persistent_workers():
    loader = DataLoader(range(2), num_workers=1, persistent_workers=True, multiprocessing_context="fork")
    batches = iter(loader)
    assert not any(value is batches for value in vars(workers.copy_of(loader)).values())


def test_hooks_and_versions_of_modules_are_seen():
    plain, before, after = (nn.BatchNorm1d(1) for _ in range(3))
    before.register_load_state_dict_pre_hook(lambda *_: None)
    after.register_load_state_dict_post_hook(lambda *_: None)
    modules = plain, before, after
    assert list(map(torch_private.may_see_state_first, modules)) == [False, True, False]
    assert list(map(torch_private.may_act_after_loading, modules)) == [False, False, True]
    assert torch_private.layer_versions(plain.state_dict()) == {"": {"version": 2}}


def test_a_sparse_tensor_is_taken_apart_as_it_is_or_else_refused():
    tensor = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (3,), check_invariants=True)
    assert [part.tolist() for part in torch_private.sparse_parts(tensor)] == [[[1, 1]], [2, 3]]
    for ask in torch_private.sparse_parts, torch_private.own_chunk:
        with pytest.raises(nw.NodewiseError, match="cannot save or load"):
            ask(object())


def test_a_flight_record_of_another_form_is_said_once_and_then_left_unread(monkeypatch, said):
    monkeypatch.setattr(torch_private, "_RECORDER", lone_feature(monkeypatch, works=True))
    monkeypatch.setattr(
        torch_private, "_dump_function", lambda backend: lambda *_: '{"pg_status": {"0": {}}}'
    )
    assert torch_private.recorded_counts("gloo") == torch_private.recorded_counts("gloo") == []
    assert said().count("lacks a private name") == 1


def test_a_resume_is_the_same_without_any_of_them(monkeypatch, tmp_path, said):
    for name, value in vars(torch_private).items():
        if isinstance(value, Feature):
            monkeypatch.setattr(torch_private, name, lone_feature(monkeypatch, works=False))
    saved, fresh = (nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)) for _ in range(2))
    saved(torch.rand(4, 2))
    state = {"model": saved}
    checkpoints = nw.Checkpoints(tmp_path, state)
    checkpoints.save(1)
    state["model"] = fresh
    assert checkpoints.resume() == 1
    torch.testing.assert_close(fresh.state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert "lacks a private name" in said()


def lone_feature(monkeypatch, works):
    """One that other tests in this process do not hear of."""
    monkeypatch.setattr("nodewise._base.features._declared", [])
    return Feature("torch", "it is off", lambda: works)
