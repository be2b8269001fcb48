"""The real loaders of webdataset, Mosaic's streaming and litdata, over local files."""

import pytest

pytestmark = pytest.mark.slow

# The libraries are imported once, and each attempt's ranks are forked.
LOADERS = """
    import itertools, json, multiprocessing, os, sys
    from importlib.machinery import ModuleSpec
    from unittest.mock import MagicMock
    import torch, transformers.feature_extraction_utils, transformers.tokenization_utils_base

    # These serve only images, compression and cloud storage, and are not installed.
    for name in '''
        boto3 botocore botocore.config botocore.credentials botocore.utils botocore.exceptions brotli snappy zstd PIL
        PIL.Image PIL.JpegImagePlugin torchvision torchvision.datasets torchvision.transforms
        torchvision.transforms.functional streaming.vision streaming.multimodal streaming.text
    '''.split():
        sys.modules[name] = MagicMock(__spec__=ModuleSpec(name, None))
    import litdata, streaming, webdataset
    from litdata.streaming import Cache
    import nodewise as nw

    torch.optim.SGD([torch.zeros(1)])  # This imports what every rank would.
    import nodewise._checkpoint.api, nodewise._training.data.loader
    COUNT = 48
    with webdataset.ShardWriter("web-%d.tar", maxcount=10, verbose=0) as web:
        for number in range(COUNT):
            web.write({"__key__": str(number), "cls": number})
    with streaming.MDSWriter(out="mds", columns={"id": "int"}) as mds:
        for number in range(COUNT):
            mds.write({"id": number})
    cache = Cache(os.path.abspath("lit"), chunk_size=6)
    for number in range(COUNT):
        cache[number] = {"id": number}
    cache.done(), cache.merge()

    def web():
        shards = webdataset.WebDataset("web-{0..4}.tar", shardshuffle=5)
        return shards.shuffle(8).decode().map(lambda row: {"id": row["cls"]})

    def mosaic():
        dataset = streaming.StreamingDataset(local="mds", batch_size=2, shuffle=True, num_canonical_nodes=1)
        return streaming.StreamingDataLoader(dataset, batch_size=2)

    def lit(workers):
        dataset = litdata.StreamingDataset(os.path.abspath("lit"), shuffle=True)
        return litdata.StreamingDataLoader(dataset, batch_size=2, num_workers=workers)

    MAKERS = {
        "mosaic": mosaic,
        "litdata": lambda: lit(0),
        "litdata, a worker": lambda: lit(1),
        "webloader": lambda: webdataset.WebLoader(web(), batch_size=2, num_workers=1),
    }

    def rank_of(rank, size, name, run, number, steps):
        place = f"file://{os.getcwd()}/meet-{list(MAKERS).index(name)}-{run}-{number}"
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), NODEWISE_RENDEZVOUS=place)
        nw.init()
        torch.manual_seed(number)
        loader, seen = nw.prepare(MAKERS[name]()), []
        checkpoints = nw.Checkpoints(f"{name} {run}", {"loader": loader, "seen": seen})
        checkpoints.resume()
        if number == 2:
            next(iter(loader))  # a look
        for batch in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), steps):
            seen += loader.gather(batch["id"]).tolist()
        checkpoints.save(number + 1)
        checkpoints.wait()
        if rank == 0:
            open("seen.json", "w").write(json.dumps(seen))
        nw.barrier()

    def samples(name, run, attempts):
        for number, (size, steps) in enumerate(attempts):
            fork = multiprocessing.get_context("fork")
            ranks = [fork.Process(target=rank_of, args=(rank, size, name, run, number, steps)) for rank in range(size)]
            for action in "start", "join":
                [getattr(rank, action)() for rank in ranks]
            assert [rank.exitcode for rank in ranks] == [0] * size, (name, run, number)
        return json.load(open("seen.json"))

    for name in "mosaic", "litdata":
        assert sorted(samples(name, "resized", [(2, 6), (3, 4)])) == list(range(COUNT)), name
    for name in "litdata, a worker", "mosaic", "webloader":
        # It is stopped at the first epoch's end, and inside the second.
        seen = samples(name, "broken", [(2, 12), (2, 3), (2, 9)])
        assert sorted(seen[:COUNT]) == sorted(seen[COUNT:]) == list(range(COUNT)), (name, seen)
        assert seen[:COUNT] != seen[COUNT:], name
"""


def test_each_sample_comes_once_across_resumes_and_on_more_ranks(shell):
    shell.write("job.py", LOADERS)
    shell.run("LITDATA_DISABLE_VERSION_CHECK=1 TMPDIR=$PWD OMP_NUM_THREADS=1 python job.py", limit=230)
