"""Lazy image views: crops, a resize and flips are recorded in `Views`, and `render` computes them all at once.

Rendering takes one pass over each image on the host, and one kernel launch for each chunk of images on a GPU.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from blobflow.operators.images.encoded import PART_PIXELS, Encoded
from blobflow.operators.images.gpu.lanes import PixelKernel
from blobflow.operators.images.warp import warp_table
from blobflow.proto.errors import DataError
from blobflow.readers.transforms.addressed import Addressed
from blobflow.readers.transforms.launch import address_of, launch, left_to_host
from blobflow.runtime.ir.spec import DType
from blobflow.runtime.ir.values import Array, Checked, TensorList, offsets_of
from blobflow.runtime.transforms.sample_context import BadRecord, Deferred, SampleContext, runs

WARP_SOURCE = Path(__file__).parent / "warp" / "warp.cu"
_UNCHANGED = np.array([[0, 1, 0]], np.float32)
_UINT8 = np.dtype(np.uint8)
_MOST_PIXELS = 1 << 30  # the GPU's kernel counts an image's pixels in 32 bits


def refuse_rows(bad: Any, describe: Callable[[int], str], hint: str = "") -> None:
    """Raises BadRecord for the first bad row, in the words of `describe(row)`."""
    if bad.any():
        row = int(bad.argmax())
        raise BadRecord(row, DataError(describe(row), hint))


@dataclass(frozen=True)
class Views(Deferred):
    """A batch of images with a pending crop, resize, second crop and flip, in that order. Nothing is copied yet.

    The first crop is `corner` and `window`, which is scaled to `size`. The second crop is `start` and `extent`. Each
    array has a row for each image, and a pair is (vertical, horizontal).
    """

    source: Addressed
    layout: str
    full: Array  # each source image's height and width
    channels: Array
    usual_channels: int  # the number of channels to give an empty batch
    corner: Array  # the top left corner of `window` in the source
    window: Array
    size: Array
    start: Array
    extent: Array
    dense: tuple[int, ...] | None  # the height and width of all results, or None if the result is ragged
    filter: int | Array | None = None  # one of warp_table's filters, or one for each image. None: there is no resize.
    flips: Array | None = None

    @classmethod
    def of(cls, context: SampleContext, batch: Checked, layout: str, usual_channels: int = 3) -> Self:
        if isinstance(batch, cls) and batch.layout == layout:
            return batch
        usable = isinstance(batch, Addressed) and (batch.lazy is None or layout == "HWC")  # files decode to HWC
        source = Addressed.of(batch.scattered(context) if isinstance(batch, Deferred) and not usable else batch)
        axes = [layout.index("H"), layout.index("W")]
        full = source.shapes[:, axes]
        channels = source.shapes[:, layout.index("C")] if "C" in layout else np.ones(len(full), np.int64)
        dense = None if source.dims is None else tuple(source.dims[axis] for axis in axes)
        zeros = np.zeros_like(full)
        return cls(source, layout, full, channels, usual_channels, zeros, full, full, zeros, full, dense)

    @property
    def device(self) -> Any:  # type: ignore[override]
        return self.source.device

    def __len__(self) -> int:
        return len(self.full)

    def _each(self, pair: Any) -> Array:
        return np.broadcast_to(np.asarray(pair, np.int64), self.full.shape)

    def cropped(self, start: Array, extent: Array, dense: tuple[int, ...] | None = None) -> Self:
        """Returns the views with a further crop, which must lie inside each image."""
        if self.flips is not None:
            start = np.where(self.flips, self.extent - start - extent, start)
        return replace(self, start=self.start + start, extent=self._each(extent), dense=dense)

    def pairs(self, vertical: Any, horizontal: Any, dtype: Any = bool) -> Array:
        """Returns a pair for each image. Each side is one value for all the images, or one for each."""
        pairs = np.empty(self.full.shape, dtype)
        pairs[:, 0], pairs[:, 1] = vertical, horizontal
        return pairs

    def flipped(self, vertical: Any, horizontal: Any) -> Self:
        flips = self.pairs(vertical, horizontal)
        return replace(self, flips=flips if self.flips is None else flips ^ self.flips)

    def resized(self, context: SampleContext, size: Any, filter: int | Array, dense: tuple[int, ...] | None) -> Self:
        self.refuse_empty()
        # The kernel resizes once, before it flips, so an earlier resize or flip has to be rendered first.
        plain = self
        if self.filter is not None or self.flips is not None:
            plain = self.of(context, self.finish(context), self.layout, self.usual_channels)
        size, zeros = self._each(size), np.zeros_like(self.full)
        return replace(
            plain,
            corner=plain.start,
            window=plain.extent,
            size=size,
            start=zeros,
            extent=size,
            dense=dense,
            filter=filter,
        )

    @property
    def boxes(self) -> Array:
        """The part of each source that is read: its top, left, height and width."""
        if self.filter is None:
            return np.hstack([self.corner + self.start, self.extent])
        return np.hstack([self.corner, self.window])

    def refuse_empty(self) -> None:
        refuse_rows((self.extent == 0).any(axis=1), lambda row: f"the image has no pixels: it is {self.show(row)}")

    def show(self, row: int) -> str:
        return "{} high and {} wide".format(*self.extent[row])

    @property
    def _is_untouched(self) -> bool:
        return self.filter is None and self.flips is None and self.extent is self.full

    def in_memory(self, context: SampleContext) -> Addressed:
        """The images' pixels, which are computed only if they do not exist yet."""
        return self.source if self._is_untouched and self.source.lazy is None else Addressed.of(self.finish(context))

    def scattered(self, context: SampleContext) -> Checked:
        return self.in_memory(context)

    def finish(self, context: SampleContext) -> Checked:
        if self._is_untouched:
            return self.source.finish(context)
        return render(context, self, Canvas(self.layout, self.source.dtype))


