"""SpeechBrain's names, beside the originals, and its own Checkpointer after the conversion."""

TOUR = """
    import os, torch
    from torch.distributed import ReduceOp

    def tour(api):
        rank, seen, ran = api.get_rank(), {}, []

        def work(name, *args, **kwargs):
            ran.append(name)
            return [name, rank, args, kwargs]

        for name in "get_rank get_local_rank if_main_process is_local_rank_zero is_distributed_initialized".split():
            seen[name] = getattr(api, name)()
        seen["message"], seen["device"] = api.rank_prefixed_message("hello"), api.infer_device()
        seen["prevented"] = bool(api.ddp_prevent_block())
        for name in "run_on_main", "run_once_per_node":
            run = getattr(api, name)
            seen[name] = run(work, ["func"], {"key": 1})
            seen[name + " post"] = run(work, ["func"], None, work, ["post"], {"key": 2})
            seen[name + " post on all"] = run(work, ["func"], None, work, ["post on all"], None, True)

        @api.main_process_only
        def countdown(n):
            api.ddp_barrier()
            return [rank, *countdown(n - 1)] if n else []

        seen["recursion"] = countdown(3)
        seen["once_per_node"] = api.once_per_node(work)("node")
        seen["main inside node"] = api.once_per_node(api.main_process_only(work))("nested")
        seen["broadcast"] = api.ddp_broadcast({"from": rank}, src=1)
        tensor = torch.tensor([rank + 1.0])
        seen["reduce"] = api.ddp_all_reduce(tensor, ReduceOp.SUM) is tensor, tensor.item()
        for context in api.MainProcessContext, api.OncePerNodeContext:
            with context():
                for _ in range(rank):
                    api.ddp_barrier()
                seen[context.__name__] = [
                    api.ddp_broadcast(rank), api.ddp_all_reduce(torch.tensor(rank), ReduceOp.SUM).item(),
                    api.run_on_main(work, ["inside"]), api.run_once_per_node(work, ["inside"]),
                    bool(api.ddp_prevent_block()), api.if_main_process(), api.get_local_rank(),
                ]
        return {**seen, "ran": ran}
"""


def test_our_functions_return_what_the_originals_do_under_torchrun_and_the_same_under_srun(cluster):
    cluster.write("tour.py", TOUR)
    cluster.write(
        "beside.py",
        """
        import torch
        import originals
        from probe import report
        from tour import tour
        from nodewise.compat import speechbrain as ours

        theirs = originals.speechbrain()
        for name in ours.__all__:
            if hasattr(theirs, name):
                assert originals.parameters(getattr(ours, name)) == originals.parameters(getattr(theirs, name)), name
        theirs.ddp_init_group({"distributed_backend": "gloo"})
        rank = theirs.get_rank()
        # SpeechBrain's internals keep calling the original, inside our calls and around them.
        mixed = [
            outer.run_on_main(lambda: inner.run_on_main(lambda: inner.ddp_barrier() or rank))
            for outer, inner in [(ours, theirs), (theirs, ours)]
        ]
        report(launch="torchrun", rank=rank, theirs=tour(theirs), ours=tour(ours), mixed=mixed)
        torch.distributed.destroy_process_group()  # Without it, gloo now and then aborts the process at exit.
        """,
    )
    cluster.write(
        "plain.py",
        """
        import sys, torch
        from probe import report
        from tour import tour
        from nodewise.compat import speechbrain as ours

        rank, total = ours.get_rank(), torch.tensor(1)
        early = ours.run_on_main(lambda: rank), ours.ddp_all_reduce(total, torch.distributed.ReduceOp.SUM).item()
        ours.ddp_init_group({"distributed_backend": "gloo"})
        with ours.ddp_prevent_block():
            unsent = ours.ddp_broadcast(rank)
        failures = []
        for call in (
            lambda: ours.run_on_main(lambda: 1 / 0),
            lambda: ours.run_once_per_node(lambda: 1 / (rank - 2)),
            lambda: ours.run_on_main(int, post_func=lambda: 1 / (rank - 1)),
        ):
            try:
                call()
            except ZeroDivisionError:
                failures.append(True)
        report(launch="srun", rank=rank, ours=tour(ours), extra=[early, unsent, failures])
        assert "speechbrain" not in sys.modules
        """,
    )
    cluster.run(
        """
        srun -N2 bash -c 'torchrun --nnodes 2 --node-rank $SLURM_NODEID --nproc-per-node $((2 - SLURM_NODEID)) \
            --master-addr node1 beside.py'
        srun -N2 -n3 python plain.py
        """,
        nodes=2,
        cpus=2,
    )
    beside, plain = cluster.reports(launch="torchrun"), cluster.reports(launch="srun")
    assert [row["theirs"]["get_local_rank"] for row in beside] == [0, 1, 0]
    assert (
        [row["ours"] for row in beside] == [row["theirs"] for row in beside] == [row["ours"] for row in plain]
    )
    assert [row["mixed"] for row in beside] == [[0, 0]] * 3
    assert [row["extra"] for row in plain] == [[[0, 3], rank, [True] * 3] for rank in range(3)]


