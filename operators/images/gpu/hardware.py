"""Drives a GPU's hardware JPEG decoder through nvJPEG, or records why it cannot be used."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import simplejpeg  # type: ignore[import-untyped]

from blobflow.operators.images.gpu import nvjpeg
from blobflow.operators.images.gpu.lanes import KernelLaunches, Lane, Lanes, buffer_offsets, capped_chunks, chunk_bytes
from blobflow.operators.images.gpu.nvjpeg import Allocator, BatchDecoder, NvjpegError
from blobflow.runtime.devices import Gpu
from blobflow.runtime.ir.values import Array
from blobflow.runtime.memory.buffer_pool import BufferPool
from blobflow.runtime.threads.waiting import check_cancelled

DECODERS = 2  # with only one, the hardware would be idle while the host prepares the next chunk
_SAMPLE_SIZE = 64, 96
_MOST_LEVELS = 2  # the largest difference allowed between the hardware's pixel values and libjpeg's
_SPARE_PINNED_BLOCKS = 8
_LEAST_RESERVED_SIDE = 128
_UINT8 = np.dtype(np.uint8)

_NO_LIBRARY = 'nvJPEG is not installed: it comes with the "gpu" and "gpu-cuda12" extras'
_NO_DECODER = "this GPU has no hardware JPEG decoder"
_NO_LIBNVCUVID = "libnvcuvid is missing: in Docker, add video to NVIDIA_DRIVER_CAPABILITIES"


@functools.cache
def _sample() -> bytes:
    """Returns a small JPEG that every working decoder accepts, for self-tests and for padding a chunk."""
    rows, columns = np.indices(_SAMPLE_SIZE, np.uint8)
    return bytes(simplejpeg.encode_jpeg(np.dstack([rows * 4, columns * 2, 255 - rows]), colorsubsampling="420"))


class _DecoderLane(Lane):
    """A lane with an nvJPEG decoder. Its methods raise NvjpegError for a failure of the library."""

    least_pinned_bytes = 1 << 18  # only the kernel's table is uploaded

    def __init__(self, gpu: Gpu, library: Any) -> None:
        super().__init__(gpu)
        self._library = library
        self._decoder: BatchDecoder | None = None
        self._allocators: tuple[Allocator, ...] = ()
        self._reserved: tuple[int, ...] = 0, 0, 0
        self._files: Sequence[bytes] = ()  # keeps the queued chunk's files alive

    def decoder_for(self, count: int, height: int, width: int) -> BatchDecoder:
        """Returns a decoder with memory for such a batch, or for as much of it as fits in a chunk.

        A decoder pre-allocates only once, so a larger batch replaces it.
        """
        needed = tuple(map(max, (count, _rounded_up(height), _rounded_up(width)), self._reserved))
        if self._decoder is None or needed != self._reserved:
            if self._decoder is not None:
                self._close_decoder()
                self.gpu.free_idle_blocks(self.stream)
            pinned = BufferPool(self.gpu.pinned, _SPARE_PINNED_BLOCKS, max_idle_bytes=chunk_bytes(self.gpu))
            self._allocators = Allocator(self._device_bytes), Allocator(lambda size: pinned.take((size,), _UINT8))
            self._decoder, self._reserved = BatchDecoder(self._library, *self._allocators), needed
            count, height, width = needed
            self._decoder.preallocate(max(1, min(count, chunk_bytes(self.gpu) // (3 * height * width))), height, width)
        return self._decoder

    def _device_bytes(self, size: int) -> Array:
        with self.gpu.using(self.stream):  # the memory pool keeps each stream's blocks apart
            array: Array = self.gpu.xp.empty(size, np.uint8)
        return array

    def wait(self) -> None:
        super().wait()
        self._files = ()
        for allocator in self._allocators:
            allocator.recycle()

    def submit(self, files: Sequence[bytes], addresses: Array, pitches: Array, color: str) -> bool:
        """Waits for the previous chunk, and queues this one. Returns False if the decoder may have refused a file."""
        assert self._decoder is not None
        self.wait()
        self._files = files
        try:
            self._decoder.submit(files, addresses, pitches, color, self.stream)
        except BaseException as error:
            self.record()  # some of the work may be queued
            if isinstance(error, NvjpegError) and error.may_be_a_file and files[0] is not _sample():
                return False
            raise
        return True

    def decode_sample(self, color: str) -> Array:
        """Decodes the sample JPEG into the lane's buffer, and returns its pixels as a flat host array."""
        height, width = _SAMPLE_SIZE
        pitch = width * (1 if color == "gray" else 3)
        address, _ = self.reserve(height * pitch, 0)
        self.submit([_sample()], np.array([address]), np.array([pitch]), color)
        self.record()
        self.wait()
        assert self.memory is not None
        pixels: Array = self.memory[: height * pitch].get()  # type: ignore[attr-defined]
        return pixels

    def _close_decoder(self) -> None:
        self.wait()
        if self._decoder is not None:
            with self.gpu.using(self.stream):
                self._decoder.close()
        self.wait()  # recycles what nvJPEG has just freed
        self._decoder, self._allocators = None, ()

    def release(self) -> None:
        self._close_decoder()
        self._reserved = 0, 0, 0
        super().release()


