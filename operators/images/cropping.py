"""Flipping, cropping and normalising images."""

from typing import Any, Literal

import numpy as np

from blobflow.operators.images.base import (
    ANY_PIXELS,
    GEOMETRY,
    MAX_SIDE,
    PIXELS,
    Drawing,
    Moving,
    Numbers,
    by_sample,
    geometry_of,
    given,
    rounded,
    sides,
)
from blobflow.operators.images.views import Canvas, Rendering, Views, refuse_rows
from blobflow.proto.errors import NetError, ShapeError, counted
from blobflow.proto.tensors import dtype_name, dtype_of
from blobflow.runtime.ir.dims import conflict
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array, Checked
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOAT32, INT32, UINT8, Port
from blobflow.runtime.op.registry import register
from blobflow.runtime.transforms.sample_context import SampleContext

_HALF = np.dtype(np.float16)


@register
class CoinFlip(Drawing):
    """A 0 or 1 for each sample of `like`, or with no input, for each record of the net's Read."""

    outputs = (Port("coins", INT32),)
    probability: int | float = arg(default=0.5, ge=0, le=1, doc="Of a 1.")

    def apply(self, context: SampleContext, like: Checked = None) -> Array:
        return (context.rng_key.uniform(self.salt(), 1)[:, 0] < self.probability).astype(np.int32)


@register
class Flip(Moving):
    """Mirrors images from left to right, from top to bottom, or both."""

    inputs = (ANY_PIXELS, by_sample("horizontal"), by_sample("vertical"))
    horizontal: bool = arg(default=True, doc="Swap left and right.")
    vertical: bool = arg(default=False, doc="Swap top and bottom.")

    def infer(self, x: Spec, *by_sample: Spec) -> tuple[Spec, Spec]:
        return self.shaped(x, *by_sample).but(shape=x.shape), self.geometry_spec(x)

    def apply(
        self, context: SampleContext, x: Checked, horizontal: Array | None = None, vertical: Array | None = None
    ) -> Checked:
        views = self.views(context, x)
        flips = views.pairs(given(vertical, self.vertical), given(horizontal, self.horizontal))
        return self.with_geometry(views.flipped(*flips.T), lambda: geometry_of(1, 0, views.extent, flips))


