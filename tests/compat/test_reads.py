"""Files that native libraries open count, and the caches that they keep do not."""

SCRIPT = """
import os, sys
os.environ["HF_HOME"] = os.path.abspath("hf")
import nodewise as nw

def store(kind, n):
    import pandas, tokenizers, transformers
    frame = pandas.DataFrame({"x": [n]})
    if kind == "parquet":
        frame.to_parquet("table.parquet")
    elif kind == "csv":
        frame.to_csv("table.csv.xz")
    elif kind == "tokenizer":
        tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": n}, "a")).save("tokenizer.json")
    else:
        transformers.GPT2Config(n_layer=n).save_pretrained("model")

def read(kind):
    with open("ran", "a") as log:
        print(kind, file=log)
    if kind == "parquet":
        import pyarrow.parquet
        return pyarrow.parquet.read_table("table.parquet")["x"][0].as_py()
    if kind == "csv":
        import pandas
        return int(pandas.read_csv("table.csv.xz")["x"][0])
    if kind == "tokenizer":
        import tokenizers
        return tokenizers.Tokenizer.from_file("tokenizer.json").token_to_id("a")
    import transformers
    return transformers.GPT2Config.from_pretrained("model").n_layer

values = dict.fromkeys(["parquet", "csv", "tokenizer", "pretrained"], 1)
with nw.Executor(workers_per_node=1) as executor:
    for edited in None, None, *values:
        if edited:
            values[edited] = 2
        for kind, value in values.items():
            store(kind, value)
        open("ran", "w").close()
        assert nw.map(read, list(values), resume="run", engine=executor) == list(values.values())
        print(*open("ran").read().split())
"""


def test_an_edit_reruns_only_the_task_whose_library_read_the_file(shell):
    shell.write("job.py", SCRIPT)
    ran = shell.run("python job.py").out.splitlines()
    assert ran == ["parquet csv tokenizer pretrained", "", "parquet", "csv", "tokenizer", "pretrained"]
