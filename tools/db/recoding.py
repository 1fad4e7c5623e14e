"""What `blobflow db convert` does to images: decode, resize, crop, and encode again."""

import io
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np

from blobflow.proto import NetDef
from blobflow.proto.errors import DataError, NetError
from blobflow.proto.tensors import string_array
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array, Checked
from blobflow.streaming.nets.preprocessing import image_field, is_encoded, raw_layout
from blobflow.workspace.pipeline import set_arguments

_LONGEST_JPEG_SIDE = 65_500


@dataclass(frozen=True)
class Recoding:
    encoding: str  # raw, jpeg or png
    shorter: int | None
    size: tuple[int, int] | None
    color: str | None
    quality: int
    field: str | None

    def add_to(self, net: NetDef, specs: Mapping[str, Spec]) -> str:
        """Appends the operators that leave HWC pixels in the image's blob, and returns its name."""
        try:
            name = image_field(specs, self.field, True)
        except NetError as error:
            raise NetError(error.message.replace("image= needs", "converting images needs"), error.hint) from None
        spec, layout = specs[name], "HWC"

        def add(type: str, **arguments: Any) -> None:
            set_arguments(net.op.add(type=type, input=[name], output=[name]), arguments)

        if is_encoded(spec, True):
            add("DecodeImage", color=self.color)
        elif self.color:
            raise NetError(f'--color says how to decode files, but field "{name}" holds pixels')
        elif self.encoding != "raw" and spec.dtype != np.uint8:
            raise NetError(f'field "{name}" holds {spec.dtype} pixels, and a {self.encoding.upper()} takes uint8')
        else:
            layout = raw_layout(spec, True)
        if self.shorter or self.size:
            add("Resize", shorter=self.shorter or max(self.size or ()), input_layout=layout)
        if self.size or layout != "HWC":
            dtype = "float" if spec.dtype == np.float32 else "uint8"
            add("CropMirrorNormalize", crop=self.size, dtype=dtype, input_layout=layout, output_layout="HWC")
        return name

    def encoded(self, images: Checked, pool: Executor) -> Array:
        return string_array(list(pool.map(self._file, images)))

    def _file(self, pixels: Array) -> bytes:
        from PIL import Image

        height, width, channels = pixels.shape
        is_too_long = self.encoding == "jpeg" and max(height, width) > _LONGEST_JPEG_SIDE
        if channels not in (1, 3) or not pixels.size or is_too_long:
            raise DataError(f"a {self.encoding.upper()} cannot hold {width} x {height} pixels of {channels} channels")
        options = {"quality": self.quality} if self.encoding == "jpeg" else {"compress_level": 1}  # the fastest
        file = io.BytesIO()
        Image.fromarray(pixels if channels == 3 else pixels[..., 0]).save(file, self.encoding, **options)
        return file.getvalue()
