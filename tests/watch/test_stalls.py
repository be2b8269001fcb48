"""Hangs, innocent waits and stragglers, with real ranks."""

import re

import pytest

from nodewise._jobs import record

# Each attempt hangs in another way. The script never imports nodewise.
HANGS = """
    import ctypes, itertools, os, signal, time
    import torch, torch.distributed as dist

    rank, attempt = int(os.environ["RANK"]), int(os.environ["NODEWISE_RUN_RESTARTS"])
    def sleep(): time.sleep(500)
    def hold_the_gil():
        while True: ctypes.PyDLL(None).sleep(500)
    def stop(): os.kill(os.getpid(), signal.SIGSTOP)

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    for step in range(6):
        if attempt < 3 and (rank, step) == (attempt, 4):
            [sleep, hold_the_gil, stop][attempt]()
        if attempt == 3 and (rank, step) == (1, 0):
            until = time.monotonic() + 5  # a long first step
            while time.monotonic() < until:
                sum(range(10**5)), time.sleep(0.01)
        model(torch.ones(2)).sum().backward()
    os._exit(0)  # After DDP, gloo's threads outlive their group, and now and then abort Python's shutdown.
"""


def attempts(shell):
    [folder] = shell.folder.glob(".state/jobs/*")
    return record.read(folder)


def said(text, word):
    """The lines with this word, without the repeats in summaries."""
    return [line for line in text.splitlines() if word in line and "The first cause" not in line]


def test_each_kind_of_hang_is_blamed_on_its_rank_and_restarted(shell):
    shell.write("job.py", HANGS)
    err = shell.run("nodewise run --simulate-nodes 3 --preload torch --restarts 3 --stall-after 3 job.py").err
    assert [line.split("):")[0] for line in said(err, "stalled")] == [
        "nodewise: rank 0 on sim0 stalled (in its own code",
        "nodewise: rank 1 on sim1 stalled (holding the GIL, or stuck in the kernel",
        "nodewise: rank 2 on sim2 stalled (stopped by a signal or a debugger",
    ]
    assert re.search(r"ranks 0, 2 on sim0, sim2:\n(  File.*\n)+rank 1 on sim1:\n.*\n.*in hold_the_gil", err)
    causes = [(one.outcome, one.cause and (one.cause.kind, one.cause.rank)) for one in attempts(shell)]
    assert causes == [*(("failed", ("stall", rank)) for rank in range(3)), ("finished", None)]


def test_torchs_own_timeout_is_blamed_on_the_rank_that_was_waited_for(shell):
    shell.write(
        "job.py",
        """
        import datetime, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        group = dist.new_group()
        group._get_backend(torch.device("cpu"))._set_default_timeout(datetime.timedelta(seconds=4))
        dist.barrier()
        if dist.get_rank() == 1:
            time.sleep(500)
        dist.all_reduce(torch.ones(1), group=group)
        """,
    )
    err = shell.run("nodewise run -n 3 --preload torch job.py", status=1).err
    assert re.search(r"The first cause: rank 1 on \S+ stalled.*\n.* failed:\n(.*\n)*.*Timed out", err)


INNOCENT = """
    import ctypes, os, time, nodewise as nw
    from probe import report

    rank = nw.detect().rank
    for _ in range(2):
        nw.all_gather(rank)
    for part in range(8 * rank):  # a slow start
        print(part, flush=True)
        time.sleep(0.5)
    for step in range(4):
        nw.should_stop()
        if step == 2:
            nw.once(lambda: ctypes.PyDLL(None).sleep(4) and None)()
            with nw.first():
                time.sleep(3)
            if rank == 1:
                nw.ensure("data", lambda path: (time.sleep(3), path.touch()))
        nw.barrier()
    if rank == 0:
        nw.ensure("last", lambda path: (time.sleep(5), path.touch()))  # after the other has left
    report(rank=rank)
"""


def test_long_work_that_was_announced_is_no_stall(shell):
    shell.write("job.py", INNOCENT)
    by_hand = "RANK={} WORLD_SIZE=2 NODEWISE_RENDEZVOUS=file://$PWD/meet python ../job.py"
    result = shell.run(
        f"""
        export NODEWISE_STALL_AFTER=2.5
        nodewise run -n 2 job.py & launcher=$!
        mkdir other; cd other
        {by_hand.format(0)} & first=$!
        {by_hand.format(1)}
        wait $first; wait $launcher
        """
    )
    assert len(shell.reports()) == 4 and "stalled" not in result.err


