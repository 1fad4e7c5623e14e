"""Arrow's types as fields, and its arrays as cells."""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from blobflow.proto.errors import DataError
from blobflow.proto.tensors import MAX_RANK, STRING
from blobflow.readers.formats.tables.cells import Cells, Fault
from blobflow.readers.formats.tables.table import FILE_SUFFIX, Leaf
from blobflow.readers.stores.store import Ids
from blobflow.runtime.ir.spec import DType, Field
from blobflow.runtime.ir.values import Array, offsets_of
from blobflow.runtime.memory.coercion import blob_dtype

MOST_DEPTH = 2 * MAX_RANK
_PANDAS_INDEX = "__index_level_"
_LABELS = ("label", "labels")
_PLAIN_NUMBERS = {pa.from_numpy_dtype(code).id: np.dtype(code).str for code in "bhiqBHIQefd"}


def _is_text(kind: Any) -> bool:
    return bool(types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind))


def _is_string(kind: Any) -> bool:
    tests = types.is_binary, types.is_large_binary, types.is_binary_view, types.is_fixed_size_binary
    return _is_text(kind) or any(test(kind) for test in tests)


def _is_list(kind: Any) -> bool:
    return isinstance(
        kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType
    )


def _number_dtype(kind: Any) -> DType | None:
    """The dtype in which a number or a time is stored."""
    if types.is_boolean(kind):
        return np.dtype(bool)
    if types.is_decimal(kind):
        return np.dtype(np.int64 if kind.scale <= 0 else np.float64)
    if types.is_floating(kind):
        return np.dtype(f"f{kind.byte_width}")
    if types.is_integer(kind) or (types.is_temporal(kind) and not types.is_interval(kind)):
        return np.dtype(f"{'u' if types.is_unsigned_integer(kind) else 'i'}{kind.byte_width}")
    return None


def _unwrapped(kind: Any) -> Any:
    """The type without encodings. A tensor is nested lists of fixed sizes, and a map a list of structs."""
    if isinstance(kind, pa.FixedShapeTensorType) and _in_order(kind) and kind.shape:
        return functools.reduce(pa.list_, reversed(kind.shape), kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        return _unwrapped(kind.storage_type)
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return _unwrapped(kind.value_type)
    return pa.list_(pa.struct([("key", kind.key_type), ("value", kind.item_type)])) if types.is_map(kind) else kind


def _in_order(tensor: Any) -> bool:
    return not tensor.permutation or list(tensor.permutation) == sorted(tensor.permutation)


def stored_leaves(kind: Any, path: tuple[str, ...] = (), dims: tuple[int | None, ...] = ()) -> Iterator[Leaf]:
    """Yields a leaf for each column of plain values below a type, in the order in which Parquet stores them."""
    if len(path) + len(dims) > MOST_DEPTH:
        raise DataError(f'column "{path[0]}" nests deeper than the limit of {MOST_DEPTH}')
    kind = _unwrapped(kind)
    if types.is_struct(kind):
        for member in kind:
            yield from stored_leaves(member.type, (*path, member.name), dims)
    elif _is_list(kind):
        yield from stored_leaves(kind.value_type, path, (*dims, getattr(kind, "list_size", None)))
    else:
        number = _number_dtype(kind)
        dtype = STRING if _is_string(kind) else None if number is None else blob_dtype(number)
        is_known = (dtype is not None or types.is_null(kind)) and len(dims) <= MAX_RANK
        unit = (f"timestamp[{kind.unit}]" if types.is_timestamp(kind) else str(kind)) if types.is_temporal(kind) else ""
        refusal = "" if is_known else f"a blob cannot hold its type, {kind}"
        yield Leaf(Field(".".join(path), dtype, dims), path, _is_text(kind), unit=unit, refusal=refusal)


def leaves_of(schema: Any) -> Mapping[str, Leaf]:
    """Returns the fields that a schema gives. Equal schemas give the same object, which must not be changed."""
    return _leaves_of(pa.struct(schema))


@functools.lru_cache(16)
def _leaves_of(columns: Any) -> Mapping[str, Leaf]:
    leaves: dict[str, Leaf] = {}
    stored = list(stored_leaves(columns))
    by_path = {leaf.path: leaf for leaf in stored}
    for leaf in stored:
        name, parent = leaf.field.name, leaf.path[:-1]
        if _is_embedded_file(parent, by_path, stored):
            whole = ".".join(parent)
            leaves.setdefault(whole, Leaf(Field(whole, STRING, ()), parent, role="embedded"))
            leaf = replace(leaf, is_listed=False)
        if name in leaves:
            leaf = replace(leaf, refusal="two columns have that name")
        leaves[name] = replace(leaf, is_listed=False) if not name or name.startswith(_PANDAS_INDEX) else leaf
    for leaf in list(leaves.values()):
        for derived in _derived(leaf):
            leaves.setdefault(derived.field.name, derived)
    return leaves


def _is_embedded_file(path: tuple[str, ...], by_path: Mapping[tuple[str, ...], Leaf], stored: Sequence[Leaf]) -> bool:
    """Whether a struct is {bytes, path}, as Hugging Face stores an image or a sound."""
    members = [by_path.get((*path, name)) for name in ("bytes", "path")]
    return (
        bool(path)
        and all(
            leaf and not leaf.field.dims and (leaf.field.dtype is None or leaf.field.dtype == STRING)
            for leaf in members
        )
        and sum(leaf.path[: len(path)] == path for leaf in stored) == 2
    )


def _derived(leaf: Leaf) -> Iterator[Leaf]:
    field, hidden = leaf.field, replace(leaf, is_listed=False)
    if leaf.is_text and not field.dims:
        yield replace(hidden, field=replace(field, name=field.name + FILE_SUFFIX), is_text=False, role="file")
    if field.dims[:2] == (None, None):
        yield replace(hidden, field=Field(f"{field.name}.values", field.dtype, field.dims[1:]), role="values")
        yield replace(
            hidden, field=Field(f"{field.name}.lengths", np.dtype(np.int64), (None,)), is_text=False, role="lengths"
        )


def paths_of(leaf: Leaf) -> list[tuple[str, ...]]:
    """The stored leaves that a field is read from."""
    return [(*leaf.path, "bytes"), (*leaf.path, "path")] if leaf.role == "embedded" else [leaf.path]


def classes_in(schema: Any) -> list[str]:
    """The names of a Hugging Face table's labels: those of the column `label`, or of its only ClassLabel."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        named = {name: list(map(str, about["names"])) for name, about in features.items() if "names" in about}
    except (KeyError, ValueError, TypeError, AttributeError, RecursionError):
        return []
    return next((names for name, names in named.items() if name in _LABELS or len(named) == 1), [])


def arrow_array(values: Array, valid: Array | None = None) -> Any:
    """Wraps flat numbers. Unlike `pa.array`, it does not import pandas."""
    data, mask = (
        None if a is None else pa.py_buffer(np.packbits(a, bitorder="little") if a.dtype == bool else a)
        for a in (values, valid)
    )
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [mask, data])


def arrow_bytes(size: int) -> Array:
    """Arrow's allocator reuses freed memory and takes huge pages, so it costs far fewer page faults than NumPy's."""
    return np.frombuffer(pa.allocate_buffer(size), np.uint8)


def _bits(array: Any, buffer: int) -> Array:
    first, skipped = divmod(array.offset, 8)
    packed = np.frombuffer(array.buffers()[buffer], np.uint8)[first:]
    return np.unpackbits(packed, count=skipped + len(array), bitorder="little")[skipped:].view(bool)


def _nulls(array: Any) -> Array | None:
    if not array.null_count:
        return None
    return np.ones(len(array), bool) if types.is_null(array.type) else ~_bits(array, 0)


def numbers_of(array: Any, dtype: Any, more: int = 0) -> Array:
    """A view of an array's numbers, or with `more` of its offsets."""
    if not len(array):
        return np.zeros(more, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array) + more, array.offset * np.dtype(dtype).itemsize)


