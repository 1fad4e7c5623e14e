"""`bf.stream`: a net's outputs, batch after batch."""

import inspect
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Self

from blobflow.proto.errors import Closed, DataError, EndOfData, Error, NetError, Unsupported, did_you_mean
from blobflow.proto.files import PathLike
from blobflow.readers.batch import Skipped
from blobflow.readers.file_reader import FileReader
from blobflow.readers.processes.pool import ProcessPool, opening_pool
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.op.arguments import parameters
from blobflow.runtime.op.registry import find
from blobflow.runtime.system.urls import urls_in
from blobflow.runtime.threads.waiting import CancellationToken, Cancelled, cancellation_tokens, current_detector, run_in
from blobflow.runtime.workspace import Workspace
from blobflow.streaming.batch_builder import BatchBuilder
from blobflow.streaming.bypass import Bypass
from blobflow.streaming.dataloader_workers import ForkedLoops, current_worker, pool_for
from blobflow.streaming.nets import ROW_FIELDS, PreparedNet, StreamOptions, prepare
from blobflow.streaming.padding import pad_values
from blobflow.streaming.preprocessing import KEYWORDS
from blobflow.streaming.sharding import Sharding, Unstated, check_shard
from blobflow.streaming.sources import FieldLike
from blobflow.workspace.pipeline import Pipeline

STATE_VERSION = 1
_RUNS_TO_COMPILE = 3  # a net that reads an undeclared queue is compiled again once its fields are known
# Hints for users who pass DataLoader's keywords.
_DATALOADER_HINTS = {
    "num_workers": "leave it out, or set processes= for your own Python",
    "persistent_workers": "leave it out",
    "prefetch_factor": "leave it out, or set prefetch=",
    "pin_memory": 'give device="gpu", and batches arrive there',
    "drop_last": 'write last_batch="drop"',
    "sampler": 'use indices=, weights= or shard="auto"',
    "generator": "use seed=",
    "collate_fn": "pad= makes samples of different sizes dense, and map= changes each record",
}


