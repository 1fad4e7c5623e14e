"""From the bytes of image files to pixels, or to their shape."""

from typing import Literal

import numpy as np

from blobflow.operators.images.encoded import Encoded, files_of, headers_of
from blobflow.operators.images.headers import MAX_PIXELS
from blobflow.operators.images.views import Views
from blobflow.proto.errors import ShapeError
from blobflow.proto.tensors import STRING
from blobflow.runtime.arguments import arg
from blobflow.runtime.dims import conflict, product, show
from blobflow.runtime.operator import INT64, STRINGS, UINT8, Port
from blobflow.runtime.per_sample import PerSample
from blobflow.runtime.registry import register
from blobflow.runtime.spec import Kind, Spec
from blobflow.runtime.values import Array, Value
from blobflow.runtime.work import Work


class TakesFiles(PerSample):
    """A file is a string, or a row of uint8."""

    inputs = (
        Port("encoded", STRINGS + UINT8, kinds=(Kind.TENSOR, Kind.BYTES), host=True, by_value=False, ragged=True),
    )
    color: Literal["rgb", "bgr", "gray"] = arg(default="rgb", doc="The channels to give. Gray has one.")
    adjust_orientation: bool = arg(default=True, doc="Turn each image as its EXIF says. A TIFF is always turned.")

    @property
    def channels(self) -> int:
        return 1 if self.color == "gray" else 3

    def is_batch(self, *inputs: Spec) -> bool:
        (x,) = inputs
        return x.kind is Kind.TENSOR and len(x.shape) > (x.dtype != STRING)

    def _batch(self, x: Spec) -> tuple[int | str | None, ...]:
        if x.kind is Kind.TENSOR and (
            x.lod_level or (conflict(product(x.shape[1:]), 1) if x.dtype == STRING else len(x.shape) not in (1, 2))
        ):
            raise ShapeError(
                f"encoded has the shape {show(x.shape)}, but must hold one string or one row of bytes for each image",
                "pixels that are stored raw need no decoding",
            )
        return x.shape[:1] if self.is_batch(x) else ()


@register
class DecodeImage(TakesFiles):
    """Image files as uint8 HWC pixels, turned as their EXIF says. Alpha is dropped, and 16 bits are scaled to 8."""

    outputs = (Port("images", UINT8),)
    mixed = decodes = slow = True
    max_pixels: int = arg(default=MAX_PIXELS, ge=1, le=1 << 30, doc="A file that claims more is a bad record.")

    def infer(self, x: Spec) -> Spec:
        return Spec((*self._batch(x), None, None, self.channels), layout="HWC", ragged=self.is_batch(x))

    def apply(self, work: Work, x: Value) -> Views:
        files = Encoded(files_of(x), self.color, self.max_pixels, self.site.device, self.adjust_orientation)
        return Views.of(work, files, "HWC", self.channels)


@register
class PeekImageShape(TakesFiles):
    """The height, width and channels that DecodeImage would give, from each file's header."""

    outputs = (Port("shapes", INT64),)
    host_only = True

    def infer(self, x: Spec) -> Spec:
        return Spec((*self._batch(x), 3))

    def apply(self, work: Work, x: Value) -> Array:
        shapes = [(*header.size, self.channels) for header in headers_of(files_of(x), None, self.adjust_orientation)]
        return np.array(shapes, np.int64).reshape(-1, 3)
