"""A rank's global random generators: Python's, NumPy's, torch's and its device's."""

import random
from typing import Any

import numpy as np
import torch
import xxhash

from ..._devices import accelerators


def capture() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    states: dict[str, Any] = {
        "python": [version, np.array(words, dtype=np.uint32), gauss],
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state().numpy(),
        accelerators.gpu().name: None,  # The format has this field even where no GPU is in use.
    }
    for accelerator in accelerators.beside_cpu():
        state = accelerator.generator_state()
        if state is not None:
            states[accelerator.name] = state.numpy()
    return states


def restore(saved: dict[str, Any]) -> None:
    version, words, gauss = saved["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(saved["numpy"])
    torch.set_rng_state(torch.from_numpy(saved["torch"]))
    for accelerator in accelerators.beside_cpu():
        state = saved.get(accelerator.name)
        if state is not None and accelerator.count():
            accelerator.set_generator_state(torch.from_numpy(state))


def reseed(step: int, rank: int) -> None:
    """New streams, which differ between ranks, repeat no earlier step's, and follow from the script's seed."""
    seed = xxhash.xxh32_intdigest(f"{torch.initial_seed()} {step} {rank}".encode())
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
