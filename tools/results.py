"""Joins a run's batches into an .npz. They wait on disk, so a data set need not fit in memory."""

import contextlib
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.proto.tensors import STRING, string_array
from blobflow.runtime.devices import CPU, move
from blobflow.runtime.values import Array, LoDTensor, TensorList, Value, offsets_of


class _Column:
    """One blob's values. Samples that turn out to differ in shape are saved flat, with `<name>.shapes`."""

    def __init__(self, spool: IO[bytes], dtype: np.dtype[Any]) -> None:
        self.spool, self.dtype = spool, dtype
        self.runs: list[list[Any]] = []  # [a sample's shape, how many in a row have it]
        self.lengths: list[Array] = []  # of strings
        self.sequences: list[list[Array]] = []  # for each batch, the lengths at each LoD level
        self.ragged = self.whole = False

    def add(self, data: Array, shape: tuple[int, ...], count: int) -> None:
        if data.dtype == STRING:
            self.lengths.append(np.fromiter(map(len, data.flat), np.int64, data.size))
            self.spool.writelines(data.flat)
        else:
            self.spool.write(np.ascontiguousarray(data).reshape(-1).view(np.uint8).data)
        if self.runs and self.runs[-1][0] == shape:
            self.runs[-1][1] += count
        elif count or not self.runs:
            self.runs.append([shape, count])


class Results(contextlib.ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._columns: dict[str, _Column] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def add(self, name: str, value: Value, way: str) -> None:
        """`way` is "rows" to join along the first dimension, "samples" to stack, or "whole" for the only value."""
        value = string_array([value]).reshape(()) if isinstance(value, bytes) else move(value, CPU)
        if name not in self._columns:
            spool = self.enter_context(tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
            self._columns[name] = _Column(spool, value.dtype)
        column = self._columns[name]
        if value.dtype != column.dtype:
            raise DataError(f'cannot save "{name}" as one array: it was {column.dtype}, and is now {value.dtype}')
        if isinstance(value, TensorList):
            column.ragged = True
            for sample in value:
                column.add(sample, sample.shape, 1)
            return
        if isinstance(value, LoDTensor):
            column.sequences.append([np.diff(level) for level in value.lod])
            value, way = value.data, "rows"
        column.whole = way == "whole"
        if way == "rows" and value.ndim:
            column.add(value, value.shape[1:], len(value))
        else:
            column.add(value, value.shape, 1)

    def write(self, file: IO[bytes]) -> list[str]:
        """Returns a line about each array."""
        lines = []
        with zipfile.ZipFile(file, "w") as archive:
            for name, column in self._columns.items():
                for key, dtype, shape, data in _arrays(name, column):
                    with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                        header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
                        np.lib.format.write_array_header_1_0(member, header)
                        if isinstance(data, np.ndarray):
                            member.write(data.tobytes())
                        else:
                            data.seek(0)
                            shutil.copyfileobj(data, member, 1 << 20)
                    lines.append(f"{key}  {dtype.name} {shape}")
        return lines


def _arrays(name: str, column: _Column) -> Iterator[tuple[str, np.dtype[Any], tuple[int, ...], Array | IO[bytes]]]:
    size, extras = column.spool.tell(), {}
    shapes, counts = zip(*column.runs, strict=True) if column.runs else (((),), (0,))
    shape = shapes[0] if column.whole else (sum(counts), *shapes[0])
    if column.ragged or len(shapes) > 1:
        if len(set(map(len, shapes))) > 1:
            raise DataError(f'cannot save "{name}" as one array: its number of dimensions changes')
        extras["shapes"] = np.array(shapes, np.int64).repeat(counts, axis=0)
        shape = (int(extras["shapes"].prod(axis=1).sum()),)
    for level, lengths in enumerate(zip(*column.sequences, strict=True)):
        extras[f"lod{level}"] = offsets_of(np.concatenate(lengths))
    if column.dtype == STRING:  # NumPy would pickle them, or drop their trailing zeros
        extras["lengths"] = np.concatenate([np.empty(0, np.int64), *column.lengths]).reshape(shape)
        yield name, np.dtype(np.uint8), (size,), column.spool
    else:
        yield name, column.dtype, shape, column.spool
    for suffix, array in extras.items():
        yield f"{name}.{suffix}", array.dtype, array.shape, array
