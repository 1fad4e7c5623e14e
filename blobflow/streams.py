"""`bf.stream`: a net's outputs, batch after batch."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from blobflow.pipeline import Pipeline, with_arguments
from blobflow.proto import NetDef
from blobflow.proto.errors import DataError, EndOfData, Error, NetError, Unsupported, did_you_mean
from blobflow.proto.files import PathLike
from blobflow.proto.io import Source, load_net
from blobflow.readers.batch import Rows, Skipped
from blobflow.readers.file_reader import FileReader
from blobflow.runtime.arguments import parameters
from blobflow.runtime.devices import CPU, get_device, hand_out, move
from blobflow.runtime.passes.aliases import exclusive_values
from blobflow.runtime.registry import find
from blobflow.runtime.workspace import Workspace

STATE_VERSION = 1

_ROW_FIELDS: dict[str, Callable[[Rows], Any]] = {
    "_source": Rows.sources,
    "_index": Rows.numbers,
    "_valid": Rows.valid,
}


def stream(
    source: NetDef | Source,
    device: object = None,
    *,
    fields: Sequence[str] | None = None,
    db: PathLike | None = None,
    feeds: Mapping[str, Any] | None = None,
    root: PathLike = ".",
    workspace: Workspace | None = None,
    **reader_arguments: Any,
) -> "Stream":
    """Runs a net until its data ends, and gives its `external_output` as a dict for each batch.

    CreateReader's arguments and `db` override the net's. `fields` picks other blobs, and `_source`, `_index` or
    `_valid`. The net runs in a workspace of its own, with `feeds` in it, unless one is given.
    """
    written = source if isinstance(source, NetDef) else load_net(source)
    known = parameters(find("CreateReader"))
    for name in reader_arguments.keys() - known.keys():
        raise NetError(f'stream() has no keyword "{name}"', did_you_mean(name, [*known, "fields", "db", "device"]))
    types = [op.type for op in written.op]
    if reader_arguments and "CreateReader" not in types:
        raise NetError(f"{', '.join(reader_arguments)} would go to a CreateReader, but the net has none")
    if db is not None and types.count("CreateDB") != 1:
        raise NetError(f"db= replaces the path of one CreateDB, but the net has {types.count('CreateDB')}")
    # The new file need not be of the old one's type.
    overrides = {"CreateReader": reader_arguments, "CreateDB": {} if db is None else {"db": db, "db_type": None}}
    net = with_arguments(written, overrides)

    if workspace is not None and device is not None:
        raise NetError("a workspace has its own device, so give only one of the two")
    own = workspace or Workspace(device, root)
    try:
        for name, value in (feeds or {}).items():
            own.feed(name, value)
        return Stream(own, net, fields, written, closes_workspace=workspace is None)
    except BaseException:
        if workspace is None:
            own.close()
        raise


class Stream:
    """Each `for` loop makes `epochs` passes, each with a new shuffle. A batch stays valid while it is kept."""

    def __init__(
        self, workspace: Workspace, net: NetDef, fields: Sequence[str] | None, written: NetDef, closes_workspace: bool
    ) -> None:
        self.net, self.workspace = net, workspace
        names = list(
            dict.fromkeys(net.external_output if fields is None else [fields] if isinstance(fields, str) else fields)
        )
        blobs = [name for name in names if name not in _ROW_FIELDS]
        self._pipeline = pipeline = Pipeline(workspace, net, blobs, written)
        if not names:
            raise NetError(
                f'net "{net.name}" has no external_output, so its batches would be empty',
                "list the blobs there, or in fields=",
            )
        if not pipeline.takers:
            raise NetError(
                f'net "{net.name}" reads nothing, so there is nothing to stream', "run it with Workspace.run"
            )
        if any(reader.options.last_batch == "pad" for reader in pipeline.readers.values()):
            names = list(dict.fromkeys([*names, "_valid"]))
        self._names = names
        self._row_fields = [(name, _ROW_FIELDS[name]) for name in names if name in _ROW_FIELDS]
        exclusive = exclusive_values(pipeline.graph, pipeline.values, (value for _, value in pipeline.executor.stored))
        self._outputs = [
            (name, value not in exclusive, None if spec.device == "cpu" else get_device(spec.device))
            for name, value, spec in zip(blobs, pipeline.values, pipeline.specs, strict=True)
        ]
        self._files = {name: reader for name, reader in pipeline.readers.items() if isinstance(reader, FileReader)}
        self._in_place = True  # the next loop starts where the readers are
        self._ended = False
        self._loop: object = None
        self._close = weakref.finalize(self, workspace.close if closes_workspace else _nothing)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self.workspace.context()  # raises if it is closed
        if self._ended and len(self._files) < len(self._pipeline.sources):
            raise Unsupported("the stream has ended, and only a CreateReader on files has a second epoch")
        if not self._in_place:
            for reader in self._files.values():
                reader.reset()
        self._in_place = self._ended = False
        self._loop = token = object()
        return _Loop(self, token)

    def _next(self, loop: object) -> dict[str, Any]:
        if loop is not self._loop:
            raise Error("this loop over the stream was ended by a newer one, or by a change of position")
        try:
            values, taken = self._pipeline.step()
        except EndOfData:
            self._ended = True
            raise StopIteration from None
        batch = {}
        for (name, copy, device), value in zip(self._outputs, values, strict=True):
            batch[name] = hand_out(move(value, device) if device and type(value) is np.ndarray else value, copy)
        if not self._row_fields:
            return batch
        if not taken:
            raise Unsupported(f"{self._row_fields[0][0]} describes the rows of a Read, and the net has none")
        for name, describe in self._row_fields:
            batch[name] = describe(taken[0])
        batch_device = next((device for _, _, device in self._outputs if device), CPU)
        if "_valid" in batch:  # it masks the batch, so it goes where the batch is
            batch["_valid"] = hand_out(move(batch["_valid"], batch_device), False)
        return {name: batch[name] for name in self._names}

    def _all_files(self, what: str) -> dict[str, FileReader]:
        for name in self._pipeline.sources.keys() - self._files.keys():
            raise Unsupported(
                f'the stream has no {what}: "{name}" is a queue or a bare database, not a reader of files'
            )
        return self._files

    def __len__(self) -> int:
        """The batches in one `for` loop."""
        readers = list(self._all_files("length").values())
        return min(map(len, [reader for reader in readers if reader.options.epochs] or readers))

    def __bool__(self) -> bool:
        return True

    @property
    def skipped(self) -> list[Skipped]:
        """The sources of the records left out under `on_error="skip"`. Each has a `reason`."""
        return [record for reader in self._pipeline.readers.values() for record in reader.skipped]

    def set_epoch(self, epoch: int) -> None:
        """The next loop starts at this epoch. Right after `load_state_dict`, the saved epoch changes nothing."""
        for reader in self._all_files("second epoch").values():
            if not (self._in_place and reader.first_epoch == epoch):
                reader.set_epoch(epoch)
        self._in_place, self._ended, self._loop = True, False, None

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered, in plain JSON types."""
        readers = {name: reader.state_dict() for name, reader in self._all_files("state").items()}
        return {"version": STATE_VERSION, "ended": self._ended, "readers": readers}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next loop goes on from the saved position. Another data set, batch size or shard count is refused."""
        readers = self._all_files("state")
        if (
            not isinstance(state, Mapping)
            or state.get("version") != STATE_VERSION
            or not isinstance(state.get("readers"), Mapping)
        ):
            raise DataError(f"this is not a stream's state of version {STATE_VERSION}")
        if state["readers"].keys() != readers.keys():
            raise DataError(f"the state is for the readers {list(state['readers'])}, but the net has {list(readers)}")
        before = {name: reader.state_dict() for name, reader in readers.items()}
        try:
            for name, reader in readers.items():
                reader.load_state_dict(state["readers"][name])
        except Error:
            for name, reader in readers.items():
                reader.load_state_dict(before[name])
            raise
        self._ended = bool(state.get("ended"))
        self._in_place, self._loop = not self._ended, None

    def close(self) -> None:
        """Ends its threads and releases its files and buffers. Batches already delivered stay valid."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _nothing() -> None:
    pass


class _Loop:
    """Unlike a generator, it can go on after an error such as Timeout."""

    def __init__(self, stream: Stream, token: object) -> None:
        self._stream, self._token = stream, token

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, Any]:
        return self._stream._next(self._token)