def _rounded_up(side: int) -> int:
    """Rounds a side up by at most a quarter, so that few images force a larger pre-allocation."""
    step = max(1, 1 << side.bit_length() >> 3)
    return max(_LEAST_RESERVED_SIDE, -(-side // step) * step)


class Hardware:
    """A GPU's hardware JPEG decoder, shared by threads. `unusable` says why it cannot be used, or is empty."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.unusable, self.cores, self.colors = gpu, "", 0, list[str]()
        try:
            library = nvjpeg.load_library(gpu)
        except (ImportError, OSError, RuntimeError):
            self.unusable = _NO_LIBRARY
            return
        self._lanes = Lanes(gpu, [_DecoderLane(gpu, library) for _ in range(DECODERS)])
        lane = self._lanes.next()
        try:
            with lane.lock, gpu.using(lane.stream):
                self.cores = lane.decoder_for(1, *_SAMPLE_SIZE).cores()
                self.colors = _working_colors(lane) if self.cores else []
            self.unusable = "" if self.cores else _NO_DECODER
        except NvjpegError as error:
            self.unusable = _NO_DECODER if error.status == "ARCH_MISMATCH" else f"nvJPEG failed: {error}"
        # A100, Ada and all later GPUs have a decoder. Without libnvcuvid, nvJPEG's status does not name the cause.
        may_have_one = gpu.compute_capability == 80 or gpu.compute_capability >= 89
        if self.unusable and may_have_one and not nvjpeg.has_libnvcuvid():
            self.unusable = _NO_LIBNVCUVID
        if not self.colors:
            self._give_up()

    def _give_up(self) -> None:
        """Gives back the memory of a decoder that will not be used."""
        self._lanes.release_idle()
        self.gpu.free_idle_blocks()

    def decode(self, launches: KernelLaunches, rows: Array, files: Array, shapes: Array, color: str) -> Array:
        """Queues the decoding of these rows, in order, and the kernel. Returns the rows that are left to the host.

        `files` and `shapes` are those of the whole batch. After a failure of the library, no more is submitted.
        """
        reservation = -(-len(shapes) // self.cores) * self.cores, *shapes[rows, :2].max(axis=0).tolist()
        is_done = np.zeros(len(shapes), bool)
        for chunk in capped_chunks(shapes[rows].prod(axis=1), chunk_bytes(self.gpu), self.cores):
            check_cancelled()
            lane = self._lanes.next()
            with lane.lock, self.gpu.using(lane.stream):
                if self.unusable:
                    break
                try:
                    supported = lane.decoder_for(*reservation).supports(files[rows[chunk]].tolist())
                    self._decode_chunk(lane, launches, rows[chunk][supported], files, shapes, color, is_done)
                except NvjpegError as error:
                    self.unusable = f"nvJPEG failed: {error}"
        if self.unusable:
            self._give_up()
        left: Array = rows[~is_done[rows]]
        return left

    def _decode_chunk(
        self,
        lane: _DecoderLane,
        launches: KernelLaunches,
        rows: Array,
        files: Array,
        shapes: Array,
        color: str,
        is_done: Array,
    ) -> None:
        if not len(rows):
            return
        # The cores decode in lockstep, so pad the chunk to a multiple of their number with copies of the sample JPEG.
        # Moving a file to the host instead would make its pixels depend on its batch.
        filling = -len(rows) % self.cores
        if (len(rows) + filling) * shapes[rows].prod(axis=1).max() > chunk_bytes(self.gpu):
            filling = 0
        filled = np.concatenate([shapes[rows], np.full((filling, 3), (*_SAMPLE_SIZE, shapes[rows[0], 2]))])
        offsets, pitches = buffer_offsets(filled.prod(axis=1)), filled[:, 1] * filled[:, 2]
        address, pinned = lane.reserve(int(offsets[-1]), int(offsets[0]))
        addresses = address + offsets[:-1]
        if lane.submit([*files[rows].tolist(), *[_sample()] * filling], addresses, pitches, color):
            lane.launch(launches, launches.kernel.table_for(rows, addresses[: len(rows)], shapes[rows, 1]), pinned)
            is_done[rows] = True
            return
        lane.decode_sample(color)  # raises if the library has failed, and not one of the files
        if len(rows) > 1:  # bisect: one bad file fails the chunk, but must not change the others' pixels
            for half in np.array_split(rows, 2):
                self._decode_chunk(lane, launches, half, files, shapes, color, is_done)


def _working_colors(lane: _DecoderLane) -> list[str]:
    """Returns the `color` values for which the hardware agrees with libjpeg. Raises NvjpegError if all of them fail.

    What a decoder supports depends on the GPU, the driver and nvJPEG, so only a trial can tell.
    """
    colors, errors = [], []
    for color in nvjpeg.OUTPUT_FORMATS:
        want = simplejpeg.decode_jpeg(_sample(), color.upper()).reshape(-1).astype(int)
        try:
            if np.abs(lane.decode_sample(color) - want).max() <= _MOST_LEVELS:
                colors.append(color)
        except NvjpegError as error:
            errors.append(error.with_traceback(None))
    if len(errors) == len(nvjpeg.OUTPUT_FORMATS):
        raise errors[0]
    return colors
