"""How a rank leaves its job: it tells the others, stays while it relays for them, and leaves none waiting."""

import functools
import sys
import threading
import time
from collections.abc import Hashable
from datetime import timedelta

from .._base import exit_hooks, python_internals
from .._base.debug import swallow
from .._base.errors import RankLost
from .._base.remote_errors import is_peer_gone, trace_of
from .._base.text import listed, name_ranks, warn
from .._devices import accelerators, torch_private
from .._watch import progress
from . import identity
from .protocol.deadlock import Lookout
from .protocol.messages import FinalCount, JobFailure
from .protocol.tree import Tree

_LAST_THREADS = 2.0  # how long a finished script's threads may run before the other ranks hear of them
_UNUSED_TAG = 2**31 - 1  # for a receive that no send will ever match


def watch_ending(tree: Tree) -> None:
    def watch_main_thread() -> None:
        # An exit handler would come too late: Python first waits for all other threads, which may take for ever.
        main = threading.main_thread()
        while not python_internals.is_shutting_down():
            main.join(1)
        exit_hooks.look_for_failure()
        time.sleep(_LAST_THREADS)
        names = [each.name for each in threading.enumerate() if not each.daemon and each is not main]
        if names and not exit_hooks.has_failed():
            how = f"its script has finished, and only these threads keep it running: {listed(names)}."
            tree.post(functools.partial(tree.leave, {tree.rank: how}, but_for_threads=True))

    exit_hooks.on_failure(lambda error: _announce(tree, error))
    exit_hooks.at_exit(lambda: _linger(tree))
    threading.Thread(target=watch_main_thread, name="nodewise-exit", daemon=True).start()


def leave(tree: Tree, error: BaseException | None) -> None:
    how = "it has finished. Every rank must make the same collective calls."
    if error:
        how = f"it shut down while handling:\n{trace_of(error)}"
    tree.finished = True
    tree.post(tree.leave, {tree.rank: how})


def _announce(tree: Tree, error: BaseException) -> None:
    """Tell the others why this rank is ending, unless it is only a victim."""
    trace = trace_of(error)
    if is_peer_gone(error) and tree.failed.wait(1) and tree.failure and not _script_knows(tree):
        warn(f"the error above follows from this: {tree.failure.message}")
    message = f"rank {tree.rank} on {tree.host} failed:\n{trace}"
    tree.post(tree.fail, JobFailure(message, tree.rank, tree.host))


def _script_knows(tree: Tree) -> bool:
    """Whether the main thread has had a `RankLost` for the job's failure."""
    return bool(tree.failure and tree.failure.rank in tree.told)


def _linger(tree: Tree) -> None:
    """Stay until the ranks that this one relays for have finished too."""
    if not exit_hooks.has_failed():
        if not tree.finished:
            leave(tree, None)
        tree.post(tree.end, {group: FinalCount(tree.rank, count) for group, count in _nccl_counts().items()})
        if not tree.idle.wait(0.5):
            hang_up_torch()
            with progress.waiting_for_others:
                tree.idle.wait()
    tree.close()


def hang_up_torch() -> None:
    """Close torch's connections, so that a rank in a collective that we will never make does not wait for us."""
    dist = identity.live_group()
    if not dist:
        return
    torch = sys.modules["torch"]
    # Destroying a group closes nothing while DDP holds it. But gloo closes them all when a receive times out.
    for group in torch_private.process_groups():
        with swallow(Exception):
            if group.size() > 1 and "gloo" in dist.get_backend_config(group):
                peer = (group.rank() + 1) % group.size()
                group.recv([torch.zeros(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def _nccl_counts() -> dict[Hashable, int]:
    """How many collectives this rank has begun in each NCCL group. Nothing, if torch no longer tells."""
    counts: dict[Hashable, int] = {}
    if not identity.live_group():
        return counts
    for group in torch_private.process_groups():
        with swallow(Exception):
            accelerator = accelerators.of_group(group)
            count = accelerator.collectives_begun(group)
            if accelerator.is_asynchronous and count is not None:
                counts[group.group_name, group.size()] = count
    return counts


def _deserter(tree: Tree, hosts: list[str]) -> JobFailure | None:
    """A rank that ended without making a collective that this one has begun. NCCL would wait for its timeout."""
    if not tree.ended:
        return None
    for group, begun in _nccl_counts().items():
        if group not in tree.ended:
            continue
        rank, made = tree.ended[group]
        if begun > made:
            message = (
                f"{name_ranks([rank], hosts)} has finished after {made} of torch's collectives, so it will never "
                f"make number {made + 1}. Every rank must make the same collective calls: look for a loop whose "
                "length differs by rank."
            )
            return JobFailure(message, rank, hosts[rank])
    return None


def _gpus_are_idle() -> bool:
    """Some versions of torch count sends and receives too, so counts can differ with nothing left waiting."""
    with swallow(Exception):
        return accelerators.gpu().is_idle()
    return False


def arm_watchdog(tree: Tree, hosts: list[str], patience: float) -> None:
    """End this rank if it would otherwise wait, in code that is not ours, for a rank that is gone."""

    lookout = Lookout(tree)

    def watch() -> None:
        while not tree.failed.wait(1) and not tree.finished:
            lookout.look()
            failure = _deserter(tree, hosts)
            if failure:
                time.sleep(patience)
                if not tree.finished and not _gpus_are_idle():
                    end(failure)
        time.sleep(patience)
        if tree.failure and not _script_knows(tree) and not tree.finished:
            end(tree.failure)

    def end(failure: JobFailure) -> None:
        try:
            warn(
                f"rank {tree.rank} on {tree.host} is exiting, {patience:g} s after it learnt this "
                f"(nw.init's watchdog): {failure.message}"
            )
            exit_hooks.note_failure(RankLost(failure.message, failure.rank, failure.host))
        finally:
            exit_hooks.exit_now(1)

    threading.Thread(target=watch, name="nodewise-watchdog", daemon=True).start()
