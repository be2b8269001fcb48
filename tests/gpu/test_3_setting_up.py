SCRIPT = """
    import time, torch, torch.distributed as dist, nodewise as nw
    from gpu import kit

    job = nw.init()
    dist.barrier()
    dist.barrier()
    for part in range(16):  # loading and compiling
        print(part, flush=True)
        time.sleep(0.25)
    values = kit.place(torch.zeros(9))
    for step in range(3):
        dist.all_reduce(values)
        kit.synchronize()
    print("stepped")
    time.sleep(500)
"""


def test_barriers_do_not_start_the_stall_clock_and_steps_do(run):
    run.script("job.py", SCRIPT)
    result = run("nodewise run -n 2 --preload torch --stall-after 2 job.py", status=1)
    assert result.out.count("stepped") == 2 and "stalled" in result.err, result
    assert "deprecated" not in result.err, result.err
