SCRIPT = """
    import gc, torch, nodewise as nw
    from gpu import kit

    nw.init()
    pause = 1.0 if kit.IS_REAL else 0.02
    image = torch.arange(2 * 3 * 40 * 50.0).view(2, 3, 40, 50)
    first = {
        "plain": torch.arange(1 << 20, dtype=torch.float32),
        "bf16": torch.arange(77, dtype=torch.bfloat16),
        "channels_last": image.to(memory_format=torch.channels_last),
        "transposed": torch.arange(35).view(5, 7).t(),
    }

    def save_behind_the_queue(checkpoints, state, step):
        live = state["values"]
        expected = {name: tensor.cpu() + 1 for name, tensor in live.items()}
        kit.compute(pause)
        kit.launch(lambda: [tensor.add_(1) for tensor in live.values()])
        kit.launch(lambda: state["on_host"].copy_(live["plain"], non_blocking=True))
        checkpoints.save(step)
        for tensor in live.values():
            tensor.add_(2)
        checkpoints.wait()
        saved = nw.Checkpoints.read(folder)
        for name, tensor in expected.items():
            assert saved["values"][name].dtype == tensor.dtype, (folder, step, name)
            assert torch.equal(saved["values"][name], tensor), (folder, step, name)
        assert torch.equal(saved["on_host"], expected["plain"]), (folder, step)

    for folder in "pinned", "refused":
        if folder == "refused":
            kit.refuse_pins()
        values = {name: kit.place(tensor.clone()) for name, tensor in first.items()}
        state = {"values": values, "on_host": torch.zeros(1 << 20, pin_memory=kit.IS_REAL)}
        checkpoints = nw.Checkpoints(folder, state)
        save_behind_the_queue(checkpoints, state, 1)
        loader = torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork")
        batches = iter(loader)
        next(batches)
        save_behind_the_queue(checkpoints, state, 2)
        assert len(list(batches)) == 3
        values["grown"] = kit.place(torch.ones(1 << 21))
        save_behind_the_queue(checkpoints, state, 3)
        del checkpoints
        gc.collect()
    kit.synchronize()
    print("all saves were right")
"""


def test_a_save_behind_queued_work_holds_exactly_that_work(run):
    run.script("job.py", SCRIPT)
    assert "all saves were right" in run("python job.py").out
