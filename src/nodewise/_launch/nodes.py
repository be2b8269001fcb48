"""The launcher's agents, one on each node: starts them, carries messages both ways, and notices when one is gone."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from queue import SimpleQueue
from typing import IO, Literal

from .._base import sockets
from .._base.debug import swallow
from .._base.processes import end_tree, signal_group
from .._base.waiting import AwakeClock
from .._schedulers.slurm.allocation import Allocation
from .._schedulers.slurm.controller import SlurmError, show_job
from .._schedulers.slurm.srun import per_node_step
from .._watch import lost_node
from .agent import main, protocol
from .options import Launch
from .output import Output

TICK = 0.1
_OUT_OF_TOUCH = 2.0  # seconds without an agent's heartbeat
# srun kills the agents at once, but then waits KillWait for those that it could not start.
_SRUN_ABORTS_WITHIN = 60.0

# A node is lost, or it answers but its agent has died, or its agent has said why it cannot go on, or we let it go,
# or srun has ended its agent because it could not start another node's.
Fate = Literal["lost", "died", "failed", "dismissed", "aborted"]


@dataclass(eq=False)
class Node:
    number: int  # its agent's, in messages
    name: str
    process: subprocess.Popen[bytes]  # its agent, or srun
    heard_at: float
    has_spoken: bool = False
    facts: protocol.Ready | None = None
    lifeline: Literal["open", "closed", "lost"] = "open"
    fate: Fate | None = None


class Nodes(contextlib.ExitStack):
    def __init__(self, launch: Launch, job: Allocation | None, setup: protocol.Setup, output: Output) -> None:
        super().__init__()
        self.named: dict[str, Node] = {}  # each node's latest agent
        self._launch, self._job, self._setup, self._output = launch, job, setup, output
        self._numbered: list[Node] = []
        self._streams: dict[int, tuple[subprocess.Popen[bytes], protocol.Decoder]] = {}
        self._orders: dict[subprocess.Popen[bytes], SimpleQueue[bytes | None]] = {}
        self._clock, self._checked_at = AwakeClock(TICK), 0.0
        self._place: sockets.Endpoint | None = None
        self._reached: dict[str, tuple[str, int]] = {}  # where each node's latest lifeline led
        self._root = ""  # of the pretend nodes' disks
        if job:
            # Nothing is accepted here. The nodes connect only so that our kernel answers their probes.
            port = self.enter_context(sockets.listen(local=False)).getsockname()[1]
            self._place = sockets.Endpoint(sockets.whereabouts(), port, "")
        elif (launch.simulated or 1) > 1:
            self._root = self.enter_context(
                tempfile.TemporaryDirectory(prefix="nodewise-", ignore_cleanup_errors=True)
            )
        self.callback(self._end)

    def start(self, names: list[str]) -> None:
        """Start an agent on each of these, in place of all earlier ones. Slurm may not let two steps overlap."""
        self._end()
        if self._job:
            self._start([name for name in self._job.hosts if name in names], *per_node_step(self._job, names))
            return
        for name in names:
            own = {"NODEWISE_HOST": name, "TMPDIR": os.path.join(self._root, name)} if self._root else {}
            if own:
                os.makedirs(own["TMPDIR"], exist_ok=True)
            self._start([name], [], {**os.environ, **own})

    def _start(self, names: list[str], prefix: list[str], env: dict[str, str]) -> None:
        launch, stdin = self._launch, None
        if not self._job and not launch.call:  # rank 0 may read ours
            with swallow(OSError):
                self.callback(os.close, stdin := os.dup(0))
        pretend = (int(names[0].removeprefix("sim")), launch.simulated or 1) if self._root else (0, 1)
        options = protocol.AgentOptions(
            len(self._numbered),
            self._place,
            stdin,
            list(launch.preload),
            launch.per_node,
            *pretend,
            may_restart=bool(launch.restarts or launch.spares),
        )
        process = subprocess.Popen(
            # The rest of the command is not on srun's command line, where `:` has a meaning.
            [*prefix, sys.executable, "-P", "-m", main.__name__, launch.command[0]],
            env={"PYTHONUNBUFFERED": "1", **env, "NODEWISE_AGENT": protocol.dumps(options).decode()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[] if stdin is None else [stdin],
            start_new_session=True,  # a terminal's signals are for us to interpret
        )
        assert process.stdin and process.stdout
        self._streams[process.stdout.fileno()] = process, protocol.Decoder()
        self._orders[process] = _writer(process.stdin)
        self._orders[process].put(protocol.dumps(self._setup) + b"\n")
        for name in names:
            self.named[name] = Node(len(self._numbered), name, process, self._clock())
            self._numbered.append(node := self.named[name])
            if place := self._reached.get(name):
                threading.Thread(target=self._watch_start, args=(node, place), daemon=True).start()

    def order(self, order: protocol.ToAgent) -> None:
        """Every agent gets every order, because srun gives all its tasks the same input."""
        line = protocol.dumps(order) + b"\n"
        for process, orders in self._orders.items():
            orders.put(line)
            if not self._job and isinstance(order, protocol.Signal):
                process.send_signal(signal.SIGCONT)  # a stopped agent would not pass it on

    def dismiss(self, node: Node, fate: Fate = "dismissed") -> None:
        node.fate = fate
        self.order(protocol.Dismiss(node.number))
        if fate == "lost" and not self._job:
            node.process.kill()

    def unreached(self) -> list[str]:
        """Nodes that were lost before their agents spoke. srun ends a step that it cannot start on every node."""
        lost = [node.name for node in self._numbered if node.fate == "lost" and not node.has_spoken]
        return lost if self._job else []

    def abandon(self) -> None:
        """End the agents that can be reached, and srun without a last word to Slurm.

        If the job has been requeued when srun's node comes back, that word would end the new step of the same number.
        """
        self.order(protocol.Dismiss(None))
        for process in self._orders:
            with swallow(subprocess.TimeoutExpired):
                process.wait(0.5)
            signal_group(process.pid, signal.SIGKILL)  # with the child that would speak for it
        self._end()

    def silence(self, node: Node) -> float:
        """For how long its agent has been out of touch, or 0."""
        silence = self._clock() - node.heard_at
        return silence if silence > _OUT_OF_TOUCH else 0

    def listen(self, *, in_a_hurry: bool = False) -> Iterator[tuple[Node, protocol.FromAgent]]:
        """What the agents say within a tick. A node that is gone says `Done`, as its last word."""
        poll = select.poll()
        for fd in self._streams:
            poll.register(fd, select.POLLIN)
        if not (ready := poll.poll(1000 * TICK)):
            self._output.show_prompt()
        for fd, _ in ready:
            yield from self._read(fd)
        if self._clock() - self._checked_at >= TICK / 2:
            self._checked_at = self._clock()
            for node in self.named.values():
                if not node.fate and (problem := self._check(node, in_a_hurry)):
                    yield node, protocol.Done(problem)

    def _read(self, fd: int) -> Iterator[tuple[Node, protocol.FromAgent]]:
        process, decoder = self._streams[fd]
        if not (data := os.read(fd, 1 << 20)):
            del self._streams[fd]
            self._orders.pop(process).put(None)
            yield from self._ended(process)
        for message in decoder.feed(data):
            if isinstance(message, bytes):
                self._output.show("out", message)
            elif not (node := self._numbered[message[0]]).fate:
                node.heard_at, node.has_spoken = self._clock(), True
                match message[1]:
                    case protocol.Hello(lifeline=place) if place:
                        threading.Thread(target=self._watch, args=(node, place), daemon=True).start()
                    case protocol.Ready() as facts:
                        node.facts = facts
                    case protocol.Done():
                        node.fate = "failed"
                yield node, message[1]

    def _ended(self, process: subprocess.Popen[bytes]) -> Iterator[tuple[Node, protocol.Done]]:
        nodes = [node for node in self._numbered if node.process is process and not node.fate]
        if silent := self._yet_to_speak():
            # The others among them may only be slow to start. If all answer, srun has had another reason to fail.
            lost = silent & lost_node.unreachable(list(self.named))
            are_to_blame = not self.unreached() and any(node.has_spoken for node in self._numbered)
            for name in lost or (silent if are_to_blame else ()):
                self.named[name].fate = "lost"
        what = "srun" if self._job else "the process that watched its ranks"
        is_aborted = bool(self.unreached())
        for node in nodes:
            if is_aborted:
                node.fate = node.fate or "aborted"
                yield node, protocol.Done("srun could not reach this node.")
            else:
                node.fate = "lost" if self._can_lose_pretend_nodes() else "died"
                yield node, protocol.Done(f"{what} ended early, with status {process.wait()}.")

    def _yet_to_speak(self) -> set[str]:
        return {node.name for node in self._numbered if self._job and not node.fate and not node.has_spoken}

    def _can_lose_pretend_nodes(self) -> bool:
        """Otherwise a pretend node whose agent has died gets a new one, as a real node does."""
        return bool(self._root and (self._launch.spares or self._launch.min_nodes))

    def _watch(self, node: Node, place: sockets.Endpoint) -> None:
        with swallow(OSError):  # behind a firewall, only its agent's silence can tell
            lifeline = sockets.reach([(host, place.port) for host in sockets.routes(place.names)])
            self._reached[node.name] = lifeline.getpeername()[:2]
            node.lifeline = "lost" if sockets.is_lost_with(self.enter_context(lifeline)) else "closed"

    def _watch_start(self, node: Node, place: tuple[str, int]) -> None:
        """Until a node's new agent is reached, its kernel shows that it lives by refusing the last agent's port."""
        while self.named.get(node.name) is node and not node.fate and self._reached[node.name] == place:
            try:
                sockets.reach([place]).close()
            except ConnectionRefusedError:
                pass
            except OSError:
                if self._reached[node.name] == place and not node.facts:
                    node.lifeline = "lost"
                return
            time.sleep(1)

    def _check(self, node: Node, in_a_hurry: bool) -> str | None:
        """If the node is gone, give it its fate and say why."""
        silence, lost_after = self.silence(node), sockets.lost_after()
        if node.lifeline == "closed" and silence:  # by now its last words would have come
            if silence < _SRUN_ABORTS_WITHIN and self._yet_to_speak():
                return None
            node.fate = "died"
            return "the process that watched its ranks ended early."
        if not self._job and not self._can_lose_pretend_nodes():
            if silence:
                node.process.send_signal(signal.SIGCONT)
            return None
        # An agent can also be silent on a node that answers. After a short cut that is no fault: TCP's retries
        # double their interval, so its messages can take as long again to flow.
        allowed, limit = (lost_after + 1) * (1 if in_a_hurry else 2), "NODEWISE_LOST_AFTER"
        if not node.facts and not in_a_hurry and node.lifeline != "lost":
            allowed, limit = sockets.connect_timeout(), "NODEWISE_CONNECT_TIMEOUT"
        if node.lifeline != "lost" and (silence <= allowed or self._is_suspended()):
            return None
        self.dismiss(node, "lost")
        seconds = lost_after if node.lifeline == "lost" else round(silence)
        return f"this node has not answered for {seconds:g} s ({limit})."

    def _is_suspended(self) -> bool:
        """Slurm stops a suspended job's agents, but not a launcher on the login node."""
        if self._job and os.environ.get("SLURMD_NODENAME") in self._job.hosts:
            return False  # we would be stopped too. And if this node is cut off, asking takes half a minute.
        with swallow(SlurmError):
            if self._job and any(job.state == "SUSPENDED" for job in show_job(self._job.job_id)):
                for node in self._numbered:
                    node.heard_at = self._clock()
                return True
        return False

    def _end(self) -> None:
        self.order(protocol.Dismiss(None))
        for orders in self._orders.values():
            orders.put(None)
        for process in dict.fromkeys(node.process for node in self._numbered):
            process.send_signal(signal.SIGCONT)
            nodes = [node for node in self._numbered if node.process is process]
            has_lost_one = any(node.fate == "lost" for node in nodes)
            with swallow(subprocess.TimeoutExpired):
                process.wait(0.5 if has_lost_one else _OUT_OF_TOUCH)
            # srun would wait until Slurm gives a lost node up. An agent that has not left by now may be on a node
            # that went off too recently to count as lost.
            if has_lost_one or (self._job and process.poll() is None and _may_have_lost(nodes)):
                process.kill()
            end_tree(process, grace=15)
            assert process.stdout
            process.stdout.close()
        for known in self.named, self._numbered, self._streams, self._orders:
            known.clear()


def _may_have_lost(nodes: list[Node]) -> bool:
    """A node can also go off after its agent has left, and before it has told srun so."""
    names = [node.name for node in nodes]
    return any(node.lifeline != "closed" for node in nodes) or bool(lost_node.unreachable(names))


def _writer(pipe: IO[bytes]) -> SimpleQueue[bytes | None]:
    """A queue whose lines a thread writes, so that a node which does not read cannot block the launcher."""
    queue: SimpleQueue[bytes | None] = SimpleQueue()

    def write() -> None:
        with swallow(OSError), pipe:
            for line in iter(queue.get, None):
                pipe.write(line)
                pipe.flush()

    threading.Thread(target=write, name="nodewise-orders", daemon=True).start()
    return queue
