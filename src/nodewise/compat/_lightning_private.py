"""Every private name of Lightning that nodewise uses. `tests/compat/test_trainers.py` fails when one changes.

Lightning is never imported here. A `package` is the name of one of `PACKAGES` that the script has imported.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from .._base.debug import swallow
from .._base.features import Feature

# Lightning is published under two sets of names, whose classes are distinct.
FABRICS = "lightning.fabric", "lightning_fabric"
TRAINERS = "lightning.pytorch", "pytorch_lightning"
PACKAGES = *FABRICS, *TRAINERS

Wrapper = Callable[[Any], Any]  # It takes a method, and gives the one to put in its place.

_SPARING_LOADERS = Feature("lightning", "a loader from nw.prepare needs use_distributed_sampler=False")
_KEEPING_LOADERS = Feature("lightning", "a loader from nw.prepare must not be given to setup_dataloaders")
_REFUSING_SPAWN = Feature("lightning", "strategies that start their own processes are not refused")
_INSIDE_EPOCHS = Feature(
    "lightning", "NodewiseCallback stops only between epochs, and only there do checkpoints resume exactly"
)
_RESUMING_BY_DEFAULT = Feature("lightning", 'a requeued job resumes only if fit() is given ckpt_path="last"')

_COUNTERS = "ready", "started", "processed", "completed"
_LOOP_NAMES = (
    "fit_loop._data_fetcher",
    "fit_loop._should_accumulate",
    "fit_loop._restarting",
    "fit_loop._load_combined_loader_states",
    "fit_loop.epoch_progress.current.processed",
    "fit_loop.epoch_loop._num_ready_batches_reached",
    *(f"fit_loop.epoch_loop.batch_progress.current.{name}" for name in _COUNTERS),
)


def find(package: str, path: str) -> Any:
    return _follow(sys.modules[package], path)


def _follow(start: Any, path: str) -> Any:
    return functools.reduce(getattr, path.split("."), start)


def _has(start: Any, *paths: str) -> bool:
    with swallow(AttributeError):
        for path in paths:
            _follow(start, path)
        return True
    return False


def _wrap(package: str, path: str, wrapper: Wrapper) -> bool:
    """False if there is no such method."""
    if not _has(sys.modules[package], path):
        return False
    owner, _, name = path.rpartition(".")
    setattr(find(package, owner), name, wrapper(find(package, path)))
    return True


def wrap_strategy_choice(package: str, wrapper: Wrapper) -> bool:
    """The method takes a connector, and gives what `strategy="auto"` means. Returns whether it was found."""
    if package in FABRICS:
        connector = "connector._Connector"
    else:
        connector = "trainer.connectors.accelerator_connector._AcceleratorConnector"
    return _wrap(package, f"{connector}._choose_strategy", wrapper)


def wrap_sampler_check(package: str, wrapper: Wrapper) -> None:
    """The method takes a Trainer's connector and a loader, and says whether that needs a distributed sampler."""
    path = "trainer.connectors.data_connector._DataConnector._requires_distributed_sampler"
    if not _wrap(package, path, wrapper):
        _SPARING_LOADERS.turn_off()


def wrap_loader_setup(package: str, wrapper: Wrapper) -> None:
    """The method takes a Fabric and a loader, and gives the loader to use."""
    if not _wrap(package, "Fabric._setup_dataloader", wrapper):
        _KEEPING_LOADERS.turn_off()


def wrap_launcher_choice(package: str, wrapper: Wrapper) -> None:
    """The method takes a DDP strategy, and sets up the way that it starts its processes."""
    if not _wrap(package, "strategies.DDPStrategy._configure_launcher", wrapper):
        _REFUSING_SPAWN.turn_off()


def own_start_method(strategy: Any) -> str | None:
    """How the strategy would fork or spawn its ranks. None if it leaves that to the environment."""
    if not hasattr(strategy, "_start_method"):
        _REFUSING_SPAWN.turn_off()
        return None
    return None if strategy._start_method == "popen" else str(strategy._start_method)


def wrap_loader_preparation(package: str, wrapper: Wrapper) -> None:
    """The method takes a Trainer's connector, a loader, `shuffle` and `mode`, and gives the loader to use."""
    path = "trainer.connectors.data_connector._DataConnector._prepare_dataloader"
    if not (_has_prefetcher(package) and _wrap(package, path, wrapper)):
        _INSIDE_EPOCHS.turn_off()


