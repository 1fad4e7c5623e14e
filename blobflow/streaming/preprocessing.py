"""The operators that `bf.stream` writes for its `image=` and `map=`."""

import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from blobflow.operators.data.mapping import Function, RecordFunction, describe
from blobflow.operators.images.base import MAX_SIDE
from blobflow.proto import NetDef
from blobflow.proto.errors import NetError, did_you_mean
from blobflow.proto.tensors import STRING
from blobflow.runtime.ir.spec import Kind, Spec
from blobflow.runtime.workspace import Workspace
from blobflow.streaming.map_trial import try_out
from blobflow.workspace.pipeline import set_arguments, unused_name

_IMAGE_KEYWORDS = ("size", "resize", "color", "dtype", "mean", "std", "image_field", "max_pixels")
KEYWORDS = ("image", *_IMAGE_KEYWORDS, "map")

_MODES = ("train", "eval", "decode")
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
IMAGE_NAMES = ("image", "image/encoded", "images", "img", "jpg", "jpeg", "png", "webp")
LABEL_NAMES = ("label", "labels", "cls", "class", "target", "targets", "y", "image/class/label")


def add_preprocessing(
    net: NetDef,
    workspace: Workspace,
    fields: Mapping[str, Spec],
    options: Mapping[str, Any],
    selection: tuple[Any, Any],
) -> list[str]:
    """Appends the `image=` and then the `map=` operators to a net that reads `fields`, and sets its outputs.

    `selection` is the indices and weights. Returns the outputs that `map` gives as `str`, which blobs hold as UTF-8.
    """
    given = {name: value for name, value in options.items() if value is not None}
    batched = not any(a.name == "batch_size" and a.i == 0 for op in net.op if op.type == "CreateReader" for a in op.arg)
    names, texts = list(fields), list[str]()
    if "image" in given:
        name = image_field(fields, given.get("image_field"), batched)
        _add_image(net, name, fields[name], batched, given)
    elif stray := [name for name in _IMAGE_KEYWORDS if name in given]:
        raise NetError(f"{stray[0]}= goes with image=", 'add image="train" or image="eval"')
    if "map" in given:
        names, texts = _add_map(net, workspace, names, given["map"], batched, selection)
    net.external_output[:] = names
    return texts


def _add(net: NetDef, type: str, inputs: list[str], outputs: list[str], **arguments: Any) -> None:
    set_arguments(net.op.add(type=type, input=inputs, output=outputs), arguments)


def _written(net: NetDef) -> set[str]:
    return {name for op in net.op for name in op.output}


def is_encoded(spec: Spec, batched: bool) -> bool:
    dims = spec.shape[batched:]
    return all(dim == 1 for dim in dims) if spec.dtype == STRING else spec.dtype == np.uint8 and dims == (None,)


def raw_layout(spec: Spec, batched: bool) -> str:
    """Returns the layout of a field that could hold raw pixels, or "" for any other field."""
    dims = spec.shape[batched:]
    if spec.dtype not in (np.uint8, np.float32) or len(dims) not in (2, 3):
        return ""
    return spec.layout or ("HW" if len(dims) == 2 else "CHW" if dims[0] in (1, 3) and dims[2] not in (1, 3) else "HWC")


def image_field(fields: Mapping[str, Spec], name: str | None, batched: bool) -> str:
    if not isinstance(name, str | None):
        raise NetError(f"image_field= must be the name of a field, not {reprlib.repr(name)}")
    if name is not None and name not in fields:
        raise NetError(f'there is no field "{name}"', did_you_mean(name, fields, f"the fields are {', '.join(fields)}"))
    known = {key: spec for key, spec in fields.items() if spec.kind is Kind.TENSOR and spec.is_known}
    possible = [key for key, spec in known.items() if is_encoded(spec, batched) or raw_layout(spec, batched)]
    usual = [key for likely in IMAGE_NAMES for key in possible if key.lower() == likely]
    if name in possible or name is None and (usual or len(possible) == 1):
        return name or (usual or possible)[0]
    if name is None and possible:
        raise NetError(f"any of the fields {', '.join(possible)} could be the image", "name it with image_field=")
    listed = "; ".join(f"{key}: {spec}" for key, spec in fields.items() if name in (None, key))
    raise NetError(f"image= needs a field of image files, or of uint8 or float32 pixels, but has only {listed}")


