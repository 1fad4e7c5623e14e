"""Writes the output file of `blobflow run -o`: an .npz, .csv or .jsonl."""

import contextlib
import os
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.proto.files import check_writable, write_whole, writing
from blobflow.proto.tensors import STRING, string_array
from blobflow.runtime.devices import CPU, move
from blobflow.runtime.ir.values import Array, Checked, LoDTensor, TensorList, Value, offsets_of
from blobflow.tools.output.lines import Csv, json_lines

CHUNK_BYTES = 1 << 20
SUFFIXES = (".csv", ".jsonl", ".npz")


class Spools(contextlib.ExitStack):
    """Named, append-only byte streams on disk.

    If `lasting` is a folder, they are files in it, and a later process can resume from any `mark()`. Otherwise they are
    anonymous temporary files, so a killed job leaves nothing behind.
    """

    def __init__(self, output: Path, lasting: Path | None) -> None:
        super().__init__()
        self._output, self._lasting = output, lasting
        self._files: dict[str, IO[bytes]] = {}
        self.sizes: dict[str, int] = {}

    def append(self, name: str, data: bytes | memoryview, lasts: bool = True) -> None:
        with writing(self._output):
            self._file(name, lasts).write(data)
        self.sizes[name] = self.sizes.get(name, 0) + len(data)

    def rewound(self, name: str) -> IO[bytes]:
        file = self._file(name, False)
        file.seek(0)
        return file

    def chunks(self, name: str, size: int = CHUNK_BYTES) -> Iterator[bytes]:
        file = self.rewound(name)
        return iter(lambda: file.read(size), b"")

    def mark(self) -> dict[str, int]:
        """Syncs the spools to disk, and returns their sizes for `resume_from`."""
        with writing(self._output):
            for file in self._files.values():
                file.flush()
                os.fsync(file.fileno())
        return dict(self.sizes)

    def resume_from(self, mark: Mapping[str, int]) -> None:
        """Reopens the spool files, and truncates them to their sizes at `mark`."""
        assert self._lasting
        self.sizes = dict(mark)
        for name, size in mark.items():
            path = self._lasting / name
            if not path.is_file() or path.stat().st_size < size:
                raise DataError(f"{path}, which held earlier batches, is missing or cut short")
            self._file(name, True)

    def _file(self, name: str, lasts: bool) -> IO[bytes]:
        if name not in self._files:
            file: IO[bytes]
            if self._lasting and lasts:
                self._lasting.mkdir(0o700, exist_ok=True)  # private, since the output may be
                file = open(self._lasting / name, "a+b")  # noqa: SIM115
                file.truncate(self.sizes.get(name, 0))
            else:
                file = tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(self._output)))  # noqa: SIM115
            self.callback(_discard, file)
            self._files[name] = file
        return self._files[name]


