"""A batch of images with pending edits, and how those are packed into few passes and run."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from blobflow.operators.images.edits import jobs
from blobflow.operators.images.edits.jobs import Edit, PixelFormat
from blobflow.operators.images.encoded import PART_PIXELS
from blobflow.operators.images.views import Views, common_channels, in_layout, refuse_rows
from blobflow.readers.transforms.addressed import Addressed
from blobflow.readers.transforms.launch import address_of, launch, left_to_host
from blobflow.runtime.devices import Device
from blobflow.runtime.ir.spec import DType
from blobflow.runtime.ir.values import Array, Checked, TensorList, offsets_of
from blobflow.runtime.transforms.sample_context import Deferred, SampleContext, runs

MOST_CHANNELS = 16  # a kernel holds all channels of a pixel in registers
_MOST_ELEMENTS = 1 << 30  # a kernel counts an image's elements in 32 bits
_UINT8, _INT32 = np.dtype(np.uint8), np.dtype(np.int32)


class EditStep(NamedTuple):
    """One edit for each image of a batch."""

    kinds: Array  # an Edit for each image
    parameters: Array  # a row for each image. A colour rule takes only the first column.
    fill: Any = 0  # one value, or one for each channel
    data: Array | None = None  # the sampling rule's array: a row for each image, or one for all
    extent: Array | None = None  # each result's height and width, if they change


@dataclass(frozen=True)
class Edits(Deferred):
    """Images with pending steps. Each image is computed in as few passes as its own steps allow."""

    views: Views
    steps: tuple[EditStep, ...]
    extent: Array  # each result's height and width
    dense: tuple[int, ...] | None  # the height and width of all results, or None if the result is ragged
    out_channels: int | None = None  # if set, the results are gray in this many channels

    @classmethod
    def of(cls, views: Views) -> Self:
        views.refuse_empty()
        return cls(views, (), views.extent, views.dense)

    @property
    def device(self) -> Any:  # type: ignore[override]
        return self.views.device

    @property
    def channels(self) -> int:
        return common_channels(self.views)

    def __len__(self) -> int:
        return len(self.views)

    def then(self, step: EditStep, dense: tuple[int, ...] | None = None) -> Self:
        """Adds a step. If it changes sizes, `dense` is the size of all results, or None if they may differ."""
        if step.extent is None:
            return replace(self, steps=(*self.steps, step))
        return replace(self, steps=(*self.steps, step), extent=step.extent, dense=dense)

    def as_gray(self, context: SampleContext, channels: int) -> Checked:
        """Computes the batch, and converts it to this many equal channels."""
        gray = self.of(Views.of(context, self, self.views.layout, self.channels))
        return replace(gray, out_channels=channels).finish(context)

    def scattered(self, context: SampleContext) -> Checked:
        return self._computed(context, copies_unchanged=False)[0] if self.steps else self.views.scattered(context)

    def finish(self, context: SampleContext) -> Checked:
        if not self.steps and not self.out_channels:
            return self.views.finish(context)
        batch, data = self._computed(context, copies_unchanged=True)
        return TensorList(data, batch.shapes) if batch.dims is None else data.reshape(len(batch), *batch.dims)

    def _computed(self, context: SampleContext, copies_unchanged: bool) -> tuple[Addressed, Array]:
        """Returns the results' addresses, and the array that holds the results which were written."""
        views, device, dtype = self.views, self.device, self.views.source.dtype
        format = pixel_format(views, self.out_channels)
        for extent in (views.extent, *(step.extent for step in self.steps if step.extent is not None)):
            refuse_large(extent, format.channels)
        source = views.in_memory(context)
        arrays = [None if step.data is None else context.on(device, step.data) for step in self.steps]
        table, rows, passes, counts = self._planned(arrays, copies_unchanged)

        pixel_bytes = format.out_channels * dtype.itemsize
        offsets = offsets_of(self.extent.prod(axis=1) * pixel_bytes)
        data = context.empty(device, (int(offsets[-1]) // dtype.itemsize,), dtype)
        results = address_of(data) + offsets[:-1]
        # An image's passes but the last write to the halves of its scratch memory in turn.
        is_last, halves = passes == counts[rows] - 1, np.zeros(len(self), np.int64)
        np.maximum.at(halves, rows[~is_last], table[~is_last, jobs.PLANE].astype(np.int64) * pixel_bytes)
        places = offsets_of(halves * np.minimum(counts - 1, 2))
        scratch = context.empty(device, (int(places[-1]),), _UINT8)
        targets = np.where(is_last, results[rows], address_of(scratch) + places[rows] + passes % 2 * halves[rows])
        table[:, jobs.TARGET] = targets
        table[:, jobs.SOURCE] = np.where(passes == 0, source.addresses[rows], np.roll(targets, 1))
        run_jobs(context, device, format, table, passes, (source, arrays, data, scratch))

        shapes = np.stack(in_layout(views.layout, *self.extent.T, np.full(len(self), format.out_channels)), axis=1)
        dense = self.dense and in_layout(views.layout, *self.dense, format.out_channels)
        addresses = np.where(counts > 0, results, source.addresses)
        return Addressed(addresses, shapes, dense, dtype, device, (data, source)), data

    def _planned(self, arrays: list[Array | None], copies_unchanged: bool) -> tuple[Array, Array, Array, Array]:
        """Returns the jobs, image by image, with the image and the pass of each, and each image's count of passes."""
        table = np.zeros((len(self), max(1, len(self.steps)), jobs.SIZE))
        table[..., jobs.SAMPLING] = Edit.COPY
        counts, colors = np.zeros(len(self), np.int64), np.full(len(self), jobs.MOST_COLORS)
        extent = self.views.extent
        # NumPy is slow to compare with an enum, which it first asks for several attributes.
        first_measured, first_joining = int(Edit.CONTRAST), int(Edit.BRIGHTNESS)
        table[:, 0, jobs.HEIGHT : jobs.WIDTH + 1] = table[:, 0, jobs.ROWS : jobs.COLUMNS + 1] = extent
        for step, array in zip(self.steps, arrays, strict=True):
            kinds, after = step.kinds, extent if step.extent is None else step.extent
            is_edited = kinds.astype(bool)
            if len(rows := (is_edited & ((kinds < first_joining) | (colors == jobs.MOST_COLORS))).nonzero()[0]):
                new = counts[rows]
                table[rows, new, jobs.HEIGHT : jobs.WIDTH + 1] = extent[rows]
                table[rows, new, jobs.ROWS : jobs.COLUMNS + 1] = after[rows]
                counts[rows], colors[rows] = new + 1, 0
            extent = after
            if len(rows := (is_edited & (kinds < first_measured)).nonzero()[0]):
                part = table[rows, counts[rows] - 1]
                set_sampling(part, kinds[rows], step.parameters[rows], step.fill, self.views.source.dtype)
                if array is not None:
                    part[:, jobs.DATA] = address_of(array) + rows % len(array) * (array.nbytes // len(array))
                table[rows, counts[rows] - 1] = part
            if len(rows := (kinds >= first_measured).nonzero()[0]):
                last, column = counts[rows] - 1, jobs.COLORS + 2 * colors[rows]
                table[rows, last, column], table[rows, last, column + 1] = kinds[rows], step.parameters[rows, 0]
                colors[rows] += 1
                table[rows, last, jobs.COLOR_COUNT] = colors[rows]
        counts = np.maximum(counts, int(copies_unchanged))
        rows, passes = np.nonzero(np.arange(table.shape[1]) < counts[:, None])
        table = table[rows, passes]
        table[:, jobs.PITCH], table[:, jobs.PLANE] = table[:, jobs.COLUMNS], _pixels(table)
        return table, rows, passes, counts


def pixel_format(views: Views, out_channels: int | None = None) -> PixelFormat:
    channels, dtype = common_channels(views), views.source.dtype
    refuse_rows(
        (views.channels < 1) | (views.channels > MOST_CHANNELS),
        lambda row: f"the image has {channels} channels, but must have from 1 to {MOST_CHANNELS}",
        "if the channels come first, set input_layout to CHW",
    )
    moved = _UINT8 if dtype.itemsize == 1 else dtype if dtype == np.float32 else np.dtype(f"i{dtype.itemsize}")
    return PixelFormat(moved, channels, out_channels or channels, views.layout == "CHW")


def refuse_large(extent: Array, channels: int) -> None:
    refuse_rows(
        extent.prod(axis=1, dtype=float) * channels > _MOST_ELEMENTS,
        lambda row: "an image that is {} high and {} wide is too large to edit".format(*extent[row]),
    )


def set_sampling(table: Array, kinds: Any, parameters: Array, fill: Any, dtype: DType) -> None:
    """Writes a sampling rule into jobs, with its parameters and its fill for pixels of `dtype`."""
    table[:, jobs.SAMPLING] = kinds
    table[:, jobs.PARAMETERS : jobs.PARAMETERS + parameters.shape[1]] = parameters
    values = np.resize(fill, jobs.MOST_FILLS).astype(dtype).view(np.uint8)
    table.view(np.uint8)[:, 8 * jobs.FILL : 8 * jobs.FILL + len(values)] = values


def _pixels(table: Array) -> Array:
    pixels: Array = table[:, jobs.ROWS] * table[:, jobs.COLUMNS]
    return pixels


def run_jobs(
    context: SampleContext, device: Device, format: PixelFormat, table: Array, passes: Array, owners: object
) -> None:
    """Runs jobs. Those of one image are consecutive, and `passes` numbers them from 0. `owners` holds their memory.

    The host takes an image through all its passes while it is in the cache. A GPU takes all images through each pass.
    """
    if not len(table):
        return
    measured = (table[:, jobs.COLORS] >= Edit.CONTRAST) & (table[:, jobs.COLORS] <= Edit.AUTOCONTRAST)
    statistics = None
    if count := int(measured.sum()):
        statistics = device.xp.zeros((count, format.channels * jobs.LEVELS), _INT32)
        table[measured, jobs.DATA] = address_of(statistics) + np.arange(count) * (statistics.nbytes // count)
    if left_to_host(device):
        from blobflow.operators.images.edits import host_code

        host_code.link(format, table)
        starts = np.append(np.flatnonzero(passes == 0), len(table))
        parts = runs(np.add.reduceat(_pixels(table), starts[:-1]), 4 * PART_PIXELS)

        # holds the memory, since after Ctrl-C the task may outlive the caller
        def job(part: range, owners: object = (owners, statistics)) -> None:
            host_code.run(format, table[starts[part.start] : starts[part.stop]])

        context.each(job, parts)
        return

    from blobflow.operators.images.edits.cuda_code import source

    for number in range(passes.max() + 1):
        chosen = passes == number
        part, first = np.concatenate([table[chosen & measured], table[chosen & ~measured]]), int(measured[chosen].sum())
        on_gpu, pixels = context.on(device, part), int(_pixels(part).max())
        if first:
            launch(device, source(format), "measure", first, pixels // 32, on_gpu)
            launch(device, source(format), "tabulate", first, format.channels, on_gpu)
        launch(device, source(format), "edit", len(part), pixels // 4, on_gpu)
