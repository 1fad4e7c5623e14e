"""Random erasing, as in torchvision and timm."""

import functools
from statistics import NormalDist
from typing import Literal

import numpy as np

from blobflow.operators.images.augment.base import ENABLED, Augmentation, Filling, check_ranges, within
from blobflow.operators.images.base import ANY_PIXELS, Numbers, pair
from blobflow.operators.images.edits import jobs
from blobflow.operators.images.edits.batch import pixel_format, refuse_large, run_jobs, set_sampling
from blobflow.operators.images.edits.jobs import Edit
from blobflow.readers.transforms.addressed import Addressed
from blobflow.readers.transforms.launch import address_of
from blobflow.runtime.ir.spec import DType
from blobflow.runtime.ir.values import Array, Checked
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.registry import register
from blobflow.runtime.transforms.sample_context import Deferred, SampleContext

_ATTEMPTS = 10
_NUMBERS_PER_BOX = 2 * _ATTEMPTS + 3


@functools.cache
def _normal_quantiles(dtype: DType) -> Array:
    """Evenly spaced quantiles of the standard normal distribution, so that a random one of them follows it."""
    values = np.array([NormalDist().inv_cdf((i + 0.5) / jobs.NOISE_LEVELS) for i in range(jobs.NOISE_LEVELS)])
    return (values if dtype.kind == "f" else values.astype(np.int64)).astype(dtype)


@register
class RandomErasing(Augmentation, Filling):
    """Overwrites random rectangles of each image with a constant, or with standard normal noise."""

    inputs = (ANY_PIXELS, ENABLED)
    random_area: Numbers = arg(default=(0.02, 0.33), ge=0, le=1, doc="The range of their share of the image, together.")
    random_aspect_ratio: Numbers = arg(default=(0.3, 3.3), ge=1e-4, le=1e4, doc="The range of height over width.")
    mode: Literal["const", "rand", "pixel"] = arg(
        default="const", doc="`fill_values`, a random colour for each rectangle, or one for each pixel."
    )
    count: int | tuple[int, ...] = arg(default=1, ge=1, le=64, doc="How many rectangles, or a range to draw that from.")

    def check(self) -> None:
        check_ranges(self, "random_area", "random_aspect_ratio", "count")

    def apply(self, context: SampleContext, x: Checked, enabled: Array | None = None) -> Checked:
        result = (x if isinstance(x, Deferred) else Addressed.of(x)).finish(context)  # new memory, so it may be changed
        views = self.views(context, result)
        source, format = views.source, pixel_format(views)
        refuse_large(views.extent, format.channels)
        rows, passes, boxes, seeds = self.boxes(context, enabled, views.extent)
        (height, width), table = views.extent[rows].T, np.zeros((len(rows), jobs.SIZE))
        pixel_bytes = source.dtype.itemsize * (1 if format.planar else format.channels)
        table[:, jobs.TARGET] = source.addresses[rows] + (boxes[:, 0] * width + boxes[:, 1]) * pixel_bytes
        table[:, jobs.ROWS : jobs.COLUMNS + 1] = boxes[:, 2:]
        table[:, jobs.PITCH], table[:, jobs.PLANE] = width, height * width
        parameters, noise = np.zeros((len(rows), 3)), None
        if self.mode != "const":
            noise = context.on(views.device, _normal_quantiles(source.dtype))
            parameters[:], table[:, jobs.DATA] = (0, len(noise) - 1, self.mode == "pixel"), address_of(noise)
            parameters[:, 0] = seeds
        set_sampling(table, Edit.ERASE, parameters, self.fill_for(views.channels, source.dtype), source.dtype)
        run_jobs(context, views.device, format, table, passes, (result, noise))
        return result

    def boxes(self, context: SampleContext, enabled: Array | None, extents: Array) -> tuple[Array, Array, Array, Array]:
        """Draws rectangles. Returns each one's image, its number there, its top, left, height and width, and a seed."""
        (least, most), (low, high) = pair("count", self.count), pair("random_aspect_ratio", self.random_aspect_ratio)
        chosen, numbers = self.draw(context, enabled, 1 + most * _NUMBERS_PER_BOX)
        counts = chosen * (least + (numbers[:, 0] * (most - least + 1)).astype(np.int64))
        rows, which = np.nonzero(np.arange(most) < counts[:, None])
        numbers, extents = numbers[:, 1:].reshape(-1, most, _NUMBERS_PER_BOX)[rows, which], extents[rows]
        area = within(self.random_area, numbers[:, 3::2]) * (extents.prod(axis=1) / counts[rows])[:, None]
        ratio = low * (high / low) ** numbers[:, 4::2]
        attempts = np.rint(np.sqrt(np.stack([area * ratio, area / ratio], axis=2))).astype(np.int64)
        fits = (attempts < extents[:, None]).all(axis=2)
        sizes, found = attempts[np.arange(len(rows)), fits.argmax(axis=1)], fits.any(axis=1)
        boxes = np.hstack([(numbers[:, :2] * (extents - sizes + 1)).astype(np.int64), sizes])
        rows, seeds = rows[found], np.floor(numbers[found, 2] * (1 << 31))
        return rows, np.arange(len(rows)) - np.searchsorted(rows, rows), boxes[found], seeds
