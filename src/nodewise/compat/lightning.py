"""Lightning under every launcher that nodewise knows, and across time limits."""

import functools
import os
import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

import nodewise as nw

from .._base.errors import BadValue, NodewiseError
from .._base.text import warn
from .._training.data.generators import globals_kept
from .._training.data.loader import PreparedLoader
from . import _lightning_files as files
from . import _lightning_private as private
from ._lightning_callback import StopAndRequeue
from ._lightning_loaders import Resumable
from ._versions import TESTED, warn_if_untested

if TYPE_CHECKING or find_spec("lightning") or not find_spec("lightning_fabric"):
    from lightning.fabric.plugins.environments import ClusterEnvironment
else:
    from lightning_fabric.plugins.environments import ClusterEnvironment

__all__ = ["NodewiseCallback", "NodewiseEnvironment"]

_STRATEGIES = "DDPStrategy", "FSDPStrategy", "DeepSpeedStrategy"
_CALLBACKS: list[Any] = [
    sys.modules[package].Callback for package in private.TRAINERS if package in sys.modules
]


class NodewiseEnvironment(ClusterEnvironment):  # type: ignore[misc, unused-ignore]
    """Pass one in `plugins=`. Every rank must make it, because it calls `nw.init()`, which starts the group.

    To choose the backend or the group's timeout, call `nw.init(...)` first.
    """

    def __init__(self) -> None:
        self._job = nw.init()
        chooses_strategy = _adapt_all()
        if self._job.world_size > 1 and not chooses_strategy:
            raise NodewiseError(
                "This version of Lightning lacks a private name that NodewiseEnvironment needs, and without it each "
                f"rank might train a model of its own. Install Lightning {TESTED['Lightning']}, or upgrade nodewise."
            )

    @staticmethod
    def detect() -> bool:
        return nw.detect().launcher != "single"

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_address(self) -> str:
        return os.environ["MASTER_ADDR"]

    @property
    def main_port(self) -> int:
        return int(os.environ["MASTER_PORT"])

    def world_size(self) -> int:
        return self._job.world_size

    def global_rank(self) -> int:
        return self._job.rank

    def local_rank(self) -> int:
        return self._job.local_rank

    def node_rank(self) -> int:
        return self._job.node_rank

    def set_world_size(self, size: int) -> None:
        """The launcher decides, and not `devices` times `num_nodes`."""

    def set_global_rank(self, rank: int) -> None:
        """The launcher decides."""

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        if self._job.world_size == 1 and num_devices * num_nodes > 1:
            warn(
                f"Lightning has devices={num_devices} and num_nodes={num_nodes}, but this script runs as "
                f"one process, which uses one device. Start it with `nodewise run -n {num_devices}` to use them all."
            )


class NodewiseCallback(StopAndRequeue, *_CALLBACKS):  # type: ignore[misc]
    """At a stop signal, the trainer saves `last.ckpt` after the current step, and the job is requeued.

    Every rank must have it. After a requeue or a crash, `fit` resumes from the job's latest checkpoint, with the
    training loaders and the random generators as they were.
    """

    def __init__(self) -> None:
        super().__init__()
        _adapt_all()


def _adapt_all() -> bool:
    """Adapt the packages that the script has imported. Returns whether all of them let us choose the strategy."""
    outcomes = [_adapt(package) for package in private.PACKAGES if package in sys.modules]
    return all(outcomes)


