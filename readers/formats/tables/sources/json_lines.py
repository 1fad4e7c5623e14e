"""JSON Lines: an object on each line. A member's type is the one that most of its values have."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from pyarrow import json as arrow_json
from pyarrow import types

from blobflow.proto.errors import DataError
from blobflow.proto.tensors import MAX_RANK
from blobflow.readers.formats.tables.cells import Decoded, Fault
from blobflow.readers.formats.tables.sources.arrow import cause_of
from blobflow.readers.formats.tables.sources.arrow_types import cells_of, numbers_of, paths_of
from blobflow.readers.formats.tables.sources.text import Piece, TextTable, record_table, with_gaps
from blobflow.readers.formats.tables.sources.text_kernels import NOT_AN_OBJECT, TOO_DEEP, WIDTH, json_records
from blobflow.readers.stores.store import Ids
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Array

# The keys on the way to a value, with None for a list's items.
Path: TypeAlias = tuple[str | None, ...]
# How many values of each kind a path has.
Kinds: TypeAlias = Counter[tuple[Path, str]]

MOST_MEMBERS = 10_000
_KINDS = {dict: "struct", list: "list", str: "string", bool: "bool", int: "int64", float: "float64", type(None): "null"}
_NON_FINITE = re.compile(rb"[:,\[] ?-?(NaN|Infinity) ?[,\]}]")
_NOT_JSON = "NaN and Infinity are not JSON: write null in their place, and declare a default"
_ARROW_ROW = re.compile(r"^JSON parse error: | in row \d+$")


class JsonLines(TextTable[Kinds]):
    def records_in(self, data: Array, is_last: bool) -> Array:
        records = record_table(data)
        return records[: json_records(data, MAX_RANK, is_last, records)]

    def tally(self, piece: Piece) -> Kinds:
        text, ends = piece.text_of(piece.rows[:, WIDTH] == 1)
        kinds: Kinds = Counter()
        try:
            if len(text):
                _tally_array(_read(text, None).to_struct_array().combine_chunks(), (), kinds)
        except (pa.ArrowException, UnicodeDecodeError):  # a line is bad, or a member has values of several types
            kinds.clear()
            for value in _values_in(text, ends):
                _tally_value(value, (), kinds)
        return kinds

    def conclude(self, tallies: Iterator[Kinds]) -> None:
        kinds: Kinds = Counter()
        for tally in tallies:
            kinds.update(tally)
            if len(kinds) > MOST_MEMBERS:
                raise DataError(
                    f"cannot read {self.name}: "
                    f"its objects have more than the limit of {MOST_MEMBERS:,} different members",
                    "write data that is used as keys as a list instead",
                )
        by_path: dict[Path, Counter[str]] = defaultdict(Counter)
        for (path, kind), count in kinds.items():
            by_path[path][kind] += count
        self.about["types"] = [(path, _usual(counts)) for path, counts in by_path.items()]

    def schema(self, wanted: Collection[tuple[str, ...]] | None = None) -> Any:
        """With `wanted`, it has only those leaves, and is for parsing."""
        kinds = {tuple(path): kind for path, kind in self.about["types"]}
        if wanted is not None:
            starts = {path[:size] for path in wanted for size in range(len(path) + 1)}
            kinds = {path: kind for path, kind in kinds.items() if tuple(k for k in path if k is not None) in starts}
        members = defaultdict(list)
        for path in filter(None, kinds):
            members[path[:-1]].append(path)

        def type_of(path: Path) -> Any:
            kind = kinds.get(path, "null")
            if kind == "struct" or not path:
                return pa.struct([(inner[-1], type_of(inner)) for inner in members[path] if inner[-1] is not None])
            if kind == "list":
                return pa.list_(type_of((*path, None)))
            # Arrow mislays null lists.
            return pa.type_for_alias("int64" if kind == "null" and wanted is not None else kind)

        return pa.schema(list(type_of(())))

    def parsed(self, piece: Piece, fields: Sequence[Field]) -> Decoded:
        leaves, widths = [self.leaves.get(field.name) for field in fields], piece.rows[:, WIDTH]
        schema = self.schema([path for leaf in leaves if leaf for path in paths_of(leaf)])
        schema = schema if len(schema) else pa.schema([("\0", pa.int64())])  # only to count the rows
        is_good, causes = widths == 1, dict[int, str]()
        tables = list(_read_around_bad_lines(*piece.text_of(is_good), schema, causes))
        rejected = np.flatnonzero(is_good)[list(causes)]
        is_good[rejected] = False
        batch = with_gaps(pa.concat_tables(tables) if tables else schema.empty_table(), is_good)
        details = np.array(list(causes.values()), object)
        faults = [
            Fault(
                np.flatnonzero(widths == NOT_AN_OBJECT), "it is not one whole JSON object", "each line must hold one"
            ),
            Fault(np.flatnonzero(widths == TOO_DEEP), f"it nests deeper than the limit of {MAX_RANK}"),
            Fault(rejected, "", _NOT_JSON if causes and _NON_FINITE.search(piece.data.data) else "", details),
        ]
        return Decoded([cells_of(batch, leaf) for leaf in leaves], [f for f in faults if len(f.rows)], piece.lines())


def _read(text: Array, schema: Any) -> Any:
    others = "infer" if schema is None else "ignore"
    return arrow_json.read_json(
        pa.BufferReader(pa.py_buffer(text)),
        arrow_json.ReadOptions(use_threads=False, block_size=len(text) + 1),
        arrow_json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=others),
    )


def _read_around_bad_lines(text: Array, ends: Ids, schema: Any, causes: dict[int, str]) -> Iterator[Any]:
    """Yields the good lines as tables, and finds the others by halving. `causes` gets each one's error, in order."""
    pending = [(0, len(ends) - 1)] if len(text) else []
    while pending:
        first, stop = pending.pop()
        table, cause = _attempt(text[ends[first] : ends[stop]], schema)
        if table is not None:
            yield table
        elif stop - first == 1:
            causes[first] = cause
        else:
            pending += [((first + stop) // 2, stop), (first, (first + stop) // 2)]


def _attempt(text: Array, schema: Any) -> tuple[Any, str]:
    try:
        return _read(text, schema), ""
    except pa.ArrowInvalid as error:
        return None, _ARROW_ROW.sub("", cause_of(error))


def _tally_array(array: Any, path: Path, kinds: Kinds) -> None:
    kind, count = array.type, len(array) - array.null_count
    if types.is_struct(kind):
        kinds[path, "struct"] += count
        for number, member in enumerate(kind):
            _tally_array(array.field(number), (*path, member.name), kinds)
    elif types.is_list(kind):
        kinds[path, "list"] += count
        _tally_array(array.values, (*path, None), kinds)
    elif types.is_floating(kind):
        if (abs(numbers_of(array, np.float64)) >= 2.0**63).any():
            raise pa.ArrowInvalid("Arrow takes whole numbers past int64 for floats, which would round them all")
        kinds[path, "float64"] += count
    else:
        kinds[path, "string" if types.is_timestamp(kind) else str(kind)] += count


def _values_in(text: Array, ends: Ids) -> Iterator[Any]:
    for start, stop in zip(ends[:-1].tolist(), ends[1:].tolist(), strict=True):
        try:
            yield json.loads(text[start:stop].tobytes().decode(errors="replace"))
        except ValueError:
            continue


def _tally_value(value: Any, path: Path, kinds: Kinds) -> None:
    kinds[path, _KINDS[type(value)]] += 1
    items: Iterable[tuple[str | None, Any]] = ()
    if isinstance(value, dict):
        items = value.items()
    elif isinstance(value, list):
        items = ((None, item) for item in value)
    for key, item in items:
        _tally_value(item, (*path, key and key.encode(errors="replace").decode()), kinds)


def _usual(counts: Counter[str]) -> str:
    counts.pop("null", 0)
    if counts["float64"]:
        counts["float64"] += counts.pop("int64", 0)
    return counts.most_common(1)[0][0] if counts else "null"
