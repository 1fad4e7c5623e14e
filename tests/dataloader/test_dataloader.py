"""`bf.DataLoader` beside PyTorch's, and its state."""

import collections
import json
import multiprocessing.connection
import os
import random
import signal
import time

import numpy as np
import pytest

import blobflow as bf

torch = pytest.importorskip("torch")
data = torch.utils.data
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
Pair = collections.namedtuple("Pair", "left right")


class Nested(data.Dataset):
    def __len__(self):
        return 11

    def __getitem__(self, i):
        image = torch.full((3, 40, 40), i, dtype=torch.bfloat16).permute(1, 2, 0)
        return {"image": image, "pair": Pair(i, i / 2), "list": [np.full(2, i, np.int16), f"s{i}"], "flag": i > 3}


class Noisy(data.Dataset):
    def __init__(self, trouble=None):
        self.trouble = trouble

    def __len__(self):
        return 10

    def __getitem__(self, i):
        if i == 5 and self.trouble:
            self.trouble()
        return i, random.random(), np.random.random(), torch.rand(())


class Uneven(data.IterableDataset):
    """Each worker has its own number of samples."""

    offset = 0

    def __init__(self, noise=0):
        self.noise = noise

    def __iter__(self):
        worker = data.get_worker_info()
        number = worker.id if worker else 0
        for i in range(7 + 5 * number):
            yield self.offset + 100 * number + i + self.noise * (random.random() + torch.rand(()).item())


class LazySampler(data.Sampler):
    def __iter__(self):
        left = list(range(10))
        return (left.pop(random.randrange(len(left))) for _ in range(10))


def set_offset(number):
    data.get_worker_info().dataset.offset = 1000 * (number + 1)


