"""Runs PyTorch's samplers so that an epoch's order can be saved, and drawn again."""

import base64
import contextlib
import copy
import itertools
import random
import zlib
from collections.abc import Iterator, Mapping, Sized
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler

from blobflow.proto.errors import DataError
from blobflow.readers.processes.seeding import global_states, globals_preserved, seed_globals, set_global_states

_EPOCH_STRIDE = 0x9E3779B1  # PyTorch uses 32 bits of a seed, and neighbouring seeds should not share their epochs


def draw_seed(generator: torch.Generator | None = None) -> int:
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


def _seed_for(seed: int, epoch: int) -> int:
    return (seed + epoch * _EPOCH_STRIDE) % (1 << 64)


class ShuffleSampler(RandomSampler):  # type: ignore[misc, unused-ignore]
    """The sampler for `shuffle=True`: its order depends only on its seed and the epoch.

    The order is the sampler's and not the loader's, because trainers build other loaders around it. The seed comes from
    PyTorch's global generator when the sampler is made, or again if that is seeded before the first epoch.
    """

    def __init__(self, data_source: Sized) -> None:
        super().__init__(data_source)
        self.epoch, self._is_settled = 0, False
        self._draw()

    def _draw(self) -> None:
        draw_seed()  # PyTorch draws its workers' seed first, so this gives the first epoch PyTorch's order
        self.seed, self._global_seed = draw_seed(), torch.initial_seed()

    def settle(self) -> None:
        """Fixes the seed for good."""
        if not self._is_settled:
            untouched = torch.Generator().manual_seed(torch.initial_seed()).get_state()
            if torch.initial_seed() != self._global_seed or torch.equal(torch.get_rng_state(), untouched):
                self._draw()
        self._is_settled = True

    def set_epoch(self, epoch: int) -> None:
        # A trainer that resumes is at another point of the generator than when it began, but has the same seed.
        if not self._is_settled and torch.initial_seed() != self._global_seed:
            self.seed = torch.initial_seed()
        self.epoch, self._is_settled = int(epoch), True

    def __iter__(self) -> Iterator[int]:
        self.settle()
        seed = self.generator.initial_seed() if self.generator else self.seed  # accelerate gives all ranks one
        generator = torch.Generator().manual_seed(_seed_for(seed, self.epoch))
        self.epoch += 1
        order = torch.randperm(len(self.data_source), generator=generator, device="cpu")
        return itertools.chain.from_iterable(part.tolist() for part in order.split(1 << 16))

    def state_dict(self) -> dict[str, int]:
        self.settle()
        return {"seed": self.seed, "epoch": self.epoch}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.seed, self.epoch, self._is_settled = int(state["seed"]), int(state["epoch"]), True


class _EpochSeeder:
    """Stands in for the `set_epoch` of a sampler that would draw from PyTorch's global generator.

    A trainer that resumes calls it, and then runs the sampler in a loader of its own.
    """

    def __init__(self, sampler: Any) -> None:
        self._sampler, self.generator = sampler, torch.Generator()

    @property
    def is_active(self) -> bool:
        return self._sampler.generator is self.generator

    def __call__(self, epoch: int, seed: int | None = None) -> None:
        if self._sampler.generator in (None, self.generator):  # accelerate may have given all ranks one since
            seed = torch.initial_seed() if seed is None else seed
            self._sampler.generator = self.generator.manual_seed(_seed_for(seed, epoch))


def _samplers_in(sampler: Any) -> Iterator[Any]:
    """Yields a sampler and those that it wraps. Lightning keeps the one that it distributes in a data set."""
    if sampler is not None:
        yield sampler
        yield from _samplers_in(getattr(sampler, "sampler", None))
        yield from _samplers_in(getattr(getattr(sampler, "dataset", None), "_sampler", None))