def _offsets(array: Any, is_large: bool) -> Ids:
    """Kernels follow offsets without checking bounds. So they get a copy, which a change to the file cannot reach."""
    offsets = numbers_of(array, np.int64 if is_large else np.int32, 1).astype(np.int64)
    if offsets[0] < 0 or (offsets[1:] < offsets[:-1]).any():
        raise pa.ArrowInvalid("its offsets are out of order")
    return offsets


def _plain(array: Any) -> Any:
    """Undoes the encodings that `_unwrapped` leaves out, and those that have no offsets."""
    kind = array.type
    if isinstance(kind, pa.FixedShapeTensorType) and _in_order(kind) and len(kind.shape) > 1:
        flat = array.storage
        nested = flat.values.slice(flat.offset * kind.storage_type.list_size, len(flat) * kind.storage_type.list_size)
        for size in reversed(kind.shape[1:]):
            nested = pa.FixedSizeListArray.from_arrays(nested, size)
        return pa.FixedSizeListArray.from_arrays(
            nested, kind.shape[0], mask=flat.is_null() if flat.null_count else None
        )
    if isinstance(kind, pa.BaseExtensionType):
        return _plain(array.storage)
    is_view = types.is_string_view(kind) or types.is_binary_view(kind) or types.is_fixed_size_binary(kind)
    if not (is_view or types.is_dictionary(kind) or types.is_run_end_encoded(kind)):
        return array
    array.validate(full=True)
    if types.is_dictionary(kind):
        words = _plain(array.dictionary)
        return (words.cast(pa.large_binary()) if _is_string(words.type) else words).take(array.indices)
    if is_view:
        return array.cast(pa.large_binary())
    import pyarrow.compute as pc

    return _plain(pc.run_end_decode(array))


