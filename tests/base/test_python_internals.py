"""Each of these fails when a private part of Python or pytest changes. test_exit_hooks.py covers seeing an exit."""

import multiprocessing
import sys
import traceback

import pytest

from nodewise._base import features, python_internals


def test_no_feature_is_off_on_this_python():
    assert [line for line in features.features_that_are_off() if "of Python" in line] == []


def test_the_end_of_the_script_is_seen_while_a_pool_still_runs(shell):
    shell.write(
        "job.py",
        """
        import atexit, concurrent.futures
        from nodewise._base import python_internals
        from probe import wait_for

        def outlast_the_script():
            wait_for(lambda: early and python_internals.is_shutting_down(), 20)
            print("seen")

        early = []
        atexit.register(print, "exit")
        concurrent.futures.ThreadPoolExecutor().submit(outlast_the_script)
        python_internals.before_threads_are_joined(lambda: early.append(True))
        assert not python_internals.is_shutting_down()
        """,
    )
    assert shell.run("python job.py").out.split() == ["seen", "exit"]


@pytest.fixture
def caller_of_a_fixture():
    yield sys._getframe(1)


def test_a_fixture_is_told_from_other_generators(caller_of_a_fixture):
    assert python_internals.drives_a_fixture(caller_of_a_fixture)
    assert not python_internals.drives_a_fixture(sys._getframe())


def test_a_value_travels_with_a_new_process_ahead_of_its_target():
    python_internals.give_to_children("test", "given")
    state = repr(vars(multiprocessing.Process(target=abs)))
    assert state.index("given") < state.index("abs")


def test_a_message_is_cut_before_it_is_formatted():
    summary = traceback.TracebackException.from_exception(ValueError("a long message"))
    python_internals.clip_message(summary, lambda message: message[:6])
    assert list(summary.format()) == ["ValueError: a long\n"]
