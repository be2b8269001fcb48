"""Lists of hosts, as users and other schedulers write them."""

import pytest

import nodewise as nw
from nodewise._schedulers import current
from nodewise._schedulers.container import container_of
from nodewise._schedulers.ssh import node_files

TWO = {"a": 2, "b": 1}


@pytest.mark.parametrize(
    ("variable", "content", "more", "wanted"),
    [
        ("PBS_NODEFILE", b"a\na\nb\n", {}, TWO),
        ("PBS_NODEFILE", b"\xef\xbb\xbfa\r\nb\r\n\r\na", {}, TWO),
        ("PBS_NODEFILE", b"a\nb\n", {"NCPUS": "32", "PBS_TASKNUM": "1"}, {"a": 32, "b": 32}),
        ("PBS_NODEFILE", b"a\nb\n", {"PBS_TASKNUM": "3"}, {}),
        ("LSB_DJOB_HOSTFILE", b"a\na\nb\n", {}, TWO),
        ("PE_HOSTFILE", b"a 1 all.q@a UNDEFINED\nb 1 all.q@b 0,0:0,1\na 1 long.q@a <NULL>\n", {}, TWO),
        ("UNRELATED", b"", {"LSB_MCPU_HOSTS": "a 2 b 1 "}, TWO),
        ("UNRELATED", b"", {"LSB_HOSTS": "a a b"}, TWO),
        ("UNRELATED", b"", {}, {}),
    ],
)
def test_a_jobs_slots_are_read_in_its_own_order(tmp_path, variable, content, more, wanted):
    (tmp_path / "nodes").write_bytes(content)
    found = node_files.slots({variable: str(tmp_path / "nodes"), **more})
    assert list(found.items()) == list(wanted.items())


@pytest.mark.parametrize("content", [b"", b"a\n", b"a many\n", b"a 0\n", None])
def test_a_list_that_cannot_be_read_is_never_taken_for_one_node(tmp_path, content):
    if content is not None:
        (tmp_path / "nodes").write_bytes(content)
    with pytest.raises(nw.NodewiseError, match=r"PE_HOSTFILE.*this machine alone"):
        node_files.slots({"PE_HOSTFILE": str(tmp_path / "nodes")})


def test_only_a_jobs_own_script_has_its_allocation(monkeypatch):
    monkeypatch.setenv("LSB_HOSTS", "a b")
    assert current.allocation().hosts == ["a", "b"]
    assert "nodewise run" in current.unused_tasks()
    monkeypatch.setenv("NODEWISE_NODE", "b")
    assert current.allocation() is None


@pytest.mark.parametrize(
    "hosts", [[], "", ["a", "a"], ["-oProxyCommand=x"], ["a b"], ["a;b"], ["$(x)"], [""], [1], 3, "n[1-2000]"]
)
def test_bad_hosts_are_refused(hosts):
    with pytest.raises(nw.NodewiseError):
        nw.Hosts(hosts)


def test_hosts_may_be_text_with_ranges_users_and_addresses():
    assert repr(nw.Hosts("gpu[1-2], me@big,::1")) == "Hosts(['gpu1', 'gpu2', 'me@big', '::1'])"


def test_a_prefix_is_split_as_by_a_shell_and_only_its_tilde_is_expanded(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    assert container_of("run ~/a.sif 'b c' $(d)", None).prefix == ["run", "/home/me/a.sif", "b c", "$(d)"]
    for bad in "", "run 'a", ["a\0"], 3:
        with pytest.raises(nw.NodewiseError, match="inside"):
            container_of(bad, None)
