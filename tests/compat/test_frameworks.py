"""Lightning's plugin, our calls inside Fabric and Accelerate, and Hugging Face's Trainer after `nw.init`."""

import re

import pytest
from harness import ROOT

# Importing Lightning takes most of each launch, so one launch shows what Fabric does alone and with the plugin.
FABRIC = """
    import pytest, socket, sys, torch
    import nodewise as nw
    from probe import report
    from nodewise.compat.lightning import NodewiseEnvironment
    from lightning import Fabric, LightningModule, Trainer

    sizes = {"accelerator": "cpu", "devices": int(sys.argv[1]), "num_nodes": 2}
    try:
        unaided = Fabric(strategy="ddp", **sizes).strategy.cluster_environment
        alone = f"rank {unaided.global_rank()} meets at {unaided.main_address}"
    except RuntimeError as error:
        alone = str(error)

    def loader():
        return torch.utils.data.DataLoader(torch.arange(12.0).reshape(-1, 1))

    fabric = Fabric(plugins=[NodewiseEnvironment()], **sizes)
    fabric.launch()
    seen = [int(batch) for batch in fabric.setup_dataloaders(loader())]
    prepared = nw.prepare(loader())
    assert fabric.setup_dataloaders(prepared) is prepared
    total = fabric.all_reduce(torch.tensor(fabric.global_rank + 1), reduce_op="sum").item()

    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            return self.layer(batch).square().sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.001)

    model = Model()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(plugins=[NodewiseEnvironment()], max_epochs=1, **quiet)  # told no sizes at all
    trainer.fit(model, loader())

    for make in Fabric, Trainer:
        with pytest.raises(ValueError, match="starts its own processes"):
            make(accelerator="cpu", devices=2, strategy="ddp_spawn", plugins=[NodewiseEnvironment()])

    import lightning_fabric  # the same library under its other name, with classes of its own
    for plugin, shards in (
        (NodewiseEnvironment(), fabric.world_size),
        (lightning_fabric.plugins.environments.LightningEnvironment(), 7),  # which must be left as it was
    ):
        other = lightning_fabric.Fabric(accelerator="cpu", devices=7, plugins=[plugin])
        assert other.strategy.distributed_sampler_kwargs["num_replicas"] == shards
    report(
        rank=fabric.global_rank, size=fabric.world_size, host=socket.gethostname(), alone=alone, seen=seen,
        total=total, steps=trainer.global_step, weight=model.layer.weight.item(),
    )
"""


@pytest.mark.parametrize(
    ("launch", "devices", "hosts", "alone"),
    [
        ("srun -N2 -n3 -m cyclic", 2, "node1 node2 node1", "You set `--ntasks=3`"),
        ("salloc -J fit -N3 srun -N2 --ntasks-per-node=1 -w node2,node3", 1, "node2 node3", "meets at node1"),
        (
            "salloc -J fit -N2 --ntasks-per-node=2 mpirun.openmpi -n 3 --bind-to none",
            2,
            "node1 node1 node2",
            "rank 1 ",
        ),
    ],
    ids=["uneven", "partial-step", "mpi"],
)
def test_fabric_and_the_trainer_start_where_fabric_alone_fails(cluster, launch, devices, hosts, alone):
    cluster.write("fit.py", FABRIC)
    cluster.run(f"{launch} python fit.py {devices}")
    rows, size = cluster.reports(), len(hosts.split())
    assert [(row["rank"], row["size"], row["host"]) for row in rows] == [
        (r, size, h) for r, h in enumerate(hosts.split())
    ]
    assert sorted(sample for row in rows for sample in row["seen"]) == list(range(12))
    assert {(row["total"], row["steps"], row["weight"]) for row in rows} == {
        (sum(range(size + 1)), 12 // size, rows[0]["weight"])
    }
    assert alone in rows[-1]["alone"]


CALLS = """
    import os
    from pathlib import Path
    import nodewise as nw
    from probe import report

    def calls(rank, stage):
        def build(path):
            report(built=stage)
            path.write_text("corpus")

        paths = [nw.ensure(Path(os.environ[disk], stage), build) for disk in ("SHARED_DIR", "LOCAL_DIR")]
        leaders = [nw.once(lambda: rank, per=per)() for per in ("job", "node")]
        report(stage=stage, rank=rank, leaders=leaders, texts=[path.read_text() for path in paths])
"""

SCRIPTS = {
    "fabric": """
        import torch
        from calls import calls, nw
        from lightning_fabric import Fabric

        fabric = Fabric(accelerator="cpu", devices=1, num_nodes=2)
        calls(nw.detect().rank, "before")
        fabric.launch()
        calls(fabric.global_rank, "after")
        assert fabric.all_reduce(torch.tensor(1), reduce_op="sum") == 2
    """,
    "accelerate": """
        import torch
        from accelerate import Accelerator
        from calls import calls

        accelerator = Accelerator(cpu=True)
        calls(accelerator.process_index, "before")
        assert accelerator.reduce(torch.tensor(1), "sum") == 2
        calls(accelerator.process_index, "after")
        accelerator.end_training()
    """,
}


@pytest.mark.parametrize(
    ("library", "launch"),
    [
        ("fabric", "python"),
        ("accelerate", "torchrun --nnodes 2 --node-rank $SLURM_NODEID --master-addr node1"),
    ],
)
def test_once_and_ensure_work_in_scripts_that_never_call_init(cluster, library, launch):
    cluster.write("calls.py", CALLS)
    cluster.write("main.py", SCRIPTS[library])
    cluster.run(f"srun -J train -N2 --ntasks-per-node=1 bash -c 'exec {launch} main.py'", nodes=2)
    for stage in "before", "after":
        assert [(row["leaders"], row["texts"]) for row in cluster.reports(stage=stage)] == [
            ([0, rank], ["corpus"] * 2) for rank in range(2)
        ]
        assert len(cluster.reports(built=stage)) == 1 + 2  # one shared folder and two disks


def test_the_example_fine_tunes_gpt2_under_plain_srun_with_one_copy_of_the_model_on_each_disk(cluster):
    result = cluster.run(
        f"""
        srun -N2 -n3 python {ROOT}/examples/finetune_gpt2.py --folder $LOCAL_DIR --steps 2
        ls $DISKS_DIR/node{{1,2}}/distilgpt2/model.safetensors $DISKS_DIR/node1/tuned/model.safetensors
        """,
        nodes=2,
        cpus=2,
    )
    assert sorted(re.findall(r"(\w+) placed distilbert/distilgpt2", result.out)) == ["node1", "node2"]
    [(first, last)] = re.findall(r"3 rank\(s\): loss (\S+) -> (\S+),", result.out)
    assert float(last) < float(first)
