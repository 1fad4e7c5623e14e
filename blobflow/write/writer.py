"""`bf.Writer`: a new LMDB or minidb of TensorProtos, record by record or batch by batch."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from blobflow.proto import VarDef
from blobflow.proto.errors import Closed, DataError, NetError, Unsupported, named
from blobflow.proto.files import PathLike, writing
from blobflow.proto.tensors import MAX_RANK, STRING
from blobflow.proto.written_pb2 import RecordNotes
from blobflow.readers.batch import cut
from blobflow.readers.formats.caffe2.description import Description
from blobflow.readers.formats.caffe2.encoding import Encoder, with_notes
from blobflow.readers.formats.identification.db_types import folder_type
from blobflow.readers.formats.objects.store import flattened
from blobflow.readers.formats.parsing.base import Fields, completed
from blobflow.readers.formats.registry import APPENDERS, FORMATS, check_db_type
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Array, TensorList
from blobflow.runtime.op.declarations import declared_spec, is_nameable
from blobflow.runtime.threads.forks import new_lock, tell_of_forks
from blobflow.runtime.transforms.sample_context import BadRecord
from blobflow.streaming.nets.prepare import ROW_FIELDS
from blobflow.streaming.nets.sources import FieldLike, declaration_of
from blobflow.write.columns import (
    RecordBuffer,
    batch_column,
    check_names,
    column_of,
    describe_value,
    record_value,
    row_count,
)

SUFFIXES = " or ".join(f".{db_type}" for db_type in APPENDERS)  # for messages
_KEY = b"%010d"  # padded, because an LMDB is read in the byte order of its keys
_MOST_KEY_BYTES = 511  # LMDB's limit
_PIECE_BYTES, _PIECE_RECORDS = 4 << 20, 4096  # the most that is encoded at a time


class _Discarded(Exception):
    """Aborts the atomic write. Passing it the user's own exception would report that as a failure to write."""


