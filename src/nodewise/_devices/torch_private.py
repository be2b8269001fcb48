"""Every private name of torch that nodewise uses. `tests/devices/test_torch_private.py` fails when one changes.

Importing this module does not import torch. Each function is called only once the script has.
"""

import contextlib
import functools
import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from .._base.debug import note_swallowed, swallow
from .._base.errors import NodewiseError
from .._base.features import Feature
from .._base.variables import Env
from .new_groups import NewGroups
from .protocol import GroupCounts

# What torch imports when the first optimizer is made, which takes seconds.
SLOW_IMPORTS = "torch._dynamo", "torch.distributed.tensor"
# The file in which a thread waits for one of torch's collectives.
COLLECTIVES_FILE = os.path.join("torch", "distributed", "distributed_c10d.py")
# The child under which torch.compile holds a module.
COMPILED_CHILD = "_orig_mod"
# The child under which activation checkpointing holds a module.
RECOMPUTED_CHILD = "_checkpoint_wrapped_module"


def _torch() -> Any:
    import torch

    return torch


# Process groups


def _c10d() -> Any:
    return _torch().distributed.distributed_c10d


_GROUPS = Feature(
    "torch",
    "a rank that waits in a collective for one that has finished does so until the group's timeout",
    lambda: _c10d()._world.pg_map is not None,
)
_STORE = Feature(
    "torch",
    "ranks cannot meet through a group that the script started, and meet where their launcher says",
    lambda: _c10d()._get_default_store,
)
_SEQUENCE_NUMBERS = Feature(
    "torch",
    "the ranks' counts of torch's collectives are not compared",
    lambda: _torch().distributed.ProcessGroup._get_sequence_number_for_group,
)


def process_groups() -> list[Any]:
    """All the live groups of this rank."""
    return list(_c10d()._world.pg_map) if _GROUPS.is_on() else []


def default_store() -> Any:
    """The store of the default group, which must have been started. It is None if torch does not tell."""
    return _c10d()._get_default_store() if _STORE.is_on() else None


def sequence_number(group: Any) -> int | None:
    """How many collectives this rank has begun in the group."""
    return int(group._get_sequence_number_for_group()) if _SEQUENCE_NUMBERS.is_on() else None


# The flight recorder

