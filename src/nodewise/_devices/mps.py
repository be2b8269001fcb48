"""Apple's GPU. A machine has one, which is not dealt out, and torch has no collectives on it."""

from typing import TYPE_CHECKING

from .cpu import Cpu

if TYPE_CHECKING:
    import torch


class Mps(Cpu):
    """Its copies to the host return when they are done, so it differs little from the CPU."""

    name = "mps"

    def is_built(self) -> bool:
        import torch

        return torch.backends.mps.is_built()

    def count(self) -> int:
        import torch

        return int(torch.backends.mps.is_available())

    def generator_state(self) -> "torch.Tensor | None":
        import torch

        return torch.mps.get_rng_state() if self.count() else None

    def set_generator_state(self, state: "torch.Tensor") -> None:
        import torch

        torch.mps.set_rng_state(state)

    def synchronize(self) -> None:
        import torch

        torch.mps.synchronize()

    def is_idle(self) -> bool:
        return False  # torch has no way to ask without waiting.
