"""Fine-tune distilgpt2 for a few steps with Hugging Face's Trainer, under any launcher.

    pip install transformers accelerate
    python examples/finetune_gpt2.py
    srun -N2 --ntasks-per-node=2 python examples/finetune_gpt2.py --folder /scratch/finetune

The folder may be shared, or a disk on each node: the model is placed in it once per filesystem. Where nodes
have no route out, run it once on the login host with --steps 0, to fill Hugging Face's cache, and then set
HF_HUB_OFFLINE=1.
"""

import argparse
import shutil
from pathlib import Path

from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import nodewise as nw

MODEL = "distilbert/distilgpt2"
TEXT = (
    "One script runs unchanged on a laptop and on a cluster, and does each thing the right number of times. "
)
LENGTH = 16

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--folder", type=Path, default=Path("runs/finetune"), help="for the model and the result")
parser.add_argument("--steps", type=int, default=8)
args = parser.parse_args()

job = nw.init()  # Trainer finds the process group and the variables that this leaves


def place_model(folder: Path) -> None:
    shutil.copytree(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"]), folder)
    print(f"{job.host} placed {MODEL}")


pretrained = nw.ensure(args.folder / "distilgpt2", place_model)
if args.steps == 0:
    raise SystemExit

tokens = AutoTokenizer.from_pretrained(pretrained)(TEXT * 32)["input_ids"]
windows = [tokens[start : start + LENGTH] for start in range(len(tokens) - LENGTH)]
trainer = Trainer(
    model=AutoModelForCausalLM.from_pretrained(pretrained),
    train_dataset=[{"input_ids": window, "labels": window} for window in windows],
    args=TrainingArguments(
        output_dir=str(args.folder / "tuned"),
        use_cpu=job.device.type == "cpu",  # without it, Trainer takes each CPU rank for a job of one
        max_steps=args.steps,
        per_device_train_batch_size=2,
        learning_rate=2e-4,
        logging_steps=1,
        save_strategy="no",
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
        report_to="none",
    ),
)
trainer.train()
trainer.save_model()

losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
if job.is_main:
    print(
        f"{trainer.args.world_size} rank(s): loss {losses[0]:.2f} -> {losses[-1]:.2f}, in {trainer.args.output_dir}"
    )
