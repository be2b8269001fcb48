# Two ranks take turns on one real card, which blurs the split. So its limits are wide.
SLOW = """
    import torch, nodewise as nw
    from gpu import kit

    job = nw.init()
    model = nw.prepare(torch.nn.Linear(8, 8))
    batch = torch.ones(8, device=job.device)
    kit.compute(0)
    for step in range(20):
        kit.compute([0.05, 0.2][job.rank])
        model(batch).sum().backward()
        if step % 2:  # The host runs ahead in between.
            kit.synchronize()
"""

HUNG = """
    import torch, nodewise as nw
    from gpu import kit

    job = nw.init()
    model = nw.prepare(torch.nn.Linear(8, 8))
    batch = torch.ones(8, device=job.device)
    kit.compute(0)
    for step in range(9):
        if (job.rank, step) == (1, 5):
            kit.hang()
        model(batch).sum().backward()
        kit.synchronize()
"""


def test_the_rank_with_the_quick_gpu_is_seen_to_wait_and_the_slow_one_to_compute(run):
    run.script("job.py", SLOW)
    run("nodewise run -n 2 --preload torch job.py")
    [attempt] = run.attempts()
    quick, slow = (split.others for split in attempt.splits)
    run.note(f"the quick rank waits {quick:.1f} s, where up to 3 s is right, and the slow one {slow:.1f} s")
    assert not any(split.unsplit for split in attempt.splits), attempt.splits
    assert quick > 1 and slow < quick / 2, attempt.splits


def test_the_rank_whose_gpu_hangs_is_blamed_though_all_stand_on_one_line(run):
    run.script("job.py", HUNG)
    result = run("nodewise run -n 2 --preload torch --stall-after 3 job.py", status=1)
    [attempt] = run.attempts()
    assert (attempt.cause.kind, attempt.cause.rank) == ("stall", 1), result.err
    assert "its GPU has not finished its work" in attempt.cause.text, result.err