def _add_image(net: NetDef, name: str, spec: Spec, batched: bool, given: Mapping[str, Any]) -> None:
    mode, blob, layout = given["image"], [name], None
    if not isinstance(mode, str) or mode not in _MODES:
        raise NetError(f'image= must be "train", "eval" or "decode", not {mode!r}', did_you_mean(str(mode), _MODES))
    unused = {"train": ["resize", "dtype"], "eval": ["dtype"], "decode": ["size", "resize", "mean", "std"]}[mode]
    if is_encoded(spec, batched):
        _add(net, "DecodeImage", blob, blob, **_decoder_arguments(given))
        channels: Any = 1 if given.get("color") == "gray" else 3
    else:
        layout, unused = raw_layout(spec, batched), [*unused, "color", "dtype", "max_pixels"]
        channels = spec.shape[batched:][layout.index("C")] if "C" in layout else 1
    for keyword in given.keys() & unused:
        raise NetError(f'{keyword}= does nothing for image="{mode}" on {"raw pixels" if layout else "image files"}')
    if mode == "decode":
        return
    height, width = _size(given.get("size", 224))
    last: dict[str, Any] = {"input_layout": layout, **pixel_statistics(given, channels, spec.dtype == np.float32)}
    if mode == "train":
        _add(net, "RandomResizedCrop", blob, blob, size=(height, width), input_layout=layout)
        _add(net, "CoinFlip", blob, mirror := [unused_name("mirror", _written(net))])
        _add(net, "CropMirrorNormalize", blob + mirror, blob, **last)
    else:
        shorter = given.get("resize", round(max(height, width) * 256 / 224))
        if not isinstance(shorter, int | np.integer) or shorter < max(height, width):
            raise NetError(f"resize= must be a whole number, and at least size=, not {shorter!r}")
        _add(net, "Resize", blob, blob, shorter=shorter, rounding="truncate", input_layout=layout)
        _add(net, "CropMirrorNormalize", blob, blob, crop=(height, width), rounding="even", **last)


def _decoder_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns DecodeImage's arguments. Only the keywords' types and combinations are checked here."""
    color, dtype, max_pixels = given.get("color"), given.get("dtype"), given.get("max_pixels")
    if not isinstance(color, str | None):
        raise NetError(f'color= must be "rgb", "bgr", "gray" or "unchanged", not {reprlib.repr(color)}')
    if color == "unchanged" and given["image"] != "decode":
        raise NetError(
            f'image="{given["image"]}" blends and normalises colours, so it cannot leave them unchanged',
            'use image="decode", or leave color= out',
        )
    if isinstance(dtype, type | np.dtype):
        dtype = np.dtype(dtype).name
    if not isinstance(dtype, str | None):
        raise NetError(f'dtype= must be "uint8", "uint16" or "float32", not {reprlib.repr(dtype)}')
    return {"color": color, "dtype": dtype, "max_pixels": max_pixels}


def _size(size: Any) -> tuple[int, int]:
    sides = list(size) if isinstance(size, list | tuple) else [size]
    if len(sides) not in (1, 2) or not all(isinstance(side, int | np.integer) and side > 0 for side in sides):
        raise NetError(f"size= must be a number of pixels, or (height, width), not {size!r}")
    if max(sides) > MAX_SIDE:
        raise NetError(f"size= must be at most {MAX_SIDE:,} pixels")
    return int(sides[0]), int(sides[-1])


def pixel_statistics(given: Mapping[str, Any], channels: int | None, floats: bool) -> dict[str, list[float]]:
    """Returns `mean` and `std` in the pixels' units.

    Users give them for pixels from 0 to 1, as in torchvision, so they are scaled by 255 unless the pixels are floats.
    """
    found = {}
    for keyword, imagenet in _IMAGENET.items():
        usual = np.mean(imagenet) if channels == 1 else imagenet[:: -1 if given.get("color") == "bgr" else 1]
        try:
            values = np.array(given.get(keyword, usual), float).reshape(-1)
        except (TypeError, ValueError, OverflowError):
            values = np.empty(0)
        if not (values.size and np.isfinite(values).all()):
            raise NetError(f"{keyword}= must be a number, or one for each channel, not {reprlib.repr(given[keyword])}")
        if not floats and (abs(values) > 1).any():
            raise NetError(f"{keyword}= is for pixels from 0 to 1, as in torchvision", "divide it by 255")
        found[keyword] = (values if floats else values * 255).tolist()
    return found


def _add_map(
    net: NetDef, workspace: Workspace, names: list[str], function: Function, batched: bool, selection: tuple[Any, Any]
) -> tuple[list[str], list[str]]:
    if not callable(function):
        raise NetError(f"map= must be a function of a sample and a generator, not {function!r}")
    blob = unused_name("stream/map", _written(net), workspace)
    tried = try_out(net, workspace, names, function, *selection)
    held = workspace.blobs[blob] = RecordFunction(function, describe(tried))
    results = [field.name for field in held.fields]
    _add(net, "Map", [blob, *names], results, batched=None if batched else False)
    strings = [field.name for field in held.fields if field.dtype == STRING]
    return results, [name for name in strings if any(_is_text(result.get(name)) for result in tried)]


def _is_text(value: Any) -> bool:
    return any(isinstance(item, str) for item in np.asarray(value, object).flat)
