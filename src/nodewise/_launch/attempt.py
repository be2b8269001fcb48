"""One attempt at a job, seen from the launcher: hears the agents, and ends all ranks when one fails or stalls."""

import enum
import math
import os
import signal
import time
from dataclasses import dataclass, field

from .._base.exit_hooks import REQUEUE_WANTED, UNFINISHED
from .._base.processes import STOP_SIGNALS
from .._base.text import name_ranks, warn
from .._base.waiting import AwakeClock
from .._watch.job_monitor import JobMonitor
from .._watch.watcher import Stall, Watcher
from .agent import protocol, rank_messages
from .agent.bootstrap import STACKS
from .diagnosis import Death, explain, is_timeout
from .interruptions import Interruptions
from .lifelines import Node
from .nodes import TICK, Nodes
from .output import RankOutput
from .result import AttemptResult, Fate
from .terminal import Terminal

_GRACE = 2.0  # seconds for ranks to end by themselves, having learnt of a failure
_LAST_CHANCE = 5.0  # between asking ranks to end and killing them
_ABORT_AFTER = 20.0  # A rank that aborts after a shorter wait than this has not timed out.
_UNKILLABLE_AFTER = 60.0  # A process on a failed GPU can outlast SIGKILL for good.


class AttemptPhase(enum.Enum):
    STARTING = enum.auto()  # The agents are getting ready.
    RUNNING = enum.auto()
    FAILING = enum.auto()  # The ranks may still end by themselves. At the deadline they get SIGTERM.
    FORCED = enum.auto()  # We have told them to end, so no death is a cause. At the deadline they are killed.


@dataclass
class _LaunchedRank:
    host: str
    node: str
    is_running: bool = True
    has_joined: bool = False  # It has made a collective call.
    was_killed: bool = False
    messages: rank_messages.MessageReader = field(default_factory=rank_messages.MessageReader)


