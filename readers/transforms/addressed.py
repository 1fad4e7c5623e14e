"""A batch whose samples lie anywhere in a device's memory, so that choosing or merging samples copies nothing."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from blobflow.readers.transforms.launch import address_of, launch, left_to_host
from blobflow.runtime.devices import Device, device_of
from blobflow.runtime.ir.spec import DType
from blobflow.runtime.ir.values import Array, Checked, TensorList, offsets_of
from blobflow.runtime.transforms.sample_context import Deferred, SampleContext, runs

GATHER_SOURCE = Path(__file__).with_name("gather.cu")
_PART_BYTES = 4 << 20


class LazySamples(ABC):
    """Samples that reach a device's memory only when they are read, such as image files. Their shapes may differ."""

    @abstractmethod
    def write(self, context: SampleContext, rows: Array, targets: Array, owner: object) -> None:
        """Writes each of `rows` to its address on the device. `targets` has one for every row, in `owner`'s memory."""

    @abstractmethod
    def placed(self, rows: Array, shapes: Array, on_host: Array | None = None, owner: object = None) -> Self:
        """These samples as `rows` of a larger batch with these shapes.

        `on_host` has an address for each row of that batch: of a finished copy in `owner`'s host memory, or else 0.
        """


@dataclass(frozen=True)
class Addressed(Deferred):
    """A batch given as the address of each sample. `finish` gathers the samples into one array.

    Each sample is contiguous in memory, or has the address 0 and comes from `lazy`.
    """

    addresses: Array
    shapes: Array  # a row for each sample
    dims: tuple[int, ...] | None  # the shape of every sample, or None if the batch is ragged
    dtype: DType
    device: Device
    owners: object  # keeps the memory alive
    lazy: LazySamples | None = None

    @classmethod
    def of(cls, batch: Checked) -> Self:
        if isinstance(batch, cls):
            return batch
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
        """The size of each sample in bytes."""
        sizes: Array = self.shapes.prod(axis=1) * self.dtype.itemsize
        return sizes

    def split(self) -> tuple[Array, Array]:
        """The rows that are in memory, and those that come from `lazy`."""
        absent = (self.addresses == 0) & (self.lazy is not None)
        return np.flatnonzero(~absent), np.flatnonzero(absent)

    def finish(self, context: SampleContext) -> Checked:
        return self.gathered(context, np.arange(len(self)))

    def gathered(self, context: SampleContext, rows: Array) -> Checked:
        """A new batch with a copy of each of these rows, which are distinct."""
        sizes = self.sizes
        offsets = offsets_of(sizes[rows])
        data = context.empty(self.device, (int(offsets[-1]) // self.dtype.itemsize,), self.dtype)
        targets = np.zeros(len(self), np.int64)
        targets[rows] = address_of(data) + offsets[:-1]
        if self.lazy is not None:
            absent = self.addresses[rows] == 0
            self.lazy.write(context, rows[absent], targets, data)
        table = np.stack([targets, self.addresses, sizes], axis=1)[rows if self.lazy is None else rows[~absent]]
        if len(table) and left_to_host(self.device):
            from blobflow.readers.transforms.gather_kernels import gather

            context.each(lambda part: gather(table[part.start : part.stop]), runs(table[:, 2], _PART_BYTES))
        elif table[:, 2].any():
            launch_gather(self.device, table, context.on(self.device, table))
        return TensorList(data, self.shapes[rows]) if self.dims is None else data.reshape(len(rows), *self.dims)


def launch_gather(gpu: Device, table: Array, table_on_gpu: Array) -> None:
    """Queues a copy for each row of the table: a target address, a source address and a size in bytes."""
    launch(gpu, GATHER_SOURCE, "gather", len(table), table[:, 2].max() // 16, table_on_gpu)
