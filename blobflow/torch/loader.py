"""`bf.DataLoader`: PyTorch's DataLoader, with blobflow's workers and readers, and a position that can be saved."""

import contextlib
import weakref
from collections.abc import Iterable, Mapping, Sized
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch.utils import _pytree, data

from blobflow.proto.errors import DataError, DeviceError, Unsupported
from blobflow.readers.processes.pool import ProcessPool, WorkerFailed
from blobflow.runtime.system.launchers import current_job, local_rank
from blobflow.runtime.threads.forks import new_lock
from blobflow.torch import lightning
from blobflow.torch.sampling import EpochOrder, Randomness, ShuffleSampler, forward_epochs
from blobflow.torch.sources import END, BatchSource, source_for

STATE_VERSION = 1
_Sample = TypeVar("_Sample", covariant=True)


class _Position(NamedTuple):
    """How many batches of an epoch were delivered, and the checksum of their indices."""

    batch: int = 0
    checksum: int = 0


class _Progress:
    """What a loader's state needs of its latest loop, which it must not keep alive."""

    def __init__(self, loop: "_Loop", epoch: int, start: dict[str, Any], position: _Position) -> None:
        self.loop, self.epoch, self.start, self.has_ended = weakref.ref(loop), epoch, start, False
        self.first = self.previous = self.position = position
        self.trainer_epoch, self.is_one_ahead = lightning.trainer_epoch(), lightning.takes_one_ahead()

    @property
    def used(self) -> _Position:
        """The position after the last batch that the caller has trained on."""
        return self.previous if self.is_one_ahead else self.position


