"""Where a resume carries on, for each way in which a loop takes its batches and draws its random numbers."""

import itertools
import json
import pickle
import queue
import random
import threading
import weakref
from collections import deque

import numpy as np
import pytest
import torch
from prepare.test_loader import flat, forever, prepared, take
from torch.utils import data
from torch.utils.data import DataLoader

import nodewise as nw
from nodewise._training import updates
from nodewise._training.data.loader import PreparedLoader
from nodewise._training.data.position import merge

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*fork.*:DeprecationWarning", "ignore:This DataLoader will create"
)
ROWS = torch.arange(12.0)


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(ROWS[torch.randperm(12)])


class Counting(DataLoader):
    """A loader with a state of its own."""

    def __init__(self):
        super().__init__(Stream())
        self.given = 0

    def __iter__(self):
        while self.given < 12:
            self.given += 1
            yield ROWS[self.given - 1 : self.given].clone()
        self.given = 0

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


LOADERS = {
    "indexed": lambda: DataLoader(ROWS, shuffle=True),
    "stream": lambda: DataLoader(Stream()),
    "own": Counting,
}


class Run:
    """It notes what it has trained on, and the loader's state after each step."""

    def __init__(self, kind, state=None):
        self.loader = prepared(LOADERS[kind]())
        self.weight = torch.ones(1, requires_grad=True)
        self.head = torch.ones(1, requires_grad=True)
        self.optimizer = torch.optim.SGD([self.weight, self.head], lr=0)
        updates.watch(self.optimizer)
        if state:
            self.loader.load_state_dict(state)
        self.trained, self.saves = [], []

    def loss(self, batch):
        return (self.weight * batch * self.head).sum()

    def backward(self, batch, times=1):
        for _ in range(times):
            self.loss(batch).backward()
        self.trained += batch.tolist()

    def save(self):
        self.saves.append((len(self.trained), self.loader.state_dict()))

    def step(self, *batches, times=1):
        for batch in batches:
            self.backward(batch, times)
        self.optimizer.step()
        self.save()


def ahead(batches, depth, change=lambda batch: batch):
    waiting = deque()
    for batch in batches:
        waiting.append(change(batch))
        if len(waiting) > depth:
            yield waiting.popleft()
    while waiting:
        yield waiting.popleft()


def in_thread(batches):
    """The whole pass is waiting before the first step, so nothing depends on timing."""
    waiting = queue.SimpleQueue()
    thread = threading.Thread(target=lambda: [waiting.put(batch) for batch in batches])
    thread.start(), thread.join()
    while not waiting.empty():
        yield waiting.get()


def each(wrap, **options):
    def loop(run):
        for batch in wrap(run.loader):
            run.step(batch, **options)

    return loop


def gathering(run, size=5, saves_between=False):
    batches = iter(run.loader)
    while window := list(itertools.islice(batches, size)):
        for batch in window[:-1]:
            run.backward(batch)
            if saves_between:
                run.save()
        run.step(window[-1])


def accumulating_ahead(run):
    for number, batch in enumerate(ahead(run.loader, 2), 1):
        run.backward(batch) if number % 3 else run.step(batch)


def fetching_before_backward(run):
    batches = iter(run.loader)
    batch = next(batches)
    while batch is not None:
        loss = run.loss(batch)
        run.trained += batch.tolist()
        batch = next(batches, None)
        loss.backward()
        run.step()


def saving_first(run):
    for batch in run.loader:
        if run.trained:
            run.save()
        run.backward(batch)
        run.optimizer.step()


def dropping(numbers, keeps=False):
    def loop(run):
        kept = []
        for number, batch in enumerate(run.loader):
            kept += [batch] if keeps else []
            if number in numbers:
                run.trained += batch.tolist()
            else:
                run.step(batch)

    return loop


def joining(run):
    batches = iter(run.loader)
    for pair in zip(batches, batches, strict=True):
        run.step(torch.cat(pair))