def _has_prefetcher(package: str) -> bool:
    with swallow(AttributeError, TypeError):
        fetcher = find(package, "loops.fetchers._PrefetchDataFetcher")()
        return _has(fetcher, "length", "prefetch_batches")
    return False


def sees_inside_epochs(trainer: Any) -> bool:
    """Whether the functions from here to `set_batches_begun` may be called."""
    if not _has(trainer, *_LOOP_NAMES):
        _INSIDE_EPOCHS.turn_off()
    return _INSIDE_EPOCHS.is_on()


def is_accumulating(trainer: Any) -> bool:
    return bool(trainer.fit_loop._should_accumulate())


def is_at_last_batch(trainer: Any) -> bool:
    return bool(trainer.is_last_batch or trainer.fit_loop.epoch_loop._num_ready_batches_reached())


def is_prefetching(trainer: Any) -> bool:
    """It takes one batch ahead from a loader with no length, to learn which batch is the last."""
    fetcher = trainer.fit_loop._data_fetcher
    return fetcher.length is None and hasattr(fetcher, "prefetch_batches")


def epoch_of_data(trainer: Any) -> int:
    """`current_epoch` is one too low while a run that was saved at an epoch's end fetches its first batch."""
    return int(trainer.fit_loop.epoch_progress.current.processed)


def always_load_loaders(trainer: Any) -> None:
    """It would leave out the loaders' states if the checkpoint is from an epoch's end."""
    loop = trainer.fit_loop

    def load() -> None:
        was_restarting = loop._restarting
        loop._restarting = True
        type(loop)._load_combined_loader_states(loop)
        loop._restarting = was_restarting

    loop._load_combined_loader_states = load


def end_restart(trainer: Any) -> None:
    """It would not step a ReduceLROnPlateau at the end of the epoch in which it resumed."""
    trainer.fit_loop._restarting = False


def set_batches_begun(trainer: Any, batches: int) -> None:
    """Set the count by which the trainer ends this epoch."""
    counters = trainer.fit_loop.epoch_loop.batch_progress.current
    shift = batches - counters.ready
    for name in _COUNTERS:
        setattr(counters, name, getattr(counters, name) + shift)


def resume_from(trainer: Any, path: str | None, check: Callable[[str], None]) -> None:
    """Make the `fit` that is being set up resume from `path`, if there is one. `check` sees the file first.

    It overrides the script's `ckpt_path`, from which this job's own checkpoint descends.
    """
    if not _has(trainer, "_checkpoint_connector.resume_start"):
        _RESUMING_BY_DEFAULT.turn_off()
        return
    connector = trainer._checkpoint_connector

    def resume_start(given: Any = None, *args: Any, **options: Any) -> None:
        del connector.resume_start  # That uncovers the class's own method.
        chosen = path or given
        if chosen:
            check(str(chosen))
        connector.resume_start(chosen, *args, **options)

    connector.resume_start = resume_start


def wrap_skipped_validation(package: str, wrapper: Wrapper) -> None:
    """The method takes an evaluation loop, and passes over a validation at a resume. Older versions run it."""
    _wrap(package, "loops._EvaluationLoop.increment_progress_to_evaluation_end", wrapper)


def wrap_search_for_last(package: str, wrapper: Wrapper) -> None:
    """The method takes a ModelCheckpoint and a trainer, and gives the files that `ckpt_path="last"` may mean."""
    if not _wrap(package, "callbacks.ModelCheckpoint._find_last_checkpoints", wrapper):
        _RESUMING_BY_DEFAULT.turn_off()


def write_files_with(trainer: Any, write_whole: Callable[[str, Callable[[str], object]], None]) -> bool:
    """Have each checkpoint go through `write_whole`. False if the strategy or a plugin has a way of its own."""
    strategy = trainer.strategy
    plugin = strategy.checkpoint_io
    is_usual_strategy = type(strategy).save_checkpoint.__qualname__ == "Strategy.save_checkpoint"
    if not (is_usual_strategy and type(plugin).__name__ == "TorchCheckpointIO"):
        return False

    def save_checkpoint(checkpoint: Any, path: Any, *args: Any, **options: Any) -> None:
        write_whole(
            str(path), lambda name: type(plugin).save_checkpoint(plugin, checkpoint, name, *args, **options)
        )

    plugin.save_checkpoint = save_checkpoint
    return True
