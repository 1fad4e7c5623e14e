"""Reads a program's weights, from one file of them all or from a file for each."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import numpy as np
from google.protobuf.message import DecodeError

from blobflow.importers.imported_model import MissingWeights
from blobflow.importers.paddle.finding import PaddleFiles
from blobflow.importers.paddle.variables import dtype_for
from blobflow.proto.errors import DataError, Error, counted
from blobflow.proto.paddle_pb2 import TensorDesc
from blobflow.readers.io.mapping import opened
from blobflow.runtime.ir.dims import check_rank, check_size, product, shapes_conflict
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array, Checked, LoDTensor, Value
from blobflow.runtime.memory.blobs import spec_of
from blobflow.runtime.system.sandbox import PathSandbox


def read_weights(files: PaddleFiles, saved: Mapping[str, Spec | None]) -> dict[str, Value]:
    """Reads the weights. `saved` lists every saved variable, with the Spec that it must have if the net reads it."""
    names = sorted(saved, key=str.encode)
    file = files.weights
    if file is not None and file.name not in saved:  # else it holds just the variable of that name
        return _read_file(file, {name: saved[name] for name in names})
    folder, weights = PathSandbox(files.program.parent, sealed=True), dict[str, Value]()
    for name in names:
        path = folder.to_read(name)
        if not os.path.isfile(path):
            combined = files.program.name.replace("model", "params")
            if files.program.suffix in (".pdmodel", ".json") or combined == files.program.name:
                combined = files.program.with_suffix(".pdiparams").name
            raise MissingWeights(
                f'{files.program} needs the variable "{name}", but neither {combined} nor a file of that name is there'
            )
        weights |= _read_file(path, {name: saved[name]})
    return weights


def _read_file(path: Path, saved: Mapping[str, Spec | None]) -> dict[str, Value]:
    weights = {}
    with opened(path, str(path)) as stream:
        file = _Source(stream)
        for name, declared in saved.items():
            try:
                weights[name] = _as_declared(name, _record(file), declared)
                _check(spec_of(weights[name]), declared)
            except Error as error:
                raise DataError(f'{path}, variable "{name}": {error.message}') from None
        if file.left:
            after = f'after its last variable, "{max(saved, key=str.encode)}"' if saved else "but there is no weight"
            raise DataError(f"{path} has {counted(file.left, 'byte')} {after}", "it may belong to another program")
    return weights


def _as_declared(name: str, weight: Checked, declared: Spec | None) -> Checked:
    """Paddle's quantizers save int8 weights that the program declares as floats, and scales of another rank."""
    if declared is None or not isinstance(weight, np.ndarray):
        return weight
    if "scale" in name and declared.is_concrete and len(declared.shape) <= 1 and weight.size == product(declared.shape):
        weight = weight.reshape(declared.shape)
    return weight.astype(np.float32) if (weight.dtype, declared.dtype) == (np.int8, np.float32) else weight


def _check(found: Spec, declared: Spec | None) -> None:
    """Checks a weight against its declaration, on which the translation has relied."""
    if declared is not None and (found.dtype != declared.dtype or shapes_conflict(found.shape, declared.shape)):
        raise DataError(f"it is {found}, but the program declares {declared}")


class _Source:
    """A bounds-checked file reader, which never reads or allocates more than the file holds."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.left = file, os.fstat(file.fileno()).st_size

    def array(self, count: int, dtype: np.dtype[np.generic] | str, what: str) -> Array:
        size = count * np.dtype(dtype).itemsize
        if not 0 <= size <= self.left:
            raise DataError(
                f"the file is cut short or damaged: its {what} needs {size} bytes, but {self.left} are left"
            )
        array = np.empty(count, dtype)
        if self._file.readinto(array.view(np.uint8)) != size:  # type: ignore[attr-defined]
            raise DataError("the file became shorter while it was read")
        self.left -= size
        return array

    def number(self, dtype: str) -> int:
        return int(self.array(1, dtype, "header")[0])

    def version(self) -> None:
        if version := self.number("<u4"):
            raise DataError(f"the file is damaged or of another format: a tensor's version is {version}, not 0")


def _record(file: _Source) -> Value:
    file.version()
    levels = file.number("<u8")
    check_rank(levels)
    lod = [file.array(file.number("<u8"), "u1", "LoD") for _ in range(levels)]
    file.version()
    try:
        described = TensorDesc.FromString(file.array(file.number("<i4"), "u1", "descriptor").tobytes())
    except DecodeError:
        raise DataError("the file is damaged: the descriptor is not a TensorDesc") from None
    dims, dtype = list(described.dims), dtype_for(described.data_type)
    if min(dims, default=0) < 0 or any(len(level) % 8 for level in lod):
        raise DataError(f"the file is damaged: the dims {dims} or the LoD cannot be a tensor's")
    check_size(dims)
    array = file.array(math.prod(dims), dtype.newbyteorder("<"), "data").astype(dtype, copy=False)
    array = array.view(dtype.type).reshape(dims)  # a launch takes only NumPy's own dtype objects as they are
    return LoDTensor.checked(array, [level.view("<i8").tolist() for level in lod]) if lod else array
