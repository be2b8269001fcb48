SCRIPT = """
    import os, signal, time, torch, torch.distributed as dist, nodewise as nw
    from gpu import kit
    from probe import report

    job = nw.init()
    if kit.IS_REAL:  # The card has no room for this much from two attempts.
        ballast = torch.empty(int(0.35 * torch.cuda.mem_get_info()[1]), dtype=torch.uint8, device="cuda")
    weight = kit.place(torch.zeros(1000))
    checkpoints = nw.Checkpoints("run", {"weight": weight})
    first = checkpoints.resume()
    for step in range(first, 6):
        if (job.restart_count, job.rank, step) == (0, 1, 4):
            report(killed=time.monotonic())
            os.kill(os.getpid(), signal.SIGKILL)
        gradient = kit.place(torch.full((1000,), float(step + job.rank)))
        dist.all_reduce(gradient)
        kit.launch(lambda: weight.add_(gradient))
        kit.synchronize()
        if step == first:
            stepped = time.monotonic()
        if step == 2:
            checkpoints.save(3)
            checkpoints.wait()
    report(rank=job.rank, first=first, stepped=stepped, weight=weight.unique().tolist())
"""


def test_a_killed_rank_is_restarted_with_its_memory_back(run):
    run.script("job.py", SCRIPT)
    result = run("nodewise run -n 2 --preload torch --restarts 1 job.py")
    kill, *ends = run.reports()
    assert [(end["first"], end["weight"]) for end in ends] == [(3, [36])] * 2, ends
    assert [attempt.cause and attempt.cause.rank for attempt in run.attempts()] == [1, None], result.err
    assert "still hold" not in result.err, result.err
    seconds = ends[0]["stepped"] - kill["killed"]
    run.note(f"from the SIGKILL to the next step: {seconds:.1f} s")
    assert seconds < 60
