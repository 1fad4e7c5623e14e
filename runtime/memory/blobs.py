"""Values on their way in and out of a workspace, and their descriptions.

A value never changes once it is in a blob: kernels do not write to their inputs, and users get copies.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.proto.tensors import STRING, string_array
from blobflow.runtime.devices import CPU, Gpu, device_of, gpu_holding, move
from blobflow.runtime.ir.spec import SMALL, Kind, Spec
from blobflow.runtime.ir.values import Array, Checked, Handle, LoDTensor, Ragged, TensorList, Value
from blobflow.runtime.memory.coercion import as_bytes, blob_array, blob_dtype


def snapshot(value: Any, lod: Sequence[Sequence[int]] | None = None, wait: bool = True) -> Checked:
    """A blob's value for what a user gives, which later changes to the original do not reach.

    Without `wait`, that holds for a GPU array's changes on the caller's current stream; see `Gpu.adopt`.
    """
    if lod is not None and len(lod):
        rows = snapshot(value, wait=wait)
        if isinstance(rows, bytes | Ragged):
            raise DataError("lod goes with a dense array of rows")
        return LoDTensor.checked(rows, lod)
    if isinstance(value, (bytes, bytearray, memoryview, str)):
        return as_bytes(value, "strict")
    if isinstance(value, Ragged):
        return value.holding(snapshot(value.data, wait=wait))
    if isinstance(value, (list, tuple)) and value and set(map(type, value)) == {bytes}:
        return freeze(string_array(value))
    if gpu := gpu_holding(value):
        return _adopted(gpu, value, wait)
    return freeze(np.array(blob_array(value, "strict"), order="C"))


def _adopted(gpu: Gpu, foreign: Any, wait: bool) -> Array:
    """A copy of any library's GPU array. One whose dtype must change goes through the host, which checks its values."""
    array = gpu.adopt(foreign, wait)
    return array if blob_dtype(array.dtype) == array.dtype else gpu.upload(blob_array(gpu.download(array)))


def freeze(value: object) -> Checked:
    """Marks a host array as one that stays, which lets a GPU keep its copy of it."""
    if type(value) is np.ndarray:
        value.setflags(False)  # type: ignore[call-arg]  # `write=False` takes twice as long
    return value


def host_copy(value: Value) -> Checked:
    """The value in host memory that nothing else refers to."""
    if isinstance(value, Ragged):
        return value.holding(host_copy(value.data))
    return value.copy() if isinstance(value, np.ndarray) else move(value, CPU)


def spec_of(value: Value, with_value: bool = False) -> Spec:
    if isinstance(value, Handle):
        return value.spec
    if isinstance(value, bytes):
        return Spec(kind=Kind.BYTES)
    if isinstance(value, LoDTensor):
        return spec_of(value.data).but(lod_level=len(value.lod))
    if isinstance(value, TensorList):
        shape = (len(value), *[None] * value.shapes.shape[1])
        return spec_of(value.data).but(shape=shape, ragged=True)
    elements = tuple(value.reshape(-1).tolist()) if with_value and _is_small_on_host(value) else None
    return Spec(value.shape, value.dtype, device=device_of(value).name, value=elements)


def signature_of(value: Checked, with_value: bool = False) -> Hashable:
    """Equal for two values exactly when `spec_of` is, and much cheaper."""
    if type(value) is np.ndarray:
        if with_value and _is_small_on_host(value):
            return value.shape, value.dtype, value.tobytes()
        return value.shape, value.dtype
    if hasattr(value, "strides"):
        return value.shape, value.dtype, device_of(value)
    if isinstance(value, Handle):
        return value.signature  # type: ignore[no-any-return]
    if isinstance(value, LoDTensor):
        return signature_of(value.data), len(value.lod)
    if isinstance(value, TensorList):
        return value.shapes.shape, value.dtype, device_of(value.data).name, TensorList
    return type(value).__name__


def _is_small_on_host(array: Array) -> bool:
    return isinstance(array, np.ndarray) and array.size <= SMALL and array.dtype != STRING
