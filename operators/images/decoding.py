"""From the bytes of image files to pixels, or to their shape."""

from typing import Literal

from blobflow.operators.images.codecs.headers import MAX_PIXELS
from blobflow.operators.images.codecs.samples import DTYPES
from blobflow.operators.images.encoded import CHANNELS, Encoded, files_of, headers_of, shapes_of
from blobflow.proto.errors import NetError, ShapeError
from blobflow.proto.tensors import STRING, dtype_name, dtype_of
from blobflow.readers.transforms.addressed import Addressed
from blobflow.runtime.ir.dims import conflict, product, show
from blobflow.runtime.ir.spec import Kind, Spec
from blobflow.runtime.ir.values import Array, Checked
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import INT64, STRINGS, UINT8, Port
from blobflow.runtime.op.registry import register
from blobflow.runtime.transforms.per_sample import PerSample
from blobflow.runtime.transforms.sample_context import SampleContext


class TakesFiles(PerSample):
    """The base of operators that take encoded images. Each file is a string, or a row of uint8."""

    inputs = (
        Port("encoded", STRINGS + UINT8, kinds=(Kind.TENSOR, Kind.BYTES), host=True, by_value=False, ragged=True),
    )
    color: Literal["rgb", "bgr", "gray", "unchanged"] = arg(
        default="rgb", doc="The channels to give. `unchanged` gives those that the file stores, or a palette's numbers."
    )
    adjust_orientation: bool = arg(default=True, doc="Turn each image as its EXIF says. A TIFF is always turned.")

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
    """Image files as HWC pixels, turned as their EXIF says.

    Alpha is dropped and values are scaled to the range of `dtype`, unless `color` is `unchanged`. That keeps every
    stored number, and a file with one that `dtype` cannot hold is a bad record.
    """

    outputs = (Port("images"),)
    mixed = decodes = slow = True
    max_pixels: int = arg(default=MAX_PIXELS, ge=1, le=1 << 30, doc="A file that claims more is a bad record.")
    dtype: int | str = arg(default="uint8", doc="uint8, uint16 or float (from 0 to 1), as a DataType's number or name.")

    def check(self) -> None:
        if dtype_of(self.dtype) not in DTYPES:
            raise NetError(f"dtype must be uint8, uint16 or float32, not {dtype_name(dtype_of(self.dtype))}")

    def var_type(self, x: Spec) -> tuple[Spec]:
        return (Spec(dtype=dtype_of(self.dtype)),)

    def infer(self, x: Spec) -> Spec:
        return Spec((*self._batch(x), None, None, CHANNELS[self.color]), layout="HWC", ragged=self.is_batch(x))

    def apply(self, context: SampleContext, x: Checked) -> Addressed:
        device, dtype = self.site.device, dtype_of(self.dtype)
        return Encoded(files_of(x), self.color, self.max_pixels, device, self.adjust_orientation, dtype).as_batch()


@register
class PeekImageShape(TakesFiles):
    """The height, width and channels that DecodeImage would give, from each file's header."""

    outputs = (Port("shapes", INT64),)
    host_only = True

    def infer(self, x: Spec) -> Spec:
        return Spec((*self._batch(x), 3))

    def apply(self, context: SampleContext, x: Checked) -> Array:
        return shapes_of(headers_of(files_of(x), None, self.adjust_orientation), self.color)
