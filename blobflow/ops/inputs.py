"""Converts and checks the arguments with which a `bf.ops` instance is called."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from blobflow.builder import calls
from blobflow.proto.errors import DataError, DTypeError, ShapeError, counted
from blobflow.proto.tensors import DATA_TYPES, STRING, dtype_name, string_array
from blobflow.runtime.devices import device_of, gpu_holding
from blobflow.runtime.ir.spec import DType, Kind
from blobflow.runtime.ir.values import Array, Checked, Handle, LoDTensor, Ragged, TensorList, Value
from blobflow.runtime.memory.blobs import snapshot
from blobflow.runtime.op.arguments import as_dtype
from blobflow.runtime.op.base import Elementwise, Operator, Port

_NUMERIC = frozenset(DATA_TYPES) - {STRING}
_TEXT = (bytes, bytearray, memoryview, str)


class InputSignature(NamedTuple):
    """An input's kind, dtype, rank and layout, which must stay as they were in the first call."""

    kind: Kind
    dtype: DType | None
    rank: int | None  # including the batch dimension
    layout: str

    @classmethod
    def of(cls, value: Value, layout: str) -> "InputSignature":
        if isinstance(value, Handle | bytes):
            return cls(Kind.BYTES if isinstance(value, bytes) else value.spec.kind, None, None, "")
        if isinstance(value, TensorList):
            return cls(Kind.TENSOR, value.dtype, value.shapes.shape[1] + 1, layout)
        return cls(Kind.TENSOR, value.dtype, (value.data if isinstance(value, LoDTensor) else value).ndim, layout)

    @property
    def is_batch(self) -> bool:
        """Whether the input is a batch. It is a single sample if its layout has a letter for every dimension."""
        return bool(self.rank) and len(self.layout) != self.rank

    def check_layout(self, name: str) -> None:
        if self.layout and len(self.layout) not in (self.rank, (self.rank or 0) - 1):
            raise ShapeError(
                f'{name} has {counted(self.rank or 0, "dimension")}, which the layout "{self.layout}" does not fit',
                "a layout has a letter for each dimension of one sample",
            )

    def check_like(self, first: "InputSignature", name: str) -> None:
        shown = zip(("kind", "dtype", "rank", "layout"), first._shown(), self._shown(), strict=True)
        changes = [f"its {what} was {was} and is now {now}" for what, was, now in shown if was != now]
        if changes:
            error = DTypeError if self[:2] != first[:2] else ShapeError
            raise error(
                f"{name} has changed since the first call: {'; '.join(changes[: 1 if self.kind != first.kind else 3])}",
                "convert the input, or make another instance for it",
            )

    def _shown(self) -> tuple[str, ...]:
        return self.kind, dtype_name(self.dtype), str(self.rank), f'"{self.layout}"'


class InputConverter:
    """Converts the inputs of one instance, and refuses those that are on a device where it cannot take them."""

    def __init__(self, kind: type[Operator], ports: Sequence[Port], device: str) -> None:
        self._kind, self._ports, self._device = kind, ports, device

    def values(self, inputs: Sequence[Any], fixed: Sequence[InputSignature] | None) -> list[Checked]:
        numbers = [i for i, given in enumerate(inputs) if calls.is_python_numbers(given)]
        values = [None if i in numbers else self._value(port, inputs[i]) for i, port in enumerate(self._ports)]
        if numbers:  # numbers take the other inputs' dtype, or else their own from the first call
            dtypes = calls.dtypes_by_group(self._ports, (getattr(value, "dtype", None) for value in values))
            for i in numbers:
                port, signature = self._ports[i], fixed[i] if fixed else None
                dtype = dtypes.get(port.like or port.name, signature and signature.dtype)
                is_empty = not isinstance(inputs[i], int | float) and not len(inputs[i])
                values[i] = (
                    self._empty(port, signature, dtype) if is_empty else calls.typed_numbers(inputs[i], port, dtype)
                )
        return values

    def _takes_lists(self, port: Port) -> bool:
        return port.ragged or issubclass(self._kind, Elementwise)

    def _empty(self, port: Port, signature: InputSignature | None, dtype: DType | None) -> Value:
        if signature is None or not signature.rank:
            raise DataError(f"{port.name} is an empty list, which has no dtype or rank", "give an array of no rows")
        if signature.rank > 1 and self._takes_lists(port):
            return TensorList(np.empty(0, dtype), np.empty((0, signature.rank - 1), np.int64))
        return np.empty((0,) * signature.rank, dtype)

    def _value(self, port: Port, given: Any) -> Checked:
        if isinstance(given, Handle):
            given.exposed = True
            return given
        if given is None:
            raise DataError(f"{port.name} is None")
        if isinstance(given, Ragged):
            return given.holding(self._array(port, given.data))
        if isinstance(given, _TEXT) and Kind.BYTES not in port.kinds and port.kinds:
            return string_array([snapshot(given)]).reshape(())
        if not isinstance(given, list | tuple):
            return self._array(port, given)
        if not all(isinstance(item, _TEXT) for item in given):
            return self._batch(port, given)
        strings = snapshot(given)
        if not port.dtypes or STRING in port.dtypes:
            return strings
        return self._batch(port, [np.frombuffer(string, np.uint8) for string in strings])

    def _array(self, port: Port, given: Any) -> Checked:
        if type(given) is np.ndarray and given.dtype in _NUMERIC and given.flags.c_contiguous and self._kind.pure:
            return given.view()  # a new view, since the run may mark it read-only
        if gpu := gpu_holding(given):
            calls.check_input_device(self._kind, port, self._device, gpu.name, "copy it there first")
            if self._reads_only_shape(port):
                return _shape_only(given.shape, as_dtype(given.dtype))
        return snapshot(given)

    def _reads_only_shape(self, port: Port) -> bool:
        return port.anywhere and self._kind.describes_input

    def _batch(self, port: Port, given: Sequence[Any]) -> Checked:
        """Converts a list of samples to a batch: ragged if the port takes that or the shapes differ, else stacked."""
        samples = [self._array(port, sample) for sample in given]
        for i, sample in enumerate(samples):
            if isinstance(sample, bytes | Ragged):
                raise DataError(f"sample {i} of {port.name} is {type(sample).__name__}, and not an array")
            if _traits(sample) != _traits(samples[0]):
                found, first = ("{} of rank {} on {}".format(*_traits(x)) for x in (sample, samples[0]))
                raise DataError(f"sample {i} of {port.name} is {found}, but sample 0 is {first}")
        shapes = np.array([sample.shape for sample in samples], np.int64)
        if self._reads_only_shape(port) and samples[0].ndim:
            return TensorList(_shape_only([sum(map(math.prod, shapes.tolist()))], samples[0].dtype), shapes)
        with device_of(samples[0]).computing():
            batch = TensorList.of(samples)
        if samples[0].ndim and self._takes_lists(port) or (shapes != shapes[0]).any():
            return batch
        return batch.data.reshape(len(samples), *samples[0].shape)


def _traits(sample: Array) -> tuple[str, int, str]:
    return dtype_name(sample.dtype), sample.ndim, device_of(sample).name


def _shape_only(shape: Sequence[int], dtype: DType) -> Array:
    """A host array with no memory behind it, so that asking for a shape neither copies nor waits."""
    return np.broadcast_to(np.zeros((), dtype), tuple(shape))
