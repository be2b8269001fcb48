"""The launcher's agents, one on each node: starts them, carries messages both ways, and notices when one is gone."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future

from .._base import sockets
from .._base.debug import debug, swallow
from .._base.files import checksums
from .._base.processes import end_tree
from .._base.waiting import AwakeClock
from .._recovery.background import in_background
from .._recovery.step import NodeStep
from .._schedulers import current
from .._schedulers.protocols import CHECKSUMS, Allocation
from . import own_code
from .agent import bootstrap, main, protocol
from .channel import AgentChannel
from .lifelines import Lifeline, Lifelines, Node, allowed_silence
from .options import Launch
from .output import RankOutput
from .result import Fate, Fates

TICK = 0.1
_OUT_OF_TOUCH = 2.0  # seconds without an agent's heartbeat
# A step that cannot be started on every node kills its agents at once, but may take this long to end itself.
_STEP_ABORTS_WITHIN = 60.0
_LONGEST_EXIT = 15.0  # for agents that have been dismissed to end their ranks, and all that those started


Heard = tuple[Node, protocol.FromAgent]


class Nodes(contextlib.ExitStack):
    """In an allocation, one step holds all agents. Otherwise each is a child of ours, on a real or a pretend node."""

    def __init__(
        self, launch: Launch, allocation: Allocation | None, setup: protocol.Setup, output: RankOutput
    ) -> None:
        super().__init__()
        self.named: dict[str, Node] = {}  # in the order of the agents' numbers
        self.is_quiet = False  # Nothing was said in the last tick.
        self._launch = launch
        self._allocation = allocation
        self._setup = setup
        self._output = output
        self._numbered: list[Node] = []
        self._is_code_in_doubt = bool(launch.hosts)
        self._channels: list[AgentChannel] = []
        self._step: NodeStep | None = None
        self._contained: list[NodeStep] = []  # without an allocation, one for each agent in a container
        self._has_ever_heard = False
        self._clock = AwakeClock(TICK)
        self._checked_at = 0.0
        # These two answers take seconds or a minute, so threads find them while the loop goes on.
        self._step_lost: Future[set[str]] | None = None  # the nodes for which the step has ended early
        self._is_paused: Future[bool] | None = None
        self._place: sockets.Endpoint | None = None  # where the nodes' sentinels reach us
        self._pretend_disks = ""  # the folder that holds them
        if allocation:
            # Nothing is accepted here. The nodes connect only so that our kernel answers their probes.
            listener = self.enter_context(sockets.listen(local=False))
            self._place = sockets.Endpoint(sockets.whereabouts(), listener.getsockname()[1], "")
        elif launch.pretend_nodes > 1:
            folder = tempfile.TemporaryDirectory(prefix="nodewise-", ignore_cleanup_errors=True)
            self._pretend_disks = self.enter_context(folder)
        self.callback(self._end)
        self._lifelines = self.enter_context(Lifelines(self.named))

    def start(self, names: list[str]) -> None:
        """Start an agent on each of these, in place of all earlier ones, since two steps may not always overlap."""
        self._end()
        if self._allocation:
            self._start_step(self._allocation, names)
        else:
            for name in names:
                self._start_here(name)

    def fates(self) -> Fates:
        return {name: node.fate for name, node in self.named.items()}

    def can_go_on(self) -> bool:
        """Whether the agents that live can serve another attempt."""
        return bool(self.named) and not self.unreached()

    def order(self, order: protocol.ToAgent) -> None:
        """Every agent gets every order, because all copies of a step get the same input."""
        for channel in self._channels:
            if channel.is_open:
                channel.send(order)
                if not self._step and isinstance(order, protocol.Signal | protocol.WantStacks):
                    channel.process.send_signal(signal.SIGCONT)  # A stopped agent would not pass it on.

    def dismiss(self, node: Node, fate: Fate = Fate.DISMISSED) -> None:
        node.fate = fate
        self.order(protocol.Dismiss(node.number))
        if fate is Fate.LOST and not self._step:
            node.channel.process.kill()

    def unreached(self) -> list[str]:
        """Nodes that were lost before their agents spoke. A step ends if it cannot be started on every node."""
        if not self._step:
            return []
        return [node.name for node in self._numbered if node.fate is Fate.LOST and not node.has_spoken]

    def abandon(self) -> None:
        """End the agents that can be reached, and their step without a last word to the scheduler."""
        self.order(protocol.Dismiss(None))
        if self._step and self._channels[0].is_open:
            with swallow(subprocess.TimeoutExpired):
                self._step.process.wait(0.5)
            self._step.abandon()
        self._end()

    def silence(self, node: Node) -> float:
        """For how long its agent has been out of touch, or 0."""
        silence = self._clock() - node.heard_at
        return silence if silence > _OUT_OF_TOUCH else 0

    def listen(self, *, in_a_hurry: bool = False) -> Iterator[Heard]:
        """What the agents say within a tick. A node that is gone says `Done`, as its last word."""
        channels = {channel.output.fileno(): channel for channel in self._channels if channel.is_open}
        poll = select.poll()
        for fd in channels:
            poll.register(fd, select.POLLIN)
        ready = poll.poll(1000 * TICK)
        self.is_quiet = not ready
        for fd, _ in ready:
            yield from self._read(channels[fd])
        if self._step_lost is None:
            yield from self._check_all(in_a_hurry)
        elif self._step_lost.done():
            lost = self._step_lost.result()
            self._step_lost = None
            yield from self._ended(self._channels[0], self._blamed_for_step(lost))

    def _start_step(self, allocation: Allocation, names: list[str]) -> None:
        variables = self._variables(pretend_node=0, stdin=None)
        if self._is_code_in_doubt:
            self._is_code_in_doubt = False  # An edit on this machine must not prevent a restart.
            variables[CHECKSUMS] = json.dumps(checksums(own_code.files_run_by(self._launch.command)))
        self._step = NodeStep(allocation, self._command(), names, variables=variables, stdout=subprocess.PIPE)
        self._add(self._step.hosts, self._step.process)

    def _start_here(self, name: str) -> None:
        env: dict[str, str] = {}
        pretend_node = 0
        if self._pretend_disks:
            pretend_node = int(name.removeprefix("sim"))
            env |= {"NODEWISE_HOST": name, "TMPDIR": os.path.join(self._pretend_disks, name)}
            os.makedirs(env["TMPDIR"], exist_ok=True)
        if self._launch.container.is_given:
            self._start_contained(name, env | self._variables(pretend_node, stdin=None))
            return
        stdin = None
        if not self._launch.call:  # Rank 0 may read our input.
            with swallow(OSError):
                stdin = os.dup(0)
                self.callback(os.close, stdin)
        process = subprocess.Popen(
            self._command(),
            env={**os.environ, **env, **self._variables(pretend_node, stdin)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[] if stdin is None else [stdin],
            start_new_session=True,  # A terminal's signals are for us to interpret.
        )
        self._add([name], process)

    def _start_contained(self, name: str, variables: dict[str, str]) -> None:
        here = current.this_machine().inside(self._launch.container)
        step = NodeStep(here, self._command(), here.hosts, variables=variables, stdout=subprocess.PIPE)
        self._contained.append(step)
        self._add([name], step.process)

    def _command(self) -> list[str]:
        # The script's arguments come later, in `Setup`, because not every word may be in a step's command.
        return [sys.executable, "-P", "-m", main.__name__, self._launch.command[0]]

    def _variables(self, pretend_node: int, stdin: int | None) -> dict[str, str]:
        launch = self._launch
        options = protocol.AgentOptions(
            first=len(self._numbered),
            launcher=self._place,
            stdin=stdin,
            preload=list(launch.preload),
            per_node=launch.per_node,
            pretend_node=pretend_node,
            simulated=launch.pretend_nodes,
            may_restart=bool(launch.restarts or launch.spares),
        )
        variables = {
            "PYTHONUNBUFFERED": os.environ.get("PYTHONUNBUFFERED", "1"),
            "NODEWISE_AGENT": protocol.dumps(options).decode(),
        }
        if launch.hosts or launch.container.is_given:
            variables[bootstrap.OTHER_HOME] = "1"
        return variables

    def _add(self, names: list[str], process: subprocess.Popen[bytes]) -> None:
        channel = AgentChannel(process)
        channel.send(self._setup)
        self._channels.append(channel)
        for name in names:
            node = Node(len(self._numbered), name, channel, self._clock())
            self.named[name] = node
            self._numbered.append(node)
            self._lifelines.expect(node)

    def _read(self, channel: AgentChannel) -> Iterator[Heard]:
        for said in channel.read():
            if isinstance(said, bytes):
                self._output.show("out", said)
                continue
            node = self._numbered[said.agent]
            if node.fate is Fate.LIVING:
                self._note(node, said.message)
                yield node, said.message
        if channel.is_open:
            return
        self._heed_refusal(channel)
        step = self._step
        silent = self._yet_to_speak()
        if step and silent:
            self._step_lost = in_background("nodewise-probe", lambda: step.unreached(silent))
        else:
            yield from self._ended(channel, set())

    def _heed_refusal(self, channel: AgentChannel) -> None:
        """A host that is unfit at the start is the user's to mend. Later on it is a fault like any other."""
        for step in filter(None, [self._step, *self._contained]):
            refusal = step.refusal() if step.process is channel.process else None
            if refusal and not self._has_ever_heard:
                raise refusal
            if refusal:
                self._output.say(str(refusal))

    def _note(self, node: Node, message: protocol.FromAgent) -> None:
        node.heard_at = self._clock()
        node.has_spoken = self._has_ever_heard = True
        match message:
            case protocol.Hello(lifeline=place) if place:
                self._lifelines.connect(node, place)
            case protocol.Ready():
                node.facts = message
            case protocol.Done():
                node.fate = Fate.FAILED

    def _blamed_for_step(self, lost: set[str]) -> set[str]:
        """The step has ended before all agents had spoken, and `lost` are those of their nodes that do not answer."""
        if not lost and not self.unreached() and any(node.has_spoken for node in self._numbered):
            return self._yet_to_speak()  # The step did start elsewhere, and nothing else explains its end.
        return lost

    def _ended(self, channel: AgentChannel, lost: set[str]) -> Iterator[Heard]:
        """The channel's process has ended, and so have all the agents behind it."""
        nodes = [node for node in self._numbered if node.channel is channel and node.fate is Fate.LIVING]
        for name in lost:
            self.named[name].fate = Fate.LOST
        what = self._step.starter if self._step else "the process that watched its ranks"
        is_aborted = bool(self.unreached())
        for node in nodes:
            if is_aborted:
                node.fate = Fate.LOST if node.name in lost else Fate.ABORTED
                yield node, protocol.Done(f"{what} could not reach this node.")
            else:
                node.fate = Fate.LOST if self._can_lose_pretend_nodes() else Fate.DIED
                yield node, protocol.Done(f"{what} ended early, with status {channel.process.wait()}.")

    def _yet_to_speak(self) -> set[str]:
        if not self._step:
            return set()
        return {node.name for node in self._numbered if node.fate is Fate.LIVING and not node.has_spoken}

    def _can_lose_pretend_nodes(self) -> bool:
        """Otherwise a pretend node whose agent has died gets a new one, as a real node does."""
        return bool(self._pretend_disks and (self._launch.spares or self._launch.min_nodes))

    def _check_all(self, in_a_hurry: bool) -> Iterator[Heard]:
        if self._clock() - self._checked_at < TICK / 2:
            return
        self._checked_at = self._clock()
        has_answer = self._is_paused is not None and self._is_paused.done()
        for node in self._numbered:
            if node.fate is Fate.LIVING:
                problem = self._check(node, in_a_hurry)
                if problem:
                    debug(f"{node.name} is {node.fate.name}: {problem}")
                    yield node, protocol.Done(problem)
        if has_answer:
            self._is_paused = None  # It held for this pass alone.

    def _check(self, node: Node, in_a_hurry: bool) -> str | None:
        """If the node is gone, give it its fate and say why."""
        silence = self.silence(node)
        if node.lifeline is Lifeline.CLOSED and silence:  # By now its last words would have come.
            if silence < _STEP_ABORTS_WITHIN and self._yet_to_speak():
                return None
            node.fate = Fate.DIED
            return "the process that watched its ranks ended early."
        if not self._step and not self._can_lose_pretend_nodes():
            if silence:
                node.channel.process.send_signal(signal.SIGCONT)
            return None
        if node.lifeline is Lifeline.LOST:
            self.dismiss(node, Fate.LOST)
            return f"this node has not answered for {sockets.lost_after():g} s (NODEWISE_LOST_AFTER)."
        allowed, setting = allowed_silence(node, in_a_hurry)
        if silence <= allowed or self._may_be_paused():
            return None
        self.dismiss(node, Fate.LOST)
        return f"this node has not answered for {round(silence):g} s ({setting})."

    def _may_be_paused(self) -> bool:
        """Suspending a job stops its agents, but not a launcher on the login node. True until we know otherwise."""
        if not self._allocation or current.node_name() in self._allocation.hosts:
            return False  # We would be stopped too. And if this node is cut off, no answer would come.
        if self._is_paused is None:
            self._is_paused = in_background("nodewise-scheduler", self._allocation.is_paused)
        if not self._is_paused.done():
            return True
        if not self._is_paused.result():
            return False
        for node in self._numbered:
            node.heard_at = self._clock()
        return True

    def _end(self) -> None:
        self.order(protocol.Dismiss(None))
        for channel in self._channels:
            channel.hang_up()
        for channel in self._channels:
            self._wait_for_end(channel)
        for step in self._contained:
            step.end(_LONGEST_EXIT)
        self._contained.clear()
        self.named.clear()
        self._numbered.clear()
        self._channels.clear()
        self._step = None
        self._step_lost = None
        self._is_paused = None

    def _wait_for_end(self, channel: AgentChannel) -> None:
        """A step would wait until the scheduler gives a lost node up, so one that may have lost any is killed."""
        process = channel.process
        process.send_signal(signal.SIGCONT)
        has_lost_one = any(node.fate is Fate.LOST for node in self._numbered if node.channel is channel)
        with swallow(subprocess.TimeoutExpired):
            process.wait(0.5 if has_lost_one else _OUT_OF_TOUCH)
        if has_lost_one or (process.poll() is None and self._may_have_lost_one()):
            process.kill()
        if self._step:
            self._step.end(_LONGEST_EXIT)
        else:
            end_tree(process, _LONGEST_EXIT)
        channel.output.close()

    def _may_have_lost_one(self) -> bool:
        """An agent that has not left by now may be on a node that went off too recently to count as lost.

        A node can also go off after its agent has left, and before it has told the step so.
        """
        if not self._step:
            return False
        if any(node.lifeline is not Lifeline.CLOSED for node in self._numbered):
            return True
        return self._step.may_wait_for_lost_node()
