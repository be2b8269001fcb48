import textwrap

import pytest

# Dask looks for its own address by a route to a public host, unless it is told every address.
_NO_OUTSIDE = """
    import sys
    from probe import report

    def refuse(event, args):
        if event == "socket.connect" and isinstance(args[1], tuple):
            if not args[1][0].startswith(("10.77.0.", "127.0.0.1", "node")):
                report(outside=True, address=args[1])
                raise OSError("outside the cluster")

    sys.addaudithook(refuse)
"""


@pytest.fixture
def no_outside(tmp_path):
    """Every Python program of the test refuses to address an outside host, and none may have tried."""
    (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(_NO_OUTSIDE))
    yield
    assert '"outside"' not in (tmp_path / "reports.jsonl").read_text()
