"""`nodewise run` on machines that are reached by ssh."""

import json
import os
import shlex

from boxes import BOX

NOTHING_LEFT = """wait_for bash -c '! pgrep -x "python.*|ssh|bwrap"'"""


def test_a_spare_takes_over_from_the_first_host_and_the_run_resumes(cluster):
    cluster.write(
        "p.py",
        """
        import socket, time
        import nodewise as nw
        from probe import report

        state = {"hosts": []}
        ckpt = nw.Checkpoints("ckpt", {"state": state})
        step = ckpt.resume()
        state["hosts"].append(nw.all_gather(socket.gethostname()))
        ckpt.save(step + 1)
        ckpt.wait()
        if not step:
            open("saved", "w").close()
            time.sleep(1000)
        report(step=step, hosts=state["hosts"])
        """,
    )
    result = cluster.run(
        f"""
        (wait_for test -e saved; node off node1) &
        NODEWISE_LOST_AFTER=4 nodewise run --hosts 'node[1-3]' --spares 1 p.py
        {NOTHING_LEFT}
        """,
        ssh=True,
    )
    assert "with node3 in place of node1" in result.err
    assert cluster.reports() == 2 * [{"step": 1, "hosts": [["node1", "node2"], ["node3", "node2"]]}]


def test_names_paths_and_arguments_stay_text_and_the_secret_is_on_no_command_line(cluster):
    folder = 'it\'s $(touch ran); `touch ran` "a" *'
    arguments = ["$(touch ran)", "a  b", "", "'", "é\n"]
    cluster.write(
        f"{folder}/p.py",
        """
        import os, socket, sys, time
        import nodewise as nw
        from probe import report

        hosts = nw.all_gather(socket.gethostname())
        report(hosts=hosts, argv=sys.argv[1:], folder=os.path.basename(os.getcwd()), token=os.environ["TOKEN"])
        nw.barrier()
        open("../up", "w").close()
        time.sleep(1000)
        """,
    )
    result = cluster.run(
        f"""
        printf '%s\\n' 'Host first' 'HostName node1' 'Host behind' 'HostName 10.77.0.2' \\
          "ProxyCommand ssh -W %h:%p first" >>$CLUSTER_DIR/ssh/config
        cd {shlex.quote(folder)}
        export NODEWISE_SECRET=$(printf %s sesame open) TOKEN=$(printf %s sesame shut)
        nodewise run --hosts first,root@behind p.py {shlex.join(arguments)} &
        wait_for test -e ../up
        ps -eww -o args
        # One agent is stopped, and must leave all the same. Its sentinel has the same name, and is the newer.
        kill -STOP $(pgrep --oldest -f 'agent.mai[n]')
        kill -9 $!
        {NOTHING_LEFT}
        """,
        nodes=2,
        ssh=True,
    )
    assert "nodewise._launch.agent" in result.out
    assert "sesameopen" not in result.out
    assert "sesameshut" not in result.out
    wanted = {"hosts": ["node1", "node2"], "argv": arguments, "folder": folder, "token": "sesameshut"}
    assert cluster.reports() == [wanted, wanted]
    assert not list(cluster.folder.rglob("ran"))


def test_each_unfit_host_is_refused_by_name_before_any_rank_starts(cluster):
    cluster.write("p.py", "open('ran', 'w')")
    cluster.write("old/nodewise/__init__.py", "__version__ = '0.0.1'")
    cluster.write("old-nodewise", '#!/bin/sh\nPYTHONPATH=$PWD/old exec python "$@"\n').chmod(0o755)
    cluster.write("other/sitecustomize.py", "import sys; sys.version_info = (3, 99, 0)")
    cluster.write("other-python", '#!/bin/sh\nPYTHONPATH=$PWD/other exec python "$@"\n').chmod(0o755)
    cluster.write("bare-python", '#!/bin/sh\nexec python -S "$@"\n').chmod(0o755)
    cluster.run(
        """
        try() { status=0; "${@:2}" 2>"$OLDPWD/$1.said" || status=$?; test $status = 1; }
        run() { try $1 nodewise run --restarts 3 "${@:2}" $OLDPWD/p.py; }
        cd .
        node off node3
        NODEWISE_LOST_AFTER=2 run off --hosts node1,node3 &
        off=$!
        printf '%s\\n' 'Host stranger' 'HostName node2' 'HostKeyAlias stranger' >>$CLUSTER_DIR/ssh/config
        run unknown --hosts node1,nowhere
        run host-key --hosts node1,stranger
        run key --hosts node1,nobody@node2
        run option --hosts=-oProxyCommand=touch
        run twice --hosts node1,node1
        run python --hosts node2 --python /no/such/python
        run bare --hosts node2 --python ./bare-python
        run nodewise --hosts node2 --python ./old-nodewise
        run prefix --hosts node2 --inside 'bwrap --ro-bind /no/such/image /'
        try version python -c 'import nodewise as nw; nw.spawn(print, hosts=["node2"], python="./other-python")'
        wait $off
        echo 'test $(hostname) = node1 || { echo Welcome!; read answer; }' >$CLUSTER_DIR/ssh/.bashrc
        run login --hosts node1,node2
        rm $CLUSTER_DIR/ssh/.bashrc
        mkdir $LOCAL_DIR/here; node run node1 mkdir $LOCAL_DIR/here; cd $LOCAL_DIR/here
        run folder --hosts node1,node2
        """,
        ssh=True,
    )
    wanted = {
        "off": ["on node3", "unreachable"],
        "unknown": ["on nowhere", "spelling"],
        "host-key": ["on stranger", "Run `ssh stranger true` once"],
        "key": ["on nobody@node2", "ssh-copy-id"],
        "option": ["is no name of a host"],
        "twice": ["node1 is named twice"],
        "python": ["node2 cannot run the Python /no/such/python", "--python"],
        "bare": ["on node2", "cannot import nodewise"],
        "nodewise": ["on node2 has nodewise 0.0.1"],
        "prefix": ["on node2", "/no/such/image"],
        "version": ["on node2 is Python 3.99"],
        "login": ["A login script on node2 prints 'Welcome!'", ".bashrc"],
        "folder": ["node2 has no folder"],
    }
    for name, parts in wanted.items():
        said = (cluster.folder / f"{name}.said").read_text()
        assert all(part in said for part in parts), said
        assert "restart" not in said
    assert not (cluster.folder / "ran").exists()