LOOP = """
    import ctypes, itertools, os, sys, time, nodewise as nw
    from probe import report

    rank = nw.detect().rank
    for step in itertools.count():
        if step == 3:
            report(rank=rank, pids=[os.getpid(), os.getppid()])
        if step == 5 and sys.argv[1:2] == [str(rank)]:
            (time.sleep if sys.argv[2] == "sleep" else ctypes.PyDLL(None).sleep)(500)
        if os.path.exists("enough") and rank == 0:
            sys.exit(print("the end") or 3)
        nw.barrier()
        time.sleep(0.02)
"""


@pytest.mark.parametrize("whom", [":1", ":"], ids=["the ranks", "with the launcher"])
def test_a_job_that_is_suspended_and_resumed_has_not_stalled(shell, whom):
    shell.write("job.py", LOOP)
    shell.write(
        "suspend.py",
        f"""
        import json, os, signal, sys, time
        pids = [pid for line in open("reports.jsonl") for pid in json.loads(line)["pids"][{whom}]]
        pids += [int(sys.argv[1])] * ({whom!r} == ":")
        for number, pause in (signal.SIGSTOP, 5), (signal.SIGCONT, 2):
            for pid in pids:
                os.kill(pid, number)
            time.sleep(pause)
        """,
    )
    result = shell.run(
        """
        nodewise run -n 2 --stall-after 3 job.py &
        wait_for eval 'test "$(cat reports.jsonl 2>/dev/null | wc -l)" = 2'
        python suspend.py $!; touch enough; wait -f $!
        """,
        status=3,
    )
    assert "stalled" not in result.err


def test_under_srun_the_variable_ends_a_hung_step(cluster):
    cluster.write("job.py", LOOP)
    cases = {"2 sleep": "rank 2 on node2", "3 gil": "rank 3 on node2", "0 gil": "rank 0 on node1"}
    runs = "".join(
        f"srun -N2 --ntasks-per-node=2 python job.py {case} &> '{case}.log' && touch passed &\n"
        for case in cases
    )
    cluster.run(runs + "wait", env={"NODEWISE_STALL_AFTER": "3"}, nodes=2, cpus=6)
    assert not (cluster.folder / "passed").exists()
    for case, who in cases.items():
        log = (cluster.folder / f"{case}.log").read_text()
        assert [line.split(" stalled")[0] for line in said(log, "stalled")] == [f"nodewise: {who}"], log
        assert "job.py" in log.partition("where the ranks are")[2]


@pytest.mark.timeout(400)
def test_by_default_a_slow_rank_and_a_hung_rank_are_named_and_nothing_is_ended(shell):
    shell.write(
        "job.py",
        """
        import itertools, os, sys, time, torch, nodewise as nw

        def load(batch):
            time.sleep(0.3 if (job.rank, case) == (1, "data") else 0.01)
            return torch.ones(2)

        job, case = nw.init(), sys.argv[1]
        loader = torch.utils.data.DataLoader(range(10**5), collate_fn=load)
        model, loader = nw.prepare(torch.nn.Linear(2, 2), loader)
        for step, batch in enumerate(loader):
            time.sleep(0.4 if (job.rank, case) == (2, "compute") else 0.1)
            while (job.rank, step, case) == (1, 4, "hang") and not os.path.exists("hang.seen"):
                time.sleep(0.1)
            model(batch).sum().backward()
            if nw.broadcast(os.path.exists(f"{case}.seen")) and step > 20:
                break
        """,
    )
    shell.run(
        """
        for case in hang data compute; do
          (nodewise run -n 3 --preload torch job.py $case &> $case.log &
           until grep -qE 'slower|where the ranks|failed' $case.log; do sleep 0.5; done
           touch $case.seen; wait $!) & jobs+=" $!"
        done
        for job in $jobs; do wait $job; done
        """,
        limit=350,
    )
    logs = {path.stem: path.read_text() for path in shell.folder.glob("*.log")}
    [hang], [data], [compute] = (
        said(logs["hang"], "stalled"),
        *(said(logs[name], "slower") for name in ("data", "compute")),
    )
    assert [re.findall(r"ranks? \d", line) for line in (hang, data, compute)] == [
        ["rank 1"],
        ["rank 1"],
        ["rank 2"],
    ]
    assert ("data" in data, "compute" in data, "data" in compute, "compute" in compute) == (
        True,
        False,
        False,
        True,
    )
    assert "slower" not in logs["hang"] and "making progress again" in logs["hang"]
