"""should_stop and requeue with real signals, on this machine."""

import pytest


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGUSR2"])
def test_a_single_process_stops_chains_its_handler_and_needs_no_torch(shell, name):
    shell.write(
        "job.py",
        f"""
        import signal, sys
        import nodewise as nw
        from probe import report

        heard = []
        signal.signal(signal.{name}, lambda number, frame: heard.append(number))
        before = nw.should_stop()
        signal.raise_signal(signal.{name})
        report(answers=[before, nw.should_stop(), nw.should_stop()], heard=len(heard))
        report(torch="torch" in sys.modules)
        nw.requeue()
        """,
    )
    result = shell.run("python job.py", status=75)
    assert shell.reports() == [{"answers": [False, True, True], "heard": 1}, {"torch": False}]
    assert "not a Slurm job" in result.err


def test_handlers_come_and_go_and_do_not_reach_into_children(shell):
    shell.write(
        "job.py",
        """
        import multiprocessing, signal, threading, time
        import nodewise as nw
        from nodewise._stopping import signals

        with signals.listening():
            with signals.listening():
                signal.raise_signal(signal.SIGUSR1)
            signal.raise_signal(signal.SIGTERM)
        assert signals.signalled()
        assert all(signal.getsignal(number) == signal.SIG_DFL for number in signals.STOP_SIGNALS)

        # Python lets only the main thread set a handler.
        answers = []
        thread = threading.Thread(target=lambda: answers.append(nw.should_stop()))
        with signals.listening():
            assert not signals.signalled()
            thread.start()
            thread.join()
        assert answers == [False]
        signal.raise_signal(signal.SIGUSR2)
        assert nw.should_stop()

        def idle(ready):
            ready.set()
            time.sleep(1000)

        fork = multiprocessing.get_context("fork")
        child = fork.Process(target=idle, args=(ready := fork.Event(),))
        child.start()
        ready.wait()
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM
        """,
    )
    shell.run("python job.py", limit=60)


def test_sigterm_ends_a_script_that_saves_and_never_asks_once_its_save_is_done(shell):
    shell.write(
        "job.py",
        """
        import signal, sys, time, nodewise as nw
        from nodewise._stopping import signals

        signals._TIME_TO_ASK = 1
        signals.hold_for(lambda: print("saved", flush=True))  # as making an nw.Checkpoints does
        signal.raise_signal(signal.SIGTERM)
        if sys.argv[1] == "asks":
            assert nw.should_stop()
        time.sleep(float(sys.argv[2]))
        """,
    )
    assert shell.run("python job.py deaf 500 || echo $?; python job.py asks 1.5").out == "saved\n143\n"


def test_a_failed_save_is_raised_instead_of_requeueing(shell):
    shell.write(
        "job.py",
        """
        import nodewise as nw
        from nodewise._stopping.requeue import before_requeue

        before_requeue(lambda: open("/no/such/disk", "w"))
        nw.requeue()
        """,
    )
    assert "FileNotFoundError" in shell.run("python job.py", status=1).err


@pytest.mark.parametrize(("pause", "latest"), [(0, 16), (0.11, 1)])
def test_all_ranks_stop_at_the_same_call(shell, pause, latest):
    shell.write(
        "job.py",
        f"""
        import itertools, os, signal, threading, time
        import nodewise as nw
        from probe import report

        rank = nw.detect().rank
        signal.signal(signal.SIGWINCH, lambda *_: None)
        def interrupt():  # a signal that lands in an exchange must not break it
            while True:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGWINCH)
                time.sleep(0.001)
        threading.Thread(target=interrupt, daemon=True).start()

        sent_at = {5 if pause else 1000}
        for call in itertools.count(1):
            if nw.should_stop():
                break
            if rank == 1:
                with nw.alone():  # not one of the calls that the ranks count
                    assert nw.should_stop() == (call > sent_at)
            if rank == 2:
                time.sleep({pause})
            if rank == 1 and call == sent_at:
                signal.raise_signal(signal.SIGTERM)
        try:
            nw.once(nw.requeue)()
        except nw.NodewiseError as error:
            report(rank=rank, late=call - sent_at, again=nw.should_stop(), error=str(error))
        nw.requeue()
        """,
    )
    result = shell.run("nodewise run -n 3 job.py", status=75)
    rows = shell.reports(again=True)
    assert [row["rank"] for row in rows] == [0, 1, 2]
    (late,) = {row["late"] for row in rows}
    assert 1 <= late <= latest
    assert all("inside once()" in row["error"] for row in rows)
    assert (result.out + result.err).count("not a Slurm job") == 1