class DataLoader(data.DataLoader[_Sample]):  # type: ignore[misc, unused-ignore]
    """PyTorch's DataLoader, with its arguments and its batches, which can also resume in mid-epoch.

    `ImageFolder`, `CIFAR10`, `MNIST`, `TensorDataset`, and `Subset` or `ConcatDataset` of them are read without
    calling their Python. Any other data set runs in `num_workers` processes, with the global generators of `random`,
    NumPy and PyTorch seeded for each record.

    Parameters
    ----------
    dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn, pin_memory, drop_last
        As in PyTorch, and so are all others but these two.
    timeout : float, default 0
        The seconds that a worker may spend on one record. 0 means 600, or no limit for an IterableDataset.
    device : {"cpu", "gpu", "gpu:N", "auto"} or torch.device, optional
        Where the batches' tensors arrive.

    Examples
    --------
    >>> import torch
    >>> dataset = torch.utils.data.TensorDataset(torch.arange(6))
    >>> loader = bf.DataLoader(dataset, batch_size=2)
    >>> for (x,) in loader:
    ...     state = loader.state_dict()
    ...     break
    >>> loader.load_state_dict(state)
    >>> [x.tolist() for (x,) in loader]
    [[2, 3], [4, 5]]
    """

    _epoch: int  # of the next loop
    _skipped: int  # the batches that the next loop leaves out
    _is_told: bool  # `set_epoch` has named the next loop's epoch
    _loaded: dict[str, Any] | None  # a state that no loop has used yet
    _progress: _Progress | None
    _pool: ProcessPool | None  # of the persistent workers

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Any = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Any = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        device: Any = None,
        **keywords: Any,
    ) -> None:
        has_sampler = sampler is not None or batch_sampler is not None or isinstance(dataset, data.IterableDataset)
        if shuffle and generator is None and not has_sampler:
            shuffle, sampler = None, ShuffleSampler(dataset)
        # To change the sampler, Lightning repeats this call, which must be by keyword, and the assignments after it.
        # The position must not be among those.
        self.__dict__.update(_epoch=0, _skipped=0, _is_told=False, _loaded=None, _progress=None, _pool=None)
        super().__init__(
            dataset=dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=num_workers,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            **keywords,
        )
        if batch_sampler is None:
            forward_epochs(self.batch_sampler)
        self.device, self._device = device, _torch_device(device)

    @cached_property
    def _randomness(self) -> Randomness:
        return Randomness(self)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_progress": None, "_pool": None}

    def __iter__(self) -> Any:
        if isinstance(self.dataset, data.IterDataPipe | data.MapDataPipe):  # PyTorch shards and seeds their graphs
            return (self._placed(batch) for batch in super().__iter__())
        if (progress := self._progress) and progress.is_one_ahead and progress.used == progress.first:
            self.load_state_dict(self.state_dict())  # Lightning has only peeked at the last loop
        elif not progress and (state := lightning.unloaded_state(self)):
            with contextlib.suppress(DataError):  # between epochs, a job may go on with another loader
                self.load_state_dict(state)
        return _Loop(self)

    def set_epoch(self, epoch: int) -> None:
        """Says which epoch the next loop is. Its order and random numbers then follow from that and PyTorch's seed.

        The samplers and the data set are told too. A state that was loaded within this epoch is kept.
        """
        self._epoch, self._is_told = epoch, True
        for told in (*self._randomness.samplers, self.dataset):
            if hasattr(told, "set_epoch"):
                told.set_epoch(epoch)

    def skip(self, batches: int) -> Self:
        """Makes the next loop start after so many batches, which are not loaded, and returns the loader.

        It is for a trainer that knows its step but keeps no loader's state, as Hugging Face's does.
        """
        if not isinstance(batches, int) or batches < 0:
            raise DataError(f"the batches to skip must be a whole number, not {batches!r}")
        self._skipped = batches
        return self

    def _identity(self) -> dict[str, Any]:
        is_sized = isinstance(self.dataset, Sized)
        identity = {"records": len(self.dataset) if is_sized else None, "batch_size": self.batch_size}
        if isinstance(self.dataset, data.IterableDataset):
            return identity | {"num_workers": max(1, self.num_workers)}
        return identity | {
            "batch_size": getattr(self.batch_sampler, "batch_size", None),
            "num_replicas": self._replicas(),
        }

    def _replicas(self) -> int | None:
        return next((s.num_replicas for s in self._randomness.samplers if hasattr(s, "num_replicas")), None)

    def _is_complete(self, batches: int) -> bool:
        with contextlib.suppress(TypeError, NotImplementedError):  # it has no length
            return batches >= len(self) and not isinstance(self.dataset, data.IterableDataset)
        return False

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the last batch delivered, for `load_state_dict`.

        Taken inside a loop at its last batch, it resumes with an empty loop; taken after it, with the next epoch.
        """
        if isinstance(self.dataset, data.IterDataPipe | data.MapDataPipe):
            raise Unsupported("a loader of a DataPipe has no state")
        if self._loaded:
            return dict(self._loaded)
        self._randomness.detach()
        progress, latest = self._progress, self._randomness.snapshot()
        state = {"version": STATE_VERSION, **self._identity(), "rank": _rank(), "latest": latest}
        if not progress or progress.has_ended or progress.loop() is None and self._is_complete(progress.position.batch):
            return state | {"epoch": self._epoch, "start": latest, **_Position()._asdict()}
        state |= {"trainer_epoch": progress.trainer_epoch, "is_complete": self._is_complete(progress.used.batch)}
        return state | {"epoch": progress.epoch, "start": progress.start, **progress.used._asdict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop go on from a saved position, with the same order and the same random numbers.

        Rank 0's state serves every rank of a DistributedSampler. A state for other data or batches is refused.
        """
        if not isinstance(state, Mapping) or state.get("version") != STATE_VERSION or "start" not in state:
            raise DataError(f"this is not a DataLoader's state of version {STATE_VERSION}")
        for name, ours in self._identity().items():
            if state.get(name) != ours:
                if lightning.trainer_epoch() is not None and (state.get("is_complete") or not state.get("batch")):
                    return  # between epochs, a job may go on with other data, batches or ranks
                raise DataError(f"the state is for another loader: its {name} is {state.get(name)}, not {ours}")
        if not all(type(state.get(name)) is int and state[name] >= 0 for name in ("epoch", "batch", "checksum")):
            raise DataError("the loader's state is damaged: its epoch, batch and checksum must be whole numbers")
        try:
            for name in ("latest", "start"):
                self._randomness.restore(state[name])
        except (LookupError, TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise DataError(f"the loader's state is damaged: {type(error).__name__}: {error}") from None
        self._epoch, self._loaded, self._progress = state["epoch"], dict(state), None

    def _has_moved_on(self, state: Mapping[str, Any]) -> bool:
        """Whether the user or a trainer has asked for another epoch than that of the loaded state."""
        sampler = self._randomness.epoch_sampler
        if self._epoch != state["epoch"] or sampler is not None and sampler.epoch != state["start"]["epoch"]:
            return True
        saved, now = state.get("trainer_epoch"), lightning.trainer_epoch()
        return None not in (saved, now) and saved != now

    def _begin(self, loop: "_Loop") -> None:
        """Starts an epoch, or resumes the loaded one. Gives the loop its progress, order and records' seed."""
        randomness, state, sampler = self._randomness, self._loaded, self._randomness.epoch_sampler
        epoch, position, checksum = self._epoch, _Position(self._skipped), None
        is_resumed = state and state["batch"] and not self._has_moved_on(state)
        if state and is_resumed:
            randomness.restore(state["start"])  # `set_epoch` may have seeded a generator again since it was loaded
            position = _Position(state["batch"], state["checksum"])
            checksum = position.checksum if state.get("rank") == _rank() else None
        elif state and state["batch"]:
            told = None if sampler is None else sampler.epoch
            randomness.restore(state["latest"] | {"epoch": told})
            if sampler is not None:
                sampler.set_epoch(told)
            epoch += epoch == state["epoch"]
        if self._is_told and not is_resumed:
            randomness.follow(epoch)
        randomness.detach()
        start = randomness.snapshot()
        try:
            order = EpochOrder(self, randomness, start, position.batch, checksum)
            progress, seed = _Progress(loop, epoch, start, position), self._seed(order)
        except BaseException:
            randomness.restore(start)
            raise
        # With no call among these, Ctrl-C cannot use up the epoch. PyTorch's `__setattr__` would be one.
        members, loop.begun = self.__dict__, (progress, order, seed)
        members |= {"_progress": progress, "_epoch": epoch + 1, "_loaded": None, "_skipped": 0, "_is_told": False}

    def _seed(self, order: EpochOrder) -> int:
        """Returns the seed of an epoch's records.

        It follows the sampler's seed and epoch if it can, since those are all that some trainers restore.
        """
        sampler, seed = self._randomness.epoch_sampler, order.base_seed
        if isinstance(sampler, ShuffleSampler):
            seed = hash((sampler.seed, order.start["epoch"]))
        elif isinstance(sampler, data.DistributedSampler):
            seed = hash((sampler.seed, *self._randomness.passes, sampler.rank))
        return seed % (1 << 62)

    def _placed(self, batch: Any) -> Any:
        device = self._device
        is_for_gpu = device is not None and device.type == "cuda"
        if self.pin_memory or is_for_gpu:
            batch = _pinned(batch)
        if device is None:
            return batch
        return _pytree.tree_map(lambda x: x.to(device, non_blocking=is_for_gpu) if hasattr(x, "to") else x, batch)


def _pinned(batch: Any) -> Any:
    is_on_gpu = any(isinstance(x, torch.Tensor) and x.is_cuda for x in _pytree.tree_leaves(batch))
    return data._utils.pin_memory.pin_memory(batch) if torch.cuda.is_available() and not is_on_gpu else batch


def _rank() -> int | None:
    job = current_job()
    return job.rank if job else 0


def _torch_device(device: Any) -> torch.device | None:
    if device is None:
        return None
    name = str(device).replace("gpu", "cuda")
    try:
        found = torch.device({"auto": "cuda" if torch.cuda.is_available() else "cpu"}.get(name, name))
    except RuntimeError:
        raise DeviceError(f'unknown device "{device}"', 'give "cpu", "gpu", "gpu:N" or "auto"') from None
    if found.type != "cuda":
        return found
    count = torch.cuda.device_count()
    if (found.index or 0) >= count:
        raise DeviceError(f'there is no device "{device}": PyTorch sees {count} GPUs', 'give device="auto"')
    return torch.device("cuda", local_rank() % count) if found.index is None else found


class _Loop:
    """The iterator of one `for` loop.

    It begins at its first batch, because Lightning makes its iterator before it sets the epoch. After Ctrl-C or a
    worker's death it tries the same batch again. After any other error it goes on to the next, as PyTorch's does.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader, self._lock = loader, new_lock()
        self.begun: tuple[_Progress, EpochOrder, int] | None = None
        self._source: BatchSource | None = None
        self._failed: _Position | None = None  # the position after a batch that raised

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        with self._lock:
            if self.begun is None:
                self._loader._begin(self)
            assert self.begun
            progress, order, seed = self.begun
            if progress.has_ended:
                raise StopIteration
            if self._source is None:
                self._source = source_for(self._loader, order, seed)
                weakref.finalize(self, self._source.close)
            progress.position, self._failed = self._failed or progress.position, None
            number = progress.position.batch
            drawn = order.get(number)
            following = _Position(number + 1, drawn.checksum if drawn else 0)
            try:
                batch = self._source.get(number)
            except WorkerFailed:
                raise
            except Exception:
                self._failed = None if order.is_torn else following  # a sampler's error is not this batch's
                raise
            if batch is END:
                progress.has_ended = True
                self._source.close()
                raise StopIteration
            batch = self._loader._placed(batch)
            order.forget_before(number)
        # There is no call between this and the return; see runtime/threads/interrupts.py.
        progress.previous, progress.position = progress.position, following
        return batch
