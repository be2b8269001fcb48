SCRIPT = """
    import sys, time, torch, torch.distributed as dist, nodewise as nw
    from gpu import kit

    job = nw.init()
    values = kit.place(torch.ones(9))
    dist.all_reduce(values)
    if job.is_main:
        time.sleep(float(sys.argv[1]))
        kit.launch(lambda: values.add_(1))
        kit.synchronize()
        print(values.sum().item())
"""


def test_rank_0_works_on_long_after_the_other_has_finished(run):
    run.script("job.py", SCRIPT)
    result = run(f"nodewise run -n 2 --preload torch job.py {30 if run.is_real else 2}")
    assert "[rank 0] 27.0\n" in result.out, result.out
    assert "nodewise:" not in result.err and "terminate called" not in result.err, result.err
