"""What ImageInput makes of its records: pixels by Caffe2's rules for sizes, crops and colours, and labels and boxes."""

from enum import IntEnum
from typing import Any

import numpy as np

from blobflow.operators.images.base import MAX_SIDE
from blobflow.operators.images.codecs.headers import MAX_PIXELS
from blobflow.operators.images.encoded import Encoded, files_of
from blobflow.operators.images.resizing import RandomResizedCrop
from blobflow.operators.images.views import Canvas, Views, refuse_rows, render
from blobflow.operators.images.warp import warp_table
from blobflow.proto.tensors import STRING, dtype_of
from blobflow.runtime.ir.values import Array, Checked, TensorList
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import Operator
from blobflow.runtime.transforms.sample_context import SampleContext

_FLOAT32 = np.dtype(np.float32)
_GRAY = np.array([0.114, 0.587, 0.299], np.float32)  # luminance weights. All colours in this file are in BGR order.
# The principal components of ImageNet's colours, from 0 to 255, each times its eigenvalue.
_LIGHTING = (
    255
    * np.array([[-0.5836, -0.6948, 0.4203], [-0.5808, -0.0045, -0.8140], [-0.5675, 0.7192, 0.4009]])
    * np.array([0.2175, 0.0188, 0.0045])
)


class PixelArguments(Operator):
    """The base of ImageInput, with the arguments that decide its pixels."""

    crop: int = arg(ge=1, le=MAX_SIDE, doc="The side of the square that is cut out.")
    scale: int = arg(default=-1, le=MAX_SIDE, doc="Resize the shorter side to this.")
    minsize: int = arg(default=-1, le=MAX_SIDE, doc="In the place of `scale`: only enlarge.")
    random_scale: tuple[int, ...] = arg(default=(-1, -1), le=MAX_SIDE, doc="[low, high]: draw the size for each image.")
    warp: bool = arg(default=False, doc="Resize to a square.")
    is_test: bool = arg(default=False, doc="Take the centre, and do nothing random.")
    mirror: bool = arg(default=False, doc="Flip half of the images.")
    color: int = arg(default=1, doc="0 gives one channel, and any other number three.")
    mean: int | float = arg(default=0, doc="From 0 to 255.")
    std: int | float = arg(default=1, doc="From 0 to 255.")
    mean_per_channel: tuple[float, ...] = arg(default=(), doc="In the place of `mean`. Gray takes the first.")
    std_per_channel: tuple[float, ...] = arg(default=(), doc="In the place of `std`. Gray takes the first.")
    scale_jitter_type: int = arg(default=0, ge=0, le=1, doc="1 takes 8% to 100% of the area, at 3/4 to 4/3.")
    color_jitter: bool = arg(default=False, doc="Vary saturation, brightness and contrast.")
    img_saturation: float = arg(default=0.4, doc="The most by which its factor differs from 1.")
    img_brightness: float = arg(default=0.4, doc="The most by which its factor differs from 1.")
    img_contrast: float = arg(default=0.4, doc="The most by which its factor differs from 1.")
    color_lighting: bool = arg(default=False, doc="Add noise along ImageNet's principal colours.")
    color_lighting_std: float = arg(default=0.1, doc="Of that noise.")
    use_caffe_datum: bool = arg(default=False, doc="The records are Datums, not TensorProtos.")
    use_gpu_transform: bool = arg(default=False, doc="Give NCHW, on any device.")
    output_type: int | str = arg(default="float", doc="With `use_gpu_transform`: float or float16.")

    @property
    def channels(self) -> int:
        return 3 if self.color else 1

    @property
    def dtype(self) -> Any:
        return dtype_of(self.output_type if self.use_gpu_transform else "float")