class RunningAttempt:
    def __init__(
        self,
        nodes: Nodes,
        names: list[str],
        watcher: Watcher,
        output: RankOutput,
        interruptions: Interruptions,
        *,
        number: int,
        may_restart: bool,
        has_spare: bool,
        variables: dict[str, str],
        watches_imports: bool,
    ) -> None:
        """`names` are the nodes that get ranks, by node rank. `number` counts the attempts from 0."""
        self._nodes = nodes
        self._watcher = watcher
        self._monitor = JobMonitor(watcher, lambda: nodes.order(protocol.WantStacks()))
        self._output = output
        self._interruptions = interruptions
        self._number = number
        self._may_restart = may_restart
        self._has_spare = has_spare
        self._variables = variables
        self._watches_imports = watches_imports
        self._imports: set[tuple[str, bool]] = set()  # what the agents have been told
        self._terminal = Terminal(lambda rank, line: nodes.order(protocol.Typed(rank, line)))
        self._result = AttemptResult()
        self._phase = AttemptPhase.STARTING
        self._deadline = math.inf  # of the phase
        self._active = [nodes.named[name] for name in names]
        self._busy = set(self._active)  # the nodes whose ranks have yet to end
        self._freeing: set[Node] = set()  # those whose GPUs may still hold the last attempt's memory
        self._awake = AwakeClock(TICK)
        self._killed_at = math.inf  # when all ranks got SIGKILL, on that clock
        self._port: int | None = None
        self._ranks: list[_LaunchedRank] = []
        self._absent: int | None = None  # the first rank that has finished without a collective call

    def run(self) -> AttemptResult:
        try:
            self._output.begin()
            if self._number:
                self._freeing = set(self._active)
                self._nodes.order(protocol.AwaitMemory())
            self._nodes.order(protocol.FindPort(self._active[0].number))
            while self._busy:
                self._step()
            self._monitor.deliver_stacks(at_once=True)
        finally:
            self._output.finish()
        if self._result.deaths:
            cause = self._result.cause
            last_words = "" if cause.rank is None else self._output.last_words(cause.rank)
            self._result.why = explain(cause, last_words)
            self._result.marks = self._watcher.marks(cause.rank or 0)
        self._result.has_saved = self._watcher.has_saved_itself
        self._result.has_stepped = self._watcher.clock.has_stepped
        return self._result

    @property
    def _is_ending(self) -> bool:
        return self._phase in (AttemptPhase.FAILING, AttemptPhase.FORCED)

    def _step(self) -> None:
        """One pass of the loop. It takes about a tick, and never waits for a node or for the scheduler."""
        self._heed_interruptions()
        for node, message in self._nodes.listen(in_a_hurry=self._is_ending):
            self._hear(node, message)
        if not self._ranks:
            self._start_if_ready()
            return
        self._serve_terminal()
        if self._phase is AttemptPhase.RUNNING:
            self._look_for_absentee()
        if self._phase is AttemptPhase.RUNNING:
            self._watch()
        else:
            self._go_on_ending()

    def _serve_terminal(self) -> None:
        rank = self._terminal.prompting
        if rank is not None:
            self._output.show_prompt(rank)
        elif self._nodes.is_quiet and not self._terminal.is_wanted and os.isatty(0):
            self._output.show_prompt(0)
        self._terminal.serve()

    def _start_if_ready(self) -> None:
        if self._is_ending or self._result.stopped_by == signal.SIGTERM:
            self._busy.clear()
            return
        facts = [node.facts for node in self._active if node.facts]
        if len(facts) < len(self._active) or self._port is None or self._freeing:
            return
        for node, ready in zip(self._active, facts, strict=True):
            self._ranks += [_LaunchedRank(ready.host, node.name) for _ in range(ready.count)]
        self._result.hosts = [rank.host for rank in self._ranks]
        self._phase = AttemptPhase.RUNNING
        self._monitor.begin(self._result.hosts)
        if self._number == 0:
            _warn_of_idle_gpus(facts)
        env = {
            "MASTER_ADDR": facts[0].address,
            "MASTER_PORT": str(self._port),
            "NODEWISE_RUN_RESTARTS": str(self._number),
            **self._variables,
        }
        agents = [node.number for node in self._active]
        counts = [ready.count for ready in facts]
        self._nodes.order(protocol.Start(agents, counts, env, self._watcher.limit, self._watches_imports))

    def _heed_interruptions(self) -> None:
        signals = self._interruptions.signals
        questions = self._interruptions.questions
        if self._output.reader_gone and not self._result.interrupted_by:
            signals.append(signal.SIGPIPE)
        while not questions.empty():
            self._monitor.want_stacks(questions.get().put)
        while signals:
            self._obey(signals.popleft())

    def _obey(self, number: int) -> None:
        if number == STACKS:
            self._monitor.want_stacks(self._output.say)
            return
        self._output.in_a_hurry = True
        if number in STOP_SIGNALS:
            self._result.stopped_by = number
            self._signal(number)
        elif self._result.interrupted_by:
            self._signal(signal.SIGKILL)
        else:
            self._result.interrupted_by = number
            self._force(signal.SIGINT if number == signal.SIGINT else signal.SIGTERM)

    def _look_for_absentee(self) -> None:
        if self._absent is None:
            return
        if any(rank.has_joined and rank.is_running for rank in self._ranks):
            joined = next(number for number, rank in enumerate(self._ranks) if rank.has_joined)
            self._death_of(self._absent).trace = (
                f"It finished without any collective call, but rank {joined} has made one and would "
                "wait for it. Every rank must make the same collective calls."
            )

    def _watch(self) -> None:
        if self._result.stopped_by:
            self._watcher.warn_of_the_end()
        stall = self._monitor.look(lambda: max(map(self._nodes.silence, self._busy), default=0))
        if stall:
            self._result.hung_at_warning = stall.wants_requeue
            self._blame(stall)
            self._force(signal.SIGKILL)  # SIGTERM would only ask for a save, which a hung job cannot make.

    def _go_on_ending(self) -> None:
        if self._may_be_restarted() and not self._monitor.is_collecting:
            self._hurry()
        self._monitor.deliver_stacks()
        self._give_up_on_unkillable()
        if time.monotonic() < self._deadline:
            return
        if self._phase is AttemptPhase.FAILING:
            self._force(signal.SIGTERM)
        else:
            self._deadline = math.inf
            self._signal(signal.SIGKILL)

    def _may_be_restarted(self) -> bool:
        if not self._result.deaths or self._result.stopped_by:
            return False
        cause = self._result.cause
        return self._may_restart or (self._has_spare and (cause.rank is None or cause.is_nodes_fault))

    def _hurry(self) -> None:
        """A restart follows, so once the cause is known there is nothing to wait for."""
        cause = self._result.cause
        if cause.rank is None or cause.is_stall:
            if self._phase is not AttemptPhase.FORCED:
                self._force(signal.SIGKILL)
        elif cause.code is not None and not cause.is_victim:
            self._kill_survivors()

    def _kill_survivors(self) -> None:
        """Under NCCL they sit in a synchronize, where they notice nothing and run no handler.

        A rank that has an error of its own is on its way out, and may run its exit handlers.
        """
        leaving = {death.rank for death in self._result.deaths if not death.is_victim}
        numbers = []
        for number, rank in enumerate(self._ranks):
            if rank.is_running and not rank.was_killed and number not in leaving:
                rank.was_killed = True
                numbers.append(number)
        if numbers:
            self._signal(signal.SIGKILL, numbers)

    def _give_up_on_unkillable(self) -> None:
        now = self._awake()
        if self._killed_at == math.inf:
            return
        if any(map(self._nodes.silence, self._busy)):  # The order may not have reached that node yet.
            self._killed_at = now
        if now - self._killed_at < _UNKILLABLE_AFTER:
            return
        for node in list(self._busy):
            left = [at for at, rank in enumerate(self._ranks) if rank.is_running and rank.node == node.name]
            if left:
                problem = (
                    f"SIGKILL has not ended {name_ranks(left, [])} in {_UNKILLABLE_AFTER:g} s, as happens when a "
                    "GPU or a mount has failed. The node counts as lost, and may need a reboot."
                )
                warn(f"{node.name}: {problem}")
                self._nodes.dismiss(node, Fate.LOST)
                self._agent_gone(node, problem)

    def _force(self, number: int) -> None:
        self._phase = AttemptPhase.FORCED
        self._deadline = time.monotonic() + _LAST_CHANCE
        self._signal(number)

    def _signal(self, number: int, ranks: list[int] | None = None) -> None:
        if number == signal.SIGKILL and ranks is None:
            self._killed_at = min(self._killed_at, self._awake())
        self._nodes.order(protocol.Signal(int(number), ranks))

    def _hear(self, node: Node, message: protocol.FromAgent) -> None:
        match message:
            case protocol.Alive(report):
                self._monitor.hear(report)
            case protocol.Port(number) if node is self._active[0]:
                self._port = number
            case protocol.Wrote(rank, "report", data):
                for said in self._ranks[rank].messages.feed(data):
                    self._hear_rank(rank, said)
            case protocol.Wrote(rank, stream, data):
                self._output.add(rank, stream, data)
            case protocol.Exited(rank, code):
                self._exited(rank, code)
            case protocol.Signal(number):
                self._result.stopped_by = self._result.stopped_by or number
            case protocol.Idle():
                self._busy.discard(node)
            case protocol.MemoryBack(missing):
                self._memory_back(node, missing)
            case protocol.Done(problem):
                self._agent_gone(node, problem)

    def _memory_back(self, node: Node, missing: int) -> None:
        if missing and node in self._freeing:
            warn(
                f"the GPUs of {node.name} still hold {missing >> 20:,} MiB more than when the job began. Its ranks "
                "start all the same. If they run out of memory, look there with nvidia-smi."
            )
        self._freeing.discard(node)

    def _hear_rank(self, rank: int, message: rank_messages.FromRank) -> None:
        match message:
            case rank_messages.Joining():
                self._ranks[rank].has_joined = True
            case rank_messages.Milestone(what, step):
                self._watcher.hear_news(what, step)
                self._result.hear_news(what, step)
            case rank_messages.Logged(curves):
                self._watcher.hear_logged(curves)
            case rank_messages.Importing(module, is_safe) if (module, is_safe) not in self._imports:
                self._imports.add((module, is_safe))
                self._nodes.order(protocol.WarmUp(module, is_safe))
            case rank_messages.WantsLine():
                self._terminal.wants_line(rank)
            case rank_messages.LeftDebugger():
                self._terminal.has_left(rank)
            case rank_messages.Returned(value):
                self._result.values[rank] = value
            case rank_messages.Raised() if self._phase is not AttemptPhase.FORCED:
                death = self._death_of(rank)
                death.trace = message.trace
                death.is_victim = message.is_victim
                death.is_nodes_fault = message.is_nodes_fault
                death.counters = message.counters
                death.is_divergence = message.is_divergence
                death.why_final = message.why_final
                death.error = message.error or death.error
                self._blame_for_timeout(death)

    def _exited(self, rank: int, code: int) -> None:
        self._ranks[rank].is_running = False
        self._monitor.retire(rank)
        self._terminal.has_left(rank)
        if code in (0, UNFINISHED, REQUEUE_WANTED):
            self._result.unfinished = max(self._result.unfinished, code)
            if self._absent is None and not self._ranks[rank].has_joined:
                self._absent = rank
        elif self._phase is not AttemptPhase.FORCED and not self._ranks[rank].was_killed:
            death = self._death_of(rank)
            death.code = code
            self._blame_for_timeout(death)

    def _agent_gone(self, node: Node, problem: str | None) -> None:
        if node.fate is Fate.ABORTED:
            self._busy.discard(node)
            if not self._result.was_aborted:
                self._result.was_aborted = True
                name = self._nodes.unreached()[0]
                self._result.deaths.insert(0, Death(name, trace=problem or "", node=name))
                self._begin_failing()
        elif node in self._busy:
            self._busy.remove(node)
            self._result.deaths.append(
                Death(node.name, trace=problem or "its agent has left.", node=node.name)
            )
            self._begin_failing()
        elif node not in self._active:
            line = f"the spare {node.name} is gone: {problem}"
            warn(line)
            self._watcher.add_event("lost", line, host=node.name)

    def _death_of(self, rank: int) -> Death:
        """A rank may tell of its failure more than once, by its report and by its exit. It has one death."""
        for death in self._result.deaths:
            if death.rank == rank and not death.is_stall:
                return death
        death = Death(self._ranks[rank].host, rank, node=self._ranks[rank].node)
        self._result.deaths.append(death)
        self._begin_failing()
        return death

    def _begin_failing(self) -> None:
        if not self._is_ending:
            self._phase = AttemptPhase.FAILING
            self._deadline = time.monotonic() + _GRACE

    def _blame(self, stall: Stall) -> None:
        number = stall.ranks[0]
        rank = self._ranks[number]
        death = Death(rank.host, number, trace=stall.message, is_stall=True, is_tie=stall.is_tie)
        if not stall.is_tie and all(self._ranks[other].node == rank.node for other in stall.ranks):
            death.node = rank.node
        self._result.deaths.insert(0, death)

    def _blame_for_timeout(self, death: Death) -> None:
        """The rank whose wait has timed out is only the first to notice."""
        if death is not self._result.cause or not is_timeout(death):
            return
        least = 0 if death.trace else _ABORT_AFTER
        stall = self._monitor.explain_timeout(death.rank, least)
        if stall:
            self._blame(stall._replace(message=f"{stall.message}\n{explain(death)}"))


def _warn_of_idle_gpus(facts: list[protocol.Ready]) -> None:
    idle = sum(max(0, ready.gpus - ready.count) for ready in facts)
    if idle:
        total = sum(ready.gpus for ready in facts)
        warn(f"{idle} of this job's {total} GPUs have no rank. Leave out -n or per_node to get one for each.")