def plain(value):
    """A form that compares types, dtypes and values."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.dtype, value.shape, value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return (type(value), *map(plain, value)) if isinstance(value, list | tuple) else value


TENSORS = data.TensorDataset(torch.arange(36.0).view(12, 3), torch.arange(12))
JOINED = data.Subset(data.ConcatDataset([data.Subset(TENSORS, [5, 3, 3]), TENSORS]), [14, 0, 7, 2, 1, 3])
CASES = {
    "nested": (Nested(), lambda: {"batch_size": 4, "num_workers": 2}),
    "unbatched": (Nested(), lambda: {"batch_size": None}),
    "generator": (Nested(), lambda: {"batch_size": 4, "shuffle": True, "generator": torch.Generator().manual_seed(1)}),
    "weighted": (Nested(), lambda: {"batch_size": 2, "sampler": data.WeightedRandomSampler([1, 2, 3], 7)}),
    "batch sampler": (Nested(), lambda: {"batch_sampler": [[3], [1, 1, 2]], "collate_fn": tuple, "num_workers": 1}),
    "batches as keys": (TENSORS, lambda: {"batch_size": None, "sampler": [[1, 2], [0]]}),
    "tensors": (TENSORS, lambda: {"batch_size": 5, "drop_last": True, "num_workers": 2}),
    "negative index": (TENSORS, lambda: {"batch_size": 2, "sampler": [0, 1, -1]}),
    "joined": (JOINED, lambda: {"batch_size": 4}),
    "iterable": (Uneven(), lambda: {"batch_size": 3, "num_workers": 2, "worker_init_fn": set_offset}),
    "iterable in the caller": (Uneven(), lambda: {"batch_size": 3, "drop_last": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_batches_are_pytorchs(case):
    (dataset, arguments), runs = CASES[case], []
    for kind in data.DataLoader, bf.DataLoader:
        torch.manual_seed(0)
        loader = kind(dataset, **arguments())
        runs.append([plain(list(loader)) for _ in range(1 if loader.num_workers else 2)])
    assert runs[0] == runs[1] and isinstance(loader, data.DataLoader)


def test_the_seed_decides_order_and_noise_whatever_the_workers():
    runs = []
    for seed, workers in (0, 0), (0, 2), (1, 0):
        loader = bf.DataLoader(Noisy(), 10, True, num_workers=workers, persistent_workers=workers > 0, device="cpu")
        torch.manual_seed(seed)
        runs.append([[column.tolist() for column in batch] for _ in range(2) for batch in loader])
    assert runs[0] == runs[1] != runs[2]
    first, second = runs[0]
    assert first[0] != second[0] and sorted(first[0]) == sorted(second[0]) == list(range(10))
    assert len({x for epoch in runs[0] for column in epoch[1:] for x in column}) == 60


RESUMED = {
    "shuffle": lambda: bf.DataLoader(Noisy(), 4, True),
    "generator": lambda: bf.DataLoader(
        Noisy(), 5, True, generator=torch.Generator().manual_seed(random.getrandbits(9))
    ),
    "lazy sampler": lambda: bf.DataLoader(Noisy(), 4, sampler=LazySampler()),
    "tensors": lambda: bf.DataLoader(TENSORS, 4, True),
    "iterable": lambda: bf.DataLoader(Uneven(noise=1), 3),
}


@pytest.mark.parametrize("case", RESUMED)
def test_every_state_resumes_exactly(case):
    loader, states, events = RESUMED[case](), {}, []
    for _ in range(3):
        states[len(events)] = json.dumps(loader.state_dict())
        events.append("start")
        for batch in loader:
            events.append(plain(batch))
            states[len(events)] = json.dumps(loader.state_dict())
            torch.rand(3), random.random()  # as a model draws
        events.append("end")
    for place, state in states.items():
        resumed, rest = RESUMED[case](), []
        resumed.load_state_dict(json.loads(state))
        expected = [event for event in events[place:] if event != "start"]
        for _ in range(expected.count("end")):
            rest += [*map(plain, resumed), "end"]
        assert rest == expected


def test_persistent_workers_of_an_iterable_resume():
    loaders = [bf.DataLoader(Uneven(noise=1), 3, num_workers=2, persistent_workers=True) for _ in range(2)]
    list(loaders[0])
    loop = iter(loaders[0])
    next(loop)
    loaders[1].load_state_dict(loaders[0].state_dict())
    assert plain(list(loaders[1])) == plain(list(loop))


def test_a_stream_inside_the_workers_is_shared_among_them():
    class Wrapper(data.IterableDataset):
        stream = bf.stream({"i": np.arange(20)}, batch_size=5, shuffle=True, shard="auto")

        def __iter__(self):
            return (batch["i"] for batch in self.stream)

    list(Wrapper.stream)  # loads the kernels once, and not in each worker
    loader = bf.DataLoader(Wrapper(), None, num_workers=2)
    first, second = (torch.cat(list(loader)).tolist() for _ in range(2))
    assert first != second and sorted(first) == sorted(second) == list(range(20))


def test_a_state_that_would_lose_records_is_refused():
    class Unrepeatable(data.Sampler):
        def __iter__(self):
            return iter(rng.permutation(10).tolist())

    rng = np.random.default_rng(0)
    loader = bf.DataLoader(Noisy(), 4, sampler=Unrepeatable())
    next(loop := iter(loader))
    state = loader.state_dict()
    loader.load_state_dict(state)
    with pytest.raises(bf.DataError, match="does not repeat the order"):
        list(loader)
    assert len(list(loop)) == 2
    with pytest.raises(bf.DataError, match="its batch_size is 4, not 2"):
        bf.DataLoader(Noisy(), 2).load_state_dict(state)
    with pytest.raises(bf.DataError, match="damaged"):
        loader.load_state_dict(state | {"start": {}})


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_keeps_its_type_names_the_record_and_is_not_saved_as_delivered(workers):
    loader = bf.DataLoader(Noisy(lambda: int("x")), 4, num_workers=workers)
    loop = iter(loader)
    next(loop)
    with pytest.raises(ValueError, match="the Noisy at record 5: invalid literal"):
        next(loop)
    assert loader.state_dict()["batch"] == 1
    assert [batch[0].tolist() for batch in loop] == [[8, 9]]


@pytest.mark.parametrize("cause", ["killed by signal 9", "timed out"])
def test_a_lost_worker_is_an_error_and_then_replaced(cause, tmp_path):
    def once():
        if not (tmp_path / "done").exists():
            (tmp_path / "done").touch()
            time.sleep(600) if cause == "timed out" else os.kill(os.getpid(), signal.SIGKILL)

    loop = iter(bf.DataLoader(Noisy(once), 4, num_workers=1, timeout=1 if cause == "timed out" else 0))
    next(loop)
    with pytest.raises(RuntimeError, match=f"at record 5: its worker process (was )?{cause}"):
        next(loop)
    assert [batch[0].tolist() for batch in loop] == [[4, 5, 6, 7], [8, 9]]


@pytest.mark.parametrize("where", ["data set", "sampler", "wait"])
def test_ctrl_c_loses_nothing(where):
    presses, parent = [1], os.getpid()

    def press():
        if presses:
            presses.pop()
            os.kill(parent, signal.SIGINT)
            time.sleep(0.3)

    class Pressing(LazySampler):
        def __iter__(self):
            for position, i in enumerate(super().__iter__()):
                if position == 5:
                    press()
                yield i

    dataset, sampler = (Noisy(), Pressing()) if where == "sampler" else (Noisy(press), LazySampler())
    loop, seen, interrupts = iter(bf.DataLoader(dataset, 2, sampler=sampler, num_workers=int(where == "wait"))), [], 0
    for _ in range(2):
        try:
            seen.extend(batch[0] for batch in loop)
        except KeyboardInterrupt:
            interrupts += 1
    assert interrupts == 1 and sorted(torch.cat(seen).tolist()) == list(range(10))


def test_leaving_a_loop_ends_its_workers():
    before = set(multiprocessing.active_children())
    for _ in bf.DataLoader(Uneven(), num_workers=2):
        workers = set(multiprocessing.active_children()) - before
        break
    for worker in workers:
        worker.join(20)
    assert len(workers) == 2 and not any(multiprocessing.connection.wait([w.sentinel], 0) == [] for w in workers)


def test_workers_leave_dev_shm_alone(monkeypatch):
    monkeypatch.setattr(torch.UntypedStorage, "_new_shared", None)
    for collate_fn in None, lambda samples: data.default_collate(samples):
        assert len(list(bf.DataLoader(Nested(), 8, num_workers=1, collate_fn=collate_fn))) == 2


@pytest.mark.slow  # the worker imports PyTorch
def test_spawned_workers_give_the_same_batches():
    loader = bf.DataLoader(TENSORS, 5, num_workers=1, collate_fn=list, multiprocessing_context="spawn")
    assert plain(list(loader)) == plain(list(data.DataLoader(TENSORS, 5, collate_fn=list)))


def test_a_forked_child_does_not_wait_for_its_parents_workers():
    loop = iter(bf.DataLoader(Noisy(lambda: time.sleep(0.3)), 4, num_workers=1))
    next(loop)
    if not (child := os.fork()):
        try:
            with pytest.raises(bf.DataError, match="forked"):
                next(loop)
            os._exit(next(loop)[0].tolist() != [4, 5, 6, 7])
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0 and len(list(loop)) == 2


def test_an_unknown_device_is_refused():
    with pytest.raises(bf.DeviceError, match="unknown device"):
        bf.DataLoader(TENSORS, device="gpus")


@pytest.mark.parametrize("order", ["sampler", "generator", "lazy sampler", "none"])
def test_an_epochs_number_is_enough_to_resume(order):
    def made():
        torch.manual_seed(3)
        keywords = {
            "sampler": {"sampler": data.RandomSampler(range(10))},
            "generator": {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
            "lazy sampler": {"sampler": LazySampler()},
        }
        return bf.DataLoader(Noisy(), 4, **keywords.get(order, {}))

    def epoch(loader, number):
        loader.set_epoch(number)
        return plain(list(loader))

    loader = made()
    epochs = [epoch(loader, number) for number in range(3)]
    assert epochs[0] != epochs[1] != epochs[2] and epoch(made().skip(1), 2)[1:] == epochs[2][2:]
    loader.set_epoch(1)
    next(loop := iter(loader))
    resumed = made()
    torch.manual_seed(4)
    resumed.load_state_dict(loader.state_dict())
    assert [epoch(resumed, 1)[1:], epoch(resumed, 2)] == [plain(list(loop))[1:], epochs[2]]


def test_it_takes_a_type_argument_as_pytorchs_does():
    assert [batch.tolist() for batch in bf.DataLoader[int](range(3), 2)] == [[0, 1], [2]]


def test_a_batch_keeps_its_channels_last():
    images = torch.rand(4, 3, 40, 40)

    def collate(samples):
        return torch.stack(samples).contiguous(memory_format=torch.channels_last)

    (batch,) = bf.DataLoader(list(images), 4, num_workers=1, collate_fn=collate)
    assert torch.equal(batch, images) and batch.is_contiguous(memory_format=torch.channels_last)