def pixels_of(op: PixelArguments, context: SampleContext, salt: int, image: Checked, boxes: Array) -> Array:
    """Decodes, crops, scales, mirrors and normalises a column of images, as an ImageInput's arguments say."""
    numbers, crop = context.rng_key.uniform(salt, 13), (op.crop, op.crop)
    views = _boxed(_sources(op, context, image), boxes)
    views.refuse_empty()
    if op.scale_jitter_type and not op.is_test:
        windows = RandomResizedCrop(size=crop, seed=salt).windows(context.rng_key, views.extent)
        views = views.cropped(*windows).resized(context, crop, warp_table.AREA, crop)
    else:
        views = views.resized(context, _scaled(op, views.extent, numbers[:, :1]), warp_table.AREA, None)
        slack = views.extent - crop
        start = slack // 2 if op.is_test else (numbers[:, 1:3] * (slack + 1)).astype(np.int64)
        views = views.cropped(start, np.array(crop), crop)
    views = views.flipped(0, numbers[:, 3] < 0.5 if op.mirror and not op.is_test else 0)
    mean = np.array(op.mean_per_channel or [op.mean], np.float32)[: op.channels]
    std = np.array(op.std_per_channel or [op.std], np.float32)[: op.channels]
    mean, scale = np.broadcast_arrays(mean, 1 / std)
    if op.color and not op.is_test and (op.color_jitter or op.color_lighting):
        pixels = render(context, views, Canvas("HWC", _FLOAT32, np.array([[0, 1, 0]], np.float32)))
        pixels = _recolored(op, context, pixels, numbers[:, 4:])
        pixels = (pixels - context.on(views.device, mean.copy())) * context.on(views.device, scale.copy())
        pixels = pixels.transpose(0, 3, 1, 2).copy(order="C") if op.use_gpu_transform else pixels
    else:
        norms = np.stack([mean, scale, np.zeros_like(mean)], axis=1)
        pixels = render(context, views, Canvas("CHW" if op.use_gpu_transform else "HWC", _FLOAT32, norms))
    result: Array = pixels if op.dtype == _FLOAT32 else pixels.astype(op.dtype)
    return result


def rank_of(column: Checked) -> int:
    """The number of dimensions that each record has."""
    return int(column.shapes.shape[1] if isinstance(column, TensorList) else column.ndim - 1)


def _sources(op: PixelArguments, context: SampleContext, image: Checked) -> Views:
    device = op.site.device
    if image.dtype == STRING:
        files = Encoded(files_of(image), "bgr" if op.color else "gray", MAX_PIXELS, device)
        return Views.of(context, files.as_batch(), "HWC")
    layout = "CHW" if op.use_caffe_datum else "HWC"[: rank_of(image)]
    channels = Views.of(context, image, layout).channels
    refuse_rows((channels != 1) & (channels != 3), lambda row: f"the image has {channels[row]} channels, not 1 or 3")
    if (channels != op.channels).any():
        samples = (sample.transpose(1, 2, 0) if layout == "CHW" else np.atleast_3d(sample) for sample in image)
        image, layout = TensorList.of([_with_channels(sample, op.channels) for sample in samples]), "HWC"
    return Views.of(context, context.on(device, image), layout)


