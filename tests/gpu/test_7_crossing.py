RANKS = """
    import nodewise as nw

    def work():
        import torch
        from gpu import kit

        def queued(number):
            tensor = kit.place(torch.zeros(3))
            kit.compute(0.05)
            kit.launch(lambda: tensor.add_(number))
            return tensor

        job = nw.init()
        got = [*nw.all_gather(queued(job.rank + 1)), nw.once(lambda: queued(7))(), nw.broadcast(queued(8))]
        assert all(kit.holds(tensor) and tensor.device == job.device for tensor in got), got
        assert [tensor[0].item() for tensor in got] == [1, 2, 7, 8], got
        assert not kit.holds(nw.broadcast(torch.ones(3)))
        return queued(10 + job.rank)

    print([(tensor.device.type, tensor[0].item()) for tensor in nw.spawn(work, per_node=2)])
"""
MAP = """
    import nodewise as nw
    from probe import report

    def task(item):
        import torch
        from gpu import kit

        tensor = kit.place(torch.zeros(3))
        kit.launch(lambda: tensor.add_(item))
        if item == 3:
            kit.fail()
            return None  # The error has yet to show.
        return tensor

    try:
        nw.map(task, range(8), gpus_per_task=1, workers_per_node=1)
    except nw.TasksFailed as error:
        tensors = [result for item, result in enumerate(error.results) if item != 3]
        report(
            failed={failure.item: str(failure.error) for failure in error.failures},
            results=[(tensor.device.type, tensor[0].item()) for tensor in tensors],
        )
"""


def test_tensors_arrive_on_each_ranks_device_and_on_the_callers_cpu(run):
    run.script("ranks.py", RANKS)
    assert "[('cpu', 10.0), ('cpu', 11.0)]" in run("python ranks.py").out


def test_a_device_side_assert_costs_a_map_only_its_own_task(run):
    run.script("tasks.py", MAP)
    run("python tasks.py")
    [row] = run.reports()
    assert list(row["failed"]) == ["3"] and "work on the GPU failed" in row["failed"]["3"], row
    assert row["results"] == [["cpu", item] for item in range(8) if item != 3], row
