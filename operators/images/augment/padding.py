"""Operators that crop and pad images of any dtype, as torchvision's do."""

from typing import Any, Literal

import numpy as np

from blobflow.operators.images.augment.base import Editing, Filling
from blobflow.operators.images.base import ANY_PIXELS, MAX_SIDE, Moving, Numbers, Random, geometry_of, rounded, sides
from blobflow.operators.images.edits.batch import Edits, EditStep
from blobflow.operators.images.edits.jobs import BORDERS, Edit
from blobflow.operators.images.views import refuse_rows
from blobflow.proto.errors import NetError
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array, Checked
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.registry import register
from blobflow.runtime.transforms.sample_context import SampleContext


class Windowing(Moving, Editing, Filling):
    """The base of operators that give a window of each image, which may reach outside it."""

    inputs = (ANY_PIXELS,)

    def window(
        self, context: SampleContext, edits: Edits, start: Array, extent: Any, dense: Any, border: str = "constant"
    ) -> Any:
        extent = np.broadcast_to(extent, start.shape)
        fill = self.fill_for(edits.views.channels, edits.views.source.dtype)
        if not edits.steps and (start >= 0).all() and (start + extent <= edits.extent).all():
            result: Checked = edits.views.cropped(start, extent, dense)
        else:
            corner: Any = 0
            is_costly = edits.views.source.lazy is not None or edits.views.filter is not None
            if is_costly and not edits.steps and border in ("constant", "edge"):  # compute only what the window shows
                corner = start.clip(0, edits.extent - 1)
                edits = Edits.of(edits.views.cropped(corner, (start + extent).clip(corner + 1, edits.extent) - corner))
            parameters = np.column_stack([start - corner, np.full(len(start), BORDERS.index(border))])
            result = edits.then(EditStep(np.full(len(start), Edit.PAD), parameters, fill, extent=extent), dense)
        return self.with_geometry(result, lambda: geometry_of(1, -start, extent))


class Padding(Windowing):
    padding: int | tuple[int, ...] = arg(
        default=0, ge=0, le=MAX_SIDE, doc="Pixels to add: on all sides, [x, y], or [left, top, right, bottom]."
    )
    padding_mode: Literal["constant", "edge", "reflect", "symmetric"] = arg(default="constant", doc="As in numpy.pad.")

    def check(self) -> None:
        if np.size(self.padding) not in (1, 2, 4):
            raise NetError(f"padding takes one, two or four numbers, not {np.size(self.padding)}")

    @property
    def margins(self) -> tuple[Array, Array]:
        """The padding before the first pixel, and that of both sides together. Each is (vertical, horizontal)."""
        before, after = np.resize(self.padding, 4).reshape(2, 2)[:, ::-1]
        return before, before + after


@register
class PadBorder(Padding):
    """Adds a border around each image."""

    def infer(self, x: Spec) -> tuple[Spec, Spec]:
        dims, added = self.dims_of(x), self.margins[1].tolist()
        height, width = (
            side + more if isinstance(side := dims[letter], int) else None
            for letter, more in zip("HW", added, strict=True)
        )
        return self.shaped(x, H=height, W=width), self.geometry_spec(x)

    def apply(self, context: SampleContext, x: Checked) -> Any:
        edits, (before, added) = self.edits(context, x), self.margins
        start = np.broadcast_to(-before, edits.extent.shape)
        dense = edits.dense and tuple((added + edits.dense).tolist())
        return self.window(context, edits, start, edits.extent + added, dense, self.padding_mode)


class Cropping(Windowing):
    size: Numbers = arg(ge=1, le=MAX_SIDE, doc="[H, W], or one number for both.")

    def check(self) -> None:
        super().check()
        sides("size", self.size)

    def infer(self, x: Spec) -> tuple[Spec, Spec]:
        height, width = sides("size", self.size)
        return self.shaped(x, H=height, W=width), self.geometry_spec(x)


@register
class CenterCrop(Cropping):
    """Cuts out the middle of each image, and pads one that is too small."""

    def apply(self, context: SampleContext, x: Checked) -> Any:
        edits, size = self.edits(context, x), sides("size", self.size)
        slack = edits.extent - size
        return self.window(context, edits, np.where(slack < 0, -(-slack // 2), rounded(slack / 2, "even")), size, size)


@register
class RandomCrop(Cropping, Padding, Random):
    """Pads each image, and cuts out a window at a random position."""

    pad_if_needed: bool = arg(default=False, doc="Also pad both sides of a small image by what it lacks.")

    def apply(self, context: SampleContext, x: Checked) -> Any:
        edits, size, (before, added) = self.edits(context, x), sides("size", self.size), self.margins
        slack = edits.extent + added - size
        if not self.pad_if_needed:
            refuse_rows(
                (slack < 0).any(axis=1),
                lambda row: "the image is {} high and {} wide, too small for a crop of {}".format(
                    *edits.extent[row], size
                ),
                "resize it first, or set pad_if_needed",
            )
        start = (context.rng_key.uniform(self.salt(), 2) * (abs(slack) + 1)).astype(np.int64) + np.minimum(slack, 0)
        if self.padding_mode in ("reflect", "symmetric") and added.any() and (slack < 0).any():
            # The second padding mirrors the first one's result, so that has to exist.
            first = np.broadcast_to([*-before, BORDERS.index(self.padding_mode)], (len(edits), 3))
            padded = edits.then(EditStep(np.full(len(edits), Edit.PAD), first, extent=edits.extent + added))
            result = self.window(context, padded, start, size, size, self.padding_mode)
            images = result[0] if isinstance(result, tuple) else result
            return self.with_geometry(images, lambda: geometry_of(1, before - start, images.extent))
        return self.window(context, edits, start - before, size, size, self.padding_mode)