LOOPS = {
    "plain": each(iter),
    "one ahead": each(lambda loader: ahead(loader, 1)),
    "three ahead": each(lambda loader: ahead(loader, 3)),
    "copies ahead": each(lambda loader: ahead(loader, 2, torch.clone)),
    "thread": each(in_thread),
    "gathering": gathering,
    "inside a window": lambda run: gathering(run, 4, saves_between=True),
    "accumulating ahead": accumulating_ahead,
    "fetching before backward": fetching_before_backward,
    "saving first": saving_first,
    "two passes a batch": each(iter, times=2),
    "dropping the first": dropping({0, 1, 5}),
    "dropping and keeping": dropping({3, 7, 8}, keeps=True),
    "joining": joining,
}


def assert_each_save_carries_on(kind, run):
    order = take(forever(Run(kind).loader), 40)
    assert run.trained == order[: len(run.trained)] and run.saves
    for count, state in run.saves:
        assert take(forever(Run(kind, state).loader), 3) == order[count : count + 3], count


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("kind", LOADERS)
def test_a_resume_begins_with_the_first_batch_that_was_not_trained_on(kind, loop):
    run = Run(kind)
    for _ in range(2):
        LOOPS[loop](run)
    if loop == "joining":  # Its first step looks like that of a loop which is one batch ahead.
        del run.saves[0]
    assert_each_save_carries_on(kind, run)


@pytest.mark.parametrize("kind", LOADERS)
def test_a_prefetcher_may_span_epochs(kind):
    run = Run(kind)
    for batch in itertools.islice(ahead(forever(run.loader), 2), 27):
        run.step(batch)
    assert_each_save_carries_on(kind, run)


@pytest.mark.parametrize("kind", LOADERS)
def test_a_pass_for_statistics_before_the_training_leaves_no_batch_waiting(kind):
    run = Run(kind)
    for batch in run.loader:
        run.trained += batch.tolist()
    batches = iter(run.loader)
    del batch
    for _ in range(3):
        run.backward(next(batches))
        run.step()
    assert_each_save_carries_on(kind, run)


@pytest.mark.parametrize("kind", LOADERS)
def test_batches_that_are_taken_with_gradients_off_to_estimate_the_loss_do_not_wait(kind):
    run = Run(kind)
    batches = forever(run.loader)
    for _ in range(5):
        run.step(next(batches))
        with torch.no_grad():
            run.trained += take(batches, 3)
        run.save()
    assert_each_save_carries_on(kind, run)


def test_a_loop_that_always_breaks_at_its_last_batch_does_not_resume_there():
    run = Run("indexed")
    for _ in range(2):
        for number, batch in enumerate(run.loader):
            if number == 11:  # as if it were too small
                break
            run.step(batch)
    assert flat(Run("indexed", run.loader.state_dict()).loader) == flat(run.loader)


def test_batches_of_a_class_of_their_own_are_not_kept_in_memory():
    class Graphs:
        def __init__(self, samples):
            self.samples = samples

    run = Run("indexed")
    run.loader = prepared(DataLoader(ROWS, collate_fn=Graphs))
    batches = [weakref.ref(batch) for batch in run.loader]
    assert not any(batch() for batch in batches[:-1])


def test_a_thread_whose_batches_cannot_be_counted_is_refused():
    run, waiting = Run("indexed"), []
    batches = iter(run.loader)
    thread = threading.Thread(target=lambda: waiting.append(next(batches)))
    thread.start(), thread.join()
    with pytest.raises(nw.NodewiseError, match="not known which batches still wait"):
        run.step(waiting[0], times=2)


