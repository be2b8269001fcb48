"""The agent on one node: starts each attempt's ranks, relays their output and signals, and leaves none behind.

It has one thread, so that it can fork. When its standard input closes, the launcher is gone.
"""

import os
import select
import signal
import sys
import traceback
from typing import Any, NamedTuple, NoReturn

from ..._base.debug import swallow
from ..._base.errors import NodewiseError, shortage
from ..._base.own_process import adopt_orphans, signal_when_orphaned
from ..._base.processes import STOP_SIGNALS, Reaper, end_descendants, handles, signal_group
from ..._recovery import sentinel
from ..._schedulers import current
from ..._watch import board
from ..._watch.node_monitor import NodeMonitor
from . import bootstrap, node, protocol
from .fork_server import ForkServer
from .gpu_memory import GpuMemory

_STREAMS: tuple[protocol.Stream, ...] = "out", "err", "report"
_WHILE_WARNINGS_WAIT = 0.1  # seconds between looks at the handlers of ranks that are starting
_MOST_UNSENT = 1 << 24  # bytes


class _Forked(BaseException):
    """Unwinds a new rank out of the agent's code, so that it ends like any program, exit handlers and all."""


class _Pipe(NamedTuple):
    read: int
    write: int


class _Source(NamedTuple):
    """Whose pipe a file descriptor reads."""

    rank: int
    stream: protocol.Stream