def _with_channels(pixels: Array, channels: int) -> Array:
    if pixels.shape[2] > channels:
        return np.rint(pixels @ _GRAY).astype(np.uint8)[..., None]
    return pixels.repeat(channels // pixels.shape[2], axis=2)


def _boxed(views: Views, boxes: Array) -> Views:
    """Crops each image to its bounding box. A box that does not fit its image is ignored."""
    start, extent = boxes[:, :2], boxes[:, 2:]
    fits = ((start >= 0) & (extent > 0) & (start + extent <= views.extent)).all(axis=1, keepdims=True)
    return views.cropped(np.where(fits, start, 0), np.where(fits, extent, views.extent))


def _scaled(op: PixelArguments, extents: Array, numbers: Array) -> Array:
    low, high = op.random_scale
    side: Any = max(op.scale, op.minsize) if max(op.scale, op.minsize) > 0 else low
    if low > 0 and not op.is_test:
        side = low + (numbers * (high - low + 1)).astype(np.int64)
    sizes = np.broadcast_to(side, extents.shape) if op.warp else extents * side // extents.min(axis=1, keepdims=True)
    return sizes if op.scale > 0 else np.where((sizes > extents).any(axis=1, keepdims=True), sizes, extents)


def _recolored(op: PixelArguments, context: SampleContext, pixels: Array, numbers: Array) -> Array:
    """Applies colour jitter and lighting noise. Caffe2 shuffles the three jitters, but they commute."""

    def each(values: Array) -> Any:
        return context.on(op.site.device, values.astype(np.float32).reshape(len(values), 1, 1, -1))

    if op.color_jitter:
        ranges = op.img_saturation, op.img_brightness, op.img_contrast
        saturation, brightness, contrast = map(each, (1 + (2 * numbers[:, :3] - 1) * ranges).T)
        gray = (pixels * each(_GRAY[None])).sum(axis=3, keepdims=True)
        pixels = pixels * saturation + gray * (1 - saturation)
        pixels = (pixels * contrast + gray.mean(axis=(1, 2), keepdims=True) * (1 - contrast)) * brightness
    if op.color_lighting:
        normal = np.sqrt(-2 * np.log1p(-numbers[:, 3:6])) * np.cos(2 * np.pi * numbers[:, 6:9])
        pixels = pixels + each(op.color_lighting_std * normal @ _LIGHTING.T)
    return pixels


class LabelType(IntEnum):
    SINGLE, SPARSE, DENSE, WEIGHTED_SPARSE, WEIGHTED_SINGLE, EMBEDDING = range(6)

    @property
    def is_single(self) -> bool:
        return self in (LabelType.SINGLE, LabelType.WEIGHTED_SINGLE)

    @property
    def is_weighted(self) -> bool:
        return self in (LabelType.WEIGHTED_SPARSE, LabelType.WEIGHTED_SINGLE)


def _flat(column: Checked) -> tuple[Array, Array]:
    """Returns a column's values as one flat array, and the number of values in each row."""
    if isinstance(column, TensorList):
        return column.data, np.diff(column.offsets)
    return column.reshape(-1), np.full(len(column), column[:1].size)


def rows_of(column: Checked, width: int, what: str) -> Array:
    values, counts = _flat(column)
    refuse_rows(counts != width, lambda row: f"{what} has {counts[row]} values, not {width}")
    return values.reshape(-1, width)


def boxes_of(column: Checked, default: tuple[int, int, int, int]) -> Array:
    """A row of top, left, height and width for each record. One that has no box gets the default."""
    values, counts = _flat(column)
    refuse_rows((counts != 0) & (counts != 4), lambda row: f"the box has {counts[row]} values, not 4")
    boxes = np.tile(default, (len(counts), 1))
    boxes[counts > 0] = values.reshape(-1, 4)
    return boxes


def labels_of(kind: LabelType, width: int, labels: Checked, weights: Checked = None) -> Array:
    if kind.is_single:
        return rows_of(labels, 1, "the label").reshape(-1)
    if kind in (LabelType.DENSE, LabelType.EMBEDDING):
        return rows_of(labels, width, "the label")
    indices, counts = _flat(labels)
    rows, values = np.arange(len(counts)).repeat(counts), np.ones_like(indices)
    outside = np.bincount(rows[~((indices >= 0) & (indices < width))], minlength=len(counts))
    refuse_rows(outside > 0, lambda row: f"a label is not from 0 to {width - 1}: they are {labels[row]}")
    if kind is LabelType.WEIGHTED_SPARSE:
        values, given = _flat(weights)
        refuse_rows(given != counts, lambda row: f"it has {counts[row]} labels, but {given[row]} weights")
    dense = np.zeros((len(counts), width), values.dtype)
    dense[rows, indices.astype(np.int64)] = values
    return dense