def _items(array: Any) -> tuple[Any, int | Ids]:
    """Returns the items of a list array, and the length of all lists or of each. A null list has none."""
    kind, nulls = array.type, _nulls(array)
    if types.is_fixed_size_list(kind):
        if nulls is not None:
            return array.flatten(), ~nulls * kind.list_size
        return array.values.slice(array.offset * kind.list_size, len(array) * kind.list_size), kind.list_size
    if isinstance(kind, pa.ListViewType | pa.LargeListViewType):
        array.validate(full=True)
        lengths = array.sizes.to_numpy().astype(np.int64)
        return array.flatten(), lengths if nulls is None else lengths * ~nulls
    offsets = _offsets(array, types.is_large_list(kind))
    items, lengths = array.values.slice(offsets[0], offsets[-1] - offsets[0]), np.diff(offsets)
    if len(items) != offsets[-1] - offsets[0]:
        raise pa.ArrowInvalid("its offsets are out of range")
    if nulls is not None and lengths[nulls].any():
        return items.filter(arrow_array((~nulls).repeat(lengths))), lengths * ~nulls
    if types.is_map(kind):
        items = pa.StructArray.from_arrays(items.flatten(), ["key", "value"])
    return items, lengths


def cells_of(batch: Any, leaf: Leaf | None) -> Cells:
    """Returns a leaf's cells in a record batch. Without a leaf, all are null. Raises ArrowException for damage."""
    if leaf is None:
        return Cells.missing(len(batch))
    if leaf.role in ("file", "embedded"):
        *embedded, paths = [cells_of(batch, replace(leaf, path=path, role="")) for path in paths_of(leaf)]
        return replace(embedded[0] if embedded else Cells.missing(len(batch)), paths=paths)
    cells, names, depth = Cells(len(batch)), list(leaf.path[1:]), 0
    array = batch.column(leaf.path[0])
    array.validate()
    if (dtype := _PLAIN_NUMBERS.get(array.type.id)) and not array.null_count:  # a wide table has many such columns
        return Cells(len(batch), numbers_of(array, dtype))
    while types.is_struct((array := _plain(array)).type) or _is_list(array.type):
        if types.is_struct(array.type):
            number = array.type.get_field_index(names.pop(0))
            array = array.flatten()[number] if array.null_count else array.field(number)
            continue
        _note_nulls(cells, _nulls(array), depth)
        array, lengths = _items(array)
        depth += 1
        if leaf.role == "lengths" and depth == 2:
            cells.values = np.asarray(lengths, np.int64)
            return cells
        _add_axis(cells, lengths, leaf, merges=leaf.role == "values" and depth == 2)
    cells.holes = _nulls(array)
    if not depth:
        cells.nulls = cells.holes
    if leaf.field.dtype is not None and not types.is_null(array.type):
        _set_values(cells, array)
    return cells


def _note_nulls(cells: Cells, nulls: Array | None, depth: int) -> None:
    if nulls is not None and depth:
        cells.faults.append(Fault(cells.rows_of(nulls)[0], "holds a null in the place of a list"))
    elif nulls is not None:
        cells.nulls = nulls


def _add_axis(cells: Cells, lengths: int | Ids, leaf: Leaf, merges: bool) -> None:
    """Goes one level of lists deeper. With `merges`, the lists of each row are joined into one."""
    if isinstance(lengths, int):
        cells.offsets = None if cells.offsets is None else cells.offsets * lengths
        cells.shape.append(lengths)
        return
    if not cells.shape:
        cells.shape, cells.offsets = [lengths], offsets_of(lengths)
        return
    lists = cells.row_offsets()
    offsets, counts = offsets_of(lengths)[lists], np.diff(lists)
    if merges:
        cells.shape[-1] = np.diff(offsets)
    else:
        firsts = np.append(lengths, 0)[lists[:-1]] * (counts > 0)
        name = ".".join(leaf.path)
        hint = f'read it as the two fields "{name}.values" and "{name}.lengths"' if len(cells.shape) == 1 else ""
        cells.faults.append(
            Fault(cells.rows_of(lengths != firsts.repeat(counts))[0], "holds lists of different lengths", hint)
        )
        cells.shape.append(firsts)
    cells.offsets = offsets


def _set_values(cells: Cells, array: Any) -> None:
    kind = array.type
    if _is_string(kind):
        ends = _offsets(array, types.is_large_string(kind) or types.is_large_binary(kind))
        cells.values = np.frombuffer(array.buffers()[2] or b"", np.uint8)[ends[0] : ends[-1]]
        cells.ends = ends - ends[0]
        if len(cells.values) != cells.ends[-1]:
            raise pa.ArrowInvalid("its offsets are out of range")
    elif types.is_boolean(kind):
        cells.values = _bits(array, 1) if len(array) else np.empty(0, bool)
    elif types.is_decimal(kind):
        # The way through text gives the nearest float, which Arrow's direct cast may miss.
        cells.values = numbers_of(array.cast(pa.string()).cast(pa.float64()), np.float64)
        if kind.scale <= 0:
            too_large = abs(cells.values) >= 2.0**63
            too_large = too_large if cells.holes is None else too_large & ~cells.holes
            cells.faults.append(Fault(cells.rows_of(too_large)[0], "holds a decimal that does not fit int64"))
            cells.values = numbers_of(array.cast(pa.int64(), safe=False), np.int64)
    else:
        cells.values = numbers_of(array, _number_dtype(kind))
