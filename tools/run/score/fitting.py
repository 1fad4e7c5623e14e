"""Converts a batch of a field to what a model's input takes, and finds the format and batch size by shape inference."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from blobflow.model.model import Model
from blobflow.proto.errors import DataError, Error, NetError, raise_all
from blobflow.proto.tensors import STRING
from blobflow.runtime.compile.graph import Graph
from blobflow.runtime.compile.passes.resolve import analyse_shapes, blob_specs
from blobflow.runtime.devices import device_of, move
from blobflow.runtime.ir.dims import Dim, is_concrete, product, shapes_conflict
from blobflow.runtime.ir.spec import DType, Kind, Spec
from blobflow.runtime.ir.values import Array, Checked, LoDTensor, Ragged, TensorList
from blobflow.runtime.system.sandbox import PathSandbox
from blobflow.workspace.inference import input_spec

_MOST_RECORDS = 8192  # the largest batch, at which Python's cost for each batch is already negligible
_BLOB_BYTES = {"cpu": 32 << 20, "gpu": 256 << 20}  # the budget for a batch's largest blob
_GUESSED_BYTES = 1 << 20  # the assumed size of a record in a blob whose size is unknown until run time
_SIZES_TRIED = 8


@dataclass(frozen=True)
class InputFormat:
    """One way to feed a field to an input: convert the dtype, normalise, transpose, and reshape."""

    field: str
    dtype: DType
    shape: tuple[Dim, ...]  # one record's shape as it is fed. With `lod_level`, the shape of one row of its sequence.
    statistics: tuple[Array, Array] | None = None  # the mean and std to normalise with
    axes: tuple[int, ...] | None = None
    lod_level: int = 0
    has_batch_axis: bool = True  # otherwise the input takes one record as it is

    @property
    def varies(self) -> bool:
        """Whether records differ in shape, and so cannot share a batch."""
        return not is_concrete(self.shape)

    def spec(self, batch: Dim) -> Spec:
        if not self.has_batch_axis:
            return Spec(self.shape, self.dtype)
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
            array = array if self.varies else array.reshape(len(array), *self.shape)
            return array if self.has_batch_axis else array.reshape(array.shape[1:])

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


@dataclass(frozen=True)
class Batching:
    size: int  # the batch size that the model runs with
    exact: bool  # the model accepts no other size, so the last batch is padded
    read: int  # the records that are read and written together
    # Whether each output has a row for each record. If not, `size` is 1 and the whole output is that record's.
    outputs: dict[str, bool]
    specs: dict[str, Spec]


class Fitting:
    """Chooses an InputFormat for each of a model's inputs, then the batching. `feeds` are constant inputs."""

    def __init__(self, model: Model, feeds: Mapping[str, Any], sandbox: PathSandbox) -> None:
        self._model, self._graph = model, Graph(model.net, sandbox)
        self._inferred: dict[object, dict[str, Spec]] = {}
        self._given = {**model.inputs, **{name: input_spec(value) for name, value in {**model.params, **feeds}.items()}}
        self.formats: dict[str, InputFormat] = {}
        self._rows = {n: spec.shape[0] for n, spec in model.inputs.items() if n not in feeds and _has_fixed_rows(spec)}

    def _stated(self, formats: Mapping[str, InputFormat]) -> Dim:
        """Returns the batch size that the model's inputs declare, or "N"."""
        return next(iter(self._rows.values()), "N") if all(f.has_batch_axis for f in formats.values()) else 1

    def _infer(self, formats: Mapping[str, InputFormat], batch: Dim) -> dict[str, Spec]:
        key = tuple((name, input_format.spec(batch)) for name, input_format in formats.items())
        if key not in self._inferred:
            given = self._given | dict(key)
            analysis = analyse_shapes(self._graph, given, None)
            raise_all(analysis.errors)
            self._inferred[key] = given | blob_specs(self._graph, analysis)
        return self._inferred[key]

    def problem(self, name: str, input_format: InputFormat) -> Error | None:
        """Returns the error that the model raises for this format with those chosen so far, or None if it fits."""
        try:
            self._infer(formats := {**self.formats, name: input_format}, self._stated(formats))
        except Error as error:
            return error
        return None

    def choose(self, name: str, formats: Sequence[InputFormat], hint: str) -> InputFormat:
        wanted = self._model.inputs[name].shape
        fitting = [f for f in formats if wanted and not (f.lod_level or shapes_conflict(f.shape, wanted))]
        single = [replace(input_format, has_batch_axis=False) for input_format in fitting]
        # An input of (3, H, W) is one picture, and not a batch of three.
        for input_format in [*single, *formats] if self._rows.get(name, 1) != 1 else [*formats, *single]:
            if not self.problem(name, input_format):
                self.formats[name] = input_format
                return input_format
        error = NetError(
            f'the input "{name}" does not take field "{formats[0].field}" as {formats[0].spec("N")}',
            hint,
        )
        error.details = [line for line in str(self.problem(name, formats[0])).splitlines() if "hint: " not in line][:6]
        raise error

    def batching(self, outputs: Sequence[str], asked: bool, size: int | None, device: str) -> Batching:
        """Chooses the batch size.

        An output that summarises a batch, such as a loss, is left out unless it is `asked` for or is the only one.
        """
        general = self._infer(self.formats, stated := self._stated(self.formats))
        moving = [spec for name, spec in general.items() if name not in self._model.params and spec.kind is Kind.TENSOR]
        held = [stated] if stated != "N" else self._held_by_reshapes(general)
        fixed: list[Any] = held or [spec.shape[0] for spec in moving if _has_fixed_rows(spec) and spec.shape[1:]]
        usual = max(1, min(_MOST_RECORDS, _BLOB_BYTES[device[:3]] // self._record_bytes(moving)))
        size = size or 1 << usual.bit_length() - 1
        if all(each.has_batch_axis and not each.varies for each in self.formats.values()):
            # Two sizes are tried, since a size that is hard-coded in the model might equal one of them.
            trials: list[tuple[int, ...]] = [] if held else [(size, size + 1)]
            trials += [(n,) for n in list(dict.fromkeys(fixed))[:_SIZES_TRIED] if n != 1]
            for sizes in trials:
                found = [self._with_rows(outputs, n, asked) for n in sizes]
                if all(found) and found[0] == found[-1]:
                    read = max(1, size // sizes[0]) * sizes[0]
                    return Batching(sizes[0], len(sizes) == 1, read, dict.fromkeys(found[0], True), general)
        single = self._infer(self.formats, 1)
        return Batching(1, True, size, {name: self._has_rows(single[name], 1) for name in outputs}, single)

    def _held_by_reshapes(self, specs: Mapping[str, Spec]) -> list[Any]:
        """Returns the batch sizes that Reshapes hard-code. One to (1, -1) accepts any batch, but mixes its records."""
        reshapes = [(specs[op.input[0]], specs[op.output[0]]) for op in self._model.net.op if op.type == "Reshape"]
        return [y.shape[0] for x, y in reshapes if (x.shape or ())[:1] == ("N",) and _has_fixed_rows(y)]

    def _record_bytes(self, specs: Sequence[Spec]) -> int:
        sizes: list[Any] = [
            product([*spec.shape[1:], spec.dtype.itemsize])
            if spec.is_known and spec.shape[:1] != (None,) and is_concrete(spec.shape[1:])
            else _GUESSED_BYTES
            for spec in specs
        ]
        return int(max([1, *sizes]))

    def _has_rows(self, spec: Spec, batch: int) -> bool:
        if not spec.shape or spec.lod_level or spec.ragged:
            return False
        # A LoD batch's shape does not show its number of sequences, so this is a guess, which each run checks.
        return spec.shape[0] == batch or (spec.shape[0] is None and any(f.lod_level for f in self.formats.values()))

    def _with_rows(self, outputs: Sequence[str], batch: int, asked: bool) -> list[str]:
        """Returns the outputs to write at this batch size.

        The list is empty if the model refuses the size, or if some output needs records to run one at a time.
        """
        try:
            specs = self._infer(self.formats, batch)
        except Error:
            return []
        rows = [name for name in outputs if self._has_rows(specs[name], batch)]
        others = [specs[name] for name in outputs if name not in rows]
        summaries = all(spec.is_concrete and spec.is_small and len(spec.shape or ()) < 2 for spec in others)
        return rows if not others or (summaries and not asked) else []


def _has_fixed_rows(spec: Spec) -> bool:
    return bool(spec.shape) and isinstance(spec.shape[0], int) and spec.shape[0] > 0
