"""Who writes what, who copies what, what is kept and what a job's comment says: the pure functions."""

from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodewise._checkpoint.protocol import marker, plan
from nodewise._checkpoint.storage import catalog
from nodewise._checkpoint.storage.catalog import Found
from nodewise._checkpoint.storage.manifest import MAIN, FileEntry, Name, data_file, is_replicated

layouts = st.lists(st.integers(0, 11), min_size=1, max_size=30).map(lambda disks: [*map(disks.index, disks)])
sizes = st.lists(st.integers(1, 1000), max_size=60)


@given(layouts, sizes)
def test_each_filesystem_writes_every_tensor_once_in_the_same_parts(leaders, sizes):
    parts = []
    for ranks in plan.groups(leaders).values():
        shares = [plan.parts_of(rank, leaders, sizes) for rank in ranks]
        written = [index for share in shares for part in share.values() for index in part]
        assert sorted(written) == list(range(len(sizes)))
        parts.append({number: part for share in shares for number, part in share.items()})
    assert all(each == parts[0] for each in parts)


@given(layouts, sizes)
def test_no_rank_writes_much_more_than_its_share(leaders, sizes):
    groups = plan.groups(leaders).values()
    widest = max(map(len, groups))
    for ranks in groups:
        slack = max(sizes, default=0) + (0 if len(ranks) == widest else sum(sizes) / widest)
        for rank in ranks:
            load = sum(
                sizes[index] for part in plan.parts_of(rank, leaders, sizes).values() for index in part
            )
            assert load <= sum(sizes) / len(ranks) + slack


@given(layouts, st.integers(1, 4), st.randoms(use_true_random=False))
def test_transfers_give_every_file_its_copies_and_every_rank_its_needs(leaders, copies, chance):
    ranks, disks = range(len(leaders)), set(leaders)
    files = [MAIN, data_file("state", 0), *(data_file("rank", rank) for rank in ranks)]
    held = [{} for _ in ranks]
    for file in files:
        for rank in chance.sample(ranks, chance.randint(1, min(2, len(ranks)))):
            held[rank][file] = FileEntry(len(file), "")
    needed = [chance.sample(files, chance.randint(0, 1)) for _ in ranks]
    has = {(rank, file) for rank in ranks for file in held[rank]}
    before = {(leaders[rank], file) for rank, file in has}
    on_disk = set(before)
    for pulls in plan.transfers(leaders, held, needed, copies):
        assert all((pull.source, pull.file) in has for pull in pulls)
        assert max(Counter((pull.source, pull.file) for pull in pulls).values()) <= plan.FAN_OUT
        for pull in pulls:
            assert (leaders[pull.rank], pull.file) not in on_disk
            on_disk.add((leaders[pull.rank], pull.file))
            has.add((pull.rank, pull.file))
    wanted = {(leaders[rank], file) for rank in ranks for file in needed[rank]}
    assert wanted <= on_disk
    for file in files:
        least = len(disks) if is_replicated(file) else min(copies, len(disks))
        unavoidable = sum((disk, file) in before | wanted for disk in disks)
        assert sum((disk, file) in on_disk for disk in disks) == max(least, unavoidable)


def test_on_a_thousand_disks_no_rank_copies_or_serves_more_than_a_few_files():
    held = [{data_file("rank", rank): FileEntry(1, "")} for rank in range(1000)]
    held[0][MAIN] = FileEntry(1, "")
    rounds = plan.transfers(range(1000), held, [()] * 1000, 2)
    assert len(rounds) == 5
    for pulls in rounds:
        assert max(Counter(pull.rank for pull in pulls).values()) <= 2
        assert max(Counter(pull.source for pull in pulls).values()) <= plan.FAN_OUT + 1


saves = st.tuples(st.integers(0, 5), st.sampled_from(["committed", "damaged", "unfinished"]), st.floats(0, 9))


@given(st.lists(saves, max_size=12), st.integers(1, 4))
def test_the_last_whole_saves_and_the_best_are_always_kept(history, keep):
    found = {
        Name(number, step, ""): Found(condition, metrics={"loss": loss} if condition == "committed" else None)
        for number, (step, condition, loss) in enumerate(history)
    }
    kept = catalog.kept(found, keep, ("loss", "min"), ())
    whole = [name for name in reversed(found) if found[name].condition == "committed"]
    for step in list(dict.fromkeys(name.step for name in whole))[:keep]:
        assert next(name for name in whole if name.step == step) in kept
    if whole:
        losses = {name: found[name].metrics["loss"] for name in whole}
        assert min(losses.values()) in [losses.get(name) for name in kept]
    assert len(kept) <= 2 * keep + 1 and all(found[name].condition != "unfinished" for name in kept)


@given(st.text(), st.lists(st.tuples(st.integers(0, 30), st.integers(0, 2**63 - 1)), min_size=1, max_size=40))
@pytest.mark.slow
def test_a_comment_keeps_the_users_text_and_each_folders_last_commit(text, commits):
    comment = text
    for sequence, (folder, step) in enumerate(commits):
        comment = marker.with_mark(comment, Path(f"/{folder}"), marker.Marker(sequence, step))
    latest = {folder: (sequence, step) for sequence, (folder, step) in enumerate(commits)}
    for folder in sorted(latest, key=latest.get)[-16:]:
        assert marker.mark_in(comment, Path(f"/{folder}")) == latest[folder]
    assert comment.startswith(text) and len(comment) < len(text) + 1000
    assert marker.mark_in(comment, Path("/other")) is None
