"""Decodes a batch of image files and runs a GPU kernel on the pixels, in chunks of bounded size.

The GPU's hardware decoder and the host's threads work at the same time, each on its share of the files.
"""

import functools
import operator
import threading
from collections import Counter
from collections.abc import Callable
from typing import Protocol
from weakref import WeakKeyDictionary, ref

import numpy as np

from blobflow.operators.images.gpu.decoder_choice import host_share, reasons_for_host
from blobflow.operators.images.gpu.hardware import Hardware
from blobflow.operators.images.gpu.lanes import (
    KernelLaunches,
    Lane,
    Lanes,
    PixelKernel,
    buffer_offsets,
    capped_chunks,
    chunk_bytes,
)
from blobflow.readers.transforms.gather_kernels import gather_lines
from blobflow.readers.transforms.launch import address_of
from blobflow.runtime import profile
from blobflow.runtime.devices import Device, Gpu
from blobflow.runtime.ir.spec import DType
from blobflow.runtime.ir.values import Array, offsets_of
from blobflow.runtime.memory.buffer_pool import BufferPool, host_bytes
from blobflow.runtime.transforms.sample_context import SampleContext, default_threads

_UPLOAD_LANES = 2  # one lane is filled while the other's copy and kernel run
# A host thread decodes a chunk and launches the kernel once for it. So chunks are large, unless that would leave a
# batch to only a few threads.
_MIN_HOST_CHUNK_BYTES, _MAX_HOST_CHUNK_BYTES, _HOST_CHUNKS = 3 << 19, 8 << 20, 8
_COPY_PART_BYTES = 8 << 20


class ImageBatch(Protocol):
    """The files to decode, as `Encoded` holds them. Each array has an entry for each row of the batch."""

    device: Device
    color: str
    dtype: DType
    files: Array
    headers: Array
    shapes: Array
    on_host: Array

    def decode(self, row: int, memory: Array, window: list[int]) -> None:
        """Decodes one image on the host."""


class Decoders:
    """One GPU's hardware decoder, upload lanes and host scratch memory.

    All readers and nets in the process share it.
    """

    def __init__(self, gpu: Gpu) -> None:
        self.hardware = Hardware(gpu)
        self.host_share = host_share(gpu, self.hardware.cores) if self.hardware.cores else 1.0
        self.uploads = Lanes(gpu, [Lane(gpu) for _ in range(_UPLOAD_LANES)])
        self._renew_scratch()
        gpu.on_release.append(self._renew_scratch)

    def _renew_scratch(self) -> None:
        self.scratch = BufferPool(
            host_bytes, default_threads(), max_idle_bytes=default_threads() * _MAX_HOST_CHUNK_BYTES
        )


_decoders: "WeakKeyDictionary[Gpu, ref[Decoders]]" = WeakKeyDictionary()  # `Gpu.on_release` keeps each alive
_opening = threading.Lock()


def decoders_for(gpu: Gpu) -> Decoders:
    with _opening:
        found = _decoders[gpu]() if gpu in _decoders else None
        if found is None:
            _decoders[gpu] = ref(found := Decoders(gpu))
        return found


def decode_in_chunks(context: SampleContext, images: ImageBatch, rows: Array, kernel: PixelKernel) -> None:
    """Decodes these rows of a batch, runs the kernel on them, and waits for the GPU. Raises BadRecord."""
    if len(rows):
        _Batch(context, images, kernel).decode(rows)


