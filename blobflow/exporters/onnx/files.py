"""Writes an ONNX model atomically, with its weights in a second file if they do not fit in one message."""

import glob
import itertools
import mmap
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from blobflow.proto.files import write_whole, writing
from blobflow.runtime.ir.values import Array

MOST_BYTES = (1 << 31) - (1 << 20)  # protobuf's limit, less room for the initializers' names and shapes
_LEAST_EXTERNAL_BYTES = 1024  # shape inference reads small constants, and only from the message
_ALIGNMENT = 4096  # lets a reader map the weights


def write_model(model: onnx.ModelProto, weights: Mapping[str, Array], path: Path) -> None:
    """Adds the weights to the model, and writes it.

    External weights go to a file that does not exist yet, and the earlier model's are removed last. So at every moment,
    the model at `path` finds its own weights.
    """
    target = Path(os.path.realpath(path))
    with writing(path):
        earlier = _weight_files_of(target)
    names = (f"{target.name}{f'.{number}' if number else ''}.data" for number in itertools.count())
    data = next(itertools.filterfalse(os.path.lexists, map(target.with_name, names)))
    is_large = model.ByteSize() + sum(array.nbytes for array in weights.values()) > MOST_BYTES
    external = {
        name: array
        for name, array in weights.items()
        if is_large and array.nbytes >= _LEAST_EXTERNAL_BYTES and not array.dtype.hasobject
    }
    model.graph.initializer.extend(
        numpy_helper.from_array(x, name) for name, x in weights.items() if name not in external
    )
    if external:
        _write_weights(model, external, data)
    try:
        with write_whole(path) as file:
            file.write(model.SerializeToString())
    except BaseException:
        if external and data not in _weight_files_of(target):
            data.unlink(missing_ok=True)
        raise
    with writing(path):
        for old in earlier:
            old.unlink(missing_ok=True)


def _write_weights(model: onnx.ModelProto, weights: Mapping[str, Array], path: Path) -> None:
    with write_whole(path) as file:
        for name, array in weights.items():
            file.write(bytes(-file.tell() % _ALIGNMENT))
            tensor = model.graph.initializer.add(name=name, dims=array.shape, data_location=onnx.TensorProto.EXTERNAL)
            tensor.data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
            for key, value in {"location": path.name, "offset": file.tell(), "length": array.nbytes}.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data)


def _weight_files_of(model: Path) -> list[Path]:
    """The files beside a model that have its name before .data, and that it mentions."""
    files = list(model.parent.glob(f"{glob.escape(model.name)}*.data"))
    if not (files and model.is_file() and model.stat().st_size):
        return []
    with open(model, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return [path for path in files if content.find(os.fsencode(path.name)) >= 0]
