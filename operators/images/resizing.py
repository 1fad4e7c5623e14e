"""Scaling images, whole or from a random window."""

from typing import Any, Literal

import numpy as np

from blobflow.operators.images.base import (
    ANY_PIXELS,
    MAX_SIDE,
    Moving,
    Numbers,
    Random,
    check_blendable,
    geometry_of,
    pair,
    rounded,
    sides,
)
from blobflow.operators.images.warp import warp_table
from blobflow.proto.errors import NetError
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array, Checked
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.registry import register
from blobflow.runtime.transforms.sample_context import RngKey, SampleContext

_FILTERS = {
    "area": warp_table.AREA,
    "cubic": warp_table.CUBIC,
    "nearest": warp_table.NEAREST,
    "nearest_floor": warp_table.FLOOR,
}


class Resampling(Moving):
    inputs = (ANY_PIXELS,)
    interp_type: Literal["linear", "cubic", "area", "nearest", "nearest_floor", "random"] = arg(
        default="linear",
        doc="`nearest` suits masks of any dtype, and `nearest_floor` is PyTorch's. `random` is linear or cubic.",
    )
    antialias: bool = arg(default=True, doc="Widen the linear filter when shrinking, as Pillow does.")

    def check(self) -> None:
        if self.interp_type in ("cubic", "random") and not self.antialias:
            raise NetError("the cubic filter is always antialiased, so antialias cannot be turned off")

    @property
    def filter(self) -> int:
        return _FILTERS.get(self.interp_type, warp_table.ANTIALIASED if self.antialias else warp_table.LINEAR)

    def resized_specs(self, x: Spec, height: int | None, width: int | None) -> tuple[Spec, Spec]:
        check_blendable(x, self.interp_type)
        return self.shaped(x, H=height, W=width), self.geometry_spec(x)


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
        super().check()
        if self.interp_type == "random":
            raise NetError("Resize draws no random numbers, so interp_type cannot be random")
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

    def infer(self, x: Spec) -> tuple[Spec, Spec]:
        dims = self.dims_of(x)
        height, width = self._size_for(dims["H"], dims["W"]) or (None, None)
        return self.resized_specs(x, height, width)

    def apply(self, context: SampleContext, x: Checked) -> Checked:
        views = self.views(context, x)
        sizes = self._sizes(views.extent)
        result = views.resized(context, sizes, self.filter, self._size_for(*views.dense or (None, None)))
        return self.with_geometry(result, lambda: geometry_of(sizes / views.extent, 0, sizes))


@register
class RandomResizedCrop(Resampling, Random):
    """Scales a window of random area, proportions and position to a size."""

    size: Numbers = arg(ge=1, le=MAX_SIDE, doc="[H, W], or one number for both.")
    random_area: Numbers = arg(default=(0.08, 1.0), ge=0, le=1, doc="The range of its share of the image.")
    random_aspect_ratio: Numbers = arg(default=(3 / 4, 4 / 3), ge=1e-4, le=1e4, doc="The range of width over height.")
    num_attempts: int = arg(default=10, ge=1, le=1000, doc="Then it takes the largest window of an allowed ratio.")
    style: Literal["dali", "torchvision"] = arg(
        default="dali", doc="torchvision and timm centre that window, and let rounding take a ratio out of its range."
    )

    def check(self) -> None:
        super().check()
        sides("size", self.size)
        for name in ("random_area", "random_aspect_ratio"):
            low, high = pair(name, getattr(self, name))
            if low > high:
                raise NetError(f"{name} must be [low, high], not [{low:g}, {high:g}]")

    def infer(self, x: Spec) -> tuple[Spec, Spec]:
        height, width = sides("size", self.size)
        return self.resized_specs(x, height, width)

    def apply(self, context: SampleContext, x: Checked) -> Checked:
        views, size = self.views(context, x), sides("size", self.size)
        views.refuse_empty()
        corners, windows = self.windows(context.rng_key, views.extent)
        filter: int | Array = self.filter
        if self.interp_type == "random":
            filter = np.where(context.rng_key.uniform(self.salt() + (1 << 32), 1)[:, 0] < 0.5, filter, warp_table.CUBIC)
        result = views.cropped(corners, windows).resized(context, size, filter, size)
        return self.with_geometry(
            result, lambda: geometry_of(size / windows, -corners * (size / windows), result.extent)
        )

    def windows(self, rng_key: RngKey, extents: Array) -> tuple[Array, Array]:
        """Draws a crop window for each image, and returns their top left corners and their sizes."""
        attempts, (least, most) = self.num_attempts, pair("random_area", self.random_area)
        low, high = pair("random_aspect_ratio", self.random_aspect_ratio)
        numbers = rng_key.uniform(self.salt(), 2 * attempts + 2)
        height, width = extents[:, :1], extents[:, 1:]
        area = height * width * (least + (most - least) * numbers[:, 2::2])
        ratio = low * (high / low) ** numbers[:, 3::2]
        # After the attempts comes the fallback, which always fits.
        nudge = 1e-4 if self.style == "dali" else 0.5
        heights = np.hstack([np.rint(np.sqrt(area / ratio)), np.clip(width / low + nudge, 1, height)]).astype(np.int64)
        widths = np.hstack([np.rint(np.sqrt(area * ratio)), np.clip(height * high + nudge, 1, width)]).astype(np.int64)
        fits = (heights >= 1) & (heights <= height) & (widths >= 1) & (widths <= width)
        # Rounding must not leave the range, but whole pixels can seldom have one exact ratio.
        if low < high and self.style == "dali":
            fits &= (widths >= heights * low - 1e-4) & (widths <= heights * high + 1e-4)
        fits[:, -1] = True
        chosen = np.arange(len(extents)), fits.argmax(axis=1)
        sizes = np.stack([heights[chosen], widths[chosen]], axis=1)
        corners = (numbers[:, :2] * (extents - sizes + 1)).astype(np.int64)
        is_centred = (chosen[1] == attempts) & (self.style == "torchvision")
        return np.where(is_centred[:, None], (extents - sizes) // 2, corners), sizes
