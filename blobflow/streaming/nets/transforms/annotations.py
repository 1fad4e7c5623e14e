"""Checks the fields that `mask_field=` and `box_field=` name, and writes the operators that decode a mask."""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from blobflow.operators.images.codecs.headers import read_header
from blobflow.proto.errors import DataError, NetError, Unsupported
from blobflow.proto.tensors import STRING
from blobflow.readers.database import Database
from blobflow.readers.formats.objects.store import Objects
from blobflow.runtime.ir.dims import conflict
from blobflow.runtime.ir.spec import Spec
from blobflow.streaming.nets.transforms.image_writer import Annotations, Pixels
from blobflow.streaming.nets.transforms.net_writer import NetWriter

_PNG_DEPTH_AT = 24  # the offset of the bit depth in a PNG file


def is_encoded(spec: Spec, batched: bool) -> bool:
    """Whether a field could hold image files: a string, or a row of bytes, for each record."""
    dims = spec.shape[batched:]
    return all(dim == 1 for dim in dims) if spec.dtype == STRING else spec.dtype == np.uint8 and dims == (None,)


def add_annotations(net: NetWriter, fields: Mapping[str, Spec], image: Pixels, given: Mapping[str, Any]) -> Annotations:
    """Returns the image's annotations. A mask is decoded, and checked against the image's size."""
    typed = _tv_tensors(net, fields)
    mask, boxes = (
        given.get(keyword) or _field_of_type(kind, keyword, typed if "transform" in given else {})
        for keyword, kind in (("mask_field", "Mask"), ("box_field", "BoundingBoxes"))
    )
    if boxes in typed and (form := getattr(typed[boxes], "format", None)) and form.name != "XYXY":
        raise Unsupported(f'the boxes in "{boxes}" are {form.name}', 'convert them to "XYXY" in the data set')
    if boxes:
        spec = fields[boxes]
        dims = spec.shape[net.batched :]
        if spec.dtype.kind not in "iuf" or len(dims) != 2 or conflict(dims[1], 4):
            raise NetError(f'box_field= needs rows of x1, y1, x2, y2 for each record, but "{boxes}" is {spec}')
    layout = _add_mask(net, mask, fields[mask], image, given) if mask else "HW"
    labels = (boxes or "")[: (boxes or "").rfind(".") + 1] + "labels"  # beside the boxes, in a nested sample too
    has_labels = boxes and labels in fields.keys() - {mask, boxes} and fields[labels].dtype != STRING
    return Annotations(mask, layout, boxes=boxes, labels=labels if has_labels else None)


def _tv_tensors(net: NetWriter, fields: Mapping[str, Spec]) -> dict[str, Any]:
    """Returns the first record's values that have one of torchvision's types, if the source is a Python data set."""
    types, blobs = sys.modules.get("torchvision.tv_tensors"), net.workspace.blobs
    for database in map(blobs.get, net.net.external_input if types else ()):
        if types and isinstance(database, Database) and isinstance(database.head(), Objects) and len(database.store):
            with contextlib.suppress(DataError):  # the stream reports a bad record when it reaches it
                record = database.store.record(0)
                return {name: record[name] for name in fields if isinstance(record.get(name), types.TVTensor)}
    return {}


def _field_of_type(kind: str, keyword: str, typed: Mapping[str, Any]) -> str | None:
    """A transform of torchvision's moves masks and boxes that have its types, so those need not be named."""
    names = [name for name, value in typed.items() if type(value).__name__ == kind]
    if len(names) > 1:
        raise Unsupported(
            f"only one {kind} can follow the image, but {', '.join(names)} are all of that type",
            f"name one with {keyword}=, or apply the transform in the data set",
        )
    return names[0] if names else None


def _add_mask(net: NetWriter, name: str, spec: Spec, image: Pixels, given: Mapping[str, Any]) -> str:
    """Returns the layout that the mask's blob then has."""
    dims, squeeze = spec.shape[net.batched :], False
    if is_encoded(spec, net.batched):
        formats = net.try_out([name], lambda sample, rng: _format_of(sample[name]))
        dtype = "uint16" if any(found["is_deep"] for found in formats) else None
        limits = {keyword: given.get(keyword) for keyword in ("max_pixels", "adjust_orientation")}
        net.add("DecodeImage", [name], [name], color="unchanged", dtype=dtype, **limits)
        layout, squeeze = "HWC", formats[0]["channels"] == 1
    elif spec.dtype != STRING and len(dims) in (2, 3):  # a stack of masks, one for each object, has them first
        layout = spec.layout or ("HW" if len(dims) == 2 else "HWC" if dims[2] in (1, 3) else "CHW")
    else:
        raise NetError(f'mask_field= needs image files, or arrays of two or three dimensions, but "{name}" is {spec}')
    arguments = {"input_layout": layout, "image_layout": image.layout, "squeeze": squeeze or None}
    net.add("MatchMask", [name, image.blob], [name], **arguments)
    return "HW" if squeeze else layout


def _format_of(file: Any) -> dict[str, int]:
    array = np.asarray(file, object if isinstance(file, bytes) else None)
    data = array.item() if array.dtype == STRING else array.tobytes()
    header = read_header(data, None)
    return {"channels": header.channels, "is_deep": header.format == "PNG" and data[_PNG_DEPTH_AT] == 16}
