"""Saves and restores a workspace's handles (readers, queues, counters): how each was created, and its position."""

import contextlib
import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from blobflow.operators.control.counters import Mutex
from blobflow.operators.data.saved.handles import handle_from_proto, handle_to_proto
from blobflow.proto import OpDef, VarDef
from blobflow.proto.errors import DataError, Error, Unsupported, counted
from blobflow.proto.limits import MAX_NESTING
from blobflow.proto.saved_pb2 import HandleProto
from blobflow.readers.database import Database
from blobflow.readers.file_reader import FileReader
from blobflow.readers.queues.dequeue_buffer import DequeueBuffer
from blobflow.readers.queues.queue import BlobsQueue
from blobflow.readers.queues.reader import QueueDatabase, QueueReader
from blobflow.runtime.ir.spec import Kind
from blobflow.runtime.ir.values import Handle
from blobflow.runtime.op import registry
from blobflow.runtime.op.arguments import decode_arguments, encode_arguments, parameters
from blobflow.runtime.op.base import Site, match_ports
from blobflow.runtime.op.declarations import declared_spec, field_def
from blobflow.runtime.system.sandbox import PathSandbox

_ON_QUEUES = (BlobsQueue, QueueDatabase, QueueReader)


class Handles(NamedTuple):
    """A workspace's handles, by the three ways in which it can hold them. One handle may be in all three."""

    blobs: dict[str, Handle]
    kept: dict[tuple[str, str], Handle]  # by the type of the operator that created the handle, and its blob
    owned: dict[str, Handle]  # by the identity of the creating operator, in a net that also reads the handle

    def all(self) -> list[Handle]:
        return [*self.blobs.values(), *self.kept.values(), *self.owned.values()]

    def like(self, entry: HandleProto) -> list[Handle]:
        """Returns the handles that are held in the same way as a saved one was, the most certain match first."""
        held = (
            *map(self.owned.get, entry.owners),
            *map(self.kept.get, _keepers(entry)),
            *map(self.blobs.get, entry.blobs),
        )
        return [handle for handle in held if handle is not None]


def is_python_object(value: object) -> bool:
    """Whether a value is a Python object, such as a stream's function. Checkpoints neither save nor remove those."""
    return isinstance(value, Handle) and value.spec.kind is Kind.UNKNOWN


def is_on_queue(value: object) -> bool:
    return isinstance(value, _ON_QUEUES)


def describe_handles(handles: Handles) -> list[HandleProto]:
    saved: list[HandleProto] = []
    places: dict[Handle, int] = {}

    def place(name: str, handle: Handle) -> int:
        if handle not in places:
            entry = _described(name, handle)
            entry.sources.extend([place(name, source) for source in _sources(handle)])
            places[handle] = len(saved)
            saved.append(entry)
        return places[handle]

    for name, handle in handles.blobs.items():
        saved[place(name, handle)].blobs.append(name)
    for (type, name), handle in handles.kept.items():
        saved[place(name, handle)].kept_by.add(type=type, output=[name])
    for owner, handle in handles.owned.items():
        saved[place(handle.spec.kind.lower(), handle)].owners.append(owner)
    places.clear()  # `place` is in a reference cycle, which would keep the handles alive until garbage collection
    return saved


def _described(name: str, handle: Handle) -> HandleProto:
    entry = HandleProto(kind=handle.spec.kind)
    if isinstance(handle, Mutex):
        entry.value.CopyFrom(handle_to_proto(name, handle))
        return entry
    if isinstance(handle, FileReader | Database):
        entry.position = json.dumps(_position(handle))
    elif not is_on_queue(handle):
        hint = "batch, shuffle and repeat with CreateReader's own arguments" if entry.kind == Kind.READER else ""
        raise Unsupported(f'blob "{name}" is a {entry.kind} that has no position, so it cannot be saved', hint)
    _refuse_records(handle, "which cannot be saved", "save once they have all been read, or read from a file")
    if handle.origin:
        kind, values, declared, _ = handle.origin
        arguments = encode_arguments(kind, dict(zip(parameters(kind), values, strict=True)))
        entry.maker.CopyFrom(OpDef(type=kind.__name__, output=[name], arg=arguments))
        if declared:
            fields = map(field_def, declared.fields or ())
            entry.declared.CopyFrom(VarDef(name=name, kind=declared.kind.value, field=fields))
    return entry


def _sources(handle: Handle) -> Sequence[Handle]:
    sources: Sequence[Handle] = handle.origin[-1] if handle.origin else ()
    return sources


def _refuse_records(handle: Handle, problem: str, hint: str) -> None:
    if isinstance(handle, BlobsQueue):
        waiting = handle.waiting + sum(len(DequeueBuffer(handle, index)) for index in list(handle.dequeue_buffers))
        if waiting:
            raise Unsupported(f"{handle.name} holds records ({waiting:,} unread), {problem}", hint)


