"""A cluster whose `$LOCAL_DIR` is one folder, which each node sees through a cache of its own."""

import os
import shutil
import textwrap

import pytest

# bindfs is a FUSE mirror of a folder. The kernel then remembers each answer, "no such file" included.
MOUNT = """
    for name in node1 node2 node3; do
      node run $name bindfs -o negative_timeout={0},entry_timeout={0},attr_timeout={0} "$PWD/server" "$LOCAL_DIR"
    done
"""


@pytest.fixture
def lagging(cluster):
    """Runs a script as `cluster.run` does. The folder itself is `server`, in the test's folder."""
    if not shutil.which("bindfs") or not os.path.exists("/dev/fuse"):
        reason = "the lagging filesystem needs /dev/fuse and Debian's bindfs"
        (pytest.fail if os.environ.get("NODEWISE_TEST_NO_SKIP") else pytest.skip)(reason)
    (cluster.folder / "server").mkdir()

    def run(script, lag=1.5):
        return cluster.run(textwrap.dedent(MOUNT.format(lag)) + textwrap.dedent(script))

    return run