CHECKPOINTS = """
    import os, shutil, sys, torch, originals
    from pathlib import Path
    from probe import report
    import nodewise as nw
    from nodewise.compat import speechbrain as ours

    originals.speechbrain()
    from speechbrain.utils import checkpoints as sb
    from speechbrain.utils.epoch_loop import EpochCounter

    ours.ddp_init_group({"distributed_backend": "gloo"})
    ours.convert_torch_save_hooks_to_once_per_node()
    ours.convert_torch_save_hooks_to_once_per_node()
    rank, writes = ours.get_rank(), []

    @sb.register_checkpoint_hooks
    class Note:  # registered after the conversion
        text = "fresh"

        @sb.mark_as_saver
        def save(self, path):
            if self.text == "fails" and rank == 2:
                raise OSError("disk full")
            writes.append(path)
            path.write_text(self.text)

        @sb.mark_as_loader
        def load(self, path, end_of_epoch):
            self.text = path.read_text()

    def fresh(folder):
        model = torch.nn.Linear(1, 1)
        model.weight.data.fill_(-1)
        return sb.Checkpointer(folder, {"model": model, "epochs": EpochCounter(9), "note": Note()})

    def resumed(folder, **options):
        checkpointer = fresh(folder)
        checkpointer.recover_if_possible(**options)
        model, epochs, note = checkpointer.recoverables.values()
        return [model.weight.item(), epochs.current, note.text]

    def error_of(action):
        try:
            action()
        except Exception as error:
            return f"{type(error).__name__}: {error}"

    def remove(folder, checkpoints):
        for checkpoint in checkpoints if rank == 2 else []:
            shutil.rmtree(checkpoint.path)

    for disk in "LOCAL_DIR", "SHARED_DIR":
        folder, facts = Path(os.environ[disk], "save"), {}
        if sys.argv[1] == "save":
            facts["before"], checkpointer = resumed(folder), fresh(folder)
            model, epochs, note = checkpointer.recoverables.values()
            for epoch, loss in enumerate([5, 1, 4, 3], 1):
                model.weight.data.fill_(epoch)
                epochs.current, note.text = epoch, f"epoch {epoch}"
                checkpointer.save_and_keep_only(meta={"loss": loss + rank}, min_keys=["loss"])
            facts["writes"] = len(writes)
            writes.clear()
            facts["kept"] = {each.name: sorted(os.listdir(each)) for each in folder.iterdir()}
        else:
            facts["newest"], facts["best"] = resumed(folder), resumed(folder, min_key="loss")
            named = fresh(folder.with_name("named"))
            for text in "first", "second":
                named.recoverables["note"].text = text
                saved = named.save_checkpoint(name="last")
                if saved and text == "first":
                    (saved.path / "mine.txt").write_text("mine")
            facts["mine"] = saved and (saved.path / "mine.txt").read_text()
            facts["named"] = resumed(named.checkpoints_dir)[2], saved and saved.paramfiles["note"].read_text()
        if sys.argv[1] == "resume" and disk == "LOCAL_DIR":
            broken = fresh(folder)
            broken.recoverables["note"].text = "fails"
            facts["failed"] = error_of(broken.save_checkpoint)
            broken.custom_save_hooks["note"] = lambda note, path: rank == 0 and path.touch()
            facts["rank 0 only"] = error_of(broken.save_checkpoint)
            facts["after failures"] = resumed(folder)
            remove(folder, [broken.find_checkpoint()])
            facts["behind"] = resumed(folder)
            remove(folder, broken.list_checkpoints())
            facts["empty"] = error_of(lambda: resumed(folder))
        report(run=sys.argv[1], disk=disk, rank=rank, **facts)
"""


