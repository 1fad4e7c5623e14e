"""`bf.write_db`: a whole data set, stream or series of batches as a new database."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from blobflow.operators.data.reading import TakesFields
from blobflow.proto import NetDef
from blobflow.proto.errors import DataError, NetError, NetWarning, counted, listed
from blobflow.proto.files import PathLike
from blobflow.readers.formats.location import Location
from blobflow.readers.formats.objects.store import flattened
from blobflow.runtime.ir.spec import Field, Spec
from blobflow.runtime.ir.values import Ragged
from blobflow.streaming.mixing import Mix
from blobflow.streaming.nets.sources import FieldLike
from blobflow.streaming.stream import Stream, stream
from blobflow.write.writer import Writer


def write_db(
    source: Any,
    path: PathLike,
    *,
    db_type: str | None = None,
    fields: Sequence[FieldLike] | None = None,
    classes: Sequence[str] | None = None,
    overwrite: bool = False,
    batched: bool | None = None,
    progress: Callable[[int], object] | None = None,
    **keywords: Any,
) -> int:
    """Writes a data set, a stream or a series of batches atomically to a new LMDB or minidb.

    Parameters
    ----------
    source : Stream, source of `bf.stream`, or iterable
        The data. An iterable gives batches, or records with `batched=False`.
    path : path
        The database to create.
    db_type : {"lmdb", "minidb"}, optional
        The format to write. By default the path's suffix decides.
    fields : list of str or dict, optional
        For a source of `bf.stream`, the fields to read. For any other, the declarations that `bf.Writer` takes.
    classes : list of str, optional
        The name of each label, by default the source's `classes`.
    overwrite : bool, default False
        Whether to replace a database that is already at `path`.
    batched : bool, optional
        Whether the items of a list or an iterator are batches or records.
    progress : callable, optional
        Called after each item with the number of records written so far.
    **keywords
        Passed to `bf.stream` with the source.

    Returns
    -------
    int
        The number of records written.

    Examples
    --------
    >>> bf.write_db({"x": np.zeros((3, 2), np.float32), "label": np.arange(3)}, "points.lmdb")
    3
    >>> [batch["label"].tolist() for batch in bf.stream("points.lmdb")]
    [[0, 1, 2]]
    """
    with contextlib.ExitStack() as stack:
        own = None
        if isinstance(source, str | os.PathLike):  # the path may be a net's, which is no file of the stream
            check_apart(source, Path(path))
        if isinstance(source, Mapping) and batched is None and not (fields or keywords):
            source = [source]  # one batch, which needs no reader
        elif batched is None and _is_data_set(source):
            keywords.setdefault("shard", None)
            source = own = stack.enter_context(stream(source, fields=fields, **keywords))
            fields = None
        elif keywords:
            raise NetError(f"{', '.join(keywords)} would go to bf.stream, but the source is a {type(source).__name__}")
        elif isinstance(source, str | bytes | os.PathLike | Mapping):
            raise NetError(
                f"batched= says what a list or an iterator gives, but the source is a {type(source).__name__}"
            )
        if isinstance(source, Stream):
            check_ends(source)
            check_apart(source, Path(path))
            batched, fields = is_batched(source), fields or fields_of(source)
        if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
            raise NetError(f"cannot write a {type(source).__name__}: give a data set, a stream, or batches")
        classes = getattr(source, "classes", ()) if classes is None else classes
        with Writer(path, db_type=db_type, fields=fields, classes=classes, overwrite=overwrite) as writer:
            add = writer.add if batched is False else writer.add_batch
            for item in source:
                add(item)
                if progress:
                    progress(len(writer))
        if own and own.skipped:  # the caller has no stream to ask
            left_out = f"{counted(len(own.skipped), 'bad record')}: {listed(own.skipped)}"
            warnings.warn(f"{path} lacks {left_out}", NetWarning, stacklevel=2)
        return len(writer)


def _is_data_set(source: Any) -> bool:
    if isinstance(source, list | tuple) and source and _could_be_batch(source[0]):
        raise NetError(
            f"the items of the {type(source).__name__} could be records or batches",
            "give batched=False or batched=True",
        )
    if isinstance(source, str | bytes | os.PathLike | NetDef | Mapping | Mix) or hasattr(source, "to_proto"):
        return True
    if callable(source) and not isinstance(source, Iterable):  # a generator function
        return True
    return hasattr(type(source), "__len__") and hasattr(type(source), "__getitem__")


def _could_be_batch(item: Any) -> bool:
    values = flattened(item).values()
    has_rows = all(isinstance(value, Ragged | list | tuple) or np.ndim(value) for value in values)
    return has_rows and len(set(map(len, values))) == 1


def check_ends(source: Stream) -> None:
    readers = source.pipeline.readers.values()
    if not source.pipeline.ends or readers and not any(reader.options.epochs for reader in readers):
        raise NetError("the stream never ends, so it cannot be written", "read with a CreateReader that has epochs: 1")


def check_apart(source: object, target: Path) -> None:
    """Raises DataError if `target` is, contains or lies inside a path that `source` reads."""
    paths: Iterable[Path] = ()
    if isinstance(source, Location):
        paths = source.paths()
    elif isinstance(source, str | os.PathLike) and os.path.exists(source):
        paths = [Path(source)]
    elif isinstance(source, Stream):
        paths = source.pipeline.paths_read()
    real = Path(os.path.realpath(target))
    for path in paths:
        read = Path(os.path.realpath(path))
        if real.is_relative_to(read) or read.is_relative_to(real):
            raise DataError(f"cannot write {target}: that would change the source, {path}", "write it elsewhere")


def is_batched(source: Stream) -> bool:
    specs: Any = source.pipeline.executor.analysis.specs
    takers = [(node.op, specs[node.inputs[0]]) for node in source.pipeline.takers]
    return all(op.batch(handle) != 0 for op, handle in takers if isinstance(op, TakesFields))


def fields_of(source: Stream) -> list[Field]:
    """Returns a stream's Fields from its net, which unlike a batch knows layouts and which dimensions are ragged."""
    return [_field(name, spec, is_batched(source)) for name, spec in source.specs.items()]


def _field(name: str, spec: Spec, batched: bool) -> Field:
    if not spec.is_known or spec.shape is None or spec.lod_level:
        return Field(name, None, ())
    dims = tuple(dim if isinstance(dim, int) else None for dim in spec.shape[batched:])
    layout = spec.layout.removeprefix("N") if len(spec.layout) > len(dims) else spec.layout
    if None in dims and batched and not spec.ragged:  # a size that inference cannot tell may still be fixed
        return Field(name, None, ())
    return Field(name, spec.dtype, dims, layout if len(layout) == len(dims) else "")