@dataclass(frozen=True)
class Canvas:
    """The format of `render`'s output: its layout, dtype, normalisation and padding."""

    layout: str
    dtype: DType
    norms: Array | None = None  # float32: a mean, a scale and a shift for each channel, or one row for all
    # For padded output: the padded sizes, each image's offset in them, the channels, and the value of the padding.
    extent: Array | None = None
    start: Array | None = None
    channels: int | None = None
    fill: Array | None = None


@dataclass(frozen=True)
class Rendering(Deferred):
    """A pending `render`. The operator that finishes it owns the result, and may change it in place."""

    views: Views
    canvas: Canvas
    dtype: DType  # of the result, to which the canvas's is converted

    @property
    def device(self) -> Any:  # type: ignore[override]
        return self.views.device

    def finish(self, context: SampleContext) -> Checked:
        result, dtype = render(context, self.views, self.canvas), self.dtype
        if dtype == self.canvas.dtype:
            return result
        return result.holding(result.data.astype(dtype)) if isinstance(result, TensorList) else result.astype(dtype)


def render(context: SampleContext, views: Views, canvas: Canvas) -> Checked:
    """Computes the views' pixels in the canvas's format, as a dense batch or as a TensorList."""
    extent = views.extent if canvas.extent is None else canvas.extent
    refuse_rows(
        extent.prod(axis=1) > _MOST_PIXELS, lambda row: "the result would be {} high and {} wide".format(*extent[row])
    )
    channels = views.channels if canvas.channels is None else np.full(len(views), canvas.channels)
    dims = {"H": extent[:, 0], "W": extent[:, 1], "C": channels}
    shapes = np.stack(in_layout(canvas.layout, *dims.values()), axis=1)
    offsets = offsets_of(shapes.prod(axis=1))
    if views.dense is None:
        data = context.empty(views.device, (int(offsets[-1]),), canvas.dtype)
        result: Checked = TensorList(data, shapes)
    else:
        dense = in_layout(canvas.layout, *views.dense, canvas.channels or common_channels(views))
        result = data = context.empty(views.device, (len(views), *dense), canvas.dtype)
    if canvas.fill is not None:
        fill = canvas.fill.astype(canvas.dtype).reshape(-1, *[1] * (len(canvas.layout) - 1 - canvas.layout.find("C")))
        fill = context.on(views.device, fill if "C" in canvas.layout else fill.reshape(1))
        for part in result if views.dense is None else [result]:
            part[...] = fill
    if data.size:
        _run_warp(context, views, canvas, data, address_of(data) + offsets[:-1] * canvas.dtype.itemsize, dims)
    return result


def in_layout(layout: str, *sizes: Any) -> tuple[Any, ...]:
    """Puts a height, a width and a number of channels in the order of a layout."""
    return tuple(sizes["HWC".index(letter)] for letter in layout)


def common_channels(views: Views) -> int:
    """The number of channels that all images have. Raises BadRecord if they differ."""
    channels = views.channels
    if not len(views):
        return views.usual_channels
    refuse_rows(
        channels != channels[0], lambda row: f"it has {channels[row]} channels, and the first has {channels[0]}"
    )
    return int(channels[0])


