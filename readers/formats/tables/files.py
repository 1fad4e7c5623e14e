"""Reads the files that a table's column of paths names. This imports Numba."""

import os
from pathlib import PureWindowsPath

import numpy as np

from blobflow.proto.errors import DataError, Error
from blobflow.readers.formats.images.image_folder import MOST_BYTES
from blobflow.readers.formats.tables.table import Table
from blobflow.readers.io import file_kernels
from blobflow.readers.io.byte_source import ByteSource, Unreachable, read_files
from blobflow.readers.stores.bytes_kernels import blank_strings, spans_of
from blobflow.runtime.ir.values import Array


def contents_of(table: Table, paths: Array) -> tuple[Array, dict[int, DataError]]:
    """Returns the bytes of the files at these paths, and by position the error for each that cannot be read."""
    assert table.file
    contents, left = _read_quickly(table.file, paths)
    errors: dict[int, DataError] = {}
    files: dict[int, ByteSource] = {}
    for i in left:
        try:
            files[i] = _file_at(table.file, os.fsdecode(paths[i]))
        except Error as error:  # the sandbox refuses it
            errors[i] = DataError(error.message, error.hint)
    for (i, file), result in zip(files.items(), read_files(list(files.values())), strict=True):
        if isinstance(result, Unreachable):
            raise result
        if isinstance(result, DataError):
            errors[i] = DataError(result.message, result.hint or "relative paths start at the table's folder")
        elif not result:
            errors[i] = DataError(f"{file.name} is empty")
        else:
            contents[i] = result
    return contents, errors


def _file_at(table: ByteSource, path: str) -> ByteSource:
    """A path that was written on Windows has its backslashes replaced, unless a local file has just that name."""
    if "\\" in path and not (table.open_folder and os.path.lexists(table.open_folder / path)):
        path = PureWindowsPath(path).as_posix()
    return table.beside(path)


def _read_quickly(table: ByteSource, paths: Array) -> tuple[Array, list[int]]:
    """Reads local files in a kernel. Returns the contents, and the positions of the files that are still to be read."""
    if table.open_folder is None or b"\0" in b"".join(paths.tolist()):
        return np.full(len(paths), b"", object), list(range(len(paths)))
    try:
        folder = os.open(table.open_folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise DataError(f"cannot read the folder of {table.name}: {error.strerror}") from error
    try:
        return _read_in(folder, paths)
    finally:
        os.close(folder)


def _read_in(folder: int, paths: Array) -> tuple[Array, list[int]]:
    names, sizes = spans_of(paths)["address"].copy(), np.empty(len(paths), np.int64)  # `bytes` end in a zero
    file_kernels.measure(folder, names, sizes)
    sizes[(sizes < 0) | (sizes > MOST_BYTES)] = 0
    contents, targets = blank_strings(sizes)
    left, row = [], 0
    while (row := file_kernels.read(folder, names, targets, sizes, row, len(paths))) < len(paths):
        left.append(row)
        row += 1
    return contents, left