def test_the_checkpointer_saves_prunes_and_resumes_on_separate_disks_and_on_a_shared_one(cluster):
    cluster.write("train.py", CHECKPOINTS)
    result = cluster.run(
        "srun -N2 -n3 python train.py save; srun -N2 -n3 python train.py resume", nodes=2, cpus=2
    )
    for disk, writes in ("LOCAL_DIR", [4, 0, 4]), ("SHARED_DIR", [4, 0, 0]):
        saved, resumed = cluster.reports(run="save", disk=disk), cluster.reports(run="resume", disk=disk)
        assert [row["before"] for row in saved] == [[-1, 0, "fresh"]] * 3
        assert [row["writes"] for row in saved] == writes
        assert [row["kept"] for row in saved] == [saved[0]["kept"]] * 3
        assert (
            list(saved[0]["kept"].values()) == [["CKPT.yaml", "epochs.ckpt", "model.ckpt", "note.ckpt"]] * 2
        )
        assert [(row["newest"], row["best"]) for row in resumed] == [
            ([4, 4, "epoch 4"], [2, 2, "epoch 2"])
        ] * 3
        assert [row["named"] for row in resumed] == [["second", "second"], ["second", None], ["second", None]]
        assert resumed[0]["mine"] == "mine"
    for row in cluster.reports(run="resume", disk="LOCAL_DIR"):
        assert row["failed"] == "OSError: disk full"
        assert "Rank 0 wrote note.ckpt, but no rank wrote that" in row["rank 0 only"]
        assert (row["after failures"], row["behind"]) == ([4, 4, "epoch 4"], [2, 2, "epoch 2"])
        assert "No checkpoint is on every node's disk" in row["empty"]
    assert result.err.count("but rank 2 does not, so all ranks resume") == 1


def test_one_process_and_a_group_that_the_caller_made_from_a_file(shell):
    shell.write(
        "own.py",
        """
        import os, torch
        from probe import report, wait_for
        from nodewise.compat import speechbrain as ours

        def work(rank):
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank % 2))  # as if on two nodes
            torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/sync", rank=rank, world_size=3)
            ours.once_per_node(wait_for)(lambda: os.path.exists("passed"))
            if rank == 1:
                open("passed", "w").close()  # so a rank that is no leader did not wait
            ours.torch_save_once_per_node(torch.nn.Linear(2, 2), "model.ckpt")
            values = ours.run_on_main(lambda: rank), ours.run_once_per_node(lambda: rank), ours.get_local_rank()
            report(rank=rank, values=values, keys=list(torch.load("model.ckpt")))

        ours.ddp_init_group({"distributed_backend": "nccl"})
        assert (ours.get_rank(), ours.get_local_rank(), ours.rank_prefixed_message("hi")) == (None, None, "hi")
        assert ours.if_main_process() and ours.is_local_rank_zero() and ours.ddp_prevent_block()
        assert not ours.is_distributed_initialized()
        assert ours.run_on_main(max, [1, 2]) == ours.run_once_per_node(max, [1, 2]) == ours.ddp_broadcast(2, 1) == 2
        torch.multiprocessing.start_processes(work, nprocs=3, start_method="fork")
        """,
    )
    shell.run("GLOO_SOCKET_IFNAME=lo python own.py")
    assert [row["values"] for row in shell.reports()] == [[0, 0, 0], [0, None, 1], [0, 2, 0]]
    assert [row["keys"] for row in shell.reports()] == [["weight", "bias"]] * 3