_DUMPS = {"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}
_RECORD_SIZE = "TORCH_FR_BUFFER_SIZE"
_OLD_RECORD_SIZE = "TORCH_NCCL_TRACE_BUFFER_SIZE"


def record_size(env: Env) -> dict[str, str]:
    """What to add to these variables for a record to be kept, which older releases of torch do not do by default."""
    if _RECORD_SIZE in env or _OLD_RECORD_SIZE in env:
        return {}
    return {_record_size_variable(): "2000"}


@functools.cache
def _record_size_variable() -> str:
    """torch 2.8 renamed it, and since then each rank warns of the old name."""
    from importlib import metadata

    with swallow(metadata.PackageNotFoundError, ValueError):
        major, minor = metadata.version("torch").split(".")[:2]
        if (int(major), int(minor)) < (2, 8):
            return _OLD_RECORD_SIZE
    return _RECORD_SIZE


def _dump_function(backend: str) -> Any:
    return getattr(_torch()._C._distributed_c10d, _DUMPS[backend], None)


def _has_recorders() -> bool:
    """A build without NCCL has no recorder for it, and the older releases have none for gloo."""
    torch = _torch()
    if torch.distributed.is_nccl_available() and not _dump_function("nccl"):
        return False
    return bool(_dump_function("gloo") or torch.__version__ < "2.8")


_RECORDER = Feature("torch", "DDP's waits count as computing, and slow ranks may go unnamed", _has_recorders)


def _begun_on(device_type: str, group: Any) -> int | None:
    """Each backend of a group has its own count, and its own entry in a record."""
    with swallow(
        AttributeError, RuntimeError
    ):  # The group may have no such backend, or that may keep no count.
        return sequence_number(group._get_backend(_torch().device(device_type)))
    return None


_GROUP_MAKER = "_new_process_group_helper"
_NEW_GROUPS = {
    "gloo": NewGroups(functools.partial(_begun_on, "cpu"), _GROUP_MAKER, longest=0.5),
    # NCCL connects a group's ranks between counting its first collective and recording it.
    "nccl": NewGroups(functools.partial(_begun_on, "cuda"), _GROUP_MAKER, longest=60),
}
_latest_records: dict[tuple[str, bool], bytes] = {}


def _flight_record(backend: str, *, with_entries: bool) -> dict[str, Any]:
    """While it cannot be read safely, the latest reading stands."""
    dump = _dump_function(backend) if _RECORDER.is_on() else None
    if dump is None:
        return {}
    only_active = False
    if not _NEW_GROUPS[backend].may_be_adding(process_groups()):
        _latest_records[backend, with_entries] = dump(with_entries, only_active)
    return dict(json.loads(_latest_records.get((backend, with_entries), b"{}")))


@contextlib.contextmanager
def _reading_record() -> Iterator[None]:
    """The record's arguments and fields are private too, and show only when it is read."""
    try:
        yield
    except (KeyError, TypeError) as error:
        note_swallowed(error)
        _RECORDER.turn_off()


def recorded_counts(backend: str) -> list[GroupCounts]:
    with _reading_record():
        groups = _flight_record(backend, with_entries=False).get("pg_status", {})
        return [
            GroupCounts(
                begun=int(group["last_enqueued_collective"]),
                ended=int(group["last_completed_collective"]),
                started=int(group["last_started_collective"]),
            )
            for group in groups.values()
        ]
    return []


def recorded_names(backend: str) -> list[str] | None:
    """Those of the finished collectives in the record, or None if it has no entries at all."""
    with _reading_record():
        entries = _flight_record(backend, with_entries=True).get("entries")
        if entries:
            return [entry["profiling_name"] for entry in entries if entry["retired"]]
    return None


# DistributedDataParallel


def _has_bucket_methods() -> bool:
    torch = _torch()
    reducer = torch.distributed.Reducer
    return (
        hasattr(reducer, "_push_all_rebuilt_params")
        and hasattr(reducer, "_rebuild_buckets")
        and hasattr(torch.nn.parallel.DistributedDataParallel, "_build_params_for_reducer")
    )


_FIXED_BUCKETS = Feature(
    "torch",
    "the first step after a resume may round its sums of gradients otherwise than an unbroken run",
    _has_bucket_methods,
)


def _engine() -> Any:
    return _torch().autograd.Variable._execution_engine


AFTER_BACKWARD = Feature(
    "torch",
    "a GPU's computing is not told apart from its waiting for the others",
    lambda: _engine().queue_callback,
)


def after_backward(callback: Callable[[], None]) -> None:
    """Inside a backward pass, have this called at its end. It needs `AFTER_BACKWARD`.

    Callbacks run in order, and one may add another. With its last gradient DDP adds one, which waits for the buckets.
    """
    _engine().queue_callback(callback)


class FixedBuckets:
    """A mixin for torch's DDP, which lays the gradient buckets out before the first step instead of after it."""

    reducer: Any

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        if _FIXED_BUCKETS.is_on():
            self.reducer._push_all_rebuilt_params()
            self._has_rebuilt_buckets = self.reducer._rebuild_buckets()

    def _build_params_for_reducer(self) -> tuple[list[Any], list[Any]]:
        parameters, are_sparse = super()._build_params_for_reducer()  # type: ignore[misc]
        if not _FIXED_BUCKETS.is_on():
            return parameters, are_sparse
        # The last layer comes first, as its gradients do, so that sending them still overlaps the backward pass.
        return parameters[::-1], are_sparse[::-1]


# Loaders


def _worker_module() -> Any:
    """The module whose global `get_worker_info` returns."""
    return sys.modules[_torch().utils.data.get_worker_info.__module__]


HIDING_WORKERS = Feature(
    "torch",
    "every rank reads all the shards of a stream from datasets",
    lambda: hasattr(_worker_module(), "_worker_info"),
)
_FORGETTING_WORKERS = Feature(
    "torch",
    "a prepared loader starts its workers anew for each pass, in spite of persistent_workers",
    lambda: "_iterator" in vars(_torch().utils.data.DataLoader(())),
)


@contextlib.contextmanager
def outside_worker() -> Iterator[None]:
    """In this block `get_worker_info` returns None, also in a loader's worker. It needs `HIDING_WORKERS`."""
    module = _worker_module()
    info = module._worker_info
    module._worker_info = None
    try:
        yield
    finally:
        module._worker_info = info


def forget_workers(loader: Any) -> None:
    """Keep a shallow copy of a loader from using the persistent workers of its original."""
    if loader.persistent_workers and not _FORGETTING_WORKERS.is_on():
        vars(loader)["persistent_workers"] = False
    vars(loader)["_iterator"] = None


# Modules


def _has_load_hooks() -> bool:
    module = _torch().nn.Module()
    names = "_load_from_state_dict", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"
    return all(hasattr(module, name) for name in names)


_LOAD_HOOKS = Feature(
    "torch", "a resume holds a second copy of each model in memory, and is slower", _has_load_hooks
)
_LAYER_VERSIONS = Feature(
    "torch",
    "checkpoints leave out the versions of a model's layers, and take its state_dict() for a plain dict",
    lambda: hasattr(_torch().nn.Module().state_dict(), "_metadata"),
)


# The hooks of these change no value. FSDP2's put the shards in place, as its state_dict() has done already, and pad a
# tensor that has replaced one. Those of activation checkpointing rename keys.
_WITH_HARMLESS_HOOKS = (
    "torch.distributed.fsdp._fully_shard.",
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
)


def _may_change_values(hooks: dict[int, Any]) -> bool:
    homes = (getattr(hook, "__module__", None) or "" for hook in hooks.values())
    return not all(home.startswith(_WITH_HARMLESS_HOOKS) for home in homes)


def may_see_state_first(module: Any) -> bool:
    """Whether code that is not torch's own may get a module's state before its tensors are filled from it."""
    if not _LOAD_HOOKS.is_on():
        return True
    is_torchs = type(module)._load_from_state_dict.__module__.startswith("torch.nn.")
    return not is_torchs or _may_change_values(module._load_state_dict_pre_hooks)


def may_act_after_loading(module: Any) -> bool:
    return not _LOAD_HOOKS.is_on() or _may_change_values(module._load_state_dict_post_hooks)


_OPTIMIZER_HOOKS = "_optimizer_load_state_dict_pre_hooks", "_optimizer_load_state_dict_post_hooks"


def takes_state_unseen(optimizer: Any) -> bool:
    """Whether loading only stores the tensors that it is given. If torch does not tell, it is taken not to."""
    methods = type(optimizer).load_state_dict, type(optimizer).__setstate__
    is_torchs = all(method.__module__.startswith("torch.optim.") for method in methods)
    is_patched = "load_state_dict" in vars(optimizer)
    return (
        is_torchs and not is_patched and not any(getattr(optimizer, name, True) for name in _OPTIMIZER_HOOKS)
    )


def has_layer_versions(state: object) -> bool:
    """Only a module's `state_dict()` has them."""
    return _LAYER_VERSIONS.is_on() and hasattr(state, "_metadata")


def layer_versions(state: object) -> Any:
    return getattr(state, "_metadata", None)


def set_layer_versions(state: Any, versions: Any) -> None:
    state._metadata = versions


# Gradients

_WRITES = Feature(
    "torch",
    "a save includes gradients that a step has used, and is larger",
    lambda: _torch().empty(0)._version == 0,
)


def writes_to(tensor: Any) -> int | None:
    """How often it has been changed in place, if torch tells."""
    return int(tensor._version) if _WRITES.is_on() and not tensor.is_inference() else None


_BACKWARD_NUMBERS = Feature(
    "torch",
    "a loader tells which of its batches still wait only by the optimizer's steps",
    lambda: _torch()._C._current_graph_task_id() is not None,
)


def backward_number() -> int | None:
    """Inside a hook, a number that only this backward pass has, if torch tells."""
    return int(_torch()._C._current_graph_task_id()) if _BACKWARD_NUMBERS.is_on() else None


def holds_unreduced_gradients(model: Any) -> bool:
    """Whether FSDP2 keeps gradients back, as after set_requires_gradient_sync(False). They are in no `grad`."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for module in model.modules() if fsdp else ():
        if fsdp and isinstance(module, fsdp.FSDPModule):
            state = module._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            held_back = (group for group in groups if group and not group.reduce_grads)
            for parameter in (parameter for group in held_back for parameter in group.fsdp_params):
                whole = getattr(parameter, "_unsharded_param", None)
                if (
                    parameter.unsharded_accumulated_grad is not None
                    or getattr(whole, "grad", None) is not None
                ):
                    return True
    return False


# Tensors. Nothing can stand in for these, so a tensor that needs a missing one is refused.


def _method(tensor: Any, name: str, kind: str) -> Any:
    if not hasattr(tensor, name):
        raise NodewiseError(
            f"torch {_torch().__version__} lacks {name}, without which nodewise cannot save or load a {kind} tensor. "
            "Upgrade nodewise, or install an older torch."
        )
    return getattr(tensor, name)


def sparse_parts(tensor: Any) -> tuple[Any, Any]:
    """The indices and the values as they are. The public methods need them coalesced, which would round."""
    return _method(tensor, "_indices", "sparse")(), _method(tensor, "_values", "sparse")()


def own_chunk(tensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The offset and the shape of this rank's part of a DTensor, as torch.distributed.checkpoint asks for them."""
    (chunk,) = _method(tensor, "__create_chunk_list__", "sharded")()
    return tuple(chunk.offsets), tuple(chunk.sizes)
