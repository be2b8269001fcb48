"""Notices from another node that the launcher's node is lost. Nothing else would then end the job."""

import os
import signal
import time
from collections.abc import Callable

from ..._base import sockets
from ..._base.debug import swallow

_FIRST_TO_LOOK = 4  # nodes. Each further group of that many waits longer, so that few ask Slurm at once.


def start(launcher: sockets.Endpoint, turn: int) -> None:
    """It is a process, because the agent must have one thread and can block on its output.

    It is not left as the agent's child, because the agent ends all its descendants after each attempt.
    """
    agent = os.getpid()
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        if not os.fork():
            os.setsid()
            for fd in range(3):  # srun waits for all who hold its streams
                os.dup2(os.open(os.devnull, os.O_RDWR), fd)
            _watch(launcher, turn, agent)
    finally:
        os._exit(0)


def _watch(launcher: sockets.Endpoint, turn: int, pid: int) -> None:
    import psutil

    agent = psutil.Process(pid)
    places = [(host, launcher.port) for host in sockets.routes(launcher.names)]

    def answers() -> bool:
        with swallow(OSError):
            sockets.connect(address[0], launcher.port, 2).close()
            return True
        return False

    while agent.is_running():
        try:
            lifeline = sockets.reach(places)
        except ConnectionRefusedError:
            return
        except OSError:
            return _watch_unreached([host for host, _ in places], turn, agent.kill)
        with lifeline:
            address = lifeline.getpeername()
            if not sockets.is_lost_with(lifeline):
                return
        _requeue_in_turn(turn, answers)
        if not answers():
            agent.send_signal(signal.SIGKILL)  # its reaper ends the ranks
            return


def _watch_unreached(hosts: list[str], turn: int, end_agent: Callable[[], object]) -> None:
    """Either node was lost as this one started. Or a firewall guards the launcher's port, and then nothing may end."""
    from ..._watch import lost_node

    def is_back() -> bool:
        return any(map(lost_node.answers, hosts))

    _requeue_in_turn(turn, is_back)
    if not is_back() and lost_node.is_cut_off():
        end_agent()


def _requeue_in_turn(turn: int, is_back: Callable[[], bool]) -> None:
    from ..._watch.lost_node import requeue_if_first_node_is_lost

    time.sleep(30 * (turn // _FIRST_TO_LOOK))
    requeue_if_first_node_is_lost(turn=turn % _FIRST_TO_LOOK, is_back=is_back)
