import json

DOCTOR = """
    import sys
    from gpu import kit
    from nodewise._doctor.run import run

    sys.exit(run(["."], as_json=True))
"""
# Two ranks on one card see only that one, and a small machine has few CPUs for them.
_OF_THE_SET_UP = {
    "gpu-binding",
    "gpu-slow",
    "idle-gpus",
    "idle-cpus",
    "idle-nodes",
    "crowded-cpus",
    "threads",
}

WATCHED = """
    import time, torch, torch.distributed as dist, nodewise as nw
    from gpu import kit
    from probe import report

    job = nw.init()
    values = kit.place(torch.zeros(9))
    others = kit.place(torch.ones(9))
    dist.all_reduce(others)

    def add_slowly():  # The sampler looks at torch's record many times meanwhile.
        for _ in range(10):
            values.add_(1)
            time.sleep(0.1)

    def sampler_seconds():
        import psutil, threading

        [own] = [thread.native_id for thread in threading.enumerate() if thread.name == "nodewise-sampler"]
        [times] = [thread for thread in psutil.Process().threads() if thread.id == own]
        return times.user_time + times.system_time

    began, used = time.monotonic(), sampler_seconds()
    if kit.IS_REAL:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            add_slowly()
        graph.replay()
    else:
        kit.launch(add_slowly)
    dist.all_reduce(values)
    kit.synchronize()
    report(rank=job.rank, value=values[0].item(), cost=(sampler_seconds() - used) / (time.monotonic() - began))
"""


def test_the_doctor_finds_the_gpu_and_the_all_reduce_right(run):
    run.script("examine.py", DOCTOR)
    result = run("nodewise run -n 2 --preload torch examine.py", status=None)
    assert '{"ok"' in result.out, result.err
    [line] = [line for line in result.out.splitlines() if '{"ok"' in line]
    report = json.loads(line[line.index("{") :])
    assert {finding["check"] for finding in report["findings"]} <= _OF_THE_SET_UP, report["findings"]
    assert [product["problem"] for product in report["products"]] == [None, None], report["products"]
    timing = report["all_reduce"]
    assert timing["backend"] == ("nccl" if run.is_real else "pretend"), timing
    run.note(
        f"a product takes {report['products'][0]['seconds'] * 1e3:.1f} ms; NCCL's network: {timing['network']}"
    )


def test_watching_lets_a_graph_be_captured(run):
    run.script("job.py", WATCHED)
    run("nodewise run -n 2 --preload torch --stall-after 120 job.py")
    rows = run.reports()
    assert [row["value"] for row in rows] == [20, 20], rows
    run.note(f"the sampler takes {max(row['cost'] for row in rows):.1%} of a core")