def _discard(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # on a full disk, closing fails just as the write did
        file.close()


@dataclass
class _Column:
    """One blob's values. Samples that turn out to differ in shape are saved flat, with `<name>.shapes`.

    Whatever grows with the batches is in a spool: `data`, `shapes`, strings' `lengths`, and those of each LoD level.
    """

    number: int
    dtype: str
    shape: list[int] | None = None  # the first sample's shape
    samples: int = 0
    levels: int = 0
    ragged: bool = False
    whole: bool = False
    longest: int = 0  # the longest string of a `str` column, in characters


class Npz:
    suffix = ".npz"

    def __init__(self, output: Path, spools: Spools) -> None:
        self.output, self._spools = output, spools
        self._columns: dict[str, _Column] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def add(self, name: str, value: Value, way: str) -> None:
        """Adds a blob's value. `way` is "rows" to concatenate values, "samples" to stack them, or "whole" for one."""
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

    def add_rows(self, columns: Mapping[str, Value]) -> None:
        """Adds host columns that have a row for each record. Columns of `str` are saved as Unicode arrays."""
        for name, value in columns.items():
            if isinstance(value, np.ndarray) and value.dtype == STRING and isinstance(next(value.flat, b""), str):
                column = self._columns.setdefault(name, _Column(len(self._columns), "str", list(value.shape[1:])))
                texts = value.reshape(-1).tolist()
                lengths = np.fromiter(map(len, texts), np.int64, len(texts))
                column.samples, column.longest = column.samples + len(value), max(column.longest, int(lengths.max()))
                self._append(column, "lengths", lengths)
                self._append(column, "data", np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), "<u4"))
            else:
                self.add(name, value, "rows")

    def mark(self) -> Any:
        """Syncs what has been added to disk, and returns a JSON-compatible position for `resume_from`."""
        return [self._spools.mark(), {name: asdict(column) for name, column in self._columns.items()}]

    def resume_from(self, mark: Any) -> None:
        sizes, columns = mark
        self._spools.resume_from(sizes)
        self._columns = {name: _Column(**fields) for name, fields in columns.items()}

    def save(self) -> list[dict[str, Any]]:
        """Writes the file atomically, and returns the name, dtype and shape of each array in it."""
        described = []
        with write_whole(self.output) as file, zipfile.ZipFile(file, "w") as archive:
            for name, column in self._columns.items():
                for key, dtype, shape, chunks in self._arrays(name, column):
                    if f"{key}.npy" in archive.NameToInfo:  # NumPy would load only one of them
                        raise DataError(f'two arrays of {self.output} would be named "{key}"', "rename one blob")
                    with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                        header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
                        np.lib.format.write_array_header_1_0(member, header)
                        member.writelines(chunks)
                    described.append({"name": key, "dtype": "str" if dtype.kind == "U" else dtype.name, "shape": shape})
        return described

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
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        self._spools.append(f"{column.number}.{part}", data, lasts=not column.whole)

    def _chunks(self, column: _Column, part: str, size: int = CHUNK_BYTES) -> Iterator[bytes]:
        return self._spools.chunks(f"{column.number}.{part}", size)

    def _integers(self, column: _Column, part: str) -> Array:
        return np.frombuffer(b"".join(self._chunks(column, part)), np.int64)

    def _padded_texts(self, column: _Column, width: int) -> Iterator[bytes]:
        characters = self._spools.rewound(f"{column.number}.data")
        for chunk in self._chunks(column, "lengths", 8 * max(1, CHUNK_BYTES // width)):
            lengths = np.frombuffer(chunk, np.int64)
            padded = np.zeros((len(lengths), width), "<u4")
            padded[np.arange(width) < lengths[:, None]] = np.frombuffer(characters.read(4 * lengths.sum()), "<u4")
            yield padded.tobytes()

    def _arrays(
        self, name: str, column: _Column
    ) -> Iterator[tuple[str, np.dtype[Any], tuple[int, ...], Iterable[bytes]]]:
        sample, extras = tuple(column.shape or ()), {}
        shape = sample if column.whole else (column.samples, *sample)
        if column.ragged:
            # Run-length encoded: a count, then a shape.
            runs = self._integers(column, "shapes").reshape(-1, 1 + len(sample))
            extras["shapes"] = runs[:, 1:].repeat(runs[:, 0], axis=0)
            shape = (int(extras["shapes"].prod(axis=1).sum()),)
        for level in range(column.levels):
            extras[f"lod{level}"] = offsets_of(self._integers(column, f"lod{level}"))
        if column.dtype == "str":
            width = max(column.longest, 1)
            yield name, np.dtype(f"<U{width}"), shape, self._padded_texts(column, width)
        elif column.dtype == STRING:  # as a string array, NumPy would pickle them or drop their trailing zeros
            extras["lengths"] = self._integers(column, "lengths").reshape(shape)
            size = self._spools.sizes.get(f"{column.number}.data", 0)
            yield name, np.dtype(np.uint8), (size,), self._chunks(column, "data")
        else:
            yield name, np.dtype(column.dtype), shape, self._chunks(column, "data")
        for suffix, array in extras.items():
            yield f"{name}.{suffix}", array.dtype, array.shape, [array.tobytes()]


class Lines:
    """Writes a .csv or .jsonl. It has the interface of Npz, but accepts only rows."""

    def __init__(self, output: Path, spools: Spools) -> None:
        self.output, self.suffix, self._spools = output, output.suffix.lower(), spools
        self._csv, self._rows = Csv(), 0

    @property
    def begun(self) -> bool:
        return bool(self._spools.sizes)

    def add_rows(self, columns: Mapping[str, Checked]) -> None:
        self._spools.append("text", self._csv.lines(columns) if self.suffix == ".csv" else json_lines(columns))
        self._rows += len(next(iter(columns.values())))

    def mark(self) -> Any:
        return [self._spools.mark(), self._csv.shapes, self._rows]

    def resume_from(self, mark: Any) -> None:
        sizes, self._csv.shapes, self._rows = mark
        self._spools.resume_from(sizes)

    def save(self) -> list[dict[str, Any]]:
        with write_whole(self.output) as file:
            file.writelines(self._spools.chunks("text"))
        return [{"name": str(self.output), "rows": self._rows}]


Results: TypeAlias = Npz | Lines


@contextlib.contextmanager
def open_results(output: Path, lasting: Path | None = None) -> Iterator[Results]:
    """Opens a writer for `output`, failing at once if the path is not writable. The file appears only at `save`."""
    check_writable(output)
    with Spools(output, lasting) as spools:
        yield Npz(output, spools) if output.suffix.lower() == ".npz" else Lines(output, spools)
