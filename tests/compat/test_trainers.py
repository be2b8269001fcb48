"""Lightning's and Hugging Face's trainers across time limits, with no sample repeated or skipped."""

from collections import Counter

from stopping.test_cluster import SITE

LIGHTNING = """
    import os, signal, time, torch
    import lightning as L
    from torch.utils.data import DataLoader, IterableDataset
    import nodewise as nw
    from nodewise.compat.lightning import NodewiseCallback, NodewiseEnvironment
    from probe import report

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(torch.arange(48.0))

    class Model(L.LightningModule):
        def __init__(self, case, stops):
            super().__init__()
            self.layer, self.case, self.stops = torch.nn.Linear(1, 1), case, stops

        def training_step(self, batch):
            report(case=self.case, rank=self.global_rank, epoch=self.current_epoch, ids=batch.int().tolist())
            time.sleep(0.05 * bool(self.stops))  # The ranks then confer at every step.
            if self.global_step in self.stops and self.global_rank == self.trainer.world_size - 1:
                os.kill(os.getpid(), self.stops[self.global_step])
            return self.layer(batch[:, None]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-5)

    LOADERS = {
        "plain": lambda: DataLoader(torch.arange(48.0), 2, shuffle=True),
        "prepared": lambda: nw.prepare(DataLoader(torch.arange(48.0), 2, shuffle=True)),
        "stream": lambda: nw.prepare(DataLoader(Stream(), 2)),
    }

    def fit(case, stops, ckpt_path=None, callbacks=()):
        trainer = L.Trainer(
            plugins=[NodewiseEnvironment()], callbacks=[NodewiseCallback(), *callbacks], max_epochs=3,
            accumulate_grad_batches=2, default_root_dir=case, enable_progress_bar=False, enable_model_summary=False,
        )
        trainer.fit(Model(case, stops), LOADERS[case](), ckpt_path=ckpt_path)
        report(case=case, finished=trainer.global_step)
"""

TRANSFORMERS = """
    import os, signal, time, torch
    from transformers import Trainer, TrainingArguments
    from transformers.trainer_utils import get_last_checkpoint
    import nodewise as nw
    from nodewise.compat.transformers import NodewiseCallback
    from probe import report

    class Model(torch.nn.Linear):
        def forward(self, x):
            state = trainer.state
            report(case="hf", rank=job.rank, epoch=state.global_step // 6, ids=x.int().tolist())
            time.sleep(0.05)  # The ranks then confer at every step.
            if state.global_step == 7 and job.rank == 1:
                os.kill(os.getpid(), signal.SIGUSR1)
            return {"loss": super().forward(x[:, None]).square().mean()}

    job = nw.init()
    os.makedirs("out", exist_ok=True)
    arguments = TrainingArguments(
        "out", use_cpu=True, num_train_epochs=3, per_device_train_batch_size=2, gradient_accumulation_steps=2,
        save_strategy="no", report_to="none", disable_tqdm=True,
    )
    rows = [{"x": float(each)} for each in range(48)]
    trainer = Trainer(Model(1, 1), arguments, train_dataset=rows, callbacks=[NodewiseCallback()])
    trainer.train(resume_from_checkpoint=get_last_checkpoint("out"))
    report(case="hf", finished=trainer.state.global_step)
"""


def assert_each_sample_once(shell, case):
    rows = [row for row in shell.reports(case=case) if "ids" in row]
    seen = Counter((row["epoch"], each) for row in rows for each in row["ids"])
    assert seen == Counter((epoch, each) for epoch in range(3) for each in range(48)), case


def test_both_trainers_carry_on_across_a_real_requeue(cluster):
    cluster.write("lit.py", LIGHTNING + '    fit("plain", {8: signal.SIGUSR1})\n')
    cluster.write("hf.py", TRANSFORMERS)
    script = """
        nodewise submit -N2 -n2 --wait -- srun python lit.py & first=$!
        nodewise submit -N1 -c2 --wait -- nodewise run -n 2 --preload torch hf.py
        wait $first
    """
    result = cluster.run(script, nodes=2, limit=230, **SITE)
    assert result.out.count("asking Slurm to requeue job") == 2
    for case in "plain", "hf":
        assert_each_sample_once(cluster, case)
        assert [row["finished"] for row in cluster.reports(case=case) if "finished" in row] == [18, 18]
    assert list(cluster.folder.glob("plain/**/last.ckpt")) and list(cluster.folder.glob("out/checkpoint-*"))
    assert not list(cluster.folder.glob("plain/.nodewise*"))