def _position(handle: FileReader | Database) -> dict[str, Any]:
    if isinstance(handle, FileReader):
        return handle.state_dict()
    shard = [handle.shard_id, handle.num_shards]
    return {
        "fingerprint": handle.fingerprint(),
        "shard": shard,
        "rows": handle.position,
        "returned": handle.returned,
    }


def _move_to(handle: FileReader | Database, position: Any) -> None:
    if isinstance(handle, FileReader):
        handle.load_state_dict(position)
        return
    try:
        rows, returned = position["rows"], [(start, count) for start, count in position["returned"]]
        sound = all(type(n) is int and 0 <= n < 1 << 62 for n in itertools.chain([rows], *returned))
    except (KeyError, TypeError, ValueError):
        sound = False
    if not sound:
        raise DataError("its position is damaged")
    ours = _position(handle)
    if position.get("fingerprint") != ours["fingerprint"]:
        raise DataError(f"the state is for another data set than {handle.head().name}")
    if rows and position.get("shard") != ours["shard"]:
        raise DataError(f"the state is for another shard of {handle.head().name}")
    handle.position, handle.returned = rows, returned


def restore_handles(saved: Sequence[HandleProto], present: Handles, sandbox: PathSandbox) -> Handles:
    """Returns the saved handles, restored to their positions. If any fails, no handle's position changes.

    A handle that the workspace already has is reused, since nets and the user's code may hold it.
    """
    handles: dict[int, Handle] = {}
    # A handle that a net owns is matched only with the saved entry of the same owner, whichever blob holds it now.
    places = {present.owned[x]: place for place, entry in enumerate(saved) for x in entry.owners if x in present.owned}

    def restored(place: int, depth: int = 0) -> Handle:
        if place not in handles:
            entry = saved[place]
            if depth > MAX_NESTING:
                raise DataError(f"it is made of handles nested deeper than the limit of {MAX_NESTING}")
            if any(not 0 <= source < place for source in entry.sources):
                raise DataError("what it is made of is missing")
            handle = next((x for x in present.like(entry) if places.setdefault(x, place) == place), None)
            if entry.HasField("value"):
                handle = handle_from_proto(entry.value, sandbox)
            elif handle is not None:
                _check_kind(entry, handle)
                _refuse_records(handle, "of which the checkpoint knows nothing", "restore before anything is put")
            else:
                handle = _made(entry, [restored(source, depth + 1) for source in entry.sources], sandbox)  # noqa: F821
                undo.callback(handle.close)
            if isinstance(handle, FileReader | Database):
                undo.callback(_move_to, handle, _position(handle))
                _move_to(handle, _parsed(entry.position))
            handles[place] = handle
        return handles[place]

    result = Handles({}, {}, {})
    with contextlib.ExitStack() as undo:
        for place, entry in enumerate(saved):
            try:
                result.blobs.update({name: restored(place) for name in entry.blobs})
                result.kept.update({key: restored(place) for key in _keepers(entry)})
                result.owned.update({owner: restored(place) for owner in entry.owners})
            except Error as error:
                error.place = f'blob "{[*entry.blobs, *entry.maker.output, "?"][0]}"'
                raise
        undo.pop_all()
    del restored  # it is in a reference cycle, which would keep the handles alive until garbage collection
    return result


def _keepers(entry: HandleProto) -> list[tuple[str, str]]:
    return [(op.type, name) for op in entry.kept_by for name in op.output]


def _parsed(position: str) -> Any:
    try:
        return json.loads(position)
    except (ValueError, RecursionError):
        raise DataError("its position is damaged") from None


def _check_kind(entry: HandleProto, handle: Handle) -> None:
    if handle.spec.kind != entry.kind or is_on_queue(handle) == entry.HasField("position"):
        theirs = entry.kind + " on a queue" * (not entry.position and entry.kind != Kind.QUEUE)
        ours = handle.spec.kind + " on a queue" * isinstance(handle, QueueDatabase | QueueReader)
        raise DataError(f"the checkpoint is from another net: it has a {theirs} where this one has a {ours}")


def _made(entry: HandleProto, sources: Sequence[Handle], sandbox: PathSandbox) -> Handle:
    """Recreates a handle by running its saved operator. A net with the same operator will then reuse the handle."""
    if not entry.HasField("maker"):
        raise DataError("no operator made it, so it cannot be made again", "open the same data before restoring")
    kind = registry.find(entry.maker.type)
    if not kind.makes_handle or len(entry.maker.output) != 1:
        raise DataError(f"{entry.maker.type} with {counted(len(entry.maker.output), 'output')} makes no handle")
    for port, source in zip(match_ports(kind.inputs, len(sources), "input"), sources, strict=True):
        if source.spec.kind not in port.kinds:
            raise DataError(f"{entry.maker.type} cannot take a {source.spec.kind}")
    name = entry.maker.output[0]
    declared = {name: declared_spec(entry.declared)} if entry.HasField("declared") else {}
    op = kind(site=Site(outputs=(name,), declared=declared, sandbox=sandbox), **decode_arguments(kind, entry.maker.arg))
    handle: Handle = op.run(*sources)
    handle.origin = op.origin(sources, declared.get(name))
    return handle
