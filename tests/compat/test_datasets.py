"""Streams from `datasets`, and torchdata's loader, prepared in real jobs."""

# The same cases run in three launches, on 2, 3 and 2 ranks. Each resumes what the last one saved.
STREAMS = """
    import itertools, json, sys
    from pathlib import Path
    import datasets, datasets.distributed, pyarrow, pyarrow.parquet, pytest
    from torch.utils.data import DataLoader, IterableDataset
    from torchdata.stateful_dataloader import StatefulDataLoader
    import nodewise as nw
    from probe import report

    launch, job = int(sys.argv[1]), nw.init()
    datasets.disable_progress_bars()
    SIZES = [24, 24, 24, 24, 19, 31]
    STARTS = [0, *itertools.accumulate(SIZES)]

    def write(folder):
        folder.mkdir()
        for shard, (start, end) in enumerate(itertools.pairwise(STARTS)):
            rows = [{"id": each} for each in range(start, end)]
            (folder / f"{shard}.json").write_text("".join(json.dumps(row) + "\\n" for row in rows))
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"{shard}.parquet")

    folder = nw.ensure("shards", write)
    with nw.first():
        jsonl, parquet = (
            datasets.load_dataset(kind, data_files=sorted(map(str, folder.glob(f"*.{kind}"))), streaming=True)["train"]
            for kind in ("json", "parquet")
        )

    def noting(case):
        def note(rows):
            report(case=case, launch=launch, rank=job.rank, read=rows["id"])
            return rows
        return note

    class Counting(IterableDataset):
        def __iter__(self):
            return ({"id": each} for each in range(STARTS[-1]))

    rows = [{"id": each} for each in range(STARTS[-1])]
    batch = 12 // job.world_size
    LOADERS = {
        "jsonl": DataLoader(jsonl.map(noting("jsonl"), batched=True, batch_size=5), batch),
        "jsonl, shuffled, workers": DataLoader(jsonl.shuffle(1, buffer_size=10), batch, num_workers=(2, 0, 1)[launch]),
        "parquet, workers": DataLoader(parquet.with_format("torch"), batch, num_workers=(1, 2, 2)[launch]),
        "parquet, shuffled": DataLoader(parquet.shuffle(2, buffer_size=10).filter(lambda row: True), batch),
        "one shard": DataLoader(datasets.Dataset.from_list(rows).to_iterable_dataset().shuffle(3), batch),
        "taken": DataLoader(jsonl.take(1000), batch, num_workers=2),
        "torchdata": StatefulDataLoader(rows, batch, shuffle=True, num_workers=launch % 2),
        "torchdata, stream": StatefulDataLoader(Counting(), batch, num_workers=1),
    }
    for case, loader in LOADERS.items():
        loader = nw.prepare(loader)
        ckpt = nw.Checkpoints(f"runs/{case}", {"loader": loader})
        ckpt.resume()
        for each in itertools.islice(loader, (5, 3, None)[launch]):
            report(case=case, launch=launch, rank=job.rank, real=loader.gather(each["id"]).tolist())
        ckpt.save(launch)

    if launch == 2:
        shuffled = nw.prepare(DataLoader(jsonl.shuffle(1, buffer_size=10), 6), even=False)
        epochs = [[n for each in shuffled for n in each["id"].tolist()] for _ in range(2)]
        assert epochs[0] != epochs[1]
        assert sorted(sum(nw.all_gather(epochs[1]), [])) == list(range(STARTS[-1]))
        with pytest.raises(nw.NodewiseError, match=r"give shuffle\\(\\) a seed"):
            nw.prepare(DataLoader(jsonl.shuffle()))
        own = datasets.distributed.split_dataset_by_node(jsonl, job.rank, 2)
        loader = nw.prepare(DataLoader(own, 4))
        assert sorted(n for each in loader for n in loader.gather(each["id"]).tolist()) == list(range(STARTS[-1]))

        # Late in a long shard, the stream's own state spares the work on its earlier samples.
        mapped = []
        def long():
            stream = datasets.Dataset.from_dict({"id": range(8000)}).to_iterable_dataset(2)
            return nw.prepare(DataLoader(stream.map(lambda row: mapped.append(row) or row), 100))
        first, second = long(), long()
        batches = iter(first)
        list(itertools.islice(batches, 35))
        second.load_state_dict(first.state_dict())
        rest = [each["id"].tolist() for each in batches]
        mapped.clear()
        assert [each["id"].tolist() for each in second] == rest and len(mapped) < 1500
"""
CASES = 8
STARTS = [0, 24, 48, 72, 96, 115, 146]