@pytest.mark.parametrize("kind", ["indexed", "stream"])
@pytest.mark.parametrize("step_counts", ["epochs", "batches"])
def test_a_save_after_a_break_resumes_in_the_next_epoch_if_the_script_cuts_its_epochs(
    tmp_path, kind, step_counts
):
    scale = 1 if step_counts == "epochs" else 3

    def train(folder, epochs):
        run = Run(kind)
        checkpoints = nw.Checkpoints(tmp_path / folder, {"loader": run.loader})
        for epoch in range(checkpoints.resume() // scale, epochs):
            for batch in itertools.islice(run.loader, 3):
                run.step(batch)
            checkpoints.save((epoch + 1) * scale)
        checkpoints.wait()
        return run.trained

    first = 1 if step_counts == "epochs" else 2
    assert train("a", first) + train("a", 3) + train("a", 4) == train("b", 4)


def test_a_break_that_stops_the_run_resumes_in_its_epoch_and_a_save_before_any_step_loses_nothing(tmp_path):
    def train(stop):
        run = Run("indexed")
        checkpoints = nw.Checkpoints(tmp_path, {"loader": run.loader})
        for step, batch in enumerate(run.loader, checkpoints.resume()):
            if step == stop:
                break
            run.step(batch)
        checkpoints.save(stop)
        checkpoints.wait()
        return run.trained

    assert train(4) + train(4) + train(9) == take(Run("indexed").loader, 9)


class Noise:
    def __init__(self):
        self.generators = random.Random(0), np.random.default_rng(0), np.random.RandomState(0)
        self.torchs = torch.Generator().manual_seed(0)

    def __call__(self, _=None):
        draws = [generator.random() for generator in self.generators]
        return torch.tensor([*draws, torch.rand((), generator=self.torchs).item()], dtype=torch.float64)


class Augmented(data.Dataset):
    def __init__(self):
        self.transforms = [Noise()]

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.transforms[0]()


class NoisyStream(data.IterableDataset):
    def __init__(self):
        self.noise = Noise()

    def __iter__(self):
        return (self.noise() for _ in range(4))


WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}
DRAWING = {
    "dataset": lambda: DataLoader(data.Subset(Augmented(), range(4))),
    "collate_fn": lambda: DataLoader(range(4), collate_fn=Noise()),
    "stream": lambda: DataLoader(NoisyStream()),
    "stream's collate_fn": lambda: DataLoader(NoisyStream(), collate_fn=Noise()),
    "workers": lambda: DataLoader(Augmented(), **WORKERS),
    "workers' collate_fn": lambda: DataLoader(range(4), collate_fn=Noise(), **WORKERS),
}


@pytest.mark.parametrize("kind", DRAWING)
def test_a_datasets_own_generators_resume_exactly_and_repeat_no_draw(kind):
    loader = prepared(DRAWING[kind]())
    draws, states = [], []
    for _ in range(3):
        for batch in loader:
            draws += flat([batch])
            states.append((len(draws), loader.state_dict()))
        states.append((len(draws), loader.state_dict()))
    assert len(set(draws)) == len(draws)
    for count, state in states[3:6]:
        resumed = prepared(DRAWING[kind]())
        resumed.load_state_dict(json.loads(json.dumps(state)))
        assert take(forever(resumed), 4) == draws[count : count + 16]


class Drawing(data.Dataset):
    def __init__(self, seed):
        self.generator = random.Random(seed)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.generator.random()


def seed_globals_only(worker):
    random.seed(worker)


def seed_the_dataset(worker):
    data.get_worker_info().dataset.generator.seed(torch.initial_seed())


def drawing_loader(own_seed, seed, init=None):
    loader = DataLoader(Drawing(own_seed), worker_init_fn=init, **WORKERS)
    return PreparedLoader(loader, rank=0, world_size=1, device=torch.device("cpu"), even=True, seed=seed)


def test_in_workers_the_seed_that_the_script_gave_a_generator_decides_its_draws():
    def draws(*arguments):
        return [batch.item() for batch in drawing_loader(*arguments)]

    assert draws(1, 5) == draws(1, 6, seed_globals_only) != draws(2, 5)
    assert (
        draws(None, 5, seed_the_dataset)
        == draws(None, 5, seed_the_dataset)
        != draws(None, 6, seed_the_dataset)
    )


def test_in_workers_a_generator_with_no_seed_resumes_exactly():
    loader, resumed = drawing_loader(None, 0), drawing_loader(None, 0)
    batches = iter(loader)
    next(batches), next(batches)
    resumed.load_state_dict(json.loads(json.dumps(merge([loader.state_dict()]))))
    assert [*resumed, *resumed] == [*batches, *loader]


def test_a_model_whose_training_is_followed_can_still_be_swapped_and_pickled():
    model = torch.nn.Linear(1, 1)
    updates.watch(model)
    torch.utils.swap_tensors(model.bias, torch.nn.Parameter(torch.ones(1)))
    assert pickle.loads(pickle.dumps(model)).bias.item() == 1