class Randomness:
    """All that a loader's order depends on: its samplers' states, their generators, and the global generators.

    Samplers draw from a private copy of the global generators, made at the first epoch. What the model draws between
    batches therefore changes no order.
    """

    def __init__(self, loader: Any) -> None:
        found = [*_samplers_in(loader.sampler), *_samplers_in(loader.batch_sampler)]
        self.samplers = list({id(sampler): sampler for sampler in found}.values())
        seeder = getattr(loader.batch_sampler, "set_epoch", None)
        self._seeder = seeder if isinstance(seeder, _EpochSeeder) else None
        generators = [getattr(owner, "generator", None) for owner in (loader, *self.samplers, self._seeder)]
        self._generators = list(dict.fromkeys(each for each in generators if isinstance(each, torch.Generator)))
        self._seeds: list[int] = []  # of PyTorch's global generator and of the others, before the first epoch
        self._stateful = [s for s in self.samplers if hasattr(s, "state_dict") and hasattr(s, "load_state_dict")]
        told = (s for s in self.samplers if hasattr(s, "set_epoch") and isinstance(getattr(s, "epoch", None), int))
        self.epoch_sampler: Any = next(told, None)  # the one that shows which epoch it was told
        self._globals: tuple[Any, ...] | None = None
        self.passes: list[Any] = [None, 0]  # that sampler's epoch at its latest pass, and how many it has made in it

    def count_pass(self) -> None:
        epoch = None if self.epoch_sampler is None else self.epoch_sampler.epoch
        self.passes = [epoch, 1 + self.passes[1] * (self.passes[0] == epoch)]

    def snapshot(self) -> dict[str, Any]:
        """Returns the present state in JSON types, apart from what a sampler's own `state_dict` gives."""
        samplers = [copy.deepcopy(sampler.state_dict()) for sampler in self._stateful]
        python, numpy, pytorch = self._globals or global_states()
        return {
            "globals": [[python[0], list(python[1]), python[2]], _plain(numpy), _text(pytorch)],
            "generators": [_text(generator.get_state()) for generator in self._generators],
            "seeds": self._seeds,
            "is_seeded": bool(self._seeder and self._seeder.is_active),
            "samplers": samplers,
            "passes": self.passes,
            "epoch": self.epoch_sampler.epoch if self.epoch_sampler is not None else None,
        }

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        if (len(snapshot["generators"]), len(snapshot["samplers"])) != (len(self._generators), len(self._stateful)):
            raise DataError("the state is for a loader with another sampler or generator")
        (version, words, gauss), numpy, pytorch = snapshot["globals"]
        states = (version, tuple(words), gauss), numpy, _tensor(pytorch)
        with globals_preserved():
            set_global_states(states)  # raises if they are damaged
        self._globals, self.passes, self._seeds = states, list(snapshot["passes"]), list(map(int, snapshot["seeds"]))
        if self._seeder and snapshot["is_seeded"]:
            self._seeder(0)
        for generator, state in zip(self._generators, snapshot["generators"], strict=True):
            generator.set_state(_tensor(state))
        if self.epoch_sampler is not None and snapshot["epoch"] is not None:
            self.epoch_sampler.set_epoch(snapshot["epoch"])
        for sampler, state in zip(self._stateful, snapshot["samplers"], strict=True):
            sampler.load_state_dict(copy.deepcopy(state))

    def detach(self) -> None:
        """Makes the private copy, if there is none. The global generators move on, so the next loader's differs."""
        if self._globals is None:
            for sampler in self._stateful:
                sampler.state_dict()  # a ShuffleSampler draws its seed first
            self._seeds = [each.initial_seed() for each in (torch.default_generator, *self._generators)]
            self._globals = global_states()
            random.random(), np.random.random(), draw_seed(), draw_seed()

    def follow(self, epoch: int) -> None:
        """Seeds every generator for an epoch, so that a job which has saved only that number can draw it again."""
        self.detach()
        for generator, seed in zip(self._generators, self._seeds[1:], strict=True):
            generator.manual_seed(_seed_for(seed, epoch))
        if self._seeder:
            self._seeder(epoch, self._seeds[0])
        with self.private():
            seed_globals(hash((self._seeds[0], epoch)) % (1 << 64))

    @contextlib.contextmanager
    def private(self) -> Iterator[None]:
        """Puts the private copy in place of the global generators."""
        assert self._globals
        with globals_preserved():
            set_global_states(self._globals)
            yield
            self._globals = global_states()


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


def _text(state: torch.Tensor) -> str:
    return base64.b64encode(state.numpy().tobytes()).decode()


