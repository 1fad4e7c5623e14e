"""A batch of image files whose headers have been read, and whose pixels are decoded when they are needed."""

import functools
from typing import Any

import numpy as np

from blobflow.operators.images.hardware import for_hardware, hardware_for
from blobflow.operators.images.headers import Header, read_header
from blobflow.proto.errors import DataError
from blobflow.proto.tensors import STRING
from blobflow.runtime.addressed import Addressed
from blobflow.runtime.devices import CPU, Device
from blobflow.runtime.launch import address_of
from blobflow.runtime.spec import DType
from blobflow.runtime.values import Array, TensorList, Value, offsets_of
from blobflow.runtime.work import BadSample, Deferred, Work, runs

PART_PIXELS = 1 << 19  # what a thread takes at a time
CHANNELS = {"rgb": 3, "bgr": 3, "gray": 1, "unchanged": None}  # by `color`. None leaves it to each file.
_UINT8 = np.dtype(np.uint8)


def files_of(batch: Value) -> list[bytes]:
    """From strings, or from rows of bytes."""
    if batch.dtype != STRING:
        return [row.tobytes() for row in batch]
    if isinstance(batch, TensorList):
        for row in np.flatnonzero(np.diff(batch.offsets) != 1).tolist():
            raise BadSample(row, DataError(f"it has {batch[row].size} strings, and an image is one"))
        batch = batch.data
    files: list[bytes] = batch.reshape(-1).tolist()
    return files


def headers_of(files: list[bytes], max_pixels: int | None, turned: bool) -> list[Header]:
    headers: list[Header] = []
    try:
        for data in files:
            headers.append(read_header(data, max_pixels))
    except DataError as error:
        raise BadSample(len(headers), error) from None
    return headers if turned else [h if h.format == "TIFF" else h._replace(orientation=1) for h in headers]


def shapes_of(headers: list[Header], color: str) -> Array:
    """The height, width and channels of each decoded image."""
    channels = CHANNELS[color]
    return np.array([(*header.size, channels or header.channels) for header in headers], np.int64).reshape(-1, 3)


class Encoded(Deferred):
    dims = None

    def __init__(
        self,
        files: list[bytes],
        color: str,
        max_pixels: int,
        device: Device,
        turned: bool = True,
        dtype: DType = _UINT8,
    ) -> None:
        self._files, self._color, self.device, self.dtype = files, color, device, dtype
        self._headers = headers_of(files, max_pixels, turned)
        self.shapes = shapes_of(self._headers, color)

    def decode(self, row: int, memory: Array, bottom: int) -> None:
        """One image into the start of a flat host array of `dtype`, at least down to the row `bottom`."""
        from blobflow.operators.images.codec_kernels import decode

        height, width, channels = self.shapes[row].tolist()
        target = memory[: height * width * channels].reshape(height, width, channels)
        try:
            decode(self._files[row], self._headers[row], self._color, target, bottom)
        except DataError as error:
            raise BadSample(row, error) from None

    def finish(self, work: Work) -> Value:
        if self.device is not CPU:
            return self.on_gpu(work, self.shapes[:, 0]).finish(work)
        pixels, _, jobs = self._host_jobs(work, np.arange(len(self.shapes)), self.shapes[:, 0])
        work.each(_call, jobs)
        return TensorList(pixels, self.shapes)

    def on_gpu(self, work: Work, bottoms: Array) -> Addressed:
        """The hardware decoder takes its share while host threads do the rest, and then what it has refused."""
        addresses, owners = np.zeros(len(self.shapes), np.int64), []
        hardware = hardware_for(self.device) if self.dtype == _UINT8 else None
        chosen = for_hardware(self._files, self._headers) if hardware and self._color in hardware.colors else []

        def in_hardware() -> None:
            assert hardware
            files, shapes = [self._files[row] for row in chosen], self.shapes[chosen]
            addresses[chosen], images = hardware.decode(files, shapes, self._color)
            work.kept.append(images)

        def on_host(rows: Array, *first: Any) -> None:
            pixels, offsets, jobs = self._host_jobs(work, rows, bottoms)
            work.each(_call, [*first, *jobs])
            if len(rows):
                owners.append(work.on(self.device, pixels))
                addresses[rows] = address_of(owners[-1]) + offsets[:-1] * self.dtype.itemsize

        on_host(np.delete(np.arange(len(addresses)), chosen), *[in_hardware] * bool(chosen))
        if not addresses.all():
            on_host(np.flatnonzero(addresses == 0))
        return Addressed(addresses, self.shapes, None, self.dtype, self.device, owners)

    def _host_jobs(self, work: Work, rows: Array, bottoms: Array) -> tuple[Array, Array, list[Any]]:
        """A buffer for these images end to end, where each starts, and the jobs that fill it."""
        sizes = self.shapes[rows].prod(axis=1)
        offsets = offsets_of(sizes)
        pixels = work.empty(CPU, (int(offsets[-1]),), self.dtype)

        def job(part: range) -> None:
            for i in part:
                self.decode(int(rows[i]), pixels[offsets[i] :], int(bottoms[rows[i]]))

        parts = runs(self.shapes[rows, :2].prod(axis=1), PART_PIXELS)
        return pixels, offsets, [functools.partial(job, part) for part in parts]


def _call(job: Any) -> None:
    job()
