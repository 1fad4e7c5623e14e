"""`blobflow db convert`."""

import contextlib
import time
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import numpy as np

from blobflow.proto.errors import DataError, NetWarning, Unsupported, counted, listed
from blobflow.proto.tensors import STRING
from blobflow.readers.formats.registry import APPENDERS, container_of
from blobflow.readers.stores.store import picked
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.op.declarations import is_nameable
from blobflow.runtime.transforms.sample_context import default_threads
from blobflow.runtime.workspace import Workspace
from blobflow.streaming.nets.prepare import ROW_FIELDS, StreamOptions, prepare
from blobflow.streaming.nets.sources import is_net
from blobflow.streaming.stream import Stream, stream
from blobflow.tools.db.checksums import Problem, checksum_problems
from blobflow.tools.db.opening import FieldOverrides, OpenedDataSet, bytes_at, locate, without_the_net
from blobflow.tools.db.recoding import Recoding
from blobflow.tools.output.progress import progress
from blobflow.tools.output.terminal import note, one_line, say, scaled
from blobflow.write.write_db import check_apart, check_ends, fields_of, is_batched
from blobflow.write.writer import SUFFIXES, Writer, check_target

_BATCH_BYTES, _BATCH_RECORDS, _BATCH_IMAGES = 4 << 20, 4096, 32
_ABOUT_BAD_RECORDS = "blobflow db verify lists every bad record, and --skip-bad leaves them out"


def convert_data_set(
    source: str,
    target: Path,
    to: str | None,
    overwrite: bool,
    db_type: str,
    names: Sequence[str],
    overrides: FieldOverrides,
    dtypes: Mapping[str, Any],
    shuffle: bool,
    seed: int | None,
    skip_bad: bool,
    recoding: Recoding | None,
) -> None:
    if not to and target.suffix.lower().removeprefix(".") not in APPENDERS:
        raise click.UsageError(f"DST must end in {SUFFIXES}, or --to must say which it is")
    arguments: dict[str, Any] = {"shuffle": True, "seed": seed or 0} if shuffle else {}
    arguments |= {"on_error": "skip"} if skip_bad else {}
    damaged: list[Problem] = []
    start, image = time.perf_counter(), None
    with contextlib.ExitStack() as stack:
        if not db_type and is_net(source, Path()):
            if recoding or overrides != FieldOverrides():
                raise click.UsageError("a net declares its own fields and treats its own images")
            batches = stack.enter_context(stream(source, "cpu", fields=names or None, shard=None, **arguments))
            check_ends(batches)
            check_apart(source, target)
        else:
            location = locate(source, db_type, names)
            check_apart(location, target)
            check_target(target, to, overwrite)  # before the source is scanned
            opened = OpenedDataSet(location, overrides, counted=False)
            _check_nothing_is_left(opened)
            damaged = _damaged(opened, skip_bad)
            batches, image = _stream_of(opened, arguments, recoding, damaged)
            stack.enter_context(batches)
            stack.enter_context(without_the_net(_ABOUT_BAD_RECORDS))
        check_apart(batches, target)
        fields = _changed(fields_of(batches), dtypes, source)
        encodes = image if recoding and recoding.encoding != "raw" else None
        fields = [Field(field.name, STRING, ()) if field.name == encodes else field for field in fields]
        pool = stack.enter_context(ThreadPoolExecutor(default_threads()))
        with Writer(target, db_type=to, fields=fields, classes=batches.classes, overwrite=overwrite) as writer:
            add = writer.add_batch if is_batched(batches) else writer.add
            with progress(_length(batches)) as update:
                for count, batch in enumerate(batches, 1):
                    add(batch | {encodes: recoding.encoded(batch[encodes], pool)} if recoding and encodes else batch)
                    update(count, len(writer), {})
        left_out = [*damaged, *(Problem(bad.number, bad, bad.reason) for bad in batches.skipped)]
    for problem in left_out:
        note(one_line(f"left out {problem.source}: {problem.cause}"))
    without = f", without {len(left_out):,} that {'was' if len(left_out) == 1 else 'were'} bad" * bool(left_out)
    size, seconds = scaled(bytes_at(target), "B"), time.perf_counter() - start
    say(one_line(f"{target}: {counted(len(writer), 'record')}{without}, {size}, in {seconds:.1f} s"))


def _check_nothing_is_left(opened: OpenedDataSet) -> None:
    """Refuses to drop a field that few records have. A reader may ignore one, but a copy may be all that is kept."""
    store, format = opened.store, opened.format
    if opened.location.wanted or not format.by_name or store.has_file_per_record:
        return
    with warnings.catch_warnings(action="ignore", category=NetWarning):
        fields = opened.fields
    for i, others in format.left_unread(store, fields):
        raise DataError(
            f"{store.source(i)} has {listed(others)}, which other records lack",
            f"to keep it, give --default {others[0]}=VALUE; to go without, list the others with --field",
        )


def _damaged(opened: OpenedDataSet, skip: bool) -> list[Problem]:
    """Readers miss some of this, such as a .npz file's checksums, and the copy's own would hide the damage."""
    problems = []
    for problem in checksum_problems(opened):
        if problem.record is None or not skip:
            raise DataError(f"{problem.source}: {problem.cause}", "blobflow db verify lists all that is wrong")
        problems.append(problem)
    return problems


def _stream_of(
    opened: OpenedDataSet, arguments: Mapping[str, Any], recoding: Recoding | None, damaged: Sequence[Problem]
) -> tuple[Stream, str | None]:
    """Also gives the name of the image that is recoded."""
    store, fields = opened.store, opened.fields
    for field in fields:
        if not is_nameable(field) or field.name in ROW_FIELDS:
            raise DataError(f"{store.name} has a field named {field.name!r}", "pick the others with --field")
    rows = min(_BATCH_IMAGES if recoding else _BATCH_RECORDS, _BATCH_BYTES // store.record_size() + 1)
    keys = ["_source"] if container_of(store).has_named_records else []
    indices = np.delete(np.arange(len(store)), [problem.record or 0 for problem in damaged]) if damaged else None
    options = StreamOptions([*opened.parsed_fields, *keys], {**arguments, "batch_size": rows}, (indices, None), {}, {})
    workspace = Workspace("cpu")
    prepared = replace(prepare(store, workspace, options), names=[*(field.name for field in fields), *keys])
    image = None
    if recoding:
        named = recoding.field or (opened.image_files[0] if len(opened.image_files) == 1 else None)
        image = replace(recoding, field=named).add_to(prepared.net, {f.name: f.batched("N") for f in fields})
    return Stream(workspace, prepared, None, True), image


def _changed(fields: Sequence[Field], dtypes: Mapping[str, Any], source: str) -> list[Field]:
    picked(source, [field.name for field in fields], list(dtypes))
    return [replace(field, dtype=dtypes.get(field.name, field.dtype)) for field in fields]


def _length(batches: Stream) -> int | None:
    try:
        return len(batches)
    except Unsupported:
        return None
