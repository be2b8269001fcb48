"""A map's workers with GPUs: a broken one is replaced, a bad GPU rests, and idle ones are named."""

import pytest
from pretend_device import ENVIRONMENT, FOLDER

from nodewise._tasks.messages import Slots
from nodewise._tasks.workers.gpu_health import GpuHealth

# The workers start anew after each fault, so they get a torch that takes no time to import.
LIGHT = """
    import os, sys, types
    from pretend_device import LIST, PretendDevice

    class Light(PretendDevice):
        def synchronize(self):
            self._raise_error()

        def use(self):
            self._is_started = True
            self._raise_error()

    DEVICE = Light()

    def import_torch():
        sys.modules["torch"] = types.SimpleNamespace(compile=None)
"""
MAPS = """
    import os, sys, time, nodewise as nw
    from light import import_torch
    from probe import report, wait_for

    def failures(task, count, **options):
        try:
            nw.map(task, range(count), gpus_per_task=1, **options)
        except nw.TasksFailed as error:
            return {failure.item: str(failure.error) for failure in error.failures}
        return {}

    def task(item):
        from light import DEVICE
        import_torch()
        DEVICE.use()
        report(case="asserts", item=item)
        if item in (20, 60):
            DEVICE.error = "device-side assert triggered"
        if item == 20:  # The other does not wait for its kernel.
            DEVICE.synchronize()
        if item == 40:
            raise ValueError("an ordinary error")

    def on_a_bad_gpu(item):
        from light import DEVICE, LIST
        import_torch()
        DEVICE.use()
        if os.environ[LIST] == "1":
            DEVICE.error = "uncorrectable ECC error"
            with open("broke", "a") as file:
                file.write("x")
        else:
            wait_for(lambda: os.path.exists("broke") and os.path.getsize("broke") >= 2)

    report(case="failed", asserts=failures(task, 100), bad=failures(on_a_bad_gpu, 30))
    nw.map(abs, [1], gpus_per_task=1)
    print("so far, so good", file=sys.stderr)
    nw.map(lambda _: import_torch(), [1], gpus_per_task=1)
"""


def test_a_broken_gpu_costs_only_its_own_task_and_an_idle_one_is_named(shell):
    shell.write("light.py", LIGHT)
    shell.write("maps.py", MAPS)
    env = dict.fromkeys(ENVIRONMENT, "light:DEVICE") | {"PYTHONPATH": f"{shell.folder}:{FOLDER}"}
    before, after = shell.run("python maps.py", env=env).err.split("so far, so good")
    [failed] = shell.reports(case="failed")
    assert list(failed["asserts"]) == ["20", "40", "60"]
    assert (
        "device-side assert" in failed["asserts"]["20"]
        and "work on the GPU failed" in failed["asserts"]["60"]
    )
    assert {row["item"] for row in shell.reports(case="asserts")} == set(range(100))
    assert len(failed["bad"]) == 1 and "GPU 1 has failed under two workers in a row" in before
    assert "idle" not in before and "left these GPUs idle: 0" in after


@pytest.fixture
def health():
    return GpuHealth(Slots("a", 1, ["4", "5"]))


def test_an_item_that_breaks_every_gpu_is_excused_once_and_clears_the_first(health):
    assert [health.excuses(0, (0, 1)), health.excuses(0, (0, 2))] == [False, True]
    assert health.resting() == {0}
    assert not health.excuses(1, (0, 2))
    assert not health.resting()


def test_the_last_gpu_that_works_never_rests(health):
    assert [health.excuses(slot, (0, item)) for item, slot in enumerate([0, 1, 0, 1])] == [False] * 4
    health.note_success(0)
    assert not health.excuses(0, (0, 9)) and not health.resting()


def test_a_gpu_that_later_tasks_use_is_not_idle(health):
    health.note_idle(0, now=0)
    health.note_idle(1, now=0)
    health.name_idle(30, is_ending=False)
    health.note_use(0)
    assert not health.notices
    health.name_idle(61, is_ending=False)
    health.name_idle(62, is_ending=True)
    assert len(health.notices) == 1 and "idle: 5." in health.notices[0]
