"""A batch of image files whose headers have been read, and whose pixels are decoded when they are needed."""

import copy
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, Self

import numpy as np

from blobflow.operators.images.codecs.headers import Header, read_headers
from blobflow.operators.images.gpu.lanes import PixelKernel
from blobflow.proto.errors import DataError
from blobflow.proto.tensors import STRING
from blobflow.readers.transforms.addressed import Addressed, LazySamples, launch_gather
from blobflow.readers.transforms.launch import host_array_at, left_to_host
from blobflow.runtime.devices import Device
from blobflow.runtime.ir.spec import DType
from blobflow.runtime.ir.values import Array, Checked, TensorList
from blobflow.runtime.transforms.sample_context import BadRecord, SampleContext, runs

PART_PIXELS = 1 << 19  # the pixels that a worker thread takes as one task
CHANNELS = {"rgb": 3, "bgr": 3, "gray": 1, "unchanged": None}  # for each `color`. None: as the file has.
_UINT8 = np.dtype(np.uint8)


def files_of(batch: Checked) -> list[bytes]:
    """Returns the bytes of each file in a batch of strings, or of rows of uint8."""
    if batch.dtype != STRING:
        return [row.tobytes() for row in batch]
    if isinstance(batch, TensorList):
        for row in np.flatnonzero(np.diff(batch.offsets) != 1).tolist():
            raise BadRecord(row, DataError(f"it has {batch[row].size} strings, and an image is one"))
        batch = batch.data
    files: list[bytes] = batch.reshape(-1).tolist()
    return files


def headers_of(files: list[bytes], max_pixels: int | None, turned: bool) -> list[Header]:
    headers: list[Header] = []
    try:
        headers.extend(read_headers(files, max_pixels))  # on an error, the count so far is the bad file's row
    except DataError as error:
        raise BadRecord(len(headers), error) from None
    return headers if turned else [h if h.format == "TIFF" else h._replace(orientation=1) for h in headers]


def shapes_of(headers: list[Header], color: str) -> Array:
    """The height, width and channels of each decoded image."""
    channels = CHANNELS[color]
    numbers = [number for header in headers for number in (*header.size, channels or header.channels)]
    return np.array(numbers, np.int64).reshape(-1, 3)


class Encoded(LazySamples):
    """A batch of image files that are decoded on demand. Creating it reads and checks their headers.

    `files`, `headers`, `shapes` and `on_host` have an entry for each row of the batch.
    """

    def __init__(
        self,
        files: list[bytes],
        color: str,
        max_pixels: int,
        device: Device,
        turned: bool = True,
        dtype: DType = _UINT8,
    ) -> None:
        headers = headers_of(files, max_pixels, turned)
        self.color, self.device, self.dtype = color, device, dtype
        self.files, self.headers = (np.fromiter(items, object, len(files)) for items in (files, headers))
        self.shapes = shapes_of(headers, color)
        self.on_host = np.zeros(len(files), np.int64)  # the host address of each image's cached pixels, or 0
        self._cache: object = None

    def as_batch(self) -> Addressed:
        return Addressed(np.zeros(len(self.shapes), np.int64), self.shapes, None, self.dtype, self.device, None, self)

    def placed(self, rows: Array, shapes: Array, on_host: Array | None = None, owner: object = None) -> Self:
        placed = copy.copy(self)
        placed.files, placed.headers = np.empty((2, len(shapes)), object)
        placed.files[rows], placed.headers[rows] = self.files[: len(rows)], self.headers[: len(rows)]
        placed.shapes, placed._cache = shapes, owner
        placed.on_host = np.zeros(len(shapes), np.int64) if on_host is None else on_host
        return placed

    def decode(self, row: int, memory: Array, window: Sequence[int] | None = None) -> None:
        """Decodes one image into the start of `memory`, a flat host array.

        Pixels outside the window (top, left, height, width) may be skipped.
        """
        height, width, channels = self.shapes[row].tolist()
        target = memory[: height * width * channels]
        if self.on_host[row]:
            target[:] = host_array_at(int(self.on_host[row]), len(target), self.dtype)
            return
        try:
            image, window = target.reshape(height, width, channels), window or (0, 0, height, width)
            _codecs().decode(self.files[row], self.headers[row], self.color, image, window)
        except DataError as error:
            raise BadRecord(row, error) from None

    def write(self, context: SampleContext, rows: Array, targets: Array, owner: object) -> None:
        shapes, sizes = self.shapes, self.shapes.prod(axis=1)
        if left_to_host(self.device):
            # holds `owner`, since after Ctrl-C the task may outlive the caller
            def job(part: range, owner: object = owner) -> None:
                for row in rows[part.start : part.stop].tolist():
                    self.decode(row, host_array_at(int(targets[row]), int(sizes[row]), self.dtype))

            context.each(job, runs(shapes[rows, :2].prod(axis=1), PART_PIXELS))
            return

        from blobflow.operators.images.gpu.batches import decode_in_chunks

        def table_for(rows: Array, origins: Array, widths: Array) -> Array:
            return np.stack([targets[rows], origins, sizes[rows] * self.dtype.itemsize], axis=1)

        whole = np.hstack([np.zeros_like(shapes[:, :2]), shapes[:, :2]])
        decode_in_chunks(context, self, rows, PixelKernel(whole, table_for, partial(launch_gather, self.device), owner))


@cache
def _codecs() -> Any:
    """Imports the codecs at the first image, since importing them is slow."""
    from blobflow.operators.images.codecs import codec_kernels

    return codec_kernels