# Lightning is imported once, and each attempt's ranks are forked.
ATTEMPTS = """
    import multiprocessing
    from lightning.pytorch.callbacks import ModelCheckpoint

    def rank_of(rank, size, place, case, stops):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), NODEWISE_RENDEZVOUS=place)
        fit(case, stops, "last", [ModelCheckpoint(case, save_last=True)])

    TERM, USR1 = signal.SIGTERM, signal.SIGUSR1
    for case, attempts in {
        "plain": [(2, {2: TERM}), (2, {5: USR1}), (2, {})],  # Step 5 is its epoch's last.
        "prepared": [(2, {2: USR1}), (3, {6: TERM}), (1, {})],
        "stream": [(2, {2: USR1}), (3, {6: TERM}), (2, {})],
    }.items():
        for number, (size, stops) in enumerate(attempts):
            arguments = size, f"file://{os.getcwd()}/meet-{case}-{number}", case, stops
            fork = multiprocessing.get_context("fork")
            ranks = [fork.Process(target=rank_of, args=(rank, *arguments)) for rank in range(size)]
            for action in "start", "join":
                [getattr(rank, action)() for rank in ranks]
            assert [rank.exitcode for rank in ranks] == [75 if stops else 0] * size, (case, number)
"""


def test_lightning_resumes_after_either_signal_and_prepared_loaders_on_other_numbers_of_ranks(shell):
    shell.write("fit.py", LIGHTNING + ATTEMPTS)
    assert "nodewise changes private parts" not in shell.run("OMP_NUM_THREADS=1 python fit.py").err
    for case in "plain", "prepared", "stream":
        assert_each_sample_once(shell, case)
        assert [path.name for path in shell.folder.glob(f"{case}/last*")] == ["last.ckpt"]


PRIVATE_NAMES = """
    import multiprocessing, pytorch_lightning
    from nodewise._base.features import features_that_are_off
    from nodewise.compat import _lightning_private as private, lightning as ours

    assert ours._adapt_all()
    for package in L, pytorch_lightning:
        assert private.sees_inside_epochs(package.Trainer(logger=False))
        assert private.own_start_method(package.Trainer(strategy="ddp_fork", logger=False).strategy) == "fork"
        private.resume_from(package.Trainer(logger=False), "last.ckpt", print)
        assert private.write_files_with(package.Trainer(logger=False), print)
    assert not features_that_are_off()

    private._LOOP_NAMES += ("fit_loop._renamed",)
    for stops in {3: signal.SIGUSR1}, {}:
        arguments = "plain", stops, "last", [L.pytorch.callbacks.ModelCheckpoint("plain", save_last=True)]
        attempt = multiprocessing.get_context("fork").Process(target=fit, args=arguments)
        attempt.start()
        attempt.join()
        assert attempt.exitcode == (75 if stops else 0)
        report(case="stopped", rows=len(open("reports.jsonl").readlines()))
"""


def test_lightnings_private_names_are_there_and_without_them_it_stops_between_epochs(shell):
    shell.write("fit.py", LIGHTNING + PRIVATE_NAMES)
    assert shell.run("OMP_NUM_THREADS=1 python fit.py").err.count("stops only between epochs") == 2
    assert shell.reports(case="stopped")[0]["rows"] == 24  # the batches of one epoch
    assert_each_sample_once(shell, "plain")


def test_an_untested_version_of_lightning_gets_a_warning(shell):
    code = "import lightning.fabric as f; f.__version__ = '9.0.1'; from nodewise.compat.lightning import *"
    assert "This is Lightning 9.0.1" in shell.run(f'python -c "{code}; NodewiseCallback()"').err