def test_each_sample_comes_once_on_2_3_and_2_ranks_and_finished_shards_are_not_read(shell):
    shell.write("job.py", STREAMS)
    run = "HF_HOME=$PWD/hf nodewise run --preload torch"
    result = shell.run(f"{run} -n 2 job.py 0; {run} -n 3 job.py 1; {run} -n 2 job.py 2", limit=230)
    assert "restarts" not in result.err

    seen = {}
    for row in shell.reports(rank=0):
        seen.setdefault(row["case"], []).extend(row.get("real", []))
    assert len(seen) == CASES
    assert {case: sorted(ids) for case, ids in seen.items()} == {case: list(range(146)) for case in seen}

    def shards(key, **wanted):
        ids = [each for row in shell.reports(case="jsonl", **wanted) for each in row.get(key, [])]
        return {sum(each >= start for start in STARTS) - 1 for each in ids}

    assert shards("read", launch=0, rank=0) <= {0, 2, 4} and shards("read", launch=0, rank=1) <= {1, 3, 5}
    assert shards("read", launch=1) | shards("read", launch=2) == {2, 3, 4, 5}


STEPS = """
    import itertools, logging
    import datasets, datasets.distributed, torch
    from datasets import iterable_dataset as library
    from torch.utils.data import DataLoader
    import nodewise as nw
    from nodewise._training.data import datasets_private as private

    said = []
    logging.getLogger("nodewise").addFilter(lambda record: said.append(record.getMessage()))
    rows = datasets.Dataset.from_dict({"x": range(40)}).to_iterable_dataset(num_shards=4)

    def same(row):
        return row

    def count(batch):
        return {"x": [len(batch["x"])]}

    def read(loader):
        return [str(sample["x"]) for sample in loader]

    def check(name, stream, shards):
        assert private.shard_count(stream) == shards, name
        first, second = (nw.prepare(DataLoader(stream, batch_size=None)) for _ in range(2))
        whole = read(first)
        assert sorted(whole) == sorted(read(DataLoader(stream, batch_size=None))), name
        first.set_epoch(0)
        head = read(itertools.islice(first, len(whole) * 2 // 3))
        second.load_state_dict(first.state_dict())
        assert head + read(second) == whole, name

    for name, stream in {
        "plain": rows,
        "map": rows.map(same),
        "batched map": rows.with_format("torch").map(same, batched=True, batch_size=4),
        "batched filter": rows.filter(lambda batch: [x % 3 > 0 for x in batch["x"]], batched=True),
        "columns": rows.select_columns(["x"]).rename_column("x", "y").rename_column("y", "x"),
        "shuffle": rows.shuffle(1, buffer_size=8),
    }.items():
        check(name, stream, 4)
    check("concatenated", datasets.concatenate_datasets([rows, rows]), 8)

    for name, stream in {
        "batch": rows.batch(16),
        "dropping batch of 8": rows.batch(8, drop_last_batch=True),
        "dropping batch of 16": rows.batch(16, drop_last_batch=True),
        "formatted batch": rows.with_format("numpy").batch(16),
        "dropping map": rows.map(same, batched=True, batch_size=16, drop_last_batch=True),
        "map of all at once": rows.map(count, batched=True, batch_size=None),
        "indices": rows.map(lambda row, index: {"x": index}, with_indices=True),
        "take": rows.take(25),
        "skip": rows.skip(5),
        "repeat": rows.repeat(2),
        "interleaved": datasets.interleave_datasets([rows, rows]),
        "sampled": datasets.interleave_datasets([rows, rows], probabilities=[0.5, 0.5], seed=0),
        "side by side": datasets.concatenate_datasets([rows, rows.rename_column("x", "y")], axis=1),
    }.items():
        check(name, stream, 0)
    assert not said, said

    # These fail when datasets changes a private name.
    steps = {name for name, kind in vars(library).items() if name.endswith("Iterable") and "." in str(kind)}
    assert {name for name in steps - {"Iterable"} if not name.startswith("_")} <= set(private._KNOWN_STEPS)
    assert private.splits_itself(datasets.distributed.split_dataset_by_node(rows, 0, 2))
    assert private.has_whole_state(rows.map(same)) and not private.has_whole_state(rows.shuffle(1))
    assert private.contents(rows.shuffle(1)) != private.contents(rows.shuffle(2))
    loaded = rows.map(same)
    loaded.load_state_dict(loaded.state_dict())
    assert private.shard_count(loaded) == 0

    class FirstFew(library.TakeExamplesIterable):
        pass

    check("unknown step", datasets.IterableDataset(FirstFew(rows._ex_iterable, 25)), 0)
    assert len(said) == 1 and "does not know, FirstFew" in said.pop()
    private._STREAM_ATTRIBUTES += ("_renamed",)
    check("missing name", rows, 0)
    assert len(said) == 1 and "datasets lacks a private name" in said.pop()
"""


def test_a_stream_is_read_by_shard_only_where_that_is_known_to_give_the_same_samples(shell):
    shell.write("job.py", STEPS)
    shell.run("HF_HOME=$PWD/hf python job.py")
