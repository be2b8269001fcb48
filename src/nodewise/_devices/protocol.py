"""What nodewise asks of a kind of device."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from .._base.variables import Env

if TYPE_CHECKING:
    import torch


class RankDevice(NamedTuple):
    """One rank's device."""

    device: str
    gpu: str | None = None  # It is the same for all ranks on one GPU, whatever index they know it by.
    is_slice: bool = False
    sees_one: bool = False  # whether its GPU is the only one that it sees


class GroupCounts(NamedTuple):
    """The numbers of the last collectives that began and ended in one of torch's groups. They are -1 at first."""

    begun: int  # by the host
    ended: int
    started: int = -1  # by the device. It stays -1 unless the backend times its collectives.


class HostCopy(NamedTuple):
    """A tensor on a device, and the host's tensor that is to get its values."""

    source: "torch.Tensor"
    target: "torch.Tensor"


class Accelerator(Protocol):
    """A kind of device, with all the devices of that kind that this process sees. The CPU is one too."""

    name: str  # torch's name for the device type. Checkpoints store the generator's state under it.
    backend: str  # torch's backend for ranks that each have a whole device
    is_asynchronous: bool  # whether calls only queue their work, so that the host runs ahead of the device

    # These import no torch and start no driver, so that launchers and a map's pools can call them.

    def visible(self, env: Env) -> list[str]:
        """An entry for each device that a process with these variables may use."""

    def variables_for(self, entries: Sequence[str]) -> dict[str, str]:
        """What to add to a child's environment, so that it sees only these entries of `visible`."""

    def rank_variables(self, entries: Sequence[str], local_rank: int) -> dict[str, str]:
        """What a rank's environment needs before the driver starts, for it to reach its own one of these."""

    def recording_variables(self, env: Env) -> dict[str, str]:
        """What to add to these variables before a group starts, for torch to keep its `collective_counts`."""

    def memory_in_use(self, entries: Sequence[str]) -> int | None:
        """The bytes that all processes hold on these entries of `visible`, or None if the driver does not tell."""

    def driver_versions(self) -> dict[str, str]:
        """By what the doctor calls them."""

    def driver_is_started(self) -> bool:
        """Whether the driver has read its list of devices, which it does once in a process."""

    def is_in_use(self) -> bool:
        """Whether torch has begun to use a device. A fork of this process then cannot."""

    # The rest need torch.

    def is_built(self) -> bool:
        """Whether this build of torch is for such devices. It starts no driver."""

    def library_versions(self) -> dict[str, str]:
        """Of the vendor's libraries that torch uses, by what the doctor calls them."""

    def count(self) -> int:
        """How many devices torch can use. It may start the driver."""

    def current(self) -> int:
        """The index of the current device."""

    def select(self, device: str) -> RankDevice:
        """Make that device the current one, and describe it."""

    def model(self, device: str) -> str:
        """Devices of one model are expected to be equally fast."""

    def generator_state(self) -> "torch.Tensor | None":
        """The bytes of the current device's own random generator, or None if it has none in use."""

    def set_generator_state(self, state: "torch.Tensor") -> None:
        """It takes effect at once, so that no earlier seeding can be applied after it."""

    def holds(self, tensor: "torch.Tensor") -> bool:
        """Whether the tensor is on a device of this kind."""

    def pin(self, address: int, size: int) -> bool:
        """Let the devices copy straight into this memory. If that is refused, copies are only slower."""

    def unpin(self, address: int) -> None:
        """Undo a `pin` that succeeded, before the memory is freed."""

    def copy_out(self, copies: Sequence[HostCopy]) -> Callable[[], None]:
        """Queue the copies behind the work that makes their sources. Returns the call that waits for them."""

    def copy_in(self, tensor: "torch.Tensor", device: str) -> "torch.Tensor":
        """The values of a CPU tensor, on that device. The tensor may be changed as soon as this returns."""

    def read_later(self, tensor: "torch.Tensor") -> Callable[[], float]:
        """Queue a copy of a tensor's one value. Returns the call, for any thread, that waits for it."""

    def synchronize(self) -> None:
        """Wait for all the work that is queued on the devices in use, and raise its error if it had one."""

    def is_idle(self) -> bool:
        """Whether the devices in use are known to have nothing queued. It never waits."""

    def mark(self) -> Any:
        """Have the current device note when it gets to this point of its queue. None if it cannot do so now."""

    def seconds_between(self, first: Any, second: Any) -> float | None:
        """On the device's own clock, or None if it has yet to pass both marks. It never waits."""

    def collectives_begun(self, group: Any) -> int | None:
        """How many this rank has begun in one of torch's groups, or None if torch does not tell."""

    def collective_counts(self) -> list[GroupCounts]:
        """For each group of this backend. It is empty if torch does not tell."""

    def finished_collectives(self) -> list[str] | None:
        """The names of the recent ones, such as "nccl:all_reduce", or None if torch keeps no record."""
