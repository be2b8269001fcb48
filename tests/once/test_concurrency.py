"""Collective calls beside threads, asyncio tasks and generators, and with large values."""

from quiet import complaints

RUN = "nodewise run -n 2 job.py"


def test_an_alone_block_holds_only_for_the_code_inside_it(shell):
    shell.write(
        "job.py",
        """
        import asyncio, contextlib, nodewise as nw
        from concurrent.futures import ThreadPoolExecutor

        def size():
            return nw.reduce(1, "sum")

        def size_in_a_thread():
            with ThreadPoolExecutor() as pool:
                return pool.submit(size).result()

        async def overlapping():
            events = [asyncio.Event(), asyncio.Event()]

            async def child():
                return size()

            async def inside(event):
                with nw.alone():
                    await event.wait()
                    in_pool = await asyncio.get_running_loop().run_in_executor(None, size)
                    return size(), await asyncio.create_task(child()), await asyncio.to_thread(size), in_pool

            tasks = [asyncio.create_task(inside(event)) for event in events]
            await asyncio.sleep(0)
            for event, task in zip(events, tasks):
                assert size() == 2
                event.set()
                assert await task == (1, 1, 1, 1)

        asyncio.run(overlapping())
        assert size() == 2

        def stream():
            with nw.alone():
                yield size()
                yield size_in_a_thread()
                yield from nw.imap(abs, [-1])

        assert [(inner, size(), size_in_a_thread()) for inner in stream()] == [(1, 2, 2)] * 3

        @contextlib.contextmanager
        def wrapped():
            with nw.alone():
                yield

        @contextlib.asynccontextmanager
        async def wrapped_for_tasks():
            with nw.alone():
                yield

        async def task():
            async with wrapped_for_tasks():
                return size()

        with wrapped():
            assert (size(), size_in_a_thread()) == (1, 1)
        assert (asyncio.run(task()), nw.alone()(size)(), size()) == (1, 1, 2)
        """,
    )
    shell.run(RUN)


def test_two_threads_that_call_at_once_get_an_error_on_every_rank(shell):
    shell.write(
        "job.py",
        """
        import os, nodewise as nw, pytest
        from concurrent.futures import ThreadPoolExecutor, wait
        from probe import wait_for
        with ThreadPoolExecutor(2) as pool:
            assert [pool.submit(nw.all_gather, word).result() for word in "ab"] == [["a", "a"], ["b", "b"]]
            if not nw.is_main():
                wait_for(lambda: os.path.exists("refused"))
            for future in [pool.submit(nw.all_gather, word) for word in "ab"]:
                with pytest.raises(nw.OutOfStep, match="two threads"):
                    future.result()
            open("refused", "w").close()
        """,
    )
    shell.run(RUN)


def test_a_finished_rank_that_a_thread_keeps_running_is_named(shell):
    shell.write(
        "job.py",
        """
        import os, sys, threading, nodewise as nw, pytest
        from concurrent.futures import ThreadPoolExecutor
        from probe import wait_for
        nw.barrier()
        kind, rank = sys.argv[1], nw.detect().rank
        told = lambda: os.path.exists(kind)
        if rank != int(sys.argv[2]):
            with pytest.raises(nw.RankLost, match="its script has finished.*keeper"):
                nw.barrier()
            open(kind, "w").close()
        elif kind == "pool":
            pool = ThreadPoolExecutor(thread_name_prefix="keeper")
            pool.submit(wait_for, told)
        else:
            threading.Thread(target=wait_for, args=[told], name="keeper").start()
        """,
    )
    shell.write(
        "threaded.py",
        """
        import threading, time, nodewise as nw
        from probe import report

        def work():
            time.sleep(4 * nw.detect().rank)
            report(seen=nw.all_gather(1))

        nw.barrier()
        threading.Thread(target=work).start()
        """,
    )
    jobs = [
        shell.start(line) for line in (f"{RUN} pool 0", f"{RUN} thread 1", "nodewise run -n 2 threaded.py")
    ]
    assert [complaints(job.wait().err) for job in jobs] == [[]] * 3
    assert shell.reports() == [{"seen": [1, 1]}] * 2


def test_large_values_arrive_whole_and_are_not_copied_for_each_rank(shell):
    shell.write(
        "job.py",
        """
        import random, tracemalloc, nodewise as nw
        rank, data = nw.detect().rank, random.Random(0).randbytes(8 << 20)
        nw.barrier()
        tracemalloc.start()
        for src in 0, 5:
            assert nw.broadcast(data if rank == src else None, src) == data
            nw.barrier()
        assert tracemalloc.get_traced_memory()[1] < 5 * len(data)
        for size in 0, 65535, 65536, (1 << 20) + 1:
            assert nw.all_gather(data[rank : rank + size]) == [data[at : at + size] for at in range(8)]
        """,
    )
    shell.run("nodewise run -n 8 --preload nodewise._collective.api job.py")


def test_notes_reach_the_root_with_the_next_call_and_its_objection_reaches_all(shell):
    shell.write(
        "job.py",
        """
        import nodewise as nw, pytest
        from nodewise._collective.session import current
        session, seen = current(), []
        session.read_attachments_with(lambda notes: seen.extend((rank, 1 / note) for rank, note in notes))
        session.attach(2)
        nw.barrier()
        assert sorted(seen) == ([(0, 0.5), (1, 0.5)] if nw.is_main() else [])
        session.attach(1 - session.rank)
        with pytest.raises(ZeroDivisionError):
            nw.barrier()
        nw.barrier()
        """,
    )
    shell.run(RUN)
