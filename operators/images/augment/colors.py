"""Operators that change the colours of uint8 images, as Pillow and torchvision do."""

from typing import Any, ClassVar, Literal

import numpy as np

from blobflow.operators.images.augment.base import COLORS, ENABLED, Augmentation, check_ranges, within
from blobflow.operators.images.base import Numbers
from blobflow.operators.images.edits.batch import Edits, EditStep
from blobflow.operators.images.edits.jobs import Edit
from blobflow.proto.errors import NetError, ShapeError
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array, Checked
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.registry import register
from blobflow.runtime.transforms.sample_context import SampleContext

_JITTERS = ("brightness", "contrast", "saturation", "hue")  # ColorJitter's arguments, which are named like their edits


class Recoloring(Augmentation):
    """The base of operators that are one edit with one parameter."""

    inputs = (COLORS, ENABLED)
    needs_colors = True
    edit: ClassVar[Edit]

    parameter: ClassVar[str] = ""  # the argument with the edit's number, or a range to draw it from. By default it is 0

    def apply(self, context: SampleContext, x: Checked, enabled: Array | None = None) -> Any:
        chosen, numbers = self.draw(context, enabled, 1)
        return self.edits(context, x).then(
            EditStep(chosen * self.edit, within(getattr(self, self.parameter, 0), numbers))
        )


@register
class Invert(Recoloring):
    """Gives 255 minus each level."""

    edit = Edit.SOLARIZE


@register
class Solarize(Recoloring):
    """Inverts the levels from a threshold up."""

    edit = Edit.SOLARIZE
    threshold: int | float = arg(default=128, ge=0, le=256, doc="The lowest level that is inverted.")

    parameter = "threshold"


@register
class Posterize(Recoloring):
    """Keeps only the highest bits of each level."""

    edit = Edit.POSTERIZE
    bits: int = arg(ge=0, le=8, doc="How many to keep.")

    parameter = "bits"


@register
class Equalize(Recoloring):
    """Flattens the histogram of each channel."""

    edit = Edit.EQUALIZE


@register
class AutoContrast(Recoloring):
    """Stretches each channel, so that its lowest level becomes 0 and its highest 255."""

    edit = Edit.AUTOCONTRAST


@register
class Sharpness(Recoloring):
    """Moves an image away from a smoothed copy of itself, or towards it."""

    edit = Edit.SHARPEN
    factor: Numbers = arg(ge=0, doc="0 gives the smoothed copy, and 1 the image. One number, or a range to draw from.")

    parameter = "factor"

    def check(self) -> None:
        check_ranges(self, "factor")


@register
class Grayscale(Recoloring):
    """Replaces RGB by its gray level, with the weights of ITU-R 601."""

    edit = Edit.SATURATION
    num_output_channels: Literal[1, 3] | None = arg(default=None, doc="By default as many as the input has.")

    def check(self) -> None:
        if self.num_output_channels and (self.probability < 1 or len(self.site.inputs) > 1):
            raise NetError("num_output_channels converts every image, so it cannot go with probability or enabled")

    def infer(self, x: Spec, *enabled: Spec) -> Spec:
        spec = self.unchanged(x, *enabled)
        if self.num_output_channels == 3 and spec.layout == "HW":
            raise ShapeError("images has the layout HW, which has no room for 3 channels")
        return self.shaped(x, C=self.num_output_channels) if self.num_output_channels else spec

    def apply(self, context: SampleContext, x: Checked, enabled: Array | None = None) -> Any:
        edits = self.edits(context, x)
        if self.num_output_channels in (None, edits.channels):
            return super().apply(context, edits, enabled)
        return edits.as_gray(context, self.num_output_channels or 1)


@register
class ColorJitter(Augmentation):
    """Changes brightness, contrast, saturation and hue by random amounts, in a random order.

    Each argument is a range to draw from, or one fixed number. What is left out stays as it is.
    """

    inputs = (COLORS, ENABLED)
    needs_colors = True
    brightness: Numbers | None = arg(default=None, ge=0, doc="A factor. 0 gives black.")
    contrast: Numbers | None = arg(default=None, ge=0, doc="A factor. 0 gives the image's mean gray.")
    saturation: Numbers | None = arg(default=None, ge=0, doc="A factor. 0 gives each pixel's gray.")
    hue: Numbers | None = arg(default=None, ge=-0.5, le=0.5, doc="A shift, as a share of the colour circle.")

    def check(self) -> None:
        check_ranges(self, *_JITTERS)

    def apply(self, context: SampleContext, x: Checked, enabled: Array | None = None) -> Edits:
        used = {Edit[name.upper()]: getattr(self, name) for name in _JITTERS if getattr(self, name) is not None}
        edits, (chosen, numbers) = self.edits(context, x), self.draw(context, enabled, 2 * len(used))
        amounts, kinds = numbers[:, : len(used)], np.array(list(used), np.int64)
        for i, (kind, limits) in enumerate(used.items()):
            drawn = within(limits, amounts[:, i])
            amounts[:, i] = np.trunc(255 * drawn) if kind == Edit.HUE else drawn
        for order in numbers[:, len(used) :].argsort(axis=1).T:
            edits = edits.then(EditStep(chosen * kinds[order], np.take_along_axis(amounts, order[:, None], 1)))
        return edits
