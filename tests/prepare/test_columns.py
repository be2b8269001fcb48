"""Which differences between two datasets are seen without loading a sample, and which are innocent."""

import functools
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import data

from nodewise._training.data.columns import Certainty, columns_of, difference

NAMES = [f"class{number % 7}/{number}.jpg" for number in range(300)]
ROWS = torch.randn(300, 3, 4, generator=torch.Generator().manual_seed(0))


class Holder(data.Dataset):
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __len__(self):
        return 300

    def __getitem__(self, index):
        raise AssertionError("a sample was loaded")


def mixed(items, seed):
    return random.Random(seed).sample(items, len(items))


def order(seed):
    return mixed(range(300), seed)


def with_global(files):
    code = """
def path_of(index): return FILES[index]
class Images:
    def __len__(self): return len(FILES)
    def __getitem__(self, index): return self.load(index)
    def load(self, index): return open(path_of(index))
"""
    scope = {"FILES": files}
    exec(code, scope)
    return scope["Images"]()


def with_closure(files):
    class Images(Holder):
        def __getitem__(self, index):
            return files[index]

    return Images()


DIFFERENT = {
    "a global": lambda rank: with_global(mixed(NAMES, rank)),
    "a closure": lambda rank: with_closure(mixed(NAMES, rank)),
    "a default": lambda rank: Holder(load=lambda index, files=mixed(NAMES, rank): files[index]),  # noqa: B008
    "a partial": lambda rank: Holder(load=functools.partial(list.__getitem__, mixed(NAMES, rank))),
    "names": lambda rank: mixed(NAMES, rank),
    "a long list": lambda rank: mixed([str(number) for number in range(70_000)], rank),
    "one other name": lambda rank: Holder(files=[*NAMES[1:], f"class0/{rank}.png"]),
    "paths and labels": lambda rank: Holder(samples=[(Path(name), 1) for name in mixed(NAMES, rank)]),
    "an array of names": lambda rank: Holder(names=np.array(mixed(NAMES, rank))),
    "records": lambda rank: Holder(rows=[{"name": name} for name in mixed(NAMES, rank)]),
    "files of many samples": lambda rank: Holder(shards=mixed(NAMES[:5], rank)),
    "tensors": lambda rank: data.TensorDataset(ROWS[order(rank)]),
    "a split of tensors": lambda rank: data.TensorDataset(ROWS[order(rank)[:200]]),
    "a tensor inside": lambda rank: Holder(x=ROWS[order(rank)].bfloat16()),
    "pairs of tensors": lambda rank: [(ROWS[index], torch.tensor(1)) for index in order(rank)],
    "wrapped": lambda rank: data.Subset(data.ConcatDataset([mixed(NAMES, rank)]), range(10)),
    "other numbers": lambda rank: torch.arange(300) + 300 * rank,
}
INNOCENT = {
    "a global on each node": lambda rank: with_global([f"/scratch/node{rank}/{name}" for name in NAMES]),
    "counts in a closure": lambda rank: with_closure([rank] * 300),
    "a copy on each node": lambda rank: Holder(files=[f"/scratch/node{rank}/{name}" for name in NAMES]),
    "a cache": lambda rank: Holder(files=NAMES, cache=[None] * (300 - rank) + ["text"] * rank),
    "counts and seeds": lambda rank: Holder(hits=np.full(300, rank), seeds=torch.randint(10**9, (300,))),
    "sets of words": lambda rank: Holder(files=NAMES, stop_words=mixed(list("abcdef"), rank)),
    "made-up data": lambda rank: data.TensorDataset(torch.randn(300, 2), torch.randint(9, (300,))),
    "made-up tokens": lambda rank: torch.randint(1000, (300, 32)),
    "made-up pairs": lambda rank: [(torch.randn(3), random.randrange(9)) for _ in range(300)],
    "a generator": lambda rank: Holder(files=NAMES, rng=random.Random(rank)),
    "nothing to read": lambda rank: Holder(empty_files=[], sparse=torch.eye(300).to_sparse()),
}


@pytest.mark.parametrize("name", DIFFERENT | INNOCENT)
def test_only_datasets_whose_indices_mean_other_samples_differ(name):
    make = (DIFFERENT | INNOCENT)[name]
    first, again, second = (columns_of(make(rank)) for rank in (0, 0, 1))
    assert difference(first, again, Certainty.RECORDS) is None
    assert bool(difference(first, second, Certainty.RECORDS)) == (name in DIFFERENT)


@pytest.mark.parametrize(
    ("attribute", "mode", "counts"), [("tokens", "r", True), ("tokens", "r+", True), ("cache", "r+", False)]
)
def test_a_mapped_file_is_compared_by_what_it_holds(tmp_path, attribute, mode, counts):
    def columns(file, seed):
        np.random.default_rng(seed).integers(50_000, size=9600, dtype=np.uint16).tofile(tmp_path / file)
        return columns_of(Holder(**{attribute: np.memmap(tmp_path / file, np.uint16, mode)}))

    assert difference(columns("a", 0), columns("copy", 0), Certainty.RECORDS) is None
    assert bool(difference(columns("b", 0), columns("other", 1), Certainty.RECORDS)) == counts


def test_records_that_loading_adds_to_are_still_the_same_at_a_resume():
    fresh = [{"text": name} for name in NAMES]
    used = [{"text": name, "tokens": [1, 2]} for name in NAMES[:100]] + fresh[100:]
    assert difference(columns_of(fresh), columns_of(used), Certainty.VALUES) is None


class Lookup:
    def __init__(self, names):
        self.names = names

    def __call__(self, indices):
        return [self.names[index] for index in indices]


@pytest.mark.parametrize(
    "columns",
    [
        lambda names: columns_of(range(300), collate_fn=Lookup(names)),
        lambda names: columns_of(range(300), collate_fn=lambda indices: [names[index] for index in indices]),
        lambda names: columns_of(data.Subset(Holder(store=Lookup(names)), range(100))),
    ],
)
def test_a_list_that_only_a_collate_fn_or_a_helper_holds_is_compared(columns):
    assert "names is in another order" in difference(
        columns(NAMES), columns(mixed(NAMES, 1)), Certainty.NAMES
    )
    assert difference(columns(NAMES), columns(NAMES.copy()), Certainty.UNKNOWN) is None
    assert difference(columns(NAMES[:99]), columns(NAMES[1:100]), Certainty.UNKNOWN) is None
