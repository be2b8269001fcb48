"""`prepare`: makes a single-process script's model and loaders right for this job."""

import secrets
from typing import TYPE_CHECKING, Any

from .._base.arguments import require
from .._base.text import warn
from .._collective import session
from .._collective.alone import is_alone
from .._collective.protocol.rounds import to_all
from .init import current_job, init

if TYPE_CHECKING:
    import torch
    from torch.utils.data import DataLoader


def prepare(*objects: Any, even: bool = True, split: bool = True) -> Any:
    """Return the objects ready for this job: one for one, a tuple for several. Every rank must call it.

    Modules go to the device and into DDP. Frozen ones are only moved, and DDP and FSDP modules pass through.
    DataLoaders give this rank's share, on the device; `batch_size` is per rank. Shares are padded to one
    length, unless `even=False`, which gives each sample exactly once. `split=False` is for a loader that
    already gives each rank its own share. Anything else passes through.

    It calls `init()` if the script has not. Inside `alone()` nothing is sharded or wrapped.
    """
    torch = require("torch", "torch", "nw.prepare")
    job = current_job()
    if job is None and not is_alone():
        job = init()
    device = torch.device(job.device if job else "cpu")
    prepared = []
    for each in objects:
        if isinstance(each, torch.nn.Module):
            each = _module(each, device)
        elif isinstance(each, torch.utils.data.DataLoader):
            each = prepare_loader(each, device, even=even, split=split)
        elif isinstance(each, list | tuple | dict):
            inside = each.values() if isinstance(each, dict) else each
            if any(isinstance(item, torch.nn.Module | torch.utils.data.DataLoader) for item in inside):
                warn(
                    f"prepare() does not look inside a {type(each).__name__}, so the modules and loaders in it "
                    "are unchanged. Give each as an argument of its own: nw.prepare(model, loader)."
                )
        prepared.append(each)
    return prepared[0] if len(prepared) == 1 else tuple(prepared)


def _module(module: "torch.nn.Module", device: "torch.device") -> "torch.nn.Module":
    from .ddp import DistributedDataParallel, guard_frozen, is_parallel, release

    # A module that is in our DDP already keeps its guards, because what was frozen is still not averaged.
    if not isinstance(module, DistributedDataParallel):
        release(module)
    if is_parallel(module):
        return module
    module = module.to(device)
    if is_alone():
        return module
    if session.current().world_size > 1:
        guard_frozen(module)
    if not any(each.requires_grad for each in module.parameters()):
        return module
    # DDP's own broadcast would wait out the group's timeout for a rank that is lost or elsewhere.
    session.current().exchange("prepare(module)", None)
    return DistributedDataParallel(module, device)


def prepare_loader(
    loader: "DataLoader[Any]", device: "torch.device", *, even: bool, split: bool
) -> "DataLoader[Any]":
    import torch

    from .data.agreement import compare
    from .data.loader import PreparedLoader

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
    prepared = PreparedLoader(
        loader, rank=ranks.rank, world_size=ranks.world_size, device=device, even=even, split=split, seed=seed
    )
    prepared._agree(ranks, name)
    return prepared
