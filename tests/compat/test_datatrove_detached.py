"""A filter and MinHash pipeline that is submitted, and outlasts the time limits of its driver and its workers."""

import json
import random

import pytest

PIPELINE = """
    import sys, time
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.dedup import MinhashDedupBuckets, MinhashDedupCluster, MinhashDedupFilter
    from datatrove.pipeline.dedup import MinhashConfig, MinhashDedupSignature
    from datatrove.pipeline.filters import LambdaFilter
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter
    from datatrove.utils.hashing import HashConfig
    from datatrove.utils.word_tokenizers import WordTokenizer
    import nodewise as nw
    from nodewise.compat.datatrove import NodewisePipelineExecutor

    class Words(WordTokenizer):
        def word_tokenize(self, text):
            return text.split()

        sent_tokenize = span_tokenize = word_tokenize

    name = sys.argv[1]

    def slowly(data, rank, world_size):
        time.sleep(20 if name == "ours" else 0)
        yield from data

    def run(stage, steps, tasks):
        options = {"tasks": tasks, "logging_dir": f"{name}/logs/{stage}"}
        if name == "ours":
            NodewisePipelineExecutor(steps, engine=nw.Slurm(time=1, cpus_per_task=2), **options).run()
        else:
            LocalPipelineExecutor(steps, workers=1, **options).run()

    config = MinhashConfig(num_buckets=2, hashes_per_bucket=4, hash_config=HashConfig(hash_fc="sha1"))
    keep = LambdaFilter(lambda document: not document.text.startswith("drop"))
    run("filter", [JsonlReader("input"), slowly, keep, JsonlWriter(f"{name}/kept", compression=None)], 8)
    kept = JsonlReader(f"{name}/kept")
    run("signatures", [kept, MinhashDedupSignature(f"{name}/signatures", config, language=Words())], 2)
    run("buckets", [MinhashDedupBuckets(f"{name}/signatures", f"{name}/buckets", config=config)], 2)
    run("clusters", [MinhashDedupCluster(f"{name}/buckets", f"{name}/remove", config=config)], 1)
    kept = JsonlReader(f"{name}/kept")
    run("unique", [kept, MinhashDedupFilter(f"{name}/remove"), JsonlWriter(f"{name}/output", compression=None)], 2)
"""


@pytest.mark.sites
@pytest.mark.timeout(1000)
def test_a_pipeline_outlasts_its_driver_and_its_workers(cluster):
    draw = random.Random(0)
    texts = [" ".join(draw.choices(["drop", *"abcdefghij"], k=30)) for _ in range(40)]
    for shard in range(8):
        lines = [json.dumps({"id": f"{shard}-{n}", "text": draw.choice(texts)}) for n in range(20)]
        cluster.write(f"input/{shard}.jsonl", "\n".join(lines))
    cluster.write("pipeline.py", PIPELINE)
    script = """
        trap 'tail -n 40 slurm-1.out >&2' EXIT
        bash -c 'nodewise submit -t 1 -- python pipeline.py ours'
        python pipeline.py theirs 2> theirs.log || { tail theirs.log >&2; exit 1; }
        wait_for test -e ours/logs/filter/run-0001.journal
        nodewise status ours/logs > during
        while [[ $(squeue -h) ]]; do sleep 2; done
        scontrol show job 1 > driver
        nodewise jobs --json --last 100 > jobs
        nodewise status ours/logs --json > after
    """
    cluster.run(script, limit=950, nodes=2, quick_requeue=True)
    folder = cluster.folder

    def output(name):
        return {path.name: path.read_bytes() for path in (folder / name / "output").iterdir()}

    assert output("ours") == output("theirs")
    assert 20 < sum(data.count(b"\n") for data in output("ours").values()) <= 40
    assert "filter" in (folder / "during").read_text()
    driver = (folder / "driver").read_text()
    assert "JobState=COMPLETED" in driver and "Restarts=0" not in driver
    jobs = json.loads((folder / "jobs").read_text())
    assert sum(str(job["map"]).endswith("filter") for job in jobs) > 1
    stages = json.loads((folder / "after").read_text())["stages"]
    assert [stage["folder"] for stage in stages] == ["filter", "signatures", "buckets", "clusters", "unique"]
    assert {stage["state"] for stage in stages} == {"finished"}
