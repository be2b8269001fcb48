"""Who is let into a job: two real users run the same script on the test cluster."""

from quiet import complaints

GATHER = """
    import os, nodewise as nw
    from probe import report
    report(case=os.environ["CASE"], users=nw.all_gather(os.getuid()))
"""
HELPERS = """
    rank() { RANK=$3 node run node$2 become user$1 env "${@:4}" python job.py; }  # user, node, rank, variables
    refused() { if rank "$@" 2>> "$CASE.refusals"; then echo "let in: $CASE" >&2; exit 1; fi; }
    export MASTER_ADDR=node1 WORLD_SIZE=2
"""
USER1 = 61001
OTHER_HOME = "its secret is not the one in this rank's home. Where nodes share no home, set NODEWISE_SECRET"


def refusals(cluster, case):
    lines = (cluster.folder / f"{case}.refusals").read_text().splitlines()
    return [line for line in lines if line.startswith("nodewise.NodewiseError")]


def test_another_user_is_kept_out_and_the_job_starts_all_the_same(cluster):
    cluster.write("job.py", GATHER)
    result = cluster.run(
        HELPERS
        + """
    export CASE=one-node
    rank 1 1 0 & refused 2 1 1; rank 1 1 1; wait $!

    export CASE=no-home
    rank 1 1 0 NODEWISE_HOME=/proc/none & refused 2 1 1 NODEWISE_HOME=/proc/none
    rank 1 1 1 NODEWISE_HOME=/proc/none; wait $!

    export CASE=given
    rank 1 1 0 NODEWISE_SECRET=mine & refused 2 2 1; refused 1 1 1; rank 1 2 1 NODEWISE_SECRET=mine; wait $!

    export CASE=by-hand  # the stranger comes first, from another node
    rank 1 1 0 & refused 2 2 1; rank 1 2 1; wait $!

    export CASE=posing
    RANK=0 node run node2 become user2 timeout 100 python job.py 2> /dev/null &  # a rank 0 of the same name
    refused 1 3 1 MASTER_ADDR=node2
    """,
        users=True,
    )
    assert ["refused a process at" in line for line in complaints(result.err)] == [True] * 4
    for case, reasons in [
        ("one-node", [OTHER_HOME]),
        ("no-home", [OTHER_HOME]),
        ("given", [OTHER_HOME] * 2),
        ("by-hand", [OTHER_HOME]),
        ("posing", [OTHER_HOME]),
    ]:
        started = [] if case == "posing" else [[USER1] * 2] * 2
        assert [row["users"] for row in cluster.reports(case=case)] == started
        assert all(reason in line for reason, line in zip(reasons, refusals(cluster, case), strict=True))


def test_plain_srun_needs_no_setting_where_nodes_share_a_home_and_else_asks_for_the_secret(cluster):
    cluster.write("job.py", GATHER)
    cluster.run(
        """
        for name in node1 node2 node3; do node run $name chmod 777 $LOCAL_DIR; done
        job() { CASE=$1 become user1 env "${@:2}" srun -N3 -n6 python job.py 2> $1.log; }
        job shared
        if job local NODEWISE_HOME=$LOCAL_DIR/home; then exit 1; fi
        job given NODEWISE_HOME=$LOCAL_DIR/home NODEWISE_SECRET=mine
        become user1 sh -c 'chmod 500 ~/.local/state/nodewise'
        job read-only
        """,
        users=True,
    )
    for case in "shared", "given", "read-only":
        assert not complaints((cluster.folder / f"{case}.log").read_text())
        assert len(cluster.reports(case=case, users=[USER1] * 6)) == 6
    # All six ranks end, and not only the four that were refused.
    errors = [line for line in (cluster.folder / "local.log").read_text().splitlines() if "nodewise." in line]
    assert sum("set NODEWISE_SECRET" in line for line in errors) == 6
    assert not cluster.reports(case="local")