class Agent:
    def __init__(self, options: protocol.AgentOptions, command: list[str]) -> None:
        self._options = options
        self.command = command
        self._number = options.first
        self._silence = sentinel.Silence()
        self._unsent = bytearray()
        if options.launcher:
            self._number += current.node_number()
            sentinel.start(options.launcher.places(), current.node_number(), self._silence)
        else:
            # Even a stopped agent must end its ranks when the launcher is killed.
            signal_when_orphaned(signal.SIGCONT)
        self._orders = os.dup(0)
        self._channel = os.dup(1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)  # What a preloaded module prints is no message.
        self._woken, self._wake = os.pipe()
        self._inbox = bytearray()
        self._ranks: dict[int, int] = {}  # by pid
        self._pipes: dict[int, _Source] = {}  # by file descriptor
        self._debuggers: dict[int, int] = {}  # for each rank, the pipe to its debugger
        self._poll = select.poll()
        # Warnings that are held back until a pid has a handler. None stands for the ranks that have yet to start.
        self._held: set[tuple[int | None, int]] = set()
        self._setup = protocol.Setup(command, {}, None)
        self._reaper = Reaper()
        self._monitor = NodeMonitor(0)  # Its reports are the agent's heartbeat, even when there are no ranks.
        self._gpu_memory = GpuMemory([])
        self._fork_server = ForkServer(command[0])

    def run(self) -> None:
        os.set_blocking(self._wake, False)
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        for number in (*STOP_SIGNALS, signal.SIGINT, signal.SIGCHLD, bootstrap.STACKS):
            signal.signal(number, lambda *_: None)
        adopt_orphans()
        self._send(protocol.Hello(node.open_lifeline() if self._options.launcher else None))
        ready = node.prepare(self._options, self.command)
        if self._options.may_restart:
            self._gpu_memory = GpuMemory(node.own_gpus())
        self._send(ready)
        self._poll.register(self._orders, select.POLLIN)
        self._poll.register(self._woken, select.POLLIN)
        while True:
            pause = self._monitor.pause
            if self._held:
                pause = min(pause, _WHILE_WARNINGS_WAIT)
            for fd, _ in self._poll.poll(1000 * pause):
                if fd == self._orders:
                    self._read_orders()
                elif fd == self._woken:
                    self._woke(os.read(fd, 4096))
                elif fd in self._pipes:
                    self._relay(fd)
            self._deliver_warnings()
            self._report()
            self._flush()

    def _report(self) -> None:
        self._fork_server.is_ready(0)
        missing = self._gpu_memory.look()
        if missing is not None:
            self._send(protocol.MemoryBack(missing))
        report = self._monitor.report()
        if report is not None:
            self._send(protocol.Alive(report))

    def finish(self, problem: str | None, *, orphaned: bool = False, stays: bool = False) -> NoReturn:
        try:
            self._end_ranks(spare=None)
            if orphaned and self._options.simulated > 1:
                node.remove_pretend_disk()
            self._drain(None)
            self._send(protocol.Done(problem))
            self._write_unsent()
            while stays and os.read(self._orders, 1 << 20):
                pass
        finally:
            os._exit(0)  # The exit handlers of preloaded modules are the ranks' to run.

    def _end_ranks(self, spare: int | None) -> None:
        for pid in self._ranks:
            os.kill(pid, signal.SIGKILL)
            self._reaper.forget(pid)
        self._reaper.close()
        end_descendants(spare=spare)

    def _clear_up(self) -> None:
        """After an attempt's last rank, leave nothing that could get in the way of the next."""
        self._end_ranks(spare=self._fork_server.pid)
        self._drain(None)
        for fd in list(self._pipes):
            self._close(fd)
        self._monitor.close()
        self._send(protocol.Idle())
        self._reaper = Reaper()

    def _send(self, message: protocol.FromAgent) -> None:
        self._unsent += protocol.encode(self._number, message)
        self._flush()

    def _flush(self) -> None:
        """Messages wait here while the launcher's node is silent. `sentinel.Silence` says why."""
        if not self._silence or len(self._unsent) > _MOST_UNSENT:
            self._write_unsent()

    def _write_unsent(self) -> None:
        while self._unsent:
            written = os.write(self._channel, self._unsent)
            del self._unsent[:written]

    def _read_orders(self) -> None:
        data = os.read(self._orders, 1 << 20)
        if not data:
            raise BrokenPipeError
        self._inbox += data
        if b"\n" in data:
            *lines, self._inbox = self._inbox.split(b"\n")
            for line in lines:
                self._obey(protocol.loads(line, protocol.ToAgent))

    def _obey(self, order: protocol.ToAgent) -> None:
        match order:
            case protocol.Setup():
                self._setup = order
                self.command = order.command
            case protocol.FindPort(self._number):
                self._send(protocol.Port(node.free_port()))
            case protocol.Start() if self._number in order.agents:
                self._start(order)
            # Between attempts, SIGTERM is what was left of ending the last one.
            case protocol.Signal(number, ranks) if self._ranks or number != signal.SIGTERM:
                self._signal(number, ranks)
            case protocol.WarmUp(module, is_safe):
                self._fork_server.hear(module, is_safe)
            case protocol.WantStacks():
                self._monitor.ask_for_stacks()
            case protocol.Typed(rank, line) if rank in self._debuggers:
                with swallow(BrokenPipeError):
                    os.write(self._debuggers[rank], line)
            case protocol.AwaitMemory():
                self._gpu_memory.begin_wait()
            case protocol.Dismiss(None):
                self.finish(None)
            case protocol.Dismiss(self._number):
                # After a cut, the step may learn late that this copy has ended. An order that it sent here
                # meanwhile would have the connection reset, and srun would then kill all the other agents.
                self.finish(None, stays=self._options.launcher is not None)

    def _woke(self, numbers: bytes) -> None:
        for number in set(numbers) & set(STOP_SIGNALS):
            self._send(protocol.Signal(number))
            self._signal(number)
        had_ranks = bool(self._ranks)
        with swallow(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    break
                if pid in self._ranks:  # Any other is an orphan that we have adopted.
                    self._rank_ended(pid, status)
        if had_ranks and not self._ranks:
            self._clear_up()

    def _rank_ended(self, pid: int, status: int) -> None:
        rank = self._ranks.pop(pid)
        os.close(self._debuggers.pop(rank))
        signal_group(pid, signal.SIGTERM)  # This ends its loader workers.
        self._reaper.forget(pid)
        self._drain(rank)
        self._send(protocol.Alive(self._monitor.remove(rank)))
        self._send(protocol.Exited(rank, os.waitstatus_to_exitcode(status)))

    def _signal(self, number: int, ranks: list[int] | None = None) -> None:
        if number in STOP_SIGNALS and not self._ranks:
            self._held.add((None, number))
            return
        for pid, rank in self._ranks.items():
            if number == signal.SIGTERM:
                os.kill(pid, number)
            elif number in STOP_SIGNALS:
                self._held.add((pid, number))
            elif ranks is None or rank in ranks:
                signal_group(pid, number)
            if number in (signal.SIGTERM, signal.SIGINT):
                os.kill(pid, signal.SIGCONT)  # A stopped rank would not act on it.

    def _deliver_warnings(self) -> None:
        """A warning would kill a rank that is still starting, so it waits until the rank handles it."""
        for pid, number in list(self._held):
            if pid is None:
                continue
            if pid not in self._ranks:
                self._held.remove((pid, number))
            elif number == signal.SIGTERM or handles(pid, number):
                self._held.remove((pid, number))
                os.kill(pid, number)

    def _relay(self, fd: int) -> bool:
        """Pass on what one read of a rank's pipe gives. False if that was nothing."""
        try:
            data = os.read(fd, 65536)
        except BlockingIOError:
            return False
        if not data:
            self._close(fd)
            return False
        source = self._pipes[fd]
        self._send(protocol.Wrote(source.rank, source.stream, data))
        return True

    def _close(self, fd: int) -> None:
        self._poll.unregister(fd)
        del self._pipes[fd]
        os.close(fd)

    def _drain(self, rank: int | None) -> None:
        """Pass on what is left in one rank's pipes, or with None in those of all."""
        for fd, source in list(self._pipes.items()):
            if rank in (None, source.rank):
                for _ in range(32):  # There is a bound, because a child of the rank may write for ever.
                    if not self._relay(fd):
                        break

    def _start(self, plan: protocol.Start) -> None:
        index = plan.agents.index(self._number)
        self._monitor = NodeMonitor(sum(plan.counts), plan.limit)
        common = {**self._setup.env, **plan.env}
        if plan.watches_imports:
            common[bootstrap.WATCH_IMPORTS] = "1"
        is_warm = plan.watches_imports and self._fork_server.is_ready()
        for rank, env in node.rank_environments(common, plan.counts, index):
            self._start_rank(rank, env, is_warm)
        self._held = {(pid, number) for _, number in self._held for pid in self._ranks}

    def _start_rank(self, rank: int, env: dict[str, str], is_warm: bool) -> None:
        pipes = {stream: _Pipe(*os.pipe()) for stream in _STREAMS}
        its_board = board.create()
        call = node.call_file(self._setup.call) if self._setup.call else None
        typed, self._debuggers[rank] = os.pipe()
        passed = [pipes["report"].write, its_board, typed]  # in the order that `bootstrap` reads them
        if call is not None:
            passed.append(call)
        pid = None
        if is_warm:
            stdin = self._options.stdin if rank == 0 else None
            streams = [stdin or 0, pipes["out"].write, pipes["err"].write]
            pid = self._fork_server.fork(self.command, env, streams, passed)
        if pid is None:
            pid = self._fork_rank(rank, env, pipes, passed)
        self._ranks[pid] = rank
        self._reaper.watch(pid)
        self._monitor.add(rank, pid, its_board)
        os.close(typed)
        if call is not None:
            os.close(call)
        for stream, pipe in pipes.items():
            os.close(pipe.write)
            os.set_blocking(pipe.read, False)
            self._pipes[pipe.read] = _Source(rank, stream)
            self._poll.register(pipe.read, select.POLLIN)

    def _fork_rank(
        self, rank: int, env: dict[str, str], pipes: dict[protocol.Stream, _Pipe], passed: list[int]
    ) -> int:
        # Until the child has dropped our handlers, a signal for it would be swallowed.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        pid = os.fork()
        if pid == 0:
            try:
                self._leave_agent(rank, pipes, mask)
                self._enter_rank(env, passed)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            raise _Forked
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return pid

    def _leave_agent(self, rank: int, pipes: dict[protocol.Stream, _Pipe], mask: Any) -> None:
        """In a new child: give up the agent's session, handlers and files, and take the rank's own streams."""
        os.setsid()
        signal.set_wakeup_fd(-1)
        for number in (*STOP_SIGNALS, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(bootstrap.STACKS, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.dup2(pipes["out"].write, 1)
        os.dup2(pipes["err"].write, 2)
        unwanted = [
            self._orders,
            self._channel,
            self._wake,
            self._woken,
            *self._pipes,
            *self._debuggers.values(),
        ]
        unwanted += [*pipes["out"], *pipes["err"], pipes["report"].read]
        stdin = self._options.stdin
        if stdin is not None:
            unwanted.append(stdin)
            if rank == 0:
                os.dup2(stdin, 0)
        for fd in unwanted:
            os.close(fd)
        self._monitor.close()  # It holds the boards of the earlier ranks.

    def _enter_rank(self, env: dict[str, str], passed: list[int]) -> None:
        """Run a new Python, or with preloaded modules return, to carry on in this one."""
        for fd in passed:
            os.set_inheritable(fd, True)
        env["NODEWISE_RUN_REPORT"] = " ".join(map(str, passed))
        if not self._options.preload:
            bootstrap.execute(self.command, env)
        os.environ.clear()
        os.environ.update(env)
        node.reseed()


def main() -> None:
    try:
        agent = Agent(protocol.loads(os.environ.pop("NODEWISE_AGENT"), protocol.AgentOptions), sys.argv[1:])
    except OSError as error:
        sys.exit(f"nodewise: {_described(error)}")
    try:
        agent.run()
    except _Forked:
        pass
    except BrokenPipeError:
        agent.finish(None, orphaned=True)
    except BaseException as error:
        agent.finish(_described(error))
    bootstrap.main(agent.command)


def _described(error: BaseException) -> str:
    if isinstance(error, NodewiseError):
        return str(error)
    if isinstance(error, BlockingIOError):  # This is how a fork fails.
        return f"cannot start another process ({error.strerror}). Raise `ulimit -u`, or start fewer ranks."
    return shortage(error) or traceback.format_exc()


if __name__ == "__main__":
    main()
