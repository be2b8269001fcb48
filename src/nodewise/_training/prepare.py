"""`prepare`: makes a single-process script's model and loaders right for this job."""

import copy
import functools
import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._base.arguments import require
from .._base.errors import BadValue
from .._collective import session
from .._collective.alone import is_alone
from .._collective.protocol.rounds import to_all
from .init import current_job, init

if TYPE_CHECKING:
    import torch
    from torch.utils.data import DataLoader


def prepare(*objects: Any, even: bool = True, split: bool = True, mesh: Any = None) -> Any:
    """Return the objects ready for this job: one for one, a tuple for several. Every rank must call it.

    Modules go to the device and into DDP. Frozen ones are only moved, and DDP and FSDP modules pass through.
    DataLoaders give this rank's share, on the device; `batch_size` is per rank. Shares are padded to one
    length, unless `even=False`, which gives each sample exactly once. `split=False` is for a loader that
    already gives each rank its own share. Lists, tuples and dicts are looked into. A dataset or an iterator is
    refused, and anything else passes through.

    `mesh` is the part of a `DeviceMesh` over which the data is split and the gradients are averaged. Ranks with
    the same place in theirs get the same batches. Tensor and pipeline parallelism need it.

    It calls `init()` if the script has not. Inside `alone()` nothing is sharded or wrapped.
    """
    torch = require("torch", "torch", "nw.prepare")
    job = current_job()
    if job is None and not is_alone():
        job = init()
    device = torch.device(job.device if job else "cpu")
    if is_alone():
        mesh = None
    from . import updates
    from .data.libraries import as_loader

    def ready(each: Any) -> Any:
        if isinstance(each, torch.nn.Module):
            module = _module(each, device, mesh)
            updates.watch(module)
            return module
        if isinstance(each, list | tuple | dict):
            return _inside(each, ready)
        loader = as_loader(each)
        if loader is None:
            return each
        return prepare_loader(loader, device, even=even, split=split, mesh=mesh)

    prepared = [ready(each) for each in objects]
    return prepared[0] if len(prepared) == 1 else tuple(prepared)


def _inside(container: Any, ready: Callable[[Any], Any]) -> Any:
    """A container of the same type, or the same one if nothing in it needed preparing."""
    before = list(container.values() if isinstance(container, dict) else container)
    after = [ready(item) for item in before]
    if all(old is new for old, new in zip(before, after, strict=True)):
        return container
    if isinstance(container, dict):
        mapping = copy.copy(container)
        mapping.update(zip(container, after, strict=True))
        return mapping
    return getattr(container, "_make", type(container))(after)  # A named tuple is not made from one iterable.


def _module(module: "torch.nn.Module", device: "torch.device", mesh: Any) -> "torch.nn.Module":
    from .ddp import DistributedDataParallel, guard_frozen, is_data_parallel, release, sharded_parameters
    from .mesh import average_gradients, group_of, share_in

    # A module that is in our DDP already keeps its guards, because what was frozen is still not averaged.
    if not isinstance(module, DistributedDataParallel):
        release(module)
    if is_data_parallel(module):
        return module
    sharded = sharded_parameters(module)
    if sharded:
        if mesh is not None and share_in(mesh)[1] > 1 and not _spans(sharded, mesh):
            average_gradients(module, group_of(mesh))
        return module
    module = module.to(device)
    if is_alone():
        return module
    if session.current().world_size > 1:
        guard_frozen(module)
    is_trained = any(each.requires_grad for each in module.parameters())
    if not is_trained and mesh is None:
        return module
    # DDP's own broadcast would wait out the group's timeout for a rank that is lost or elsewhere.
    session.current().exchange("prepare(module)", None)
    group = None if mesh is None else group_of(mesh)  # A frozen stage takes part too.
    return DistributedDataParallel(module, device, group) if is_trained else module


def _spans(parameters: list[Any], mesh: Any) -> bool:
    """Whether they are laid out over the data's ranks already, so that their gradients are the script's affair."""
    ranks = set(mesh.mesh.flatten().tolist())
    meshes = {each.device_mesh for each in parameters}
    return any(len(ranks.intersection(own.mesh.flatten().tolist())) > 1 for own in meshes)


def prepare_loader(
    loader: "DataLoader[Any]", device: "torch.device", *, even: bool, split: bool, mesh: Any = None
) -> "DataLoader[Any]":
    import torch

    from .data.agreement import compare
    from .data.loader import PreparedLoader
    from .mesh import check_peers, share_in

    if isinstance(loader, PreparedLoader):
        return loader
    ranks = session.current()
    ranks.read_attachments_with(compare)
    # This is the only draw. It is made where torch's loader would make it, so that the script's seed decides.
    generator = getattr(loader.sampler, "generator", None)
    if not isinstance(generator, torch.Generator):
        generator = loader.generator or torch.default_generator
    seed = int(torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator))
    from_rank_0 = to_all(lambda values: values[0])
    seed, name = ranks.exchange("prepare(loader)", (seed, secrets.token_hex(4)), from_rank_0)
    shares = list(range(ranks.world_size))
    if mesh is not None:
        shares = ranks.together("prepare(mesh)", lambda: share_in(mesh), to_all(_shares))
    prepared = PreparedLoader(
        loader,
        rank=shares[ranks.rank],
        world_size=max(shares) + 1,
        device=device,
        even=even,
        split=split,
        seed=seed,
        shares=shares,
    )
    # A script that splits the data itself, among fewer ranks than there are, has thought of its mesh.
    replicas = getattr(loader.sampler, "num_replicas", None)
    is_scripts_affair = not split if replicas is None else replicas < ranks.world_size
    if ranks.world_size > 1 and (mesh is not None or not is_scripts_affair):
        prepared._check_peers = functools.partial(check_peers, shares, has_mesh=mesh is not None)
    prepared._agree(ranks, name)
    return prepared


def _shares(places: list[tuple[int, int]]) -> list[int]:
    """From each rank's number in its mesh, and that mesh's size."""
    for rank, (_, size) in enumerate(places):
        if size != places[0][1]:
            raise BadValue(
                f"The mesh= given to prepare() has {places[0][1]} rank(s) on rank 0, but {size} on rank {rank}. Name "
                "the same dimensions on every rank."
            )
    return [number for number, _ in places]
