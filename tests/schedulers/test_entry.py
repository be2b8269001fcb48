"""The names by which a batch script calls nodewise, perhaps after an upgrade."""

import re
from importlib import import_module

from nodewise import _entry
from nodewise._jobs import sending

# Scripts in the queue hold these, so none may ever leave this list.
NAMES = ["pass-on-signal", "after-failure", "submitted-function", "worker-job", "as-submitted", "take-number"]


def test_each_name_that_a_script_may_hold_leads_to_a_function():
    for name in NAMES:
        module, function = _entry.PROGRAMS[name]
        assert callable(getattr(import_module(f"nodewise.{module}"), function))


def test_a_batch_script_names_no_other_private_module():
    job, _ = sending.prepare([], ["true"], snapshot=True)
    assert set(re.findall(r"nodewise\._[\w.]+", job.script)) == {"nodewise._entry"}


def test_a_name_from_a_later_version_gets_the_next_step(shell):
    result = shell.run("python -m nodewise._entry later", status=1)
    assert "'later'" in result.err and "Submit the job again" in result.err and "Traceback" not in result.err
