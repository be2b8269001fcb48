"""The relay's program: every copy gets all its input, and their output is merged by lines."""

import os
import random
import select
import signal
import sys
import time
from collections import Counter
from typing import Any

from ..._base import sockets
from ..._base.debug import debug, swallow
from ..._base.errors import BadValue
from ..._base.own_process import allow_open_files
from ..._base.processes import STOP_SIGNALS
from ..._base.text import listed, printable, warn
from ..._base.waiting import Notices
from ..protocols import EDITED_FILE, SNAPSHOT
from . import greeting, refusals
from .connection import CarrierConnection
from .plan import Carrier, RelayPlan, take_plan

_TICK = 0.2
_MOST_LOGINS = 8  # tries, at a server that turns them away for now
_ORPHANS_END_WITHIN = 15.0
_FOR_GOOD = 0, 1  # A copy that ends with another status was cut off or killed.


class Relay:
    def __init__(self, plan: RelayPlan) -> None:
        self._plan = plan
        self._folder = os.getcwd()
        self._connections: list[CarrierConnection] = []
        self._due = [(0.0, carrier) for carrier in plan.carriers]  # those that are to be started, and when
        self._logins: Counter[int] = Counter()
        self._input = bytearray()  # It is kept for the copies that have yet to get their orders.
        self._has_input = True
        self._has_started = False
        self._pythons: dict[str, str] = {}
        self._status = 0
        self._began = time.monotonic()
        self._notices = Notices()

    def run(self) -> int:
        """Returns the highest status of a carrier. Raises BadValue if a host is unfit at the start."""
        parent = os.getppid()
        seen_at = time.monotonic()
        while self._connections or self._due:
            now = time.monotonic()
            if os.getppid() == parent:
                seen_at = now
            elif not self._has_started or now > seen_at + _ORPHANS_END_WITHIN:
                break
            self._start_due(now)
            self._exchange()
            self._give_orders()
            if not self._has_started:
                self._mind_the_wait(now - self._began)
        return self._status

    def end(self) -> None:
        for connection in self._connections:
            connection.input.close()
        for connection in self._connections:
            if connection.carrier.number_variable:
                connection.process.terminate()  # A scheduler's program then ends its step.
                connection.close()
            else:
                connection.process.kill()

    def _start_due(self, now: float) -> None:
        if self._has_started and not self._has_input:
            self._due.clear()
        ready = [carrier for when, carrier in self._due if when <= now]
        self._due = [(when, carrier) for when, carrier in self._due if when > now]
        for carrier in ready:
            self._logins[carrier.first] += 1
            self._connections.append(CarrierConnection(self._plan, carrier, self._folder))

    def _exchange(self) -> None:
        poll = select.poll()
        if self._has_input:
            poll.register(0, select.POLLIN)
        for connection in self._connections:
            for file in connection.output, connection.errors:
                if not file.closed:
                    poll.register(file, select.POLLIN)
            if connection.unsent:
                poll.register(connection.input, select.POLLOUT)
            elif connection.has_orders and not self._has_input:
                connection.input.close()
        ready = {fd for fd, _ in poll.poll(1000 * _TICK)}
        if 0 in ready:
            self._read_input()
        for connection in list(self._connections):
            if connection.unsent:
                connection.send_some()
            if not connection.errors.closed and connection.errors.fileno() in ready:
                self._pass_errors(connection)
            if connection.output.fileno() in ready:
                self._pass_output(connection)

    def _read_input(self) -> None:
        data = os.read(0, 1 << 20)
        self._has_input = bool(data)
        if self._plan.is_pool or not self._has_started:
            self._input += data
        for connection in self._connections:
            if connection.has_orders:
                connection.unsent += data

    def _give_orders(self) -> None:
        if not self._has_started:
            if self._due or not all(connection.is_ready for connection in self._connections):
                return
            self._has_started = True
        waiting = [each for each in self._connections if each.is_ready and not each.has_orders]
        # It is listed anew for a host that returns, since files may have changed meanwhile.
        here = greeting.list_folder() if waiting and self._plan.is_pool else greeting.FolderListing()
        for connection in waiting:
            connection.has_orders = True
            connection.unsent += greeting.orders(self._plan, connection.carrier, here) + self._input
            _write(2, connection.held)
        if not self._plan.is_pool:
            self._input.clear()

    def _mind_the_wait(self, waited: float) -> None:
        late = [connection for connection in self._connections if not connection.is_ready]
        if not late:
            return
        hosts = listed([host for connection in late for host in connection.silent_hosts()], 20)
        if waited > 0.9 * sockets.connect_timeout():  # Our caller would give up too, and know less.
            raise BadValue(refusals.of_silence(hosts, sockets.connect_timeout(), late[0].said))
        if self._notices.is_due(waited):
            warn(f"after {waited:.0f} s, still waiting for Python to start on {hosts}.")

    def _pass_errors(self, connection: CarrierConnection) -> None:
        data = connection.read_errors()
        if connection.has_orders:
            _write(2, data)
        else:
            connection.hold(data)

    def _pass_output(self, connection: CarrierConnection) -> None:
        passed = bytearray()
        for line in connection.read_lines():
            text, mark, rest = line.partition(greeting.MARK)
            if connection.has_orders:
                passed += text
            elif connection.carrier.is_login and not connection.shells:
                connection.printed_at_login += text[:1000]
            else:
                connection.hold(text)  # An image's entry point may print a banner.
            report = greeting.parse(rest) if mark else None
            if report:
                self._hear(connection, report)
        _write(1, passed)
        if connection.output.closed:
            self._ended(connection)

    def _hear(self, connection: CarrierConnection, report: greeting.StartReport) -> None:
        host = connection.host(report.number)
        refusal = None
        match report.what:
            case greeting.SHELL:
                connection.shells.add(report.number)
                if connection.printed_at_login:
                    refusal = refusals.of_printing(host, connection.printed_at_login.decode(errors="replace"))
            case greeting.NO_FOLDER:
                is_inside = bool(report.detail or self._plan.container.step_options)
                refusal = refusals.of_folder(host, self._folder, is_inside=is_inside)
            case greeting.HELLO:
                refusal = self._judge(host, report.detail)
                if not refusal:
                    self._pythons[host] = report.detail["python"]
                    connection.greeted.add(report.number)
            case greeting.ENDED if not connection.has_orders:
                select.select([] if connection.errors.closed else [connection.errors], [], [], _TICK)
                self._pass_errors(connection)  # Its last words come by another pipe.
                refusal = refusals.of_ending(self._plan, host, report.detail, connection.said)
            case greeting.UNSEEN:
                warn(
                    f"{host} cannot see {printable(listed(report.detail))} in {printable(self._folder)}, so it may "
                    "have a disk of its own. Its tasks read and write the files that are there."
                )
        if refusal and not self._has_started:
            raise BadValue(refusal)
        if refusal:  # A host that is starting up may not have its mounts yet.
            debug(f"{host} is not fit to join again, by its report of {report.what}")
            connection.process.kill()

    def _judge(self, host: str, hello: dict[str, Any]) -> str | None:
        edited = os.environ.get(EDITED_FILE)
        if edited and not hello["sees_snapshot"]:
            return refusals.of_snapshot(host, os.environ[SNAPSHOT], edited)
        return refusals.of_hello(self._plan, host, hello, self._pythons)

    def _ended(self, connection: CarrierConnection) -> None:
        carrier = connection.carrier
        connection.input.close()
        connection.process.wait()
        self._pass_errors(connection)
        status = connection.close()
        self._connections.remove(connection)
        debug(f"the carrier for {', '.join(carrier.hosts)} has ended with status {status}")
        if not self._has_started:
            self._failed_at_start(connection, status)
        elif (
            self._plan.is_pool and carrier.is_login and (status not in _FOR_GOOD or not connection.has_orders)
        ):
            self._start_later(carrier, min(5.0, sockets.lost_after() / 2))
        else:
            self._status = max(self._status, status if status >= 0 else 128 - status)

    def _failed_at_start(self, connection: CarrierConnection, status: int) -> None:
        carrier = connection.carrier
        if carrier.number_variable:
            # A scheduler's step also fails when a node is down, which is for our caller to find out.
            _write(2, connection.held)
            sys.exit(status or 1)
        if not carrier.is_login:
            raise BadValue(refusals.of_ending(self._plan, carrier.hosts[0], status, connection.said))
        logins = self._logins[carrier.first]
        if logins >= _MOST_LOGINS or not refusals.is_passing(connection.said):
            raise BadValue(refusals.of_login(carrier.hosts[0], status, connection.said))
        self._start_later(carrier, random.uniform(0, logins / 2))

    def _start_later(self, carrier: Carrier, seconds: float) -> None:
        self._due.append((time.monotonic() + seconds, carrier))


def _write(fd: int, data: bytes | bytearray) -> None:
    """If our caller is gone, the copies must still be seen to their end."""
    rest = memoryview(bytes(data))
    with swallow(OSError):
        while rest:
            select.select([], [fd], [])
            written = os.write(fd, rest)
            rest = rest[written:]


def main() -> None:
    plan, refusal_file = take_plan()
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # Ranks may still save. The end of our input ends the copies.
    allow_open_files(3 * len(plan.carriers) + 64)
    relay = Relay(plan)
    try:
        sys.exit(relay.run())
    except BadValue as refusal:
        if refusal_file is None:
            sys.exit(f"nodewise: {refusal}")
        _write(refusal_file, str(refusal).encode(errors="replace"))
        sys.exit(1)
    finally:
        relay.end()
