"""Scaling images, whole or from a random window."""

from typing import Any, Literal

import numpy as np

from blobflow.operators.images.base import MAX_SIDE, PIXELS, Numbers, OnImages, Random, pair, rounded, sides
from blobflow.operators.images.views import Views
from blobflow.operators.images.warp import warp_table
from blobflow.proto.errors import NetError
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array, Value
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.registry import register
from blobflow.runtime.transforms.sample_context import RngKey, SampleContext


class Resampling(OnImages):
    inputs = (PIXELS,)
    interp_type: Literal["linear", "area", "nearest"] = arg(default="linear", doc="`nearest` suits label masks.")
    antialias: bool = arg(default=True, doc="Widen the linear filter when shrinking, as Pillow does.")

    @property
    def filter(self) -> int:
        linear = warp_table.ANTIALIASED if self.antialias else warp_table.LINEAR
        return {"area": warp_table.AREA, "nearest": warp_table.NEAREST}.get(self.interp_type, linear)


@register
class Resize(Resampling):
    """Scales each image to a size, or keeps its proportions and scales one side to a length."""

    size: Numbers | None = arg(default=None, ge=1, le=MAX_SIDE, doc="[H, W], or one number for both.")
    shorter: int | float | None = arg(default=None, ge=1, le=MAX_SIDE, doc="The length of the shorter side.")
    resize_shorter: int | float | None = arg(default=None, ge=1, le=MAX_SIDE, doc="Another name for `shorter`.")
    resize_longer: int | float | None = arg(default=None, ge=1, le=MAX_SIDE, doc="The length of the longer side.")
    resize_y: int | float | None = arg(default=None, ge=1, le=MAX_SIDE, doc="The height.")
    resize_x: int | float | None = arg(default=None, ge=1, le=MAX_SIDE, doc="The width.")
    max_size: int | float | None = arg(default=None, ge=1, doc="With one side given: the most that either may be.")
    rounding: Literal["round", "truncate"] = arg(default="round", doc="Of the other side. torchvision truncates.")

    def check(self) -> None:
        ways = self.size, self.shorter, self.resize_shorter, self.resize_longer, self.resize_y or self.resize_x
        if sum(way is not None for way in ways) != 1:
            raise NetError(
                "it needs exactly one of size, shorter, resize_longer, and resize_y with or without resize_x"
            )
        if self._fixed() and self.max_size:
            raise NetError("max_size goes with the length of one side, not with a size")

    def _fixed(self) -> tuple[int, int] | None:
        if self.resize_y and self.resize_x:
            return sides("resize_y and resize_x", (self.resize_y, self.resize_x))
        return None if self.size is None else sides("size", self.size)

    def _sizes(self, extents: Array) -> Any:
        if fixed := self._fixed():
            return np.broadcast_to(fixed, extents.shape)
        longer = extents.max(axis=1, keepdims=True)
        shorter = self.shorter or self.resize_shorter
        if shorter or self.resize_longer:
            side = extents.min(axis=1, keepdims=True) if shorter else longer
        else:
            side = extents[:, :1] if self.resize_y else extents[:, 1:]
        sizes = extents * (shorter or self.resize_longer or self.resize_y or self.resize_x) / np.maximum(side, 1)
        if self.max_size:
            sizes = np.minimum(sizes, extents * self.max_size / np.maximum(longer, 1))
        return np.maximum(rounded(sizes, self.rounding), 1)

    def _size_for(self, height: Any, width: Any) -> tuple[int, ...] | None:
        known = isinstance(height, int) and isinstance(width, int)
        return tuple(self._sizes(np.array([[height, width]]))[0].tolist()) if known else self._fixed()

    def infer(self, x: Spec) -> Spec:
        dims = self.dims_of(x)
        height, width = self._size_for(dims["H"], dims["W"]) or (None, None)
        return self.shaped(x, H=height, W=width)

    def apply(self, context: SampleContext, x: Value) -> Views:
        views = self.views(context, x)
        return views.resized(
            context, self._sizes(views.extent), self.filter, self._size_for(*views.dense or (None, None))
        )


@register
class RandomResizedCrop(Resampling, Random):
    """Scales a window of random area, proportions and position to a size."""

    size: Numbers = arg(ge=1, le=MAX_SIDE, doc="[H, W], or one number for both.")
    random_area: Numbers = arg(default=(0.08, 1.0), ge=0, le=1, doc="The range of its share of the image.")
    random_aspect_ratio: Numbers = arg(default=(3 / 4, 4 / 3), ge=1e-4, le=1e4, doc="The range of width over height.")
    num_attempts: int = arg(default=10, ge=1, le=1000, doc="Then it takes the largest window of an allowed ratio.")

    def check(self) -> None:
        sides("size", self.size)
        for name in ("random_area", "random_aspect_ratio"):
            low, high = pair(name, getattr(self, name))
            if low > high:
                raise NetError(f"{name} must be [low, high], not [{low:g}, {high:g}]")

    def infer(self, x: Spec) -> Spec:
        height, width = sides("size", self.size)
        return self.shaped(x, H=height, W=width)

    def apply(self, context: SampleContext, x: Value) -> Views:
        views, size = self.views(context, x), sides("size", self.size)
        views.refuse_empty()
        return views.cropped(*self.windows(context.rng_key, views.extent)).resized(context, size, self.filter, size)

    def windows(self, rng_key: RngKey, extents: Array) -> tuple[Array, Array]:
        """Draws a crop window for each image, and returns their top left corners and their sizes."""
        attempts, (least, most) = self.num_attempts, pair("random_area", self.random_area)
        low, high = pair("random_aspect_ratio", self.random_aspect_ratio)
        numbers = rng_key.uniform(self.salt(), 2 * attempts + 2)
        height, width = extents[:, :1], extents[:, 1:]
        area = height * width * (least + (most - least) * numbers[:, 2::2])
        ratio = low * (high / low) ** numbers[:, 3::2]
        # After the attempts comes the fallback, which always fits.
        heights = np.hstack([np.rint(np.sqrt(area / ratio)), np.clip(width / low + 1e-4, 1, height)]).astype(np.int64)
        widths = np.hstack([np.rint(np.sqrt(area * ratio)), np.clip(height * high + 1e-4, 1, width)]).astype(np.int64)
        fits = (heights >= 1) & (heights <= height) & (widths >= 1) & (widths <= width)
        if low < high:  # rounding must not leave the range, but whole pixels can seldom have one exact ratio
            fits &= (widths >= heights * low - 1e-4) & (widths <= heights * high + 1e-4)
        fits[:, -1] = True
        chosen = np.arange(len(extents)), fits.argmax(axis=1)
        sizes = np.stack([heights[chosen], widths[chosen]], axis=1)
        return (numbers[:, :2] * (extents - sizes + 1)).astype(np.int64), sizes
