"""Where a monitor's process begins. It imports almost nothing until it knows that it is needed."""

import select
import sys


def main() -> None:
    first_rank, plan_file, delay = sys.argv[1:]
    if float(delay):
        poll = select.poll()
        poll.register(int(first_rank), select.POLLHUP)
        if poll.poll(1000 * float(delay)):
            return  # The rank has ended already.
    from .process import run

    run(int(first_rank), int(plan_file))
