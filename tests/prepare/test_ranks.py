"""prepare and reduce in real jobs."""

import pytest


def test_prepare_and_reduce_on_three_ranks(shell):
    shell.write(
        "job.py",
        """
        import copy, itertools
        import torch
        from torch import nn
        from torch.utils.data import DataLoader, SubsetRandomSampler, random_split
        import nodewise as nw
        from probe import report

        rank = nw.detect().rank

        def error_of(fn, *args):
            try:
                fn(*args)
            except nw.NodewiseError as error:
                return str(error)

        # Before init, with no torch group.
        assert nw.reduce(2**70 + rank, "sum") == 3 * 2**70 + 3
        result = nw.reduce({"n": rank, "t": torch.tensor([rank, 1.0])}, "mean")
        assert result["n"] == 1 and result["t"].tolist() == [1, 1]
        assert "['x']" in error_of(nw.reduce, {"x" if rank == 2 else "y": 1}, "sum")
        assert "On rank 1" in error_of(nw.reduce, None if rank == 1 else 1, "max")
        assert not torch.distributed.is_initialized()

        torch.manual_seed(rank)
        frozen, other = nn.Linear(2, 2).requires_grad_(False), object()
        model, same, still = nw.prepare(nn.Linear(2, 2), frozen, other)
        assert isinstance(model, nn.parallel.DistributedDataParallel) and same is frozen and still is other
        assert nw.prepare(model) is model
        assert len({str(weight) for weight in nw.all_gather(model.module.weight.tolist())}) == 1

        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        sharded = fully_shard(nn.Linear(3, 3), mesh=init_device_mesh("cpu", (3,)))
        assert nw.prepare(sharded) is sharded

        def shares(**options):
            loader = nw.prepare(DataLoader(range(10), 2, shuffle=True), **options)
            assert nw.prepare(loader) is loader
            return nw.all_gather(torch.cat(list(loader)).tolist())

        assert sorted(sum(shares(even=False), [])) == list(range(10))
        assert [len(share) for share in shares()] == [4, 4, 4]
        assert shares() != shares()

        assert "5 items on rank 0, but 6 on rank 1" in error_of(nw.prepare, DataLoader(range(5 + rank)))
        for seed, is_alike in (0, True), (rank, False):
            first, second = random_split(range(100), [50, 50], torch.Generator().manual_seed(seed))
            sampler = SubsetRandomSampler(torch.tensor(first.indices))
            for loader in DataLoader(first + second), DataLoader(range(100), sampler=sampler):
                error = error_of(nw.prepare, loader)
                assert error is None if is_alike else "selects other indices on rank 1" in error
        nested = nw.prepare({"models": [nn.Linear(2, 2)], "loaders": (DataLoader(range(6)),), "plain": (plain := [1])})
        assert isinstance(nested["models"][0], nn.parallel.DistributedDataParallel)
        assert len(nested["loaders"][0]) == 2 and nested["plain"] is plain
        if rank == 1:
            with nw.alone():
                module, loader = nw.prepare(nn.Linear(2, 2), DataLoader(range(5)))
                assert type(module) is nn.Linear and len(loader) == 5

        # With three ranks, the order in which gradients are added shows in their last bits.
        def train(saved=None):
            torch.manual_seed(rank if saved is None else 99)
            layers = nn.Sequential(nn.Linear(40, 300), nn.Dropout(), nn.Linear(300, 900), nn.Linear(900, 1))
            samples = torch.randn(60, 40, generator=torch.Generator().manual_seed(0))
            model, loader = nw.prepare(layers, DataLoader(samples, 4, shuffle=True))
            parts = [model, optimizer := torch.optim.Adam(model.parameters()), loader]
            batches = itertools.chain.from_iterable(itertools.repeat(loader))
            if saved:
                for part, state in zip(parts, saved[1]):
                    part.load_state_dict(state)
                torch.set_rng_state(saved[0])
            for step in range(7 if saved else 0, 12):
                optimizer.zero_grad()
                model(next(batches)).square().mean().backward()
                optimizer.step()
                if step == 6:
                    saved = torch.get_rng_state(), copy.deepcopy([part.state_dict() for part in parts])
            return torch.cat([each.flatten() for each in model.parameters()]), saved

        unbroken, saved = train()
        resumed, _ = train(saved)
        report(rank=rank, exact=torch.equal(unbroken, resumed), weights=unbroken.sum().item())
        """,
    )
    shell.run("nodewise run -n 3 job.py")
    rows = shell.reports()
    assert [row["exact"] for row in rows] == [True] * 3
    assert len({row["weights"] for row in rows}) == 1


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_survive_stop_signals_from_their_start_and_still_end_with_the_script(shell, method):
    shell.write(
        "job.py",
        f"""
        import os, psutil, signal
        from torch.utils.data import DataLoader
        import nodewise as nw

        def signal_workers():
            for worker in psutil.Process().children(recursive=True):
                if "resource_tracker" in " ".join(worker.cmdline()):
                    continue  # It ignores SIGTERM, and is started again after any other.
                for number in signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2:
                    os.kill(worker.pid, number)

        class Sampler:
            def __iter__(self):
                signal_workers()  # they have only just been started
                return iter(range(1000))

        if __name__ == "__main__":
            options = dict(sampler=Sampler(), num_workers=1, multiprocessing_context="{method}")
            batches = iter(nw.prepare(DataLoader(range(1000), **options)))
            for expected in range(20):
                assert next(batches).item() == expected
                signal_workers()
        """,
    )
    assert shell.run("python job.py", limit=120).err == ""