class _Batch:
    def __init__(self, context: SampleContext, images: ImageBatch, kernel: PixelKernel) -> None:
        assert isinstance(images.device, Gpu)
        self._context, self._images, self._gpu = context, images, images.device
        self._gpu.refuse_capture()
        self._decoders = decoders_for(self._gpu)
        self._launches = KernelLaunches(self._gpu, context.stream_on(self._gpu), kernel)
        self._sizes = images.shapes.prod(axis=1) * images.dtype.itemsize
        self._refused = np.arange(0)

    def decode(self, rows: Array) -> None:
        images, hardware = self._images, self._decoders.hardware
        is_cached = images.on_host[rows] != 0
        cached, rows = rows[is_cached], rows[~is_cached]
        reasons = self._reasons_for_host(rows)
        is_hosts = np.fromiter(map(bool, reasons), bool, len(rows))
        jobs = self._host_jobs(rows[is_hosts])
        if not is_hosts.all():  # the hardware starts first, so that it works while the host does
            jobs.insert(0, functools.partial(self._decode_in_hardware, rows[~is_hosts]))
        for chunk in capped_chunks(self._sizes[cached], chunk_bytes(self._gpu)):
            jobs.append(functools.partial(self._upload, cached[chunk], images.on_host[cached[chunk]]))
        try:
            self._context.each(operator.call, jobs)
            self._context.each(operator.call, self._host_jobs(self._refused))
        finally:
            self._launches.finish()
        if recording := profile.active:
            counts = Counter(reasons)
            counts[""] -= len(self._refused)
            counts[hardware.unusable or "nvJPEG does not take it"] += len(self._refused)
            for reason, count in (+counts).items():
                recording.count_decoded("host" if reason else "hardware", reason, count)

    def _reasons_for_host(self, rows: Array) -> list[str]:
        images, hardware = self._images, self._decoders.hardware
        if hardware.unusable:
            return [hardware.unusable] * len(rows)
        if images.color not in hardware.colors or images.dtype != np.uint8:
            return [f'the hardware does not give color="{images.color}" as {images.dtype}'] * len(rows)
        return reasons_for_host(self._gpu, self._decoders.host_share, images.files[rows], images.headers[rows])

    def _decode_in_hardware(self, rows: Array) -> None:
        images = self._images
        # The hardware's cores decode adjacent files together and wait for the slowest, so sort by sampling and size.
        samplings = np.fromiter(map(operator.attrgetter("sampling"), images.headers[rows]), np.int64, len(rows))
        rows = rows[np.lexsort((-self._sizes[rows], samplings))]
        self._refused = np.sort(
            self._decoders.hardware.decode(self._launches, rows, images.files, images.shapes, images.color)
        )

    def _host_jobs(self, rows: Array) -> list[Callable[[], None]]:
        sizes = self._sizes[rows]
        most = min(max(int(sizes.sum()) // _HOST_CHUNKS, _MIN_HOST_CHUNK_BYTES), _MAX_HOST_CHUNK_BYTES)
        parts = capped_chunks(sizes, min(most, chunk_bytes(self._gpu)))
        return [functools.partial(self._decode_on_host, rows[part]) for part in parts]

    def _decode_on_host(self, rows: Array) -> None:
        """Decodes into pageable memory, so that a lane is held only for the upload, and only the crops are pinned."""
        images, boxes = self._images, self._launches.kernel.boxes[rows]
        offsets = offsets_of(self._sizes[rows] // images.dtype.itemsize)
        # Sizes are powers of two, so that the pool can reuse its buffers. The pages past the images are never touched.
        scratch = self._decoders.scratch.take((1 << int(offsets[-1]).bit_length(),), images.dtype)
        for row, start, window in zip(rows.tolist(), offsets.tolist(), boxes.tolist(), strict=False):
            images.decode(row, scratch[start:], window)
        self._upload(rows, address_of(scratch) + offsets[:-1] * images.dtype.itemsize)

    def _upload(self, rows: Array, sources: Array) -> None:
        """Uploads the region that the kernel reads of each image at these host addresses, and launches the kernel."""
        kernel, shapes = self._launches.kernel, self._images.shapes[rows]
        top, left, height, width = kernel.boxes[rows].T
        pixel = shapes[:, 2] * self._images.dtype.itemsize
        pitches, lines = shapes[:, 1] * pixel, width * pixel
        offsets = buffer_offsets(height * lines)
        copies = np.stack([offsets[:-1], sources + top * pitches + left * pixel, pitches, lines, height], axis=1)
        lane = self._decoders.uploads.next()
        with lane.lock, self._gpu.using(lane.stream):
            address, pinned = lane.reserve(int(offsets[-1]), int(offsets[-1]))
            copies[:, 0] += address_of(pinned)
            self._context.each(
                gather_lines, np.array_split(copies, min(len(rows), len(pinned) // _COPY_PART_BYTES + 1))
            )
            origins = address + offsets[:-1] - top * lines - left * pixel
            lane.launch(self._launches, kernel.table_for(rows, origins, width), pinned)
