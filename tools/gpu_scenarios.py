"""Runs the scenarios of tests/gpu on this machine's first GPU, and writes one report. Use `make test-gpu`.

It needs torch and nodewise's own dependencies in the Python that runs it, and nothing else.
"""

import argparse
import importlib
import os
import platform
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / "src"), str(ROOT / "tests")]

DESCRIBE = """
import torch
if not torch.cuda.is_available():
    raise SystemExit(f"torch {torch.__version__} finds no GPU that it can use.")
print(torch.cuda.get_device_name(0), "with torch", torch.__version__, end=", ")
print("CUDA or ROCm", torch.version.cuda or torch.version.hip, "and NCCL", torch.cuda.nccl.version())
"""


def first_gpu() -> str:
    """Hide all others from the scenarios, and describe it."""
    from nodewise._devices.gpus import gpu_variables, visible_gpus

    os.environ.pop("NODEWISE_TEST_ACCELERATOR", None)
    gpus = visible_gpus()
    if gpus:
        os.environ.update(gpu_variables(gpus[:1]))
    answer = subprocess.run([sys.executable, "-c", DESCRIBE], capture_output=True, text=True)
    if answer.returncode:
        sys.exit(
            f"{answer.stderr.strip()}\nNothing was tested. Run this on a machine with a GPU, and name a Python "
            "whose torch can use it: make test-gpu PYTHON=/path/to/python"
        )
    return answer.stdout.strip()


def scenarios(words: list[str]) -> dict:
    """By their names. With `words`, only those whose names have one of them."""
    found = {}
    for path in sorted(ROOT.glob("tests/gpu/test_*.py")):
        for name, function in vars(importlib.import_module(f"gpu.{path.stem}")).items():
            label = f"{path.stem.removeprefix('test_')}: {name.removeprefix('test_').replace('_', ' ')}"
            if name.startswith("test_") and (not words or any(word in label for word in words)):
                found[label] = function
    if not found:
        sys.exit(f"No scenario's name has any of {words}. They are in tests/gpu.")
    return found


def attempt(scenario, is_real: bool) -> tuple[list[str], str]:
    """Its notes, and why it has failed if it has."""
    from gpu.runs import Run
    from harness import Shell

    with tempfile.TemporaryDirectory(prefix="nodewise-gpu-", ignore_cleanup_errors=True) as folder:
        run = Run(Shell(Path(folder)), is_real)
        try:
            scenario(run)
        except Exception:
            return run.notes, traceback.format_exc()
        finally:
            run.shell.close()
        return run.notes, ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the scenarios whose names have one of these")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.txt"))
    parser.add_argument(
        "--pretend", action="store_true", help="try this program itself, on the pretend device"
    )
    options = parser.parse_args()
    if not __debug__:
        sys.exit("The scenarios are made of assertions. Unset PYTHONOPTIMIZE.")
    try:
        device = "The pretend device, which is no GPU" if options.pretend else first_gpu()
        chosen = scenarios(options.words)
        importlib.import_module("gpu.runs")
    except ModuleNotFoundError as error:
        sys.exit(f"{error}. Install nodewise's dependencies: {sys.executable} -m pip install '{ROOT}[torch]'")

    failures = {}
    with options.report.open("w", encoding="utf-8", buffering=1) as report:

        def say(line: str) -> None:
            print(line, flush=True)
            print(line, file=report)

        say(f"{device}\nPython {platform.python_version()} on {platform.platform()}\n")
        for label, scenario in chosen.items():
            began = time.monotonic()
            notes, failure = attempt(scenario, is_real=not options.pretend)
            say(f"{'FAILED' if failure else 'ok':6} {time.monotonic() - began:4.0f} s  {label}")
            for note in notes:
                say(f"{'':15}{note}")
            if failure:
                failures[label] = failure
        say(f"\n{len(chosen) - len(failures)} of {len(chosen)} passed.")
        for label, failure in failures.items():
            print(f"\n{label}\n{failure}", file=report)
    print(f"The report is in {options.report}.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
