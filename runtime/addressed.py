"""A batch whose samples lie anywhere in a device's memory, so that choosing or merging samples copies nothing."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from blobflow.runtime.devices import Device, device_of
from blobflow.runtime.launch import address_of, launch, left_to_host
from blobflow.runtime.spec import DType
from blobflow.runtime.values import Array, TensorList, Value, offsets_of
from blobflow.runtime.work import Deferred, Work, runs

GATHER_SOURCE = Path(__file__).with_name("gather.cu")
_PART_BYTES = 4 << 20


@dataclass(frozen=True)
class Addressed(Deferred):
    """Each sample is contiguous. Finishing it gathers them."""

    addresses: Array
    shapes: Array  # a row for each sample
    dims: tuple[int, ...] | None  # of every sample, if it is a dense batch
    dtype: DType
    device: Device
    owners: object  # keeps the memory alive

    @classmethod
    def of(cls, batch: Value) -> Self:
        data = batch.data if isinstance(batch, TensorList) else batch
        data = data if data.flags.c_contiguous else data.copy()
        if isinstance(batch, TensorList):
            offsets, shapes, dims = batch.offsets[:-1], batch.shapes, None
        else:
            dims = data.shape[1:]
            offsets, shapes = np.arange(len(data)) * math.prod(dims), np.tile(np.array(dims, np.int64), (len(data), 1))
        return cls(address_of(data) + offsets * data.itemsize, shapes, dims, data.dtype, device_of(data), data)

    def __len__(self) -> int:
        return len(self.addresses)

    @property
    def sizes(self) -> Array:
        """In bytes."""
        sizes: Array = self.shapes.prod(axis=1) * self.dtype.itemsize
        return sizes

    def finish(self, work: Work) -> Value:
        sizes = self.sizes
        offsets = offsets_of(sizes)
        data = work.empty(self.device, (int(offsets[-1]) // self.dtype.itemsize,), self.dtype)
        table = np.stack([address_of(data) + offsets[:-1], self.addresses, sizes], axis=1)
        if left_to_host(self.device):
            from blobflow.runtime.gather_kernels import gather

            work.each(lambda rows: gather(table[rows.start : rows.stop]), runs(sizes, _PART_BYTES))
        elif data.size:
            launch(self.device, GATHER_SOURCE, "gather", len(table), sizes.max() // 16, work.on(self.device, table))
        return TensorList(data, self.shapes) if self.dims is None else data.reshape(len(self), *self.dims)
