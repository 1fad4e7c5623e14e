"""Joins a run's batches into an .npz. They wait on disk, so a data set need not fit in memory."""

import contextlib
import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.proto.tensors import STRING, string_array
from blobflow.runtime.devices import CPU, move
from blobflow.runtime.values import Array, LoDTensor, TensorList, Value, offsets_of


@dataclass
class _Column:
    """One blob's values. Samples that turn out to differ in shape are saved flat, with `<name>.shapes`.

    Whatever grows with the batches is in a spool: `data`, `shapes`, strings' `lengths`, and those of each LoD level.
    """

    number: int
    dtype: str
    shape: list[int] | None = None  # of the first sample
    samples: int = 0
    levels: int = 0
    ragged: bool = False
    whole: bool = False
    sizes: dict[str, int] = field(default_factory=dict)  # of its spools, in bytes


class Results(contextlib.ExitStack):
    """With `lasting`, the spools are files in the folder, and a later process can go on from any `mark()`."""

    def __init__(self, folder: Path, lasting: bool = False) -> None:
        super().__init__()
        self._folder, self._lasting = folder, lasting
        self._columns: dict[str, _Column] = {}
        self._spools: dict[str, IO[bytes]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def add(self, name: str, value: Value, way: str) -> None:
        """`way` is "rows" to join along the first dimension, "samples" to stack, or "whole" for the only value."""
        value = string_array([value]).reshape(()) if isinstance(value, bytes) else move(value, CPU)
        if name not in self._columns:
            self._columns[name] = _Column(len(self._columns), value.dtype.name)
        column = self._columns[name]
        if value.dtype != column.dtype:
            raise DataError(f'cannot save "{name}" as one array: it was {column.dtype}, and is now {value.dtype}')
        if isinstance(value, TensorList):
            column.ragged = True
            for sample in value:
                self._add_samples(name, sample, sample.shape, 1)
            return
        if isinstance(value, LoDTensor):
            column.levels = len(value.lod)
            for level, offsets in enumerate(value.lod):
                self._append(column, f"lod{level}", np.diff(offsets).astype(np.int64))
            value, way = value.data, "rows"
        column.whole = way == "whole"
        if way == "rows" and value.ndim:
            self._add_samples(name, value, value.shape[1:], len(value))
        else:
            self._add_samples(name, value, value.shape, 1)

    def mark(self) -> str:
        """Puts what has been added on the disk, and describes it."""
        for spool in self._spools.values():
            spool.flush()
            os.fsync(spool.fileno())
        return json.dumps({name: asdict(column) for name, column in self._columns.items()})

    def go_on_from(self, mark: str) -> None:
        """Takes up the spools, without what was added after the mark."""
        self._columns = {name: _Column(**fields) for name, fields in json.loads(mark).items()}
        for name, column in self._columns.items():
            for part, size in column.sizes.items():
                path = self._folder / f"{column.number}.{part}"
                if not path.is_file() or path.stat().st_size < size:
                    raise DataError(f'{path}, which held the earlier batches of "{name}", is missing or cut short')
                self._spool(column, part)

    def write(self, file: IO[bytes]) -> list[str]:
        """Returns a line about each array."""
        lines = []
        with zipfile.ZipFile(file, "w") as archive:
            for name, column in self._columns.items():
                for key, dtype, shape, data in self._arrays(name, column):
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

    def _add_samples(self, name: str, data: Array, shape: tuple[int, ...], count: int) -> None:
        column = self._columns[name]
        if not column.samples:
            column.shape = list(shape)
        if not count:
            return
        assert column.shape is not None
        if len(shape) != len(column.shape):
            raise DataError(f'cannot save "{name}" as one array: its number of dimensions changes')
        column.ragged |= list(shape) != column.shape
        column.samples += count
        self._append(column, "shapes", np.array([count, *shape], np.int64))
        if data.dtype == STRING:
            self._append(column, "lengths", np.fromiter(map(len, data.flat), np.int64, data.size))
            data = np.frombuffer(b"".join(data.flat), np.uint8)
        self._append(column, "data", data)

    def _append(self, column: _Column, part: str, array: Array) -> None:
        self._spool(column, part).write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        column.sizes[part] = column.sizes.get(part, 0) + array.nbytes

    def _spool(self, column: _Column, part: str) -> IO[bytes]:
        name = f"{column.number}.{part}"
        if name not in self._spools:
            if self._lasting and not column.whole:
                self._folder.mkdir(exist_ok=True)
                spool = self.enter_context(open(self._folder / name, "a+b"))  # noqa: SIM115
                spool.truncate(column.sizes.get(part, 0))
            else:
                beside = self._folder.parent if self._lasting else self._folder
                spool = self.enter_context(tempfile.TemporaryFile(dir=beside))  # noqa: SIM115
            self._spools[name] = spool
        return self._spools[name]

    def _integers(self, column: _Column, part: str) -> Array:
        spool = self._spool(column, part)
        spool.seek(0)
        return np.frombuffer(spool.read(), np.int64)

    def _arrays(
        self, name: str, column: _Column
    ) -> Iterator[tuple[str, np.dtype[Any], tuple[int, ...], Array | IO[bytes]]]:
        sample, extras = tuple(column.shape or ()), {}
        shape = sample if column.whole else (column.samples, *sample)
        if column.ragged:
            runs = self._integers(column, "shapes").reshape(-1, 1 + len(sample))  # a count, and their shape
            extras["shapes"] = runs[:, 1:].repeat(runs[:, 0], axis=0)
            shape = (int(extras["shapes"].prod(axis=1).sum()),)
        for level in range(column.levels):
            extras[f"lod{level}"] = offsets_of(self._integers(column, f"lod{level}"))
        if column.dtype == STRING:  # NumPy would pickle them, or drop their trailing zeros
            extras["lengths"] = self._integers(column, "lengths").reshape(shape)
            yield name, np.dtype(np.uint8), (column.sizes.get("data", 0),), self._spool(column, "data")
        else:
            yield name, np.dtype(column.dtype), shape, self._spool(column, "data")
        for suffix, array in extras.items():
            yield f"{name}.{suffix}", array.dtype, array.shape, array