def stream(
    source: Any,
    device: object = None,
    *,
    fields: Sequence[FieldLike] | None = None,
    indices: Any = None,
    weights: Any = None,
    pad: Mapping[str, Any] | Sequence[str] | None = None,
    shard: object = Unstated,
    output: str | None = None,
    db: PathLike | None = None,
    db_type: str | None = None,
    feeds: Mapping[str, Any] | None = None,
    root: PathLike = ".",
    allow_urls: str | Sequence[str] = (),
    workspace: Workspace | None = None,
    processes: int | None = None,
    timeout: float | None = None,
    **keywords: Any,
) -> "Stream":
    """Opens a data set or a net as an iterable of batches, each a dict of arrays by name.

    Parameters
    ----------
    source : path, list of paths, dict, data set object, Net or NetDef
        A data set: the path, glob or list of its files, a folder of images, a dict of arrays with a row for each
        record, or an object with `__len__` and `__getitem__`. Batches then hold its fields. Or a net that reads
        data, or the path of one. Batches then hold the net's `external_output`.
    device : {"cpu", "gpu", "gpu:N", "auto"}, optional
        Where batches arrive: as NumPy arrays on the CPU, and CuPy arrays on a GPU. "auto" takes a GPU if there is
        one. By default the net's device options decide, and a data set stays on the CPU.
    fields : list of str or dict, optional
        The fields or blobs to put in a batch. `_source` adds each record's origin, `_index` its number, and
        `_valid` a mask that is False for padding. A dict also declares a data set's field, as in
        `{"name": "tokens", "dtype": "int64", "dims": [-1], "default": 0}`.
    indices : array of int or bool, optional
        The records of an epoch, as numbers, which may repeat, or as a mask.
    weights : array of float, optional
        A sampling weight for each record, or for each entry of `indices`. Records are drawn with replacement.
    pad : dict, optional
        A value for each ragged field to make dense, as in `{"ids": 0}`. Samples are padded at their end to the batch's
        longest, and a bool `ids_mask` is True where they have values.
    shard : "auto" or None, optional
        "auto" gives each process of a distributed job, and each DataLoader worker, its own part of the data. With
        None each reads all of it. In such a job, leaving the choice out is an error.
    output : {"numpy", "torch"}, optional
        "torch" gives tensors that share the batch's memory, with labels converted to int64.
    db : path, optional
        Replaces the path in the net's CreateDB.
    db_type : str, optional
        The data set's format, such as "lmdb" or "tfrecord". By default it is detected.
    feeds : dict, optional
        Values for blobs that the net reads but does not compute.
    root : path, default "."
        The folder where the data set's and the net's relative paths start.
    allow_urls : str or list of str, optional
        The prefixes of the URLs that a net may read, such as "s3://bucket/". A URL in `source` or `db` needs none.
    workspace : Workspace, optional
        Runs the net in this workspace, on its device. By default the stream makes one, and closes it at the end.
    processes : int, optional
        Runs your Python (`__getitem__`, `map`, unknown transforms) in so many processes, or with 0 in the caller.
        The global generators of `random`, NumPy and PyTorch are then seeded for each record.
    timeout : float, default 600
        With `processes`: the seconds after which a record counts as hung, and is an error.
    **keywords
        The reader and image keywords below. Reader keywords override the arguments of a net's CreateReader.

    Returns
    -------
    Stream
        Loop over it once for each epoch. Close it, or use it in a `with` block, to end its threads.

    Other Parameters
    ----------------
    batch_size : int, default 64
        The records in a batch. 0 gives single records, with no batch dimension.
    shuffle : bool or "blocks", default False
        Reads each epoch in a new order. "blocks" shuffles blocks of records, for data larger than memory.
    seed : int, default 0
        Decides the order and the random augmentations. All shards need the same seed.
    epochs : int, default 1
        The passes over the data that one `for` loop makes. 0 is endless.
    last_batch : {"partial", "even", "drop", "pad"}, default "partial"
        "partial" ends an epoch with a short batch. "even", the default in a distributed job, also gives all shards
        equally many batches. "drop" leaves the short batch out, and "pad" fills it and adds `_valid`.
    num_shards, shard_id : int, default 1 and 0
        Splits each epoch into `num_shards` parts and reads one of them, in place of `shard="auto"`.
    on_error : {"raise", "skip"}, default "raise"
        "skip" leaves out bad records, up to 1% of the data set or 10, and lists them in `Stream.skipped`.
    prefetch : int, optional
        The most batches to read ahead. By default their size decides.
    threads : int, optional
        The worker threads, by default one for each core, up to 16. An object's `__getitem__` is called by one
        thread at a time unless this is set.
    cache : {0, 1, "cpu", "gpu"}, default 0
        Keeps parsed or decoded records in memory for later epochs. 1 keeps them on the device that uses them.
    cache_mb : int, optional
        The cache's budget in MiB, by default half of the free memory.
    block_size, window_blocks : int, optional
        For `shuffle="blocks"`: the records in a block (up to 1 MiB of them), and the blocks shuffled together (256).
    buffer_size : int, default 4096
        For a net that reads a queue: the size of the shuffle buffer, in records.
    image : {"train", "eval", "decode"}, optional
        "train" takes a random resized crop, flips it at random and normalises it. "eval" resizes the shorter side,
        crops the centre and normalises. Both give float32 NCHW. "decode" gives a ragged batch of HWC images.
    transform : callable, or list or dict of callables, optional
        In place of `image`: a torchvision or timm transform, applied to the image field as if to a PIL image. Steps of
        known types become operators, and any other runs as Python. Several transforms give several views of each
        image, under the dict's keys, or as `image0`, `image1`, ...
    size : int or (height, width), default 224
        The size of the images that "train" and "eval" give.
    resize : int, optional
        For "eval": the shorter side before the crop. By default it is `size` times 256 / 224.
    mean, std : float or sequence of float, optional
        The normalisation of each channel, for pixels from 0 to 1. The defaults are ImageNet's.
    color : {"rgb", "bgr", "gray", "unchanged"}, default "rgb"
        The channels to decode to. "unchanged" keeps the file's own, and needs `image="decode"`.
    interpolation : {"nearest", "bilinear", "bicubic"}, default "bilinear"
        How "train" and "eval" resize.
    dtype : {"float32", "float16", "bfloat16", "uint8", "uint16"}, optional
        The dtype of the pixels. "train" and "eval" give float32 by default, and do not normalise uint8. "decode" gives
        uint8 by default, and takes uint16 and float32.
    layout : {"CHW", "HWC"}, default "CHW"
        The order of the axes of the images that "train" and "eval" give.
    image_field : str, optional
        The field that holds the images. By default it is the one named "image", "jpg" or the like, or else the only
        one that could hold images.
    mask_field : str, optional
        A field of masks, which follow the image's crop, resize and flip by nearest neighbour.
    box_field : str, optional
        A field of boxes, as rows of x1, y1, x2, y2 in pixels, which follow the image too. They are clipped to it, and
        keep their rows.
    adjust_orientation : bool, default True
        Turns each image file as its EXIF says, which torchvision's ImageFolder does not.
    max_pixels : int, default 134217728
        An image file that claims more pixels is a bad record.
    map : callable, optional
        `map(sample, rng)` is called for each record, after `image` or `transform`, with a dict of its fields and a
        NumPy random generator. It returns the dict to use in the record's place.

    Examples
    --------
    >>> data = {"x": np.zeros((5, 3), np.float32), "label": np.arange(5)}
    >>> with bf.stream(data, batch_size=2) as batches:
    ...     for batch in batches:
    ...         print(batch["x"].shape, batch["label"])
    (2, 3) [0 1]
    (2, 3) [2 3]
    (1, 3) [4]

    A folder of images, with a subfolder for each class:

    >>> import os, PIL.Image
    >>> for name in ("cat", "dog"):
    ...     os.makedirs(f"photos/{name}")
    ...     PIL.Image.new("RGB", (64, 48)).save(f"photos/{name}/0.jpg")
    >>> with bf.stream("photos", image="train", size=32, shuffle=True) as batches:
    ...     print(batches.classes, [batch["image"].shape for batch in batches])
    ['cat', 'dog'] [(2, 3, 32, 32)]
    """
    known = [*parameters(find("CreateReader")), *KEYWORDS]
    for name in keywords.keys() - known:
        own_keywords = inspect.signature(stream).parameters
        hint = _DATALOADER_HINTS.get(name) or did_you_mean(name, [*known, *own_keywords])
        raise NetError(f'stream() has no keyword "{name}"', hint)
    if workspace is not None and device is not None:
        raise NetError("a workspace has its own device, so give only one of the two")
    check_shard(shard, keywords)
    options = {name: value for name in KEYWORDS if (value := keywords.pop(name, None)) is not None}
    pool = pool_for(processes, timeout, keywords)
    own = workspace or Workspace(device, root, allow_urls=urls_in(allow_urls, source, db))
    earlier_pool = opening_pool.set(pool)
    try:
        for name, value in (feeds or {}).items():
            own.feed(name, value)
        stream_options = StreamOptions(
            fields, keywords, (indices, weights), options, pad_values(pad), shard, db, db_type
        )
        prepared = prepare(source, own, stream_options)
        return Stream(own, prepared, output, workspace is None, pool)
    except BaseException:
        if workspace is None:
            own.close()
        if pool:
            pool.close()
        raise
    finally:
        opening_pool.reset(earlier_pool)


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
        self.pipeline = pipeline = Pipeline(self.workspace, net, blobs, prepared.written_as)
        self.net, self._shard_arguments = net, shard_arguments
        if not names:
            raise NetError(
                f'net "{net.name}" has no external_output, so its batches would be empty',
                "list the blobs there, or in fields=",
            )
        if not pipeline.takers:
            raise NetError(
                f'net "{net.name}" reads nothing, so there is nothing to stream', "run it with Workspace.run"
            )
        self._builder = BatchBuilder(pipeline, names, prepared.texts, self._output, prepared.bfloat16, prepared.padded)
        self._bypass: Bypass | None = None
        self._runs = 0  # the executor's runs since it last had something new to compile
        self._uses_rng = any(not (n.op.pure or n.op.takes_batches or n.op.makes_handle) for n in pipeline.graph.nodes)
        files = {name: reader for name, reader in pipeline.readers.items() if isinstance(reader, FileReader)}
        for replaced in {*self._files.values()} - {*files.values()}:
            replaced.close()
        self._files = files
        if any(given is not None for given in prepared.selection):
            if len(self._all_files("indices or weights")) > 1:
                raise NetError(f"indices= and weights= go to one reader, but the net has {len(self._files)}")
            next(iter(self._files.values())).select(*prepared.selection)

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
        """Reopens the readers for another shard, at the same epoch. In mid-epoch the shard count must not change."""
        self._leave_last_loop()
        earlier, states = self._shard_arguments, {name: reader.state_dict() for name, reader in self._files.items()}
        self._open(shard_arguments)
        try:
            for name, reader in self._files.items():
                state = states[name]
                place = {key: state[key] for key in ("seed", "first_epoch", "epoch")}
                reader.load_state_dict(state if state["batch"] else reader.state_dict() | place)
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
            What `state_dict` returned. A state for another data set, batch size or shard count is refused.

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
        self._note_positioned(had_moved, is_over=bool(state.get("left")))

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
