"""Prepared loaders inside Lightning's `Trainer`, so that its checkpoints hold their position."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

import nodewise as nw

from .._training.data.loader import PreparedLoader
from .._training.prepare import prepare_loader
from . import _lightning_private as private


class Resumable:
    """A training loader that follows the trainer's epoch, and leaves out of its state what the trainer prefetched."""

    def __init__(self, loader: DataLoader[Any], trainer: Any) -> None:
        # The trainer has split it already, and moves the batches itself.
        self._loader: Any = prepare_loader(loader, torch.device("cpu"), even=True, split=False)
        self._loader._follows_training = False
        self._trainer = trainer
        private.always_load_loaders(trainer)
        self._before_fetch: dict[str, Any] | None = None

    def __getattr__(self, name: str) -> Any:
        if name == "_loader":
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        loader = self._loader
        loader.set_epoch(private.epoch_of_data(self._trainer))
        batches = iter(loader)
        is_prefetched = private.is_prefetching(self._trainer)
        while True:
            self._before_fetch = loader.state_dict() if is_prefetched else None
            try:
                yield next(batches)
            except StopIteration:
                return

    def state_dict(self) -> dict[str, Any]:
        """Every rank calls this, as it does `save_checkpoint`."""
        own = self._before_fetch or self._loader.state_dict()
        return PreparedLoader._merge_states(nw.all_gather(own))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        loader = self._loader
        loader.load_state_dict(state)
        # The trainer ends an epoch by its own count of batches, which a change of size or a restart makes wrong.
        left = loader._batches_left()
        if (
            left is not None
            and state["epoch"] == private.epoch_of_data(self._trainer)
            and not state["is_at_end"]
        ):
            private.set_batches_begun(self._trainer, max(len(loader) - left, 0))
