"""Opens each kind of table. This module imports neither pyarrow nor h5py until a table needs it."""

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from blobflow.proto.errors import DataError, listed
from blobflow.readers.formats.tables.sources.lazy_arrays import Hdf5File, LazyArrays, flattened, is_lazy
from blobflow.readers.formats.tables.table import Table
from blobflow.readers.io.byte_source import ByteSource

_PLAIN_FEATURES = {"Value", "ClassLabel", "Translation", "Array2D", "Array3D", "Array4D", "Array5D"}
_INSTALLS = {"pyarrow": '"blobflow[tables]"', "h5py": "h5py"}


def _imported(module: str, name: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        cause = f"{module} is not installed" if error.name == module else f"{module} does not load: {error}"
        raise DataError(f"cannot read {name}: {cause}", f"pip install {_INSTALLS[module]}") from None


def _with_arrow(open_file: Callable[[ByteSource], Table]) -> Callable[[ByteSource, int | None, Sequence[str]], Table]:
    """Makes an opener for the registry. It has no use for a limit, since a column's type depends on all its rows."""

    def opened(file: ByteSource, limit: int | None, wanted: Sequence[str]) -> Table:
        _imported("pyarrow", file.name)
        table = open_file(file)
        table.wanted = wanted
        return table

    return opened


@_with_arrow
def open_parquet(file: ByteSource) -> Table:
    from blobflow.readers.formats.tables.sources.parquet.file import ParquetFile

    return ParquetFile(file)


@_with_arrow
def open_arrow(file: ByteSource) -> Table:
    from blobflow.readers.formats.tables.sources import arrow

    return arrow.open_arrow(file)


@_with_arrow
def open_csv(file: ByteSource) -> Table:
    from blobflow.readers.formats.tables.sources.csv_file import CsvFile

    return CsvFile(file)


@_with_arrow
def open_json_lines(file: ByteSource) -> Table:
    from blobflow.readers.formats.tables.sources.json_lines import JsonLines

    return JsonLines(file)


@_with_arrow
def open_json_array(file: ByteSource) -> Table:
    from blobflow.readers.formats.tables.sources import documents

    return documents.open_json_array(file)


@_with_arrow
def open_coco(file: ByteSource) -> Table:
    from blobflow.readers.formats.tables.sources import documents

    return documents.open_coco(file)


def open_hdf5(file: ByteSource, limit: int | None, wanted: Sequence[str]) -> Table:
    return Hdf5File(file, wanted, _imported("h5py", file.name))


def table_in_memory(source: Any, names: Sequence[str], beside: ByteSource, decodes_images: bool) -> Table | None:
    """Returns the store of a table or of lazy arrays that a program holds, or None for any other object.

    `names` are the fields to read, and paths in the table start beside the file `beside`.
    """
    name = f"the {type(source).__name__}"
    if is_lazy(source):
        table = LazyArrays(name, {"": source}, names, beside)
        table.known_by_type = True
        return table
    if _is_a(source, "zarr", "Group"):
        source = dict(sorted(source.arrays()))
    # A mapping of another type may load each value that is looked at, as an open .npz does.
    if type(source) is dict or hasattr(source, "visititems"):
        arrays = flattened(source)
        wanted = (array for key, array in arrays.items() if _is_source_of(key, names))
        are_lazy = all(isinstance(key, str) for key in arrays) and any(map(is_lazy, wanted))
        return LazyArrays(name, arrays, names, beside) if are_lazy else None
    if _is_a(source, "datasets", "DatasetDict") or _is_a(source, "datasets", "IterableDatasetDict"):
        raise DataError(f"{name} holds splits of a data set: {listed(list(source))}", "give one of them")
    if _is_a(source, "datasets", "Dataset"):
        if not _has_plain_rows(source, names, decodes_images):
            return None
    elif not _is_a(source, "pandas", "DataFrame") and not _exports_table(source):
        return None
    _imported("pyarrow", name)
    from blobflow.readers.formats.tables.sources.frames import table_of

    return table_of(source, names, beside)


def _is_source_of(column: str, names: Sequence[str]) -> bool:
    """Whether a column gives any of these fields. With no names, all are read."""
    return not names or any(name == column or name.startswith(f"{column}.") for name in names)


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _exports_table(source: Any) -> bool:
    """A single column exports Arrow's stream too, but has no names of columns."""
    return hasattr(type(source), "__arrow_c_stream__") and any(
        hasattr(type(source), name) for name in ("schema", "columns")
    )


def _has_plain_rows(dataset: Any, names: Sequence[str], decodes_images: bool) -> bool:
    """Whether a Hugging Face data set's rows are what its table holds. Otherwise its own code must make them."""
    format = dataset.format
    is_own_type = type(dataset).__getitem__ is sys.modules["datasets"].Dataset.__getitem__
    if not is_own_type or format["type"] not in (None, "numpy", "torch") or format["format_kwargs"]:
        return False
    wanted = [feature for column, feature in dataset.features.items() if _is_source_of(column, names)]
    images = [f for f in wanted if type(f).__name__ == "Image" and f.decode and decodes_images]
    return len(images) <= 1 and all(_is_plain(feature) for feature in wanted if feature not in images)


def _is_plain(feature: Any) -> bool:
    if isinstance(feature, Mapping | list):
        return all(map(_is_plain, feature.values() if isinstance(feature, Mapping) else feature))
    if hasattr(feature, "feature"):
        return _is_plain(feature.feature)
    return type(feature).__name__ in _PLAIN_FEATURES or getattr(feature, "decode", True) is False
