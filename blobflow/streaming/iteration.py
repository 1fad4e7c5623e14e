"""`Stream`: the loops over a prepared net, and the position between them."""

import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, Self

from blobflow.proto.errors import Closed, DataError, EndOfData, Error, NetError, Unsupported
from blobflow.readers.batch import Skipped
from blobflow.readers.file_reader import FileReader
from blobflow.readers.processes.pool import ProcessPool
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.system.urls import public_net
from blobflow.runtime.threads.waiting import CancellationToken, Cancelled, cancellation_tokens, current_detector, run_in
from blobflow.runtime.workspace import Workspace
from blobflow.streaming.batch_builder import BatchBuilder
from blobflow.streaming.bypass import Bypass, before_renaming
from blobflow.streaming.dataloader_workers import ForkedLoops, current_worker
from blobflow.streaming.nets.prepare import ROW_FIELDS, PreparedNet
from blobflow.streaming.sharding import Sharding
from blobflow.workspace.pipeline import Pipeline

STATE_VERSION = 1
_RUNS_TO_COMPILE = 3  # a net that reads an undeclared queue is compiled again once its fields are known


class Stream:
    """An iterable of batches that can save and restore its position. Make one with `bf.stream`.

    Each `for` loop makes `epochs` passes over the data, each with a new shuffle, and `break` abandons the rest of a
    pass. A batch is the caller's own: it stays valid for as long as it is kept, and may be written to.

    Attributes
    ----------
    net : NetDef
        The net that the stream runs, with the operators that its keywords stand for.
    workspace : Workspace
        The workspace in which that net runs.

    Examples
    --------
    >>> batches = bf.stream({"x": np.arange(6)}, batch_size=2)
    >>> len(batches)
    3
    >>> for epoch in range(2):
    ...     print([batch["x"].tolist() for batch in batches])
    [[0, 1], [2, 3], [4, 5]]
    [[0, 1], [2, 3], [4, 5]]
    >>> batches.close()
    """

    batch_sampler = None  # Lightning reads this of any loader that has a `sampler`

    def __init__(
        self,
        workspace: Workspace,
        prepared: PreparedNet,
        output: object,
        closes_workspace: bool,
        pool: ProcessPool | None = None,
    ) -> None:
        self.workspace, self._prepared, self._output = workspace, prepared, output
        self._sharding = Sharding(prepared.shard, prepared.net)
        self._files: dict[str, FileReader] = {}
        self._open(self._sharding.arguments())
        known = (reader.store.classes or reader.format.classes for reader in self._files.values())
        self._classes = next(filter(None, known), ())
        self._has_ended = False  # the last loop ran to its end
        # Whether the last loop is over, by running to its end or by being left. If it exhausted the readers, the next
        # loop starts a new epoch.
        self._is_over = self._at_end()
        for reader in self._files.values():  # an earlier user of the workspace may have left a reader in mid-epoch
            reader.hold_position()
        self._loop: Callable[[], _Loop | None] = _no_loop
        self._forked_loops, self._positioned_in_pid = ForkedLoops(), os.getpid()
        self._closes_workspace, self._closed = closes_workspace, CancellationToken()
        if closes_workspace:
            weakref.finalize(self, workspace.close)
        self._pool = pool
        if pool:
            weakref.finalize(self, pool.close)

    def _open(self, shard_arguments: dict[str, Any]) -> None:
        """Builds the pipeline and its readers for one shard. Databases that are already open are reused."""
        prepared, net = self._prepared, self._sharding.net_with(shard_arguments)
        names = prepared.names
        blobs = [name for name in names if name not in ROW_FIELDS]
        pipeline = Pipeline(self.workspace, net, blobs, prepared.written_as)
        if (originals := before_renaming(pipeline, blobs)) != blobs:
            pipeline = Pipeline(self.workspace, net, originals, prepared.written_as)
        self.pipeline = pipeline
        self.net, self._shard_arguments = public_net(net), shard_arguments
        if not names:
            raise NetError(
                f'net "{net.name}" has no external_output, so its batches would be empty',
                "list the blobs there, or in fields=",
            )
        if not pipeline.takers:
            raise NetError(
                f'net "{net.name}" reads nothing, so there is nothing to stream', "run it with Workspace.run"
            )
        self._builder = BatchBuilder(pipeline, prepared, self._output)
        self._bypass: Bypass | None = None
        self._runs = 0  # the executor's runs since it last had something new to compile
        self._uses_rng = any(not (n.op.pure or n.op.takes_batches or n.op.makes_handle) for n in pipeline.graph.nodes)
        files = {name: reader for name, reader in pipeline.readers.items() if isinstance(reader, FileReader)}
        earlier, self._files = self._files, files
        for replaced in {*earlier.values()} - {*files.values()}:
            replaced.close()
        selects = any(given is not None for given in prepared.selection)
        if selects and len(self._all_files("indices or weights")) > 1:
            raise NetError(f"indices= and weights= go to one reader, but the net has {len(self._files)}")
        for name, reader in files.items():
            lengths = earlier[name].lengths if name in earlier else prepared.lengths or reader.lengths
            if selects:
                reader.select(*prepared.selection, lengths)
            reader.lengths = reader.lengths or lengths

    def _refresh(self, is_reading: bool = False) -> None:
        """Catches up with what may have changed since the stream was opened: the job's ranks, the data's length."""
        if self._closed.is_set:
            return
        shard_arguments = self._sharding.arguments(is_reading)
        if shard_arguments != self._shard_arguments:
            self._reshard(shard_arguments)
        for reader in self._files.values():
            reader.follow_length()

    def _reshard(self, shard_arguments: dict[str, Any]) -> None:
        """Reopens the readers for another shard, at the same epoch. They deal out anew what a loaded state has left."""
        self._leave_last_loop()
        earlier, states = self._shard_arguments, {name: reader.state_dict() for name, reader in self._files.items()}
        begun = {name for name, reader in self._files.items() if reader.is_mid_epoch}
        self._open(shard_arguments)
        try:
            for name, reader in self._files.items():
                state = states[name]
                place = {key: state[key] for key in ("seed", "first_epoch", "epoch")}
                is_alike = state["epoch"] == state["first_epoch"] or state["num_shards"] == reader.options.num_shards
                is_fresh = is_alike and name not in begun
                reader.load_state_dict(reader.state_dict() | place if is_fresh else state)
        except Error:
            self._open(earlier)
            for name, reader in self._files.items():
                reader.load_state_dict(states[name])
            raise

    def _at_end(self) -> bool:
        return any(reader.at_end for reader in self._files.values())

    def _has_moved(self) -> bool:
        return any(reader.has_moved for reader in self._files.values())

    def _leave_last_loop(self) -> None:
        """Ends the last loop and starts a new epoch, unless a loaded state or `set_epoch` has set the position."""
        if self._has_moved() or (self._is_over and self._at_end()):
            for reader in self._files.values():
                reader.reset()
        self._has_ended = self._is_over = False
        self._loop = _no_loop

    def _note_positioned(self, had_moved: bool, is_over: bool = False) -> None:
        """Records that the user has set the position, which ends the current loop if it has delivered a batch.

        A loop that has delivered none stays valid, because Lightning makes its first iterator before it calls the
        hooks in which users set the epoch.
        """
        if had_moved or self._has_ended or is_over:
            self._loop = _no_loop
        self._has_ended, self._is_over, self._positioned_in_pid = False, is_over, os.getpid()
        self._forked_loops.clear()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self._closed.is_set:
            raise Closed("the stream is closed")
        self.workspace.context()  # raises Closed if the workspace is closed
        if self._has_ended and len(self._files) < len(self.pipeline.sources):
            raise Unsupported("the stream has ended, and only a CreateReader on files has a second epoch")
        self._leave_last_loop()
        if self._positioned_in_pid != os.getpid() and (worker := current_worker()):
            self._positioned_in_pid, earlier_loops = os.getpid(), self._forked_loops.number(worker)
            for reader in self._files.values() if earlier_loops else ():
                reader.set_epoch(reader.first_epoch + earlier_loops * max(1, reader.options.epochs))
        self._refresh(is_reading=True)
        if self._pool:  # the user may have changed their data set or function since the workers were forked
            self._pool.restart()
        loop = _Loop(self)
        self._loop = weakref.ref(loop)
        return loop

    def _next(self) -> dict[str, Any]:
        try:
            return self._step() if self._closes_workspace else self._borrowed_step()
        except EndOfData:
            self._has_ended = self._is_over = True
            raise StopIteration from None

    def _step(self) -> dict[str, Any]:
        """Produces the next batch when the bypass has none ready."""
        if self._bypass and self._bypass.is_stale:
            self._bypass, self._runs = None, 0
        elif not self._bypass and 0 < self._runs <= _RUNS_TO_COMPILE:
            self._bypass = Bypass.around(self.pipeline, self._builder)
        if bypass := self._bypass:
            bypass.refill()
            if batch := bypass.take():
                return batch
        key = self.pipeline.stream_key() if self._uses_rng else None
        batch = self.pipeline.step_to(self._builder.batch, key)
        self._runs += 1
        return batch

    def _borrowed_step(self) -> dict[str, Any]:
        """`_step` in the caller's workspace. `close` leaves that workspace open, so it has to cancel the run."""
        try:
            if not self._closed.is_set:
                return run_in(current_detector(), (*cancellation_tokens(), self._closed), self._step)
        except Cancelled:
            if not self._closed.is_set:
                raise
        raise Closed("the stream is closed")

    def _all_files(self, what: str) -> dict[str, FileReader]:
        for name in self.pipeline.sources.keys() - self._files.keys():
            raise Unsupported(
                f'the stream has no {what}: "{name}" is a queue or a bare database, not a reader of files'
            )
        return self._files

    def _is_in_loop(self) -> bool:
        return self._loop() is not None and not self._has_ended

    def __len__(self) -> int:
        """Returns the number of batches in one `for` loop."""
        if not self._is_in_loop():
            self._refresh()
        readers = list(self._all_files("length").values())
        return min(map(len, [reader for reader in readers if reader.options.epochs] or readers))

    def __bool__(self) -> bool:
        return True

    @property
    def classes(self) -> list[str]:
        """The name of each label, if the source has them, as a folder of images does. Otherwise an empty list."""
        return list(self._classes)

    @property
    def specs(self) -> dict[str, Spec]:
        """The dtype, shape and layout of each blob in a batch, as far as they are known before it is read."""
        return dict(zip(self._builder.blobs, self.pipeline.specs, strict=True))

    @property
    def skipped(self) -> list[Skipped]:
        """The sources of the records left out under `on_error="skip"`. Each has a `reason`."""
        return [record for reader in self.pipeline.readers.values() for record in reader.skipped]

    def set_epoch(self, epoch: int) -> None:
        """Makes the next loop start at the beginning of an epoch.

        Parameters
        ----------
        epoch : int
            The epoch, from 0. With the seed it decides the shuffle and the augmentations. If `load_state_dict` has
            just restored a position inside this epoch, that position is kept.

        Examples
        --------
        >>> with bf.stream({"x": np.arange(8)}, shuffle=True) as batches:
        ...     first = [batch["x"].tolist() for batch in batches]
        ...     batches.set_epoch(0)
        ...     first == [batch["x"].tolist() for batch in batches]
        True
        """
        self._refresh()
        has_moved = self._has_moved()
        for reader in self._all_files("second epoch").values():
            if has_moved or not reader.is_in(epoch):
                reader.set_epoch(epoch)
        self._note_positioned(has_moved)

    @property
    def sampler(self) -> SimpleNamespace:
        """For trainers that call `loader.sampler.set_epoch(n)` before their loop number `n`, as Lightning does.

        It only moves the stream forward, so a restored position stays. Lightning needs it to resume between two
        epochs, where it either loads no state or takes the empty rest of the saved loop for the next epoch.
        """
        return SimpleNamespace(set_epoch=self._skip_to_loop)

    def _skip_to_loop(self, number: int) -> None:
        passes = [reader.options.epochs for reader in self._files.values()]
        if len(passes) == len(self.pipeline.sources) and all(passes):  # neither a queue nor an endless reader
            epoch = number * max(passes)
            if all(reader.first_epoch < epoch for reader in self._files.values()):
                self.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the last batch delivered, in plain JSON types, for `load_state_dict`."""
        has_moved, at_end = self._has_moved(), self._at_end()
        if not (has_moved or at_end or self._is_in_loop()):
            self._refresh()
        readers = {name: reader.state_dict() for name, reader in self._all_files("state").items()}
        state = {"version": STATE_VERSION, "ended": self._has_ended and at_end, "readers": readers}
        # A loop that was left after its last batch, as `islice` leaves it, resumes at the next epoch.
        was_left = at_end and not self._has_ended and (self._is_over or (has_moved and not self._is_in_loop()))
        return state | {"left": True} if was_left else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next loop resume from a saved position, with the same order and the same random numbers.

        Parameters
        ----------
        state : dict
            What `state_dict` returned. A state for another data set or batch size is refused. One from another
            number of shards is taken, and the records that those had left of their epoch are dealt out anew.

        Examples
        --------
        >>> with bf.stream({"x": np.arange(6)}, batch_size=2) as batches:
        ...     for batch in batches:
        ...         state = batches.state_dict()
        ...         break
        >>> with bf.stream({"x": np.arange(6)}, batch_size=2) as resumed:
        ...     resumed.load_state_dict(state)
        ...     [batch["x"].tolist() for batch in resumed]
        [[2, 3], [4, 5]]
        """
        self._refresh()
        readers = self._all_files("state")
        if (
            not isinstance(state, Mapping)
            or state.get("version") != STATE_VERSION
            or not isinstance(state.get("readers"), Mapping)
            or state.get("ended") not in (False, True)
        ):
            raise DataError(f"this is not a stream's state of version {STATE_VERSION}")
        if state["readers"].keys() != readers.keys():
            raise DataError(f"the state is for the readers {list(state['readers'])}, but the net has {list(readers)}")
        before, had_moved = {name: reader.state_dict() for name, reader in readers.items()}, self._has_moved()
        try:
            for name, reader in readers.items():
                saved = state["readers"][name]
                # The end of an epoch is the same position for every shard.
                if state.get("ended") and isinstance(saved, Mapping):
                    saved = {**saved, "first_epoch": saved.get("epoch")}
                reader.load_state_dict(saved)
        except Error:
            for name, reader in readers.items():
                # A needless load would make the next loop resume an abandoned one.
                if reader.state_dict() != before[name]:
                    reader.load_state_dict(before[name])
            raise
        for reader in readers.values() if state.get("ended") else ():
            reader.reset()
        is_over = state.get("left") and not any(reader.was_rewound for reader in readers.values())
        self._note_positioned(had_moved, bool(is_over))

    def close(self) -> None:
        """Ends the stream's threads and releases its files and buffers. Batches already delivered stay valid."""
        self._closed.is_set, self._bypass, self._runs = True, None, 0
        if self._closes_workspace:
            self.workspace.close()
            self.pipeline.release()
        if self._pool:
            self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class _Loop:
    """The iterator of one `for` loop. Unlike a generator, it can continue after an error such as Timeout."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, Any]:
        stream = self._stream
        if self is not stream._loop():
            raise Error("this loop over the stream was ended by a newer one, or by a change of position")
        if (bypass := stream._bypass) and not stream._closed.is_set and (batch := bypass.take()):
            return batch
        return stream._next()


def _no_loop() -> None:
    """Stands in for a dead weak reference when no loop is active."""