class Writer:
    """Writes a new LMDB or minidb of TensorProtos, record by record or batch by batch.

    The database appears atomically at `close()`, or when the `with` block ends without an error. A record or batch
    that does not fit the fields is refused whole, and the writer stays usable. Any thread may add.

    Parameters
    ----------
    path : path
        The database to create.
    db_type : {"lmdb", "minidb"}, optional
        The format. By default the path's suffix decides.
    fields : list of str or dict, optional
        Every field in order, declared as for `bf.stream`. The first record decides whatever is not declared.
    classes : list of str, optional
        The name of each label, which `Stream.classes` gives back.
    overwrite : bool, default False
        Whether to replace a database that is already at `path`.

    Examples
    --------
    >>> with bf.Writer("points.minidb") as writer:
    ...     writer.add({"x": np.float32([1, 2]), "label": 0})
    ...     writer.add_batch({"x": np.float32([[3, 4], [5, 6]]), "label": [1, 0]})
    >>> [batch["label"].tolist() for batch in bf.stream("points.minidb")]
    [[0, 1, 0]]
    """

    def __init__(
        self,
        path: PathLike,
        *,
        db_type: str | None = None,
        fields: Sequence[FieldLike] | None = None,
        classes: Sequence[str] = (),
        overwrite: bool = False,
    ) -> None:
        self.path, self._overwrite = Path(path), overwrite
        self.db_type = check_target(self.path, db_type, overwrite)
        if isinstance(classes, str):
            raise NetError(f"classes= takes a name for each label, not the one string {classes!r}")
        self._classes = tuple(map(str, classes))
        asked = [fields] if isinstance(fields, str | Mapping) else fields or ()
        self._declared = declared_spec(
            VarDef(name="fields", kind=VarDef.READER, field=map(declaration_of, asked))
        ).fields
        self._typed = {field.name for field in self._declared or () if field.dtype is not None}
        self.fields: Fields = ()
        self._buffer, self._encoded = RecordBuffer(()), 0
        # The latest record is held back, since the final one stores the record count.
        self._last: list[tuple[bytes, bytes]] = []
        self._lock, self._inherited = new_lock(), False
        tell_of_forks(self)
        self._closed = self._complete = self._failed = False
        self._atomic_write = contextlib.ExitStack()
        self._put = self._atomic_write.enter_context(APPENDERS[self.db_type](self.path))

    def __len__(self) -> int:
        """Returns the number of records added so far."""
        return self._encoded + self._buffer.count

    def __bool__(self) -> bool:
        return True

    def add(self, record: Any) -> None:
        """Adds a copy of one record.

        Parameters
        ----------
        record : dict or tuple
            An array, tensor, number or string for each field.
        """
        with self._lock:
            self._check_open()
            if not (self.fields and self._buffer.add_unconverted(record)):
                arrays = self._checked(flattened(record))
                self._buffer.add(arrays)
            if self._buffer.bytes > _PIECE_BYTES or self._buffer.count >= _PIECE_RECORDS:
                self._flush()

    def add_batch(self, batch: Any) -> None:
        """Adds a record for each row of a batch.

        Parameters
        ----------
        batch : dict or tuple
            A column for each field, such as a stream's batch. Rows that `_valid` marks as padding are left out,
            `_source` goes into the records' keys, and `_index` is not stored.
        """
        with self._lock:
            self._check_open()
            values = flattened(batch)
            with self._refusing("the batch from record"):
                given = {name: column_of(name, value) for name, value in values.items()}
                if not (rows := row_count(given)) and given:
                    return
                valid, sources, _ = (given.pop(name, None) for name in ("_valid", "_source", "_index"))
                description = self.fields or self._describe({name: c.field for name, c in given.items()})
                check_names(given, description)
                columns = [batch_column(given.get(field.name), rows, field, self._typed) for field in description]
                if valid and (valid.field.dtype != bool or valid.field.dims):
                    raise DataError("_valid must have one bool for each row")
                if sources and (sources.field.dtype != STRING or sources.field.dims):
                    raise DataError("_source must have one string for each row")
            if not self.fields:
                self._start(description, [name for name in given if given[name].text])
            self._flush()
            step = min(_PIECE_RECORDS, _PIECE_BYTES // (1 + sum(column.row_bytes for column in given.values())) + 1)
            real = np.asarray(valid.values) if valid else np.ones(rows, bool)
            edges = np.flatnonzero(np.diff(real, prepend=False, append=False)).tolist()
            with self._writing():
                for begin, end in zip(edges[::2], edges[1::2], strict=True):
                    for first in range(begin, end, step):
                        stop = min(first + step, end)
                        piece = [cut(column, None, first, stop, True) for column in columns]
                        self._write(piece, sources and cut(sources.values, None, first, stop, True))

    def close(self) -> None:
        """Finishes the database and moves it to its path."""
        with self._lock:
            if self._complete:
                return
            self._check_open()
            self._flush()
            with self._writing():
                if not self._last:
                    raise DataError(f"there are no records to write to {self.path}")
                ((key, record),) = self._last
                self._put([(key, with_notes(record, RecordNotes(records=self._encoded)))])
                check_target(self.path, self.db_type, self._overwrite)  # another program may have made it meanwhile
                self._atomic_write.close()
            self._closed = self._complete = True

    def discard(self) -> None:
        """Drops the records added so far, closes the writer and leaves the path as it was."""
        with self._lock, contextlib.suppress(_Discarded, DataError), self._atomic_write:
            self._closed = True
            raise _Discarded

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        if kind is not None:
            self.discard()
        elif not self._closed or self._failed:
            self.close()

    def after_fork(self) -> None:
        self._inherited = True

    def _check_open(self) -> None:
        if self._inherited:
            raise Unsupported(
                f"the writer of {self.path} was made before this process was forked, and only the parent can use it",
                "send the records to the parent, or let each process write a shard of its own",
            )
        if self._closed:
            raise Closed(
                f"the writer of {self.path} {'has failed, and wrote nothing' if self._failed else 'is closed'}"
            )

    def _checked(self, values: dict[str, Any]) -> list[Array]:
        with self._refusing("record"):
            found = {} if self.fields else {name: describe_value(name, value) for name, value in values.items()}
            fields = self.fields or self._describe({name: field for name, (field, _) in found.items()})
            check_names(values, fields)
            arrays = [record_value(values, field, self._typed) for field in fields]
        if not self.fields:
            self._start(fields, [name for name, (_, text) in found.items() if text])
        return arrays

    def _describe(self, found: Mapping[str, Field]) -> Fields:
        if self._declared:
            check_names(found, self._declared)
        fields = [completed((f,), (found.get(f.name, f),))[0] for f in self._declared or found.values()]
        if not fields:
            raise DataError("it has no fields")
        for field in fields:
            if not is_nameable(field) or field.name in ROW_FIELDS:
                raise DataError(f"a field cannot be named {field.name!r}")
            if field.dtype is None:
                raise DataError(f'it does not show the dtype of field "{field.name}"', "give that in fields=")
            if len(field.dims) >= MAX_RANK:
                raise DataError(
                    f'field "{field.name}" has {len(field.dims)} dimensions, and the limit is {MAX_RANK - 1}'
                )
        return tuple(fields)

    def _start(self, fields: Fields, texts: Sequence[str]) -> None:
        stored = tuple(replace(field, default=None) for field in fields)
        self._notes = Description(stored, tuple(texts), self._classes).as_notes()
        self.fields, self._encoder, self._buffer = fields, Encoder(fields), RecordBuffer(fields)

    def _flush(self) -> None:
        if self._buffer.count:
            with self._writing():
                self._write(self._buffer.take(), None)

    def _write(self, columns: Sequence[Array | TensorList], sources: Any) -> None:
        try:
            records = self._encoder.encode(columns)
        except BadRecord as bad:
            raise DataError(f"cannot write record {self._encoded + bad.row} of {self.path}: {bad.error}") from None
        if not self._encoded:
            records[0] = with_notes(records[0], self._notes)
        keys = list(map(_KEY.__mod__, range(self._encoded, self._encoded + len(records))))
        if sources is not None:
            keys = [(b"%b_%b" % pair)[:_MOST_KEY_BYTES] for pair in zip(keys, sources, strict=True)]
        pairs = [*self._last, *zip(keys, records, strict=True)]
        self._last = [pairs.pop()]
        self._put(pairs)
        self._encoded += len(records)

    @contextlib.contextmanager
    def _refusing(self, what: str) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            raise named(error, f"cannot write {what} {len(self)} of {self.path}") from None

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Discards the temporary database after a failed write, since records may be missing from it.

        The atomic write's context manager turns the failure into an error that names the path.
        """
        try:
            yield
        except BaseException:
            self._closed = self._failed = True
            with self._atomic_write:
                raise


def check_target(path: Path, db_type: str | None, overwrite: bool) -> str:
    """Returns the type of database to write at `path`. Raises an error if none may be written there."""
    chosen = (db_type or path.suffix.removeprefix(".")).lower()
    if not db_type and chosen not in APPENDERS:
        raise NetError(
            f"the name {path} does not tell which type of database to write",
            f"end it in {SUFFIXES}, or give db_type=",
        )
    check_db_type(chosen, APPENDERS)
    is_folder, marker, kind = os.path.isdir(path), FORMATS[chosen].marker, FORMATS[chosen].file_type
    with writing(path):
        if not os.path.exists(path) or is_folder and marker and not os.listdir(path):
            return chosen
    if is_folder and folder_type(path) != chosen:
        what = kind.description if kind else chosen
        cause = f"it holds other things than {what}" if marker else f"{what} is a file"
        raise DataError(f"cannot write {path}: it is a folder, and {cause}", "give a new name")
    if not overwrite:
        raise DataError(f"{path} is already there", "to replace it, give overwrite=True")
    return chosen
