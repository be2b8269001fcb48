"""Streams between nodes, on loopback: who gets bytes, which bytes are accepted, and in how much memory."""

import contextlib
import errno
import random
import socket
import tracemalloc

import pytest
import xxhash

import nodewise as nw
from nodewise._base.connection import Service
from nodewise._checkpoint.protocol import peer_copy
from nodewise._checkpoint.storage import disk
from nodewise._checkpoint.storage.manifest import FileEntry

DATA = random.Random(0).randbytes(24 << 20)
ENTRY = FileEntry(len(DATA), xxhash.xxh3_128_hexdigest(DATA))
SERVICE = Service("this save", b"key")


@pytest.fixture
def place(tmp_path):
    (tmp_path / "source").write_bytes(DATA)
    (tmp_path / "private").write_bytes(DATA)
    with peer_copy.serving(tmp_path, ["source"], SERVICE, local=True) as port:
        yield "127.0.0.1", port
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def pull(place, folder, service=SERVICE, file="source", check=lambda: None):
    with contextlib.closing(peer_copy.fetch(place, service, file, "the file", check)) as data:
        disk.write(folder / "copy", data, ENTRY)


def test_a_file_arrives_in_bounded_memory_and_no_other_file_is_given(place, tmp_path):
    tracemalloc.start()
    try:
        pull(place, tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 4 * disk.PIECE
    finally:
        tracemalloc.stop()
    assert (tmp_path / "copy").read_bytes() == DATA
    with pytest.raises(nw.NodewiseError, match="ended the stream early"):
        pull(place, tmp_path, file="private")


@pytest.mark.slow
def test_strangers_get_nothing_and_hold_nobody_up(place, tmp_path):
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(socket.create_connection(place, 60)) for _ in range(150)]
        silent[-1].sendall(bytes(47))
        with silent[0].makefile("rb") as heard:
            assert len(heard.read()) == len(SERVICE.banner()) + 16
        for other in Service("an earlier save", b"key"), Service("this save", b"another job"):
            with pytest.raises(nw.NodewiseError, match="not signed with this job's key"):
                pull(place, tmp_path, other)
        pull(place, tmp_path)
    assert (tmp_path / "copy").read_bytes() == DATA


def test_bytes_signed_with_another_key_are_refused_though_their_checksum_is_right(place, tmp_path):
    with pytest.raises(nw.NodewiseError, match="not signed with this job's key"):
        pull(place, tmp_path, SERVICE._replace(secret=b"other"))
    assert not list(tmp_path.glob("copy*"))


@pytest.mark.parametrize(
    ("data", "words"), [(DATA[:-99], "cut short"), (DATA[::-1], "checksum")], ids=["cut", "changed"]
)
def test_a_source_that_went_bad_leaves_the_old_copy_alone(place, tmp_path, data, words):
    (tmp_path / "source").write_bytes(data)
    (tmp_path / "copy").write_text("old")
    with pytest.raises(nw.NodewiseError, match=words):
        pull(place, tmp_path)
    assert [path.read_text() for path in tmp_path.glob("copy*")] == ["old"]


def test_a_short_cut_in_the_network_is_outlasted(place, tmp_path, monkeypatch):
    connect, failures = (
        socket.create_connection,
        [OSError(errno.EHOSTUNREACH, "No route to host"), TimeoutError()],
    )

    def flaky(*arguments):
        if failures:
            raise failures.pop()
        return connect(*arguments)

    monkeypatch.setattr(socket, "create_connection", flaky)
    pull(place, tmp_path)
    assert (tmp_path / "copy").read_bytes() == DATA


def test_a_silent_peer_is_waited_for_until_it_is_lost(tmp_path):
    answers = [nw.RankLost("gone"), None, None, None]

    def check():
        if error := answers.pop():
            raise error

    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(nw.RankLost):
        pull(mute.getsockname(), tmp_path, check=check)
