"""Converts a batch of a field to what a model's input takes, on the device where the batch is."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.proto.tensors import STRING
from blobflow.runtime.devices import device_of, move
from blobflow.runtime.ir.dims import Dim, is_concrete, product, shapes_conflict
from blobflow.runtime.ir.spec import DType, Spec
from blobflow.runtime.ir.values import Array, Checked, LoDTensor, Ragged, TensorList


@dataclass(frozen=True)
class InputFormat:
    """One way to feed a field to an input: convert the dtype, normalise, transpose, and reshape."""

    field: str
    dtype: DType
    shape: tuple[Dim, ...]  # one record's shape as it is fed. With `lod_level`, the shape of one row of its sequence.
    statistics: tuple[Array, Array] | None = None  # the mean and std to normalise with
    axes: tuple[int, ...] | None = None
    lod_level: int = 0

    @property
    def varies(self) -> bool:
        """Whether records differ in shape, and so cannot share a batch."""
        return not is_concrete(self.shape)

    def spec(self, batch: Dim) -> Spec:
        return Spec((None if self.lod_level else batch, *self.shape), self.dtype, lod_level=self.lod_level)

    def feed(self, value: Checked, first: int, stop: int, padded: int) -> Checked:
        """Converts records `first` to `stop`, repeating the last one to make `padded` records."""
        data = value.data if isinstance(value, Ragged) else value
        device = device_of(data)
        with device.computing():
            if self.lod_level:
                sequences = _sequences(value, first, stop, self.lod_level)
                return sequences.holding(self._converted(sequences.data).reshape(-1, *self.shape))
            if isinstance(value, Ragged):
                array = value[first]
                array = array.reshape(1, *array.shape)
            else:
                array = value if stop - first == len(value) else value[first:stop]
            if len(array) < padded:
                array = array[move(np.minimum(np.arange(padded), len(array) - 1), device)]
            array = self._converted(array)
            array = array.transpose(self.axes) if self.axes else array
            return array if self.varies else array.reshape(len(array), *self.shape)

    def _converted(self, array: Array) -> Array:
        if self.dtype.kind in "iu" and array.size and not np.can_cast(array.dtype, self.dtype):
            for extreme in (int(array.min()), int(array.max())):
                if not np.iinfo(self.dtype).min <= extreme <= np.iinfo(self.dtype).max:
                    raise DataError(f'field "{self.field}" holds {extreme}, but the model takes {self.dtype}')
        array = array if array.dtype == self.dtype else array.astype(self.dtype)
        if self.statistics:
            mean, std = (move(values, device_of(array)) for values in self.statistics)
            array = (array - mean) / std
        return array


def _sequences(value: Checked, first: int, stop: int, levels: int) -> LoDTensor:
    if isinstance(value, LoDTensor):
        return value.part(first, stop)
    if not isinstance(value, TensorList):
        shape = value.shape[1:] + (1,) * (levels + 1 - value.ndim)
        value = TensorList(value.reshape(-1), np.tile(shape, (len(value), 1)))
    samples: TensorList = value.part(first, stop)
    return samples.as_lod(levels)


def dtypes_for(field: Spec, wanted: Spec) -> list[DType]:
    """Returns the dtypes that the field may be converted to. Floats are never converted to integers."""
    if wanted.dtype is None:
        return list(dict.fromkeys([field.dtype, *[np.dtype(np.float32)] * (field.dtype != STRING)]))
    convertible = STRING not in (field.dtype, wanted.dtype) and (
        wanted.dtype.kind == "f" or (wanted.dtype.kind in "iu" and field.dtype.kind in "biu")
    )
    return [wanted.dtype if convertible else field.dtype]


def formats_of(name: str, field: Spec, wanted: Spec) -> list[InputFormat]:
    """Returns the InputFormats in which a field might fit an input, the likeliest first."""
    dtypes, dims = dtypes_for(field, wanted), field.shape[1:]
    if levels := wanted.lod_level:
        row, stated = dims if field.lod_level else dims[levels:], (wanted.shape or ())[1:]
        same = is_concrete(stated) and product(row) == product(stated)
        rows = [stated] if wanted.shape and same else [row, (*row, 1)]
        return [InputFormat(name, dtype, row, lod_level=levels) for row in rows for dtype in dtypes]
    dims = (None, *dims) if field.lod_level else dims
    formats = [InputFormat(name, dtype, shape, None, axes) for shape, axes in _shapes(dims, wanted) for dtype in dtypes]
    return likeliest_first(formats, wanted)


def likeliest_first(formats: list[InputFormat], wanted: Spec) -> list[InputFormat]:
    """Sorts formats that conflict with the input's shape last. They stay, as that shape may be only an example."""
    return sorted(
        formats, key=lambda input_format: bool(wanted.shape) and shapes_conflict(input_format.shape, wanted.shape[1:])
    )


def _shapes(dims: tuple[Any, ...], wanted: Spec) -> Iterator[tuple[tuple[Dim, ...], tuple[int, ...] | None]]:
    yield dims, None
    if len(dims) == 3:  # an image whose channel axis is at the other end
        if dims[2] in (1, 3, 4):
            yield (dims[2], *dims[:2]), (0, 3, 1, 2)
        if dims[0] in (1, 3, 4):
            yield (*dims[1:], dims[0]), (0, 2, 3, 1)
    if not is_concrete(dims):
        return
    stated: Any = (wanted.shape or ())[1:]
    if len(dims) == 1 and stated and is_concrete(stated) and product(stated) == dims[0]:
        yield stated, None
    yield from ((shape, None) for shape in [(1, *dims), (*dims, 1), tuple(dim for dim in dims if dim != 1)])
    if len(dims) > 1:
        yield (product(dims),), None
