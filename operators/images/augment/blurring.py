"""Gaussian blur, as torchvision computes it and as Pillow approximates it."""

import numpy as np

from blobflow.operators.images.augment.base import ENABLED, Augmentation, check_ranges, within
from blobflow.operators.images.base import PIXELS, Numbers, sides
from blobflow.operators.images.edits.batch import Edits, EditStep
from blobflow.operators.images.edits.jobs import BORDERS, Edit
from blobflow.proto.errors import NetError
from blobflow.runtime.ir.values import Array, Checked
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.registry import register
from blobflow.runtime.transforms.sample_context import SampleContext

_BOX_PASSES = 3


def _filter_step(chosen: Array, axis: int, weights: Array, border: str) -> EditStep:
    """A symmetric filter, given for each image by its weights from the centre outwards, to any scale."""
    weights = weights / (2 * weights.sum(axis=1, keepdims=True) - weights[:, :1])
    parameters = np.empty((len(weights), 3))
    parameters[:] = axis, 0, BORDERS.index(border)
    parameters[:, 1] = np.count_nonzero(weights, axis=1) - 1
    return EditStep(chosen * Edit.FILTER, parameters, data=weights.astype(np.float32))


def box_blurred(edits: Edits, chosen: Array, sigmas: Array) -> Edits:
    """Adds Pillow's blur, which is three box filters along each axis. `sigmas` has a column for x and one for y.

    A box has a fractional radius, which gives it the right variance (Gwosdek and others, 2011).
    """
    for axis, sigma in zip((1, 0), sigmas.T, strict=True):
        variance = sigma[:, None] ** 2 / _BOX_PASSES
        whole = np.floor((np.sqrt(12 * variance + 1) - 1) / 2)
        edge = (2 * whole + 1) * (whole * (whole + 1) - 3 * variance) / (6 * (variance - (whole + 1) ** 2))
        weights = np.clip(whole + edge + 1 - np.arange(whole.max(initial=0) + 2), 0, 1)
        step = _filter_step(chosen, axis, weights, "edge")
        for _ in range(_BOX_PASSES):
            edits = edits.then(step)
    return edits


@register
class GaussianBlur(Augmentation):
    """Blurs with a Gaussian of random width: torchvision's if `kernel_size` is given, and else Pillow's."""

    inputs = (PIXELS, ENABLED)
    sigma: Numbers = arg(default=(0.1, 2.0), ge=0, le=1000, doc="In pixels. One number, or a range to draw from.")
    kernel_size: Numbers | None = arg(default=None, ge=1, le=4095, doc="Odd: [width, height], or one number.")
    same_sigma: bool = arg(default=True, doc="Draw once for both axes.")

    def check(self) -> None:
        check_ranges(self, "sigma")
        if self.kernel_size is not None and not all(side % 2 for side in sides("kernel_size", self.kernel_size)):
            raise NetError(f"kernel_size must be odd, not {self.kernel_size}")

    def apply(self, context: SampleContext, x: Checked, enabled: Array | None = None) -> Edits:
        edits, (chosen, numbers) = self.edits(context, x), self.draw(context, enabled, 2)
        sigmas = within(self.sigma, numbers[:, [0, int(not self.same_sigma)]])
        if self.kernel_size is None:
            return box_blurred(edits, chosen, sigmas)
        negligible = 1e-4 if edits.views.source.dtype == np.uint8 else 1e-9
        for axis, side, sigma in zip((1, 0), sides("kernel_size", self.kernel_size), sigmas.T, strict=True):
            weights = np.exp(-0.5 * (np.arange(side // 2 + 1) / np.maximum(sigma[:, None], 1e-3)) ** 2)
            edits = edits.then(_filter_step(chosen, axis, weights * (weights > negligible), "reflect"))
        return edits