def _tensor(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8)


class BatchIndices(NamedTuple):
    """What the sampler gave for one batch. `checksum` covers the epoch's indices up to and including these."""

    keys: Any
    ids: Any  # the keys as an int64 array, or None if they are not a list of integers
    checksum: int


class EpochOrder:
    """One epoch of a loader's index sampler, by batch number. It keeps the batches that are not yet delivered.

    `start` is the randomness as it is now. `first` batches were delivered before, with this `checksum` if it is known.
    """

    def __init__(
        self, loader: Any, randomness: Randomness, start: dict[str, Any], first: int, checksum: int | None
    ) -> None:
        self._sampler, self._generator, self._randomness = loader._index_sampler, loader.generator, randomness
        self.start, self.first = start, first  # `first` is the earliest batch that may still be asked for
        self._known = first, checksum  # a count of batches, and the checksum that they must have
        # PyTorch's own samplers use the global generators only for their first index.
        self._draws_later = not all(
            type(sampler).__module__.startswith(("torch.", "blobflow.")) for sampler in randomness.samplers
        )
        self._window: dict[int, BatchIndices] = {}
        self._begin()

    def _begin(self) -> None:
        self.is_torn, self._count, self._checksum = True, 0, 0
        self._randomness.count_pass()
        with self._randomness.private():
            self.base_seed = draw_seed(self._generator)
            self._iterator = iter(self._sampler)
            self._draw()
        self.is_torn = False

    def _draw(self) -> None:
        for keys in itertools.islice(self._iterator, 1):
            ids = _as_ids(keys)
            self._checksum = self._checksum if ids is None else zlib.crc32(ids.data, self._checksum)
            if self._count >= self.first or not self._count:  # the first is drawn before `span` is called
                self._window[self._count] = BatchIndices(
                    keys.copy() if type(keys) is list else keys, ids, self._checksum
                )
            self._count += 1
            if self._count == self._known[0] and self._known[1] not in (None, self._checksum):
                raise DataError(
                    "the sampler does not repeat the order that it had, so going on would lose and repeat records",
                    "give it state_dict() and load_state_dict(), or let its order follow set_epoch()",
                )

    def get(self, number: int) -> BatchIndices | None:
        """Returns a batch's indices, or None past the end. If the sampler was interrupted, it is run again."""
        if self.is_torn:
            self._randomness.restore(self.start)
            self._begin()
        if self._count <= number:
            self.is_torn = True
            with self._randomness.private() if self._draws_later else contextlib.nullcontext():
                for _ in range(number + 1 - self._count):
                    self._draw()
            self.is_torn = False
            self._known = max(self._known, (self._count, self._checksum), key=itemgetter(0))
        return self._window.get(number)

    def forget_before(self, number: int) -> None:
        """Notes that no batch before this one will be asked for again."""
        for earlier in range(self.first, number):
            self._window.pop(earlier, None)
        self.first = number

    @property
    def leading(self) -> BatchIndices | None:
        """The epoch's first batch, until one has been delivered."""
        return self._window.get(0)

    def span(self, start: int, stop: int) -> list[Any]:
        """Returns the `ids` of these batches, as far as the epoch goes. Call it before `get` reaches `start`."""
        self.first = min(self.first, start)
        self.get(stop - 1)
        return [self._window[number].ids for number in range(start, min(stop, self._count))]


def _as_ids(keys: Any) -> Any:
    try:
        ids = np.array(keys)
    except (TypeError, ValueError, RuntimeError):
        return None
    return ids.astype(np.int64, order="C", copy=False) if ids.dtype.kind in "iu" else None


def forward_epochs(batch_sampler: Any) -> None:
    """Gives a plain BatchSampler a `set_epoch`. Hugging Face's Trainer calls it there when it resumes."""
    if type(batch_sampler) is BatchSampler:
        if hasattr(sampler := batch_sampler.sampler, "set_epoch"):
            vars(batch_sampler)["set_epoch"] = sampler.set_epoch
        elif getattr(sampler, "generator", True) is None:
            vars(batch_sampler)["set_epoch"] = _EpochSeeder(sampler)