@functools.cache
def _adapt(package: str) -> bool:
    """Lightning takes `devices` times `num_nodes` for the world size in three places that it gives no plugin a say in.

    Left alone, its samplers drop or repeat data on uneven nodes, `devices=1` trains unconnected copies, and a
    rank with one visible GPU finds none at its local rank. Under any other environment nothing changes.
    """
    warn_if_untested("Lightning", private.find(package, "__version__"))
    if package in private.FABRICS:
        private.find(package, "plugins.environments.ClusterEnvironment").register(NodewiseEnvironment)
        private.wrap_loader_setup(package, _keeping_prepared)
    else:
        private.wrap_loader_preparation(package, _resumable)
        private.wrap_search_for_last(package, _latest_if_noted)
        private.wrap_skipped_validation(package, _without_draws)
        private.wrap_sampler_check(package, _unless_prepared)
    private.wrap_launcher_choice(package, _never_spawning)
    for name in _STRATEGIES:
        strategy = private.find(package, f"strategies.{name}")
        strategy.distributed_sampler_kwargs = _real_shards(strategy.distributed_sampler_kwargs)
        strategy.root_device = _own_device(strategy.root_device)
    return private.wrap_strategy_choice(package, _never_single)


def _job_of(owner: Any) -> nw.Job | None:
    environment = owner.cluster_environment
    return environment._job if isinstance(environment, NodewiseEnvironment) else None


def _unless_prepared(original: Any) -> Any:
    def needs_sampler(owner: Any, loader: Any) -> Any:
        return not isinstance(loader, PreparedLoader) and original(owner, loader)

    return needs_sampler


def _keeping_prepared(original: Any) -> Any:
    """Fabric's wrapper would hide the loader's state, and count its epochs from 0 after a resume."""

    def setup(fabric: Any, dataloader: Any, *args: Any, **options: Any) -> Any:
        if isinstance(dataloader, PreparedLoader):
            return dataloader
        return original(fabric, dataloader, *args, **options)

    return setup


def _resumable(original: Any) -> Any:
    def prepare(connector: Any, dataloader: Any, shuffle: bool, mode: Any) -> Any:
        trainer = connector.trainer
        if isinstance(dataloader, PreparedLoader):
            loader = dataloader
            is_wanted = True
        else:
            loader = original(connector, dataloader, shuffle, mode)
            has_callback = any(isinstance(each, NodewiseCallback) for each in trainer.callbacks)
            is_wanted = has_callback and isinstance(loader, DataLoader)
        if is_wanted and mode == "train" and private.sees_inside_epochs(trainer):
            return Resumable(loader, trainer)
        return loader

    return prepare


def _latest_if_noted(original: Any) -> Any:
    def find(callback: Any, trainer: Any) -> Any:
        has_callback = any(isinstance(each, NodewiseCallback) for each in trainer.callbacks)
        latest = files.latest_in(str(callback.dirpath)) if has_callback and callback.dirpath else None
        return {latest} if latest else original(callback, trainer)

    return find


def _without_draws(original: Any) -> Any:
    def skip(loop: Any) -> None:
        with globals_kept():  # It starts the validation's loader, which draws a seed.
            original(loop)

    return skip


def _never_single(original: Any) -> Any:
    def choose(connector: Any) -> Any:
        job = _job_of(connector)
        return "ddp" if job and job.world_size > 1 else original(connector)

    return choose


def _never_spawning(original: Any) -> Any:
    def configure(strategy: Any) -> None:
        method = private.own_start_method(strategy) if _job_of(strategy) else None
        if method:
            raise BadValue(
                f"This strategy starts its own processes ({method}), and with NodewiseEnvironment "
                'each would take itself for the same rank. Use strategy="ddp", and `nodewise run -n` or nw.spawn.'
            )
        original(strategy)

    return configure


def _real_shards(original: Any) -> property:
    def shards(strategy: Any) -> Any:
        job = _job_of(strategy)
        return {"num_replicas": job.world_size, "rank": job.rank} if job else original.fget(strategy)

    return property(shards)


def _own_device(original: Any) -> property:
    def device(strategy: Any) -> Any:
        job = _job_of(strategy)
        devices = strategy.parallel_devices
        if not job or job.local_rank < len(devices):
            return original.fget(strategy)
        return job.device if job.device.type == devices[0].type else devices[0]

    return property(device)
