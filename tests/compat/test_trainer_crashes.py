"""Lightning's and Hugging Face's trainers end as in an unbroken run, wherever they are killed."""

import pytest

pytestmark = pytest.mark.slow

# The library is imported once, and each attempt is forked, with the variables that a launcher's restart has.
ATTEMPTS = """
    import multiprocessing, os, pathlib, torch
    import nodewise as nw

    def attempt(name, restarts, train, *arguments):
        def run():
            os.environ.update(NODEWISE_LAUNCHER="single", NODEWISE_RUN_ID=name, NODEWISE_RUN_RESTARTS=str(restarts))
            torch.manual_seed(0)
            try:
                outcome = train(name, *arguments)
            except nw.NodewiseError as error:
                print(name, outcome := str(error), flush=True)
            torch.save(outcome, "outcome")

        process = multiprocessing.get_context("fork").Process(target=run)
        process.start(), process.join()
        assert process.exitcode in (0, -9)
        return None if process.exitcode else torch.load("outcome")

    def die():
        os.kill(os.getpid(), 9)
"""

LIGHTNING = """
    import shutil
    import lightning as L
    from lightning.pytorch.callbacks import ModelCheckpoint
    from torch.utils.data import DataLoader, IterableDataset
    from nodewise.compat.lightning import NodewiseCallback, NodewiseEnvironment

    L.Trainer(logger=False), torch.optim.SGD([torch.zeros(1)])  # These import what every attempt would.
    import nodewise._training.init, torch.distributed.fsdp, torch.distributed.tensor
    ROWS = torch.linspace(0, 1, 48).view(12, 4)

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(ROWS[torch.randperm(12)])

    class Model(L.LightningModule):
        def __init__(self, dies_at, plateau):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))
            self.dies_at, self.plateau, self.batches = dies_at, plateau, 0

        def training_step(self, batch, number):
            self.batches += 1
            if 6 * self.current_epoch + number == self.dies_at:
                die()
            self.log("flat", 1.0, on_epoch=True, on_step=False)
            return (self.layers(batch) - 1).square().mean()

        def validation_step(self, batch):
            torch.rand(1)

        def configure_optimizers(self):
            optimizer, kinds = torch.optim.SGD(self.parameters(), 0.1, 0.5), torch.optim.lr_scheduler
            kind = kinds.ReduceLROnPlateau(optimizer, patience=0) if self.plateau else kinds.StepLR(optimizer, 1, 0.5)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": kind, "monitor": "flat"}}

    def fit(name, case, dies_at=None):
        if dies_at == "in a save":  # as when the temporary folder is on another filesystem
            moves = []
            def move(source, target):
                moves.append(shutil.copy(source, target))
                if len(moves) == 4:
                    os.truncate(target, 99), die()
            shutil.move = move
        saving = [ModelCheckpoint(name, **case["saving"])] if "saving" in case else []
        trainer = L.Trainer(
            plugins=[NodewiseEnvironment()], callbacks=[NodewiseCallback(), *saving], max_epochs=4,
            default_root_dir=name, enable_progress_bar=False, enable_model_summary=False, **case.get("trainer", {}),
        )
        model = Model(dies_at, case.get("plateau"))
        loader = DataLoader(Stream(), 2) if case.get("stream") else DataLoader(ROWS, 2, shuffle=True)
        trainer.fit(model, loader, DataLoader(ROWS, 12) if case.get("validates") else None, ckpt_path="last")
        return model.layers[1].weight.tolist(), model.batches

    STEPS = {"saving": {"every_n_train_steps": 3}}
    MIDDLE = {"validates": True, "trainer": {"val_check_interval": 3}}
    for name, (case, deaths) in {
        "last": ({"saving": {"save_last": True}, "validates": True, "stream": True}, ["in a save"]),
        "steps": ({**STEPS, **MIDDLE}, [4, 8, 17]),
        "streamsteps": ({**STEPS, "stream": True}, [8, 17]),
        "accumulating": ({**MIDDLE, "trainer": {"val_check_interval": 3, "accumulate_grad_batches": 2}}, [17]),
        "plateau": ({"plateau": True}, [14]),
        "recipe": ({}, [14]),
    }.items():
        unbroken, _ = attempt(f"{name}0", 0, fit, case)
        for restarts, dies_at in enumerate(deaths):
            assert attempt(name, restarts, fit, case, dies_at) is None, (name, dies_at)
        weights, batches = attempt(name, len(deaths), fit, case)
        if weights != unbroken or not 0 < batches <= 12:
            print("differs:", name, batches, flush=True)

    # Another launch finds it too, although there is no last.ckpt.
    assert attempt("first", 0, lambda _: fit("folder", STEPS, 17)) is None
    assert attempt("second", 0, lambda _: fit("folder", STEPS))[1] == 9
"""


def test_lightning_resumes_exactly_from_every_kind_of_periodic_save(shell):
    shell.write("fit.py", ATTEMPTS + LIGHTNING)
    assert "differs:" not in shell.run("OMP_NUM_THREADS=1 python fit.py", limit=230).out


TRANSFORMERS = """
    from transformers import Trainer, TrainerState, TrainingArguments
    from transformers.trainer_utils import get_last_checkpoint
    from nodewise.compat.transformers import NodewiseCallback

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": (super().forward(torch.nn.functional.dropout(x)) - 1).square().mean()}

    def train(name, dies_in=None, batch=2, resumes=True):
        def save_to_json(state, path, original=TrainerState.save_to_json):
            original(state, path)
            if state.global_step == dies_in:
                os.truncate(path, 99), die()

        TrainerState.save_to_json = save_to_json
        os.makedirs(name, exist_ok=True)
        arguments = TrainingArguments(
            name, use_cpu=True, num_train_epochs=3, per_device_train_batch_size=batch, save_steps=2,
            save_total_limit=1, learning_rate=0.1, report_to="none", disable_tqdm=True,
        )
        rows = [{"x": row} for row in torch.linspace(0, 1, 48).view(12, 4)]
        trainer = Trainer(Model(4, 1), arguments, train_dataset=rows, callbacks=[NodewiseCallback()])
        trainer.train(resume_from_checkpoint=get_last_checkpoint(name) if resumes else None)
        return trainer.model.weight.tolist()

    unbroken = attempt("unbroken", 0, train)
    for step in 2, 10, 14:
        assert attempt("killed", 0, train, step) is None
    assert "would start from step 0" in attempt("killed", 1, train, None, 2, False)
    assert "2 samples a step, and this run has 3" in attempt("killed", 1, train, None, 3)
    assert attempt("killed", 1, train) == unbroken
    assert len(list(pathlib.Path("killed").glob("unfinished-*"))) == 3
"""


def test_hugging_faces_trainer_passes_over_a_half_written_save_and_refuses_an_inexact_resume(shell):
    shell.write("train.py", ATTEMPTS + TRANSFORMERS)
    shell.run("OMP_NUM_THREADS=1 python train.py", limit=230)