def test_spawn_restarts_ranks_in_containers_on_hosts_of_different_sizes(cluster):
    cluster.write(
        "p.py",
        f"""
        import os, socket
        import nodewise as nw
        from probe import report

        def work():
            place = nw.detect()
            nw.barrier()
            if place.rank == 2 and not place.restart_count:
                os.kill(os.getpid(), 9)
            nw.barrier()
            return socket.gethostname(), os.environ["BOX"], place.restart_count

        report(ranks=nw.spawn(work, hosts=["node1", "node2"], inside={BOX!r}, restarts=1))
        """,
    )
    cluster.run(
        """
        echo 'test $(hostname) = node1 && export CUDA_VISIBLE_DEVICES=0,1' >$CLUSTER_DIR/ssh/.bashrc
        python p.py
        """,
        nodes=2,
        ssh=True,
    )
    assert cluster.reports()[0]["ranks"] == [[host, "box", 1] for host in ("node1", "node1", "node2")]


def test_a_run_in_another_schedulers_job_uses_its_hosts_and_slots(cluster):
    cluster.write(
        "p.py",
        """
        import os, socket
        import nodewise as nw
        from probe import report
        report(ranks=nw.all_gather([socket.gethostname(), os.environ["OMP_NUM_THREADS"]]))
        """,
    )
    cluster.run("node run node2 env LSB_MCPU_HOSTS='node2 1 node1 2' nodewise run p.py", nodes=2, ssh=True)
    threads = str(min(2, len(os.sched_getaffinity(0))))
    assert cluster.reports()[0]["ranks"] == [["node2", "1"], ["node1", threads]]


def test_the_doctor_takes_the_same_options(cluster):
    result = cluster.run(
        f"nodewise doctor --json --hosts node1,node2 --inside '{BOX}'", None, nodes=2, ssh=True
    )
    report = json.loads(result.out)
    assert report["world_size"] == 2
    assert result.status == bool(report["findings"])
    assert "the job failed" not in result.err


def test_hosts_with_their_own_disks_must_have_the_same_code_and_what_they_log_reaches_the_launcher(cluster):
    cluster.write("code/p.py", "import nodewise as nw\nfrom net import layers\nnw.log(1, loss=layers.LOSS)\n")
    cluster.write("code/net/layers.py", "from .sizes import LOSS\n")
    cluster.write("code/net/sizes.py", "LOSS = 2\n")
    cluster.write("code/unused.py", "")
    result = cluster.run(
        """
        for disk in "$LOCAL_DIR" "$DISKS_DIR"/node{1,2}; do cp -r code/. "$disk"; done
        cd "$LOCAL_DIR"; export NODEWISE_HOME=$LOCAL_DIR/home
        echo "LOSS = 1" | tee "$DISKS_DIR"/node2/{unused,net/sizes}.py >/dev/null
        if nodewise run --hosts node1,node2 p.py; then exit 1; fi
        cp -r net "$DISKS_DIR"/node2
        nodewise run --hosts node1,node2 p.py
        python -c 'import pathlib; from nodewise._jobs import logged
        print([logged.read(job).points for job in pathlib.Path("home").glob("**/jobs/*")])'
        """,
        nodes=2,
        ssh=True,
    )
    assert result.err.count("another version") == 1 and "node2 has another version of" in result.err
    assert "net/sizes.py" in result.err and "{'loss': [(1, 2.0)]}" in result.out
