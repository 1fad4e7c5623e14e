"""Images with crops, a resize and flips still to be done. Each operator adds to the description, and copies nothing."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.readers.transforms.addressed import Addressed
from blobflow.runtime.ir.values import Array, Value
from blobflow.runtime.transforms.sample_context import BadRecord, Deferred, SampleContext


def refuse_rows(bad: Any, describe: Callable[[int], str], hint: str = "") -> None:
    """Raises BadRecord for the first bad row, in the words of `describe(row)`."""
    if bad.any():
        row = int(bad.argmax())
        raise BadRecord(row, DataError(describe(row), hint))


@dataclass(frozen=True)
class Views(Deferred):
    """A window of each source is scaled to `size`; a part of that is taken, and flipped.

    The arrays have a row for each image, with the vertical number first.
    """

    source: Addressed
    layout: str
    full: Array  # the sources' sizes
    channels: Array
    usual_channels: int  # for a batch with no images
    corner: Array  # of the window
    window: Array
    size: Array
    start: Array
    extent: Array
    dense: tuple[int, ...] | None  # the extent of all, if the result is a dense batch
    filter: int | None = None  # None until it is resized
    flips: Array | None = None

    @classmethod
    def of(cls, work: SampleContext, batch: Value, layout: str, usual_channels: int = 3) -> Self:
        if isinstance(batch, cls) and batch.layout == layout:
            return batch
        usable = isinstance(batch, Addressed) and (batch.lazy is None or layout == "HWC")  # as files are decoded
        source = Addressed.of(batch if usable else work.finished(batch))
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
        """The part must lie inside."""
        if self.flips is not None:
            start = np.where(self.flips, self.extent - start - extent, start)
        return replace(self, start=self.start + start, extent=self._each(extent), dense=dense)

    def flipped(self, vertical: Any, horizontal: Any) -> Self:
        flips = np.zeros(self.full.shape, bool)
        flips[:, 0], flips[:, 1] = vertical, horizontal
        return replace(self, flips=flips if self.flips is None else flips ^ self.flips)

    def resized(self, work: SampleContext, size: Any, filter: int, dense: tuple[int, ...] | None) -> Self:
        self.refuse_empty()
        # One pass gives the same pixels as two only if the resize comes first.
        plain = self
        if self.filter is not None or self.flips is not None:
            plain = self.of(work, self.finish(work), self.layout, self.usual_channels)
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

    def finish(self, work: SampleContext) -> Value:
        from blobflow.operators.images.rendering import Canvas, render

        untouched = self.filter is None and self.flips is None and self.extent is self.full
        return self.source.finish(work) if untouched else render(work, self, Canvas(self.layout, self.source.dtype))
