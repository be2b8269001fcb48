"""The agent on one node: starts each attempt's ranks, relays their output and signals, and leaves none behind.

It has one thread, so that it can fork. When its standard input closes, the launcher is gone.
"""

import os
import select
import signal
import sys
import time
import traceback
from typing import Any, NoReturn

from ..._base.debug import swallow
from ..._base.errors import NodewiseError
from ..._base.processes import STOP_SIGNALS, Reaper, adopt_orphans, end_descendants, handles, signal_group
from . import bootstrap, node, protocol, sentinel


class _Forked(BaseException):
    """Unwinds a new rank out of the agent's code, so that it ends like any program, exit handlers and all."""


class Agent:
    def __init__(self, options: protocol.AgentOptions, command: list[str]) -> None:
        self._options, self.command = options, command
        self._number = options.first + (int(os.environ["SLURM_NODEID"]) if options.launcher else 0)
        if options.launcher:
            sentinel.start(options.launcher, self._number)
        else:
            node.continue_when_orphaned()
        self._orders, self._channel = os.dup(0), os.dup(1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)  # what a preloaded module prints is no message
        self._woken, self._wake = os.pipe()
        self._inbox = bytearray()
        self._ranks: dict[int, int] = {}  # by pid
        self._pipes: dict[int, tuple[int, str]] = {}  # a rank and a stream, by file descriptor
        self._poll = select.poll()
        # Warnings that are held back until a pid has a handler. None stands for the ranks that have yet to start.
        self._held: set[tuple[int | None, int]] = set()
        self._setup = protocol.Setup(command, {}, None)
        self._reaper = Reaper()
        self._counters = node.Counters(0, 0)
        self._heartbeat = 0.25

    def run(self) -> None:
        os.set_blocking(self._wake, False)
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        for number in (*STOP_SIGNALS, signal.SIGINT, signal.SIGCHLD, bootstrap.STACKS):
            signal.signal(number, lambda *_: None)
        adopt_orphans()
        self._send(protocol.Hello(node.open_lifeline() if self._options.launcher else None))
        self._send(node.prepare(self._options, self.command))
        self._poll.register(self._orders, select.POLLIN)
        self._poll.register(self._woken, select.POLLIN)
        beat = 0.0
        while True:
            for fd, _ in self._poll.poll(1000 * (0.1 if self._held else self._heartbeat / 2)):
                if fd == self._orders:
                    self._read_orders()
                elif fd == self._woken:
                    self._woke(os.read(fd, 4096))
                elif fd in self._pipes:
                    self._relay(fd)
            self._deliver_warnings()
            if time.monotonic() - beat >= self._heartbeat:
                beat = time.monotonic()
                self._send(protocol.Alive([self._counters.read(*pair) for pair in self._ranks.items()]))

    def finish(self, problem: str | None, *, orphaned: bool = False) -> NoReturn:
        try:
            self._end_ranks()
            if orphaned and self._options.simulated > 1:
                node.remove_pretend_disk()
            self._drain(None)
            self._send(protocol.Done(problem))
        finally:
            os._exit(0)  # the exit handlers of preloaded modules are the ranks' to run

    def _end_ranks(self) -> None:
        for pid in self._ranks:
            os.kill(pid, signal.SIGKILL)
            self._reaper.forget(pid)
        self._reaper.close()
        end_descendants()

    def _clear_up(self) -> None:
        """After an attempt's last rank, leave nothing that could get in the way of the next."""
        self._end_ranks()
        self._drain(None)
        for fd in list(self._pipes):
            self._close(fd)
        self._counters.close()
        self._send(protocol.Idle())
        self._reaper = Reaper()

    def _send(self, message: protocol.FromAgent) -> None:
        data = memoryview(protocol.encode(self._number, message))
        while data:
            data = data[os.write(self._channel, data) :]

    def _read_orders(self) -> None:
        if not (data := os.read(self._orders, 1 << 20)):
            raise BrokenPipeError
        self._inbox += data
        if b"\n" in data:
            *lines, self._inbox = self._inbox.split(b"\n")
            for line in lines:
                match protocol.loads(line, protocol.ToAgent):
                    case protocol.Setup() as setup:
                        self._setup, self.command = setup, setup.command
                    case protocol.FindPort(self._number):
                        self._send(protocol.Port(node.free_port()))
                    case protocol.Start() as plan if self._number in plan.agents:
                        self._start(plan)
                    # Between attempts, SIGTERM is what was left of ending the last one.
                    case protocol.Signal(number, ranks) if self._ranks or number != signal.SIGTERM:
                        self._signal(number, ranks)
                    case protocol.Dismiss(None | self._number):
                        self.finish(None)

    def _woke(self, numbers: bytes) -> None:
        for number in set(numbers) & set(STOP_SIGNALS):
            self._send(protocol.Signal(number))
            self._signal(number)
        had_ranks = bool(self._ranks)
        with swallow(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if (rank := self._ranks.pop(ended[0], None)) is not None:
                    signal_group(ended[0], signal.SIGTERM)  # its loader workers
                    self._reaper.forget(ended[0])
                    self._drain(rank)
                    self._send(protocol.Alive([self._counters.read(None, rank)]))
                    self._send(protocol.Exited(rank, os.waitstatus_to_exitcode(ended[1])))
        if had_ranks and not self._ranks:
            self._clear_up()

    def _signal(self, number: int, ranks: list[int] | None = None) -> None:
        if number in STOP_SIGNALS and (number != signal.SIGTERM or not self._ranks):
            self._held |= {(pid, number) for pid in self._ranks or [None]}
            return
        for pid, rank in self._ranks.items():
            if number in (signal.SIGTERM, bootstrap.STACKS):
                os.kill(pid, number)
            elif ranks is None or rank in ranks:
                signal_group(pid, number)
            if number in (signal.SIGTERM, signal.SIGINT):
                os.kill(pid, signal.SIGCONT)  # a stopped rank would not act on it

    def _deliver_warnings(self) -> None:
        """A warning would kill a rank that is still starting, so it waits until the rank handles it."""
        for pid, number in list(self._held):
            if pid is not None and (
                pid not in self._ranks or number == signal.SIGTERM or handles(pid, number)
            ):
                self._held.remove((pid, number))
                if pid in self._ranks:
                    os.kill(pid, number)

    def _relay(self, fd: int) -> bool:
        try:
            data = os.read(fd, 65536)
        except BlockingIOError:
            return False
        if data:
            self._send(protocol.Wrote(*self._pipes[fd], data))
        else:
            self._close(fd)
        return bool(data)

    def _close(self, fd: int) -> None:
        self._poll.unregister(fd)
        del self._pipes[fd]
        os.close(fd)

    def _drain(self, rank: int | None) -> None:
        for fd in [fd for fd, (owner, _) in self._pipes.items() if rank in (None, owner)]:
            for _ in range(32):  # bounded, because a child of the rank may write for ever
                if not self._relay(fd):
                    break

    def _start(self, plan: protocol.Start) -> None:
        index = plan.agents.index(self._number)
        self._counters = node.Counters(sum(plan.counts[:index]), plan.counts[index])
        self._heartbeat = 0.25 if sum(plan.counts) <= 128 else 1.0
        for rank, env in node.rank_environments({**self._setup.env, **plan.env}, plan.counts, index):
            pipes = {stream: os.pipe() for stream in ("out", "err", "report", "stacks")}
            call = node.call_file(self._setup.call) if self._setup.call else None
            # Until the child has dropped our handlers, a signal for it would be swallowed.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            if (pid := os.fork()) == 0:
                self._become_rank(rank, env, pipes, call, mask)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            self._ranks[pid] = rank
            self._reaper.watch(pid)
            if call is not None:
                os.close(call)
            for stream, (read, write) in pipes.items():
                os.close(write)
                os.set_blocking(read, False)
                self._pipes[read] = rank, stream
                self._poll.register(read, select.POLLIN)
        self._held = {(pid, number) for _, number in self._held for pid in self._ranks}

    def _become_rank(
        self, rank: int, env: dict[str, str], pipes: dict[str, tuple[int, int]], call: int | None, mask: Any
    ) -> None:
        try:
            os.setsid()
            signal.set_wakeup_fd(-1)
            for number in (*STOP_SIGNALS, signal.SIGCHLD):
                signal.signal(number, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.signal(bootstrap.STACKS, signal.SIG_IGN)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.dup2(pipes["out"][1], 1)
            os.dup2(pipes["err"][1], 2)
            unwanted = [self._orders, self._channel, self._wake, self._woken, *self._pipes]
            if (stdin := self._options.stdin) is not None:
                unwanted.append(stdin)
                if rank == 0:
                    os.dup2(stdin, 0)
            for fd in [*unwanted, *pipes["out"], *pipes["err"], pipes["report"][0], pipes["stacks"][0]]:
                os.close(fd)
            passed = [
                pipes["report"][1],
                pipes["stacks"][1],
                self._counters.fd,
                *([] if call is None else [call]),
            ]
            for fd in passed:
                os.set_inheritable(fd, True)
            env["NODEWISE_RUN_REPORT"] = " ".join(map(str, passed))
            if not self._options.preload:
                argv = [sys.executable, "-P", "-m", bootstrap.__name__, *self.command]
                os.execve(sys.executable, argv, env)
            os.environ.clear()
            os.environ.update(env)
            node.reseed()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        raise _Forked


def main() -> None:
    agent = Agent(protocol.loads(os.environ.pop("NODEWISE_AGENT"), protocol.AgentOptions), sys.argv[1:])
    try:
        agent.run()
    except _Forked:
        pass
    except BrokenPipeError:
        agent.finish(None, orphaned=True)
    except BaseException as error:
        agent.finish(str(error) if isinstance(error, NodewiseError) else traceback.format_exc())
    bootstrap.main(agent.command)


if __name__ == "__main__":
    main()