@register
class CropMirrorNormalize(Moving):
    """Crops, mirrors, and gives `scale * (x - mean) / std + shift`, by default as float32 CHW."""

    inputs = (PIXELS, by_sample("mirror"), by_sample("crop_pos_x"), by_sample("crop_pos_y"))
    outputs = (Port("result"), GEOMETRY)
    crop: Numbers | None = arg(default=None, ge=1, le=MAX_SIDE, doc="[H, W], or one number. By default, the whole.")
    crop_h: int | float | None = arg(default=None, ge=1, le=MAX_SIDE, doc="With `crop_w`, in the place of `crop`.")
    crop_w: int | float | None = arg(default=None, ge=1, le=MAX_SIDE, doc="With `crop_h`, in the place of `crop`.")
    crop_pos_x: int | float = arg(default=0.5, ge=0, le=1, doc="0 is at the left edge, and 1 at the right.")
    crop_pos_y: int | float = arg(default=0.5, ge=0, le=1, doc="0 is at the top, and 1 at the bottom.")
    rounding: Literal["round", "truncate", "even"] = arg(default="round", doc="Of the corner. torchvision's is `even`.")
    out_of_bounds_policy: Literal["error", "pad", "trim_to_shape"] = arg(
        default="error", doc="For an image that is smaller than the crop."
    )
    fill_values: Numbers = arg(default=0, doc="What padding holds, for all channels or for each. It is not normalised.")
    mirror: bool = arg(default=False, doc="Swap left and right.")
    mean: Numbers = arg(default=0, doc="In the input's units, for all channels or for each.")
    std: Numbers = arg(default=1, doc="In the input's units, for all channels or for each.")
    scale: int | float = arg(default=1, doc="Multiplies the result.")
    shift: int | float = arg(default=0, doc="Is added last.")
    dtype: int | str = arg(default="float", doc="float, float16 or uint8, as a DataType's number or name.")
    output_layout: Literal["CHW", "HWC", ""] = arg(default="CHW", doc="Empty keeps the input's.")
    pad_output: bool = arg(default=False, doc="Add channels of padding, up to a power of two.")

    def check(self) -> None:
        if (self.crop_h is None) != (self.crop_w is None) or self.crop_h and self.crop:
            raise NetError("give either crop, or both crop_h and crop_w")
        self._crop()
        if dtype_of(self.dtype) not in (*FLOAT32, _HALF, *UINT8):
            raise NetError(f"dtype must be float, float16 or uint8, not {dtype_name(dtype_of(self.dtype))}")
        counts = {np.size(numbers) for numbers in (self.mean, self.std, self.fill_values)}
        if 0 in counts or len(counts - {1}) > 1:
            raise NetError("mean, std and fill_values must each have one value, or one for each channel")
        if not np.all(self.std):
            raise NetError("std must not be 0")

    def _crop(self) -> tuple[int, int] | None:
        crop = (self.crop_h, self.crop_w) if self.crop_h and self.crop_w else self.crop
        return None if crop is None else sides("crop", crop)

    @property
    def _channels(self) -> int | None:
        """The number of channels that mean, std and fill_values are for, or None if each has a single value."""
        count = max(np.size(numbers) for numbers in (self.mean, self.std, self.fill_values))
        return count if count > 1 else None

    def _wrong_channels(self, channels: Any) -> str:
        return f"the image has {counted(channels, 'channel')}, but mean, std or fill_values has {self._channels} values"

    def _padded(self, channels: Any) -> Any:
        return 1 << (channels - 1).bit_length() if self.pad_output and isinstance(channels, int) else channels

    def var_type(self, *inputs: Spec) -> tuple[Spec, Spec]:
        return Spec(dtype=dtype_of(self.dtype)), Spec(dtype=GEOMETRY.dtypes[0])

    def infer(self, x: Spec, *by_sample: Spec) -> tuple[Spec, Spec]:
        dims: dict[str, Any] = self.dims_of(x)
        if conflict(dims["C"], self._channels):
            raise ShapeError(self._wrong_channels(dims["C"]), "if the channels come first, set input_layout to CHW")
        for letter, side in zip("HW", self._crop() or (), strict=False):
            known = isinstance(dims[letter], int)
            if known and dims[letter] < side and self.out_of_bounds_policy == "error":
                raise ShapeError(f"the crop's {letter} is {side}, but the images' is {dims[letter]}", _TOO_SMALL)
            trims = self.out_of_bounds_policy == "trim_to_shape"
            dims[letter] = side if not trims else min(side, dims[letter]) if known else None
        dims["C"] = self._padded(self._channels or dims["C"])
        return self.shaped(x, *by_sample, layout=self.output_layout, **dims), self.geometry_spec(x)

    def apply(
        self, context: SampleContext, x: Checked, mirror: Any = None, pos_x: Any = None, pos_y: Any = None
    ) -> Checked:
        views, dtype = self.views(context, x), dtype_of(self.dtype)
        if self._channels:
            refuse_rows(views.channels != self._channels, lambda row: self._wrong_channels(views.channels[row]))
        mirrored = given(mirror, self.mirror)
        placing: dict[str, Any] = {}
        start: Any = 0
        if self._crop():
            views, start, placing = self._cropped(
                views, given(pos_y, self.crop_pos_y), given(pos_x, self.crop_pos_x), mirrored
            )
        norms = np.stack(np.broadcast_arrays(self.mean, np.divide(self.scale, self.std), [self.shift]), axis=1)
        if placing or self.pad_output:
            placing["fill"] = np.atleast_1d(self.fill_values)
        if self.pad_output:
            placing["channels"] = self._padded(int(views.channels.max() if len(views) else views.usual_channels))
            placing["fill"] = np.pad(placing["fill"], (0, placing["channels"] - len(placing["fill"])), "edge")
        layout, computed = self.output_layout or views.layout, FLOAT32[0] if dtype == _HALF else dtype
        result = Rendering(
            views.flipped(0, mirrored), Canvas(layout, computed, norms.astype(np.float32), **placing), dtype
        )
        extent = placing.get("extent", views.extent)
        return self.with_geometry(result, lambda: geometry_of(1, -start, extent, views.pairs(0, mirrored)))

    def _cropped(self, views: Views, pos_y: Any, pos_x: Any, mirrored: Any) -> tuple[Views, Array, dict[str, Any]]:
        """Returns the cropped views, the crops' corners, and the Canvas arguments that place any that need padding."""
        crop: Any = self._crop()
        # float32 like the arguments, so that 0.7 * 5 is exactly 3.5
        position = views.pairs(pos_y, pos_x, np.float32)
        outside = ~((position >= 0) & (position <= 1)).all(axis=1)
        refuse_rows(
            outside, lambda row: "crop_pos_y and crop_pos_x must be from 0 to 1, not {} and {}".format(*position[row])
        )
        start = rounded(position * (views.extent - crop).astype(np.float32), self.rounding)
        extent = np.minimum(views.extent, crop)
        small, policy = (extent < crop).any(axis=1), self.out_of_bounds_policy
        if policy == "error":
            refuse_rows(
                small, lambda row: f"the image is {views.show(row)}, too small for a crop of {crop}", _TOO_SMALL
            )
        if policy == "trim_to_shape":
            crop = views.dense and tuple(map(min, views.dense, crop))
        views = views.cropped(np.maximum(start, 0), extent, crop)
        if policy != "pad" or not small.any():
            return views, np.maximum(start, 0), {}
        margin = np.maximum(-start, 0)
        margin[:, 1] = np.where(mirrored, crop[1] - extent[:, 1] - margin[:, 1], margin[:, 1])
        return views, start, {"extent": np.broadcast_to(crop, extent.shape), "start": margin}


_TOO_SMALL = "resize it first, or set out_of_bounds_policy to pad"