def _run_warp(
    context: SampleContext, views: Views, canvas: Canvas, data: Array, targets: Array, dims: dict[str, Array]
) -> None:
    """Runs the warp kernel, which writes each image to its address in `targets`. Those lie inside `data`."""
    source, device = views.source, views.device
    # Unless it blends or normalises, the kernel only copies, so it treats pixels of any dtype as bytes.
    copies = canvas.norms is None and (views.filter is None or np.min(views.filter) >= warp_table.NEAREST)
    dtypes = (_UINT8, _UINT8) if copies else (source.dtype, canvas.dtype)
    norms = _UNCHANGED if canvas.norms is None else np.ascontiguousarray(canvas.norms, np.float32)
    table = _table(views, canvas, targets, dims, source.dtype.itemsize if copies else 1)
    files, in_memory, encoded = source.lazy, table, np.arange(0)
    assert files is None or isinstance(files, Encoded)
    if files is not None:  # files decode to HWC, so each has exactly one row of the table
        present, encoded = source.split()
        in_memory = table[present]
    if not left_to_host(device):
        name, norms_on_gpu = "warp_{}_{}".format(*dtypes), context.on(device, norms)

        def launch_warp(part: Array, on_gpu: Array) -> None:
            threads = _pixels(part).max() // 4
            launch(device, WARP_SOURCE, name, len(part), threads, on_gpu, norms_on_gpu, len(norms))

        def table_for(rows: Array, origins: Array, widths: Array) -> Array:
            part, corners = table[rows], views.corner[rows]
            pixel_bytes = views.channels[rows] * source.dtype.itemsize
            part[:, warp_table.SOURCE] = origins + (corners[:, 0] * widths + corners[:, 1]) * pixel_bytes
            part[:, warp_table.PITCH] = widths * part[:, warp_table.CHANNELS]
            return part

        if len(in_memory):
            launch_warp(in_memory, context.on(device, in_memory))
        if files is not None:
            from blobflow.operators.images.gpu.batches import decode_in_chunks

            decode_in_chunks(context, files, encoded, PixelKernel(views.boxes, table_for, launch_warp, data))
        return

    from blobflow.operators.images.warp.warp_kernels import warp

    # holds `data`, since after Ctrl-C the task may outlive the caller
    def resample(part: Array, owner: object = data) -> None:
        warp(part, norms, *dtypes)

    if len(in_memory):
        context.each(lambda rows: resample(in_memory[rows.start : rows.stop]), runs(_pixels(in_memory), PART_PIXELS))
    if files is None:
        return
    windows, largest = views.boxes.tolist(), int(source.shapes[encoded].prod(axis=1).max(initial=0))
    by_thread: dict[int, Array] = {}  # memory to decode into. If it were fresh for each photo, every page would fault.

    def from_files(part: range) -> None:
        """Decodes and resamples one image after another, so that each is resampled while in the CPU's cache."""
        rows = encoded[part.start : part.stop]
        if (pixels := by_thread.get(thread := threading.get_ident())) is None:
            pixels = by_thread[thread] = np.empty(largest, source.dtype)
        table[rows, warp_table.SOURCE] += address_of(pixels)
        for row in rows.tolist():
            files.decode(row, pixels, windows[row])
            resample(table[row : row + 1])

    context.each(from_files, runs(views.full[encoded].prod(axis=1), PART_PIXELS))


def _pixels(table: Array) -> Array:
    """How many pixels each row of the table writes."""
    pixels: Array = table[:, warp_table.EXTENT] * table[:, warp_table.EXTENT + 1]
    return pixels


def _table(views: Views, canvas: Canvas, targets: Array, dims: dict[str, Array], width: int) -> Array:
    """Builds the warp kernel's table. `width` is the number of kernel elements in one element of an image."""
    table = np.zeros((len(views), warp_table.COLUMNS), np.int64)
    planar, itemsize = views.layout == "CHW", views.source.dtype.itemsize
    depth = 1 if planar else views.channels
    corner = views.corner[:, 0] * views.full[:, 1] + views.corner[:, 1]
    table[:, warp_table.SOURCE] = views.source.addresses + corner * depth * itemsize
    table[:, warp_table.PITCH], table[:, warp_table.CHANNELS] = views.full[:, 1] * depth * width, depth * width
    table[:, warp_table.FILTER] = 0 if views.filter is None else views.filter
    lost = views.window - views.size
    table[:, warp_table.VERTICAL_FIRST] = lost[:, 0] > np.maximum(2 * lost[:, 1], 0)  # as Pillow 13 decides
    flips: Any = 0 if views.flips is None else views.flips
    for column, pairs in {
        warp_table.WINDOW: views.window,
        warp_table.SIZE: views.size,
        warp_table.START: views.start,
        warp_table.EXTENT: views.extent,
        warp_table.FLIP: flips,
    }.items():
        table[:, column : column + 2] = pairs
    pixel, channel = (1, dims["H"] * dims["W"]) if canvas.layout == "CHW" else (dims["C"], 1)
    table[:, warp_table.ROW_STEP], table[:, warp_table.PIXEL_STEP] = dims["W"] * pixel * width, pixel * width
    table[:, warp_table.CHANNEL_STEP] = 1 if planar else channel
    start = 0 if canvas.start is None else canvas.start[:, 0] * dims["W"] + canvas.start[:, 1]
    table[:, warp_table.TARGET] = targets + start * pixel * canvas.dtype.itemsize
    if planar:
        image = np.arange(len(views)).repeat(views.channels)
        table, plane = table[image], np.arange(len(image)) - offsets_of(views.channels)[image]
        table[:, warp_table.FIRST_CHANNEL] = plane
        table[:, warp_table.SOURCE] += plane * views.full.prod(axis=1)[image] * itemsize
        table[:, warp_table.TARGET] += plane * np.broadcast_to(channel, len(views))[image] * canvas.dtype.itemsize
    return table
