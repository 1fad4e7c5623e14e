"""`blobflow db info`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.proto.errors import DataError, counted, listed
from blobflow.proto.tensors import dtype_name
from blobflow.readers.formats.identification.db_types import type_of
from blobflow.readers.formats.location import Location
from blobflow.readers.formats.registry import container_of
from blobflow.readers.io.byte_source import byte_source
from blobflow.runtime.ir.dims import show
from blobflow.runtime.ir.spec import Field
from blobflow.tools.db.opening import FieldOverrides, OpenedDataSet, bytes_at, locate
from blobflow.tools.db.starter import starter_net
from blobflow.tools.output.tables import aligned, show_json, table_lines
from blobflow.tools.output.terminal import say, scaled


def show_info(
    path: str, db_type: str, names: Sequence[str], overrides: FieldOverrides, only_net: bool, as_json: bool
) -> None:
    location = locate(path, db_type, names)
    is_estimate = bool(location.remote and location.remote.is_too_large_to_count)
    path, opened = location.name, OpenedDataSet(location.first_shard() if is_estimate else location, overrides)
    net = starter_net(opened) if len(opened.store) else ""
    if only_net and not as_json:
        if not net:
            raise DataError(f"{path} has no {'field that a net can name' if len(opened.store) else 'records'}")
        return say(net)
    facts = _facts(opened, location)
    fields = [_about(opened, field) for field in opened.fields] if len(opened.store) else []
    if as_json:
        return show_json({**facts, "fields": fields, "net": net or None})
    files = f" in {counted(facts['files'], 'file')}" if facts["files"] > 1 else ""
    rows = [
        ("path", path),
        ("format", " of ".join(filter(None, [facts["db_type"], facts["record_format"]]))),
        ("records", f"about {facts['estimated_records']:,}" if is_estimate else f"{facts['records']:,}"),
        ("size", scaled(facts["bytes"], "B") + files),
        *([("classes", f"{len(opened.classes):,}: {listed(opened.classes)}")] if opened.classes else []),
    ]
    say("\n".join(aligned(rows)))
    if fields:
        say("\n" + "\n".join(table_lines(list(map(_row, fields)))))
    if net:
        say(f"\n# A net that reads it. --net prints only this.\n{net}")


def _facts(opened: OpenedDataSet, location: Location) -> dict[str, Any]:
    """`opened` has all the records at `location`, or of a large remote data set those of its first shard."""
    store = opened.store
    counts: dict[str, int | None] = {"records": len(store)}
    if store.has_file_per_record:
        db_type, files, size = container_of(store).db_type, len(store), int(store.size_of(np.arange(len(store))).sum())
    elif remote := location.remote:
        db_type, files, size = remote.db_type, len(remote.files), sum(remote.sizes)
        if opened.location is not location and (first := opened.location.remote):
            counts = {"records": None, "estimated_records": len(store) * size // max(1, *first.sizes)}
    else:
        shards = [byte_source(name, location.sandbox) for name in location.files()]
        db_type, files = location.db_type or type_of(shards[0]), len(shards)
        size = sum(bytes_at(shard.local_path()) for shard in shards)
    return {
        "path": location.name,
        "db_type": db_type.lower(),
        "record_format": opened.format.title if len(store) else None,
        **counts,
        "files": files,
        "bytes": size,
        "classes": opened.classes,
    }


def _about(opened: OpenedDataSet, field: Field) -> dict[str, Any]:
    holds = "image files" if field.name in opened.image_files else "text" if opened.format.is_text(field) else None
    return {
        "name": field.name,
        "dtype": dtype_name(field.dtype),
        "dims": [-1 if dim is None else dim for dim in field.dims],
        "layout": field.layout or None,
        "lod_level": field.lod_level,
        "holds": holds,
    }


def _row(about: dict[str, Any]) -> dict[str, str]:
    varies = f"lod_level={about['lod_level']}" if about["lod_level"] else "ragged" * (-1 in about["dims"])
    return {
        "field": about["name"],
        "dtype": about["dtype"],
        "shape": show(tuple(None if dim < 0 else dim for dim in about["dims"])),
        "": ", ".join(filter(None, [about["layout"], varies, about["holds"]])),
    }
