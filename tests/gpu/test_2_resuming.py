SCRIPT = """
    import torch, nodewise as nw
    from torch import nn
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from gpu import kit
    from probe import report

    job = nw.init()
    WIDTH = 2048 if kit.IS_REAL else 64

    class Training:
        def __init__(self, kind, seed):
            torch.manual_seed(seed)
            layers = [nn.Linear(WIDTH, WIDTH) for _ in range(4)]
            # A layer of one row leaves a rank an empty shard.
            model = nn.Sequential(*layers, nn.Dropout(0.3), nn.Linear(WIDTH, 1)).to(job.device)
            if kind == "fsdp2":
                from torch.distributed.fsdp import fully_shard

                model[1] = checkpoint_wrapper(model[1])
                for part in *model[:4], model:
                    fully_shard(part)
            self.model = nw.prepare(model)
            if kind == "compiled":
                self.model = torch.compile(self.model, backend="inductor" if kit.IS_REAL else "eager")
            options = {"fused": kind == "fused", "capturable": kit.IS_REAL and kind == "compiled"}
            self.optimizer = torch.optim.Adam(self.model.parameters(), **options)
            self.scaler = torch.amp.GradScaler(job.device.type, growth_interval=3, enabled=kind == "fused")
            state = {"model": self.model, "optimizer": self.optimizer, "scaler": self.scaler}
            self.checkpoints = nw.Checkpoints(kind, state)

        def tensors(self):
            moments = [value for state in self.optimizer.state.values() for value in state.values()]
            return [*self.model.parameters(), *moments]

        def steps(self, count):
            for _ in range(count):
                loss = self.model(kit.noise((8, WIDTH))).square().mean()
                self.scaler.scale(loss).backward()
                self.scaler.step(self.optimizer)
                self.scaler.update()
                self.optimizer.zero_grad()
            kit.synchronize()
            held = [each.to_local() if hasattr(each, "to_local") else each for each in self.tensors()]
            return [each.detach().cpu().numpy().tobytes() for each in held], self.scaler.get_scale()

        def resume(self):
            kit.place_shards(self.tensors())
            with kit.extra_memory() as extra:
                assert self.checkpoints.resume() == 2
            return extra[0]

    # FSDP2 needs a GPU before torch 2.8.
    for kind in ["fused", "compiled", "fsdp2"][: 3 if kit.IS_REAL or torch.__version__ >= "2.8" else 2]:
        first = Training(kind, seed=0)
        first.steps(2)
        first.checkpoints.save(2)
        unbroken = first.steps(2)
        first.checkpoints.wait()
        going_back = first.resume()
        is_same = first.steps(2) == unbroken
        second = Training(kind, seed=1)
        afresh = second.resume()
        is_same &= second.steps(2) == unbroken
        report(rank=job.rank, kind=kind, is_same=is_same, extra=max(going_back, afresh), tensor=4 * WIDTH**2)
"""


def test_training_resumes_bit_for_bit_and_in_place(run):
    run.script("job.py", SCRIPT)
    run("nodewise run -n 2 --preload torch job.py")
    rows = run.reports()
    assert len(rows) >= 4 and all(row["is_same"] for row in rows), rows
    for row in run.reports(rank=0):
        run.note(f"{row['kind']}: a resume held {row['extra']:,} bytes more; a layer has {row['tensor']:,}")
    assert all(row["extra"] <= row["tensor"] // 2 for row in rows), rows  # That is one rank's shard.
