"""The host as a device. It has no driver and no queue, and gloo joins its ranks."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from .._base.variables import Env
from . import torch_private
from .protocol import GroupCounts, HostCopy, RankDevice

if TYPE_CHECKING:
    import torch


class Cpu:
    name = "cpu"
    backend = "gloo"
    is_asynchronous = False

    def visible(self, env: Env) -> list[str]:
        return []

    def variables_for(self, entries: Sequence[str]) -> dict[str, str]:
        return {}

    def rank_variables(self, entries: Sequence[str], local_rank: int) -> dict[str, str]:
        return {}

    def recording_variables(self, env: Env) -> dict[str, str]:
        return torch_private.record_size(env)

    def memory_in_use(self, entries: Sequence[str]) -> int | None:
        return None

    def driver_versions(self) -> dict[str, str]:
        return {}

    def driver_is_started(self) -> bool:
        return False

    def is_in_use(self) -> bool:
        return False

    def is_built(self) -> bool:
        return True

    def library_versions(self) -> dict[str, str]:
        return {}

    def count(self) -> int:
        return 1

    def current(self) -> int:
        return 0

    def select(self, device: str) -> RankDevice:
        return RankDevice(device)

    def model(self, device: str) -> str:
        return self.name

    def generator_state(self) -> "torch.Tensor | None":
        return None  # The CPU draws from torch's global generator, which every process has anyway.

    def set_generator_state(self, state: "torch.Tensor") -> None:
        pass

    def holds(self, tensor: "torch.Tensor") -> bool:
        return tensor.device.type == self.name

    def pin(self, address: int, size: int) -> bool:
        return False

    def unpin(self, address: int) -> None:
        pass

    def copy_out(self, copies: Sequence[HostCopy]) -> Callable[[], None]:
        for source, target in copies:
            target.copy_(source)
        return self.synchronize

    def copy_in(self, tensor: "torch.Tensor", device: str) -> "torch.Tensor":
        return tensor.to(device)

    def read_later(self, tensor: "torch.Tensor") -> Callable[[], float]:
        value = float(tensor)
        return lambda: value

    def synchronize(self) -> None:
        pass

    def is_idle(self) -> bool:
        return True

    def mark(self) -> Any:
        return None

    def seconds_between(self, first: Any, second: Any) -> float | None:
        return None

    def collectives_begun(self, group: Any) -> int | None:
        return torch_private.sequence_number(group)

    def collective_counts(self) -> list[GroupCounts]:
        return torch_private.recorded_counts(self.backend)

    def finished_collectives(self) -> list[str] | None:
        return torch_private.recorded_names(self.backend)
