"""Seeded damage, and a bound on what reading it may take."""

import contextlib
import os
import random
import resource

import psutil

_LONG = int(os.environ.get("FUZZ_EXAMPLES", 0))


def chances(count):
    """A generator of random numbers for each try. `FUZZ_EXAMPLES` gives that many fresh ones instead."""
    first = random.SystemRandom().randrange(10**9) if _LONG else 0
    for seed in range(first, first + (_LONG or count)):
        print("seed", seed)
        yield random.Random(seed)


def damaged(data, chance):
    """What a disk, a crash or a broken copy makes of these bytes."""
    at, size = chance.randrange(len(data)), chance.choice([1, 4, 8, 100])
    head = data[:at]
    flipped = head + bytes([data[at] ^ 1 << chance.randrange(8)]) + data[at + 1 :]
    fillings = b"", bytes(size), b"\xff" * size, chance.randbytes(size), data[at : at + size] * 2
    return chance.choice([*[flipped] * 4, head, *(head + each + data[at + size :] for each in fillings)])


@contextlib.contextmanager
def replaced(path, data):
    """With None, the file is gone meanwhile."""
    whole = path.read_bytes()
    path.unlink()
    if data is not None:
        path.write_bytes(data)
    try:
        yield
    finally:
        path.write_bytes(whole)


@contextlib.contextmanager
def little_memory():
    """A reader that believes a damaged size gets a MemoryError here, and does not fill the machine."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + (500 << 20), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
