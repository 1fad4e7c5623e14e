"""Turns a ragged batch into a dense one, with a mask."""

import math
from typing import Any

import numpy as np

from blobflow.proto.errors import DataError, NetError, ShapeError, counted
from blobflow.proto.tensors import STRING, dtype_name
from blobflow.readers.batch import Bounds, DenseBatches
from blobflow.readers.transforms.addressed import Addressed
from blobflow.runtime.devices import CPU, device_of
from blobflow.runtime.gradient import stops
from blobflow.runtime.ir.spec import DType, Spec
from blobflow.runtime.ir.values import Array, Checked, LoDTensor, TensorList, offsets_of
from blobflow.runtime.memory.coercion import exact_cast
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import BOOL, Port
from blobflow.runtime.op.cost import uncounted
from blobflow.runtime.op.registry import register
from blobflow.runtime.transforms.per_sample import PerSample
from blobflow.runtime.transforms.sample_context import BadRecord, SampleContext


@register
class PadBatch(PerSample):
    """Pads each sample of a ragged batch, at its end, to the batch's longest. The mask is true where it has values."""

    inputs = (Port("X", ragged=True, anywhere=True),)
    outputs = (Port("Y", like="X"), Port("mask", BOOL, optional=True))
    needs_bounds = True
    gradient = stops
    cost = uncounted
    value: int | float | str = arg(default=0, doc="What to pad with. A number may also be written as text.")
    axes: tuple[int, ...] = arg(default=(0,), ge=0, doc="The axes of a sample that vary. The mask has these, in order.")
    max_tokens: int | None = arg(default=None, ge=1, doc="A padded batch of more elements is an error.")

    def check(self) -> None:
        if not self.axes or list(self.axes) != sorted(set(self.axes)):
            raise NetError(f"axes must be one or more axes in rising order, not {list(self.axes)}")

    def _filler(self, dtype: DType) -> Array:
        if dtype == STRING and isinstance(self.value, str):
            return np.array(self.value.encode(errors="surrogateescape"), STRING)
        try:
            if dtype != STRING:
                return exact_cast(np.array(float(self.value) if isinstance(self.value, str) else self.value), dtype)
        except (ValueError, DataError):
            pass
        raise NetError(
            f"a field of {dtype_name(dtype)} cannot be padded with {self.value!r}",
            'pad it with a string, such as ""' if dtype == STRING else "pad it with a value of its dtype",
        )

    def infer(self, x: Spec) -> tuple[Spec, Spec]:
        self._filler(x.dtype)
        if x.lod_level > 1:
            raise ShapeError(f"X has lod_level {x.lod_level}, but only plain sequences can be padded")
        rows, *dims = (None, None, *x.shape[1:]) if x.lod_level else x.shape
        if self.axes[-1] >= len(dims):
            raise ShapeError(f"axes has {self.axes[-1]}, but a sample has {counted(len(dims), 'dimension')}")
        return Spec((rows, *dims), layout=x.layout), Spec((rows, *(dims[axis] for axis in self.axes)))

    def apply(self, context: SampleContext, x: Checked) -> tuple[Checked, Checked]:
        samples = self._samples(context, x)
        bounds = context.bounds or [(0, len(samples))]
        shapes = self._batch_shapes(samples, bounds)
        mask_shapes = shapes[:, [0, *(axis + 1 for axis in self.axes)]]
        if isinstance(samples, Addressed):
            padded = self._pad_sequences(context, samples, shapes)
        else:
            padded = self._pad_by_mask(context, samples, bounds, shapes)
        data, mask = (context.on(self.site.device, flat) for flat in padded)
        return DenseBatches.of(data, bounds, shapes), DenseBatches.of(mask, bounds, mask_shapes)

    def _samples(self, context: SampleContext, x: Checked) -> Addressed | TensorList:
        """Sequences of numbers on the host are taken by address, so those of a table are copied only once."""
        if self.axes == (0,) and isinstance(x, Addressed) and x.device is CPU and not x.lazy and x.dtype != STRING:
            return x
        samples = _as_list(context.finished(x))
        if device_of(samples.data) is not self.site.device:
            samples = context.on(CPU, samples)
        is_plain = self.axes == (0,) and type(samples.data) is np.ndarray and samples.dtype != STRING
        return Addressed.of(samples) if is_plain else samples

    def _batch_shapes(self, samples: Addressed | TensorList, bounds: Bounds) -> Array:
        """Returns a row for each batch: its padded shape. Raises BadRecord."""
        spec: Any = self.site.specs[0]
        known = [
            dim if isinstance(dim, int) else 0 for dim in ((0, *spec.shape[1:]) if spec.lod_level else spec.shape[1:])
        ]
        firsts, stops = np.array(bounds).T
        shapes, filled = np.column_stack([stops - firsts, np.tile(known, (len(bounds), 1))]), stops > firsts
        if filled.any():
            shapes[filled, 1:] = np.maximum.reduceat(samples.shapes, firsts[filled])
        for axis in set(range(len(known))).difference(self.axes):
            sizes, largest = samples.shapes[:, axis], shapes[:, axis + 1].repeat(shapes[:, 0])
            for row in np.flatnonzero(sizes != largest)[:1].tolist():
                message = f"its axis {axis} has size {sizes[row]}, and {largest[row]} in another sample of its batch"
                raise BadRecord(row, DataError(message, "list that axis in PadBatch's axes"))
        if self.max_tokens and (size := shapes.prod(axis=1).max()) > self.max_tokens:
            raise DataError(
                f'a batch of "{self.site.inputs[0]}" has {size:,} elements once padded, but max_tokens is '
                f"{self.max_tokens:,}: its records are longer than when they were put in buckets",
                "make their lengths the same in every epoch. With a generator, set the lengths there and not in map=",
            )
        return shapes

    def _pad_sequences(self, context: SampleContext, samples: Addressed, shapes: Array) -> tuple[Array, Array]:
        """Pads along the first axis on the host, where each sample is the start of its padded row."""
        from blobflow.operators.data.padding_kernels import pad_rows

        data = context.empty(CPU, (int(shapes.prod(axis=1).sum()),), samples.dtype)
        mask = context.empty(CPU, (int(shapes[:, :2].prod(axis=1).sum()),), np.dtype(bool))
        bits = f"u{data.itemsize}"  # one kernel serves all dtypes of a size
        filler = self._filler(data.dtype).view(bits)[()]
        plan = np.column_stack([shapes[:, :2], shapes[:, 2:].prod(axis=1)])
        pad_rows(
            np.ascontiguousarray(samples.addresses), samples.shapes[:, 0].copy(), plan, filler, data.view(bits), mask
        )
        return data, mask

    def _pad_by_mask(
        self, context: SampleContext, samples: TensorList, bounds: Bounds, shapes: Array
    ) -> tuple[Array, Array]:
        """Pads along any axes, on the samples' own device. The mask is made on the host."""
        device = CPU if samples.dtype == STRING else device_of(samples.data)
        ends, masks = offsets_of(shapes.prod(axis=1)).tolist(), []
        data = device.xp.full(ends[-1], self._filler(samples.dtype).item(), samples.dtype)
        for (first, stop), (rows, *dims), start in zip(bounds, shapes.tolist(), ends, strict=False):
            inside = np.ones((rows, *[1] * len(dims)), bool)
            for axis in self.axes:
                along = np.arange(dims[axis]) < samples.shapes[first:stop, axis, None]
                inside = inside & along.reshape(rows, *(dim if i == axis else 1 for i, dim in enumerate(dims)))
            masks.append(inside.reshape(-1))
            places = context.on(device, np.broadcast_to(inside, (rows, *dims)).flatten())
            data[start : start + rows * math.prod(dims)][places] = samples.part(first, stop).data
        return data, np.concatenate(masks)


def _as_list(x: Checked) -> TensorList:
    if isinstance(x, TensorList):
        return x
    if isinstance(x, LoDTensor):
        shapes = np.tile(np.array(x.data.shape, np.int64), (len(x), 1))
        shapes[:, 0] = np.diff(x.lod[0])
        return TensorList(x.data.reshape(-1), shapes)
    return TensorList(x.reshape(-1), np.tile(np.array(x.shape[1:], np.int64), (len(x), 1)))
