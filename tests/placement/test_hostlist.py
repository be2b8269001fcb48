import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodewise import NodewiseError
from nodewise._placement.hostlist import expand_counts, expand_hosts


def span(low, length, width):
    return f"{low:0{width}}" + (f"-{low + length:0{width}}" if length else "")


_span = st.builds(span, st.sampled_from([0, 1, 7, 8, 9, 98, 99, 120]), st.integers(0, 3), st.integers(1, 4))
_group = st.lists(_span, min_size=1, max_size=2).map(lambda spans: f"[{','.join(spans)}]")
_word = st.sampled_from(["a", "node", "gpu-", "r_", "x.y", "n0a", "c1-"])
_entry = _word | st.lists(st.tuples(_word, _group).map("".join), min_size=1, max_size=4).map("".join)
HOST_LISTS = st.lists(_entry, min_size=1, max_size=4).map(",".join)


def test_host_lists_agree_with_scontrol(cluster):
    lists = ["a,b[001,003],c", "r[0-1]_n[08-10]"]

    @given(HOST_LISTS)
    def collect(hosts):
        lists.append(hosts)

    collect()
    cluster.write("lists.json", json.dumps(lists))
    cluster.write(
        "ask.py",
        """
        import json, subprocess, probe
        for hosts in json.load(open("lists.json")):
            names = subprocess.check_output(["scontrol", "show", "hostnames", hosts], text=True)
            probe.report(hosts=hosts, names=names)
        """,
    )
    cluster.run("python ask.py", nodes=1)
    answers = cluster.reports()
    assert len(answers) > 50
    for answer in answers:
        assert expand_hosts(answer["hosts"]) == answer["names"].split()


def test_examples():
    assert expand_hosts("a,b[001,003],c") == ["a", "b001", "b003", "c"]
    assert expand_hosts("n[9-10].ib x") == ["n9.ib", "n10.ib", "x"]
    assert expand_counts("2(x2),1") == [2, 2, 1]


@pytest.mark.parametrize(
    "hosts",
    ["a[1-3", "a]", "a[[1]]", "a[]", "a[3-1]", "a[x]", "a[1,]", "a[0-1000000]", "a[0-999]b[0-999]c[0-999]"],
)
def test_bad_host_lists_are_refused(hosts):
    with pytest.raises(NodewiseError, match="SOURCE="):
        expand_hosts(hosts, "SOURCE")


@given(st.text("ab09[]-,(x) \n", max_size=14))
def test_any_text_expands_or_is_refused(text):
    for expand in (expand_hosts, expand_counts):
        try:
            result = expand(text, "SOURCE")
        except NodewiseError as error:
            assert "SOURCE=" in str(error)
        else:
            assert not any(set(str(item)) & set("[], \n") for item in result)
