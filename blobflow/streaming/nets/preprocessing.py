"""The operators that `bf.stream` writes for its `image=`, `transform=` and `map=`."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from blobflow.operators.data.mapping import Function, describe
from blobflow.proto import NetDef
from blobflow.proto.errors import NetError, did_you_mean
from blobflow.proto.tensors import STRING
from blobflow.runtime.ir.spec import Kind, Spec
from blobflow.runtime.workspace import Workspace
from blobflow.streaming.nets.transforms.annotations import add_annotations
from blobflow.streaming.nets.transforms.annotations import is_encoded as is_encoded
from blobflow.streaming.nets.transforms.image_writer import Annotations, ImageWriter, Pixels
from blobflow.streaming.nets.transforms.net_writer import NetWriter
from blobflow.streaming.nets.transforms.presets import add_preset, dtype_keyword
from blobflow.streaming.nets.transforms.presets import pixel_statistics as pixel_statistics
from blobflow.streaming.nets.transforms.translation import Translated, add_transform

_FIELD_KEYWORDS = ("image_field", "mask_field", "box_field")
_DECODER_KEYWORDS = ("color", "max_pixels", "adjust_orientation")
_PRESET_KEYWORDS = ("size", "resize", "interpolation", "dtype", "layout", "mean", "std")
_IMAGE_KEYWORDS = (*_PRESET_KEYWORDS, *_DECODER_KEYWORDS, *_FIELD_KEYWORDS)
KEYWORDS = ("image", "transform", *_IMAGE_KEYWORDS, "map")

# The preset keywords that each value of `image=` has no use for.
_MODES = {"train": ["resize"], "eval": [], "decode": [name for name in _PRESET_KEYWORDS if name != "dtype"]}
IMAGE_NAMES = ("image", "image/encoded", "images", "img", "jpg", "jpeg", "png", "webp")
LABEL_NAMES = ("label", "labels", "cls", "class", "target", "targets", "y", "image/class/label")


@dataclass(frozen=True)
class Preprocessed:
    """What a stream must know of its outputs, and their blobs do not say."""

    texts: Sequence[str] = ()  # the outputs that `map` gives as `str`, which blobs hold as UTF-8
    bfloat16: Sequence[str] = ()  # the outputs to give as bfloat16, which blobs hold as float32
    structure: type | None = None  # list, tuple or dict, if the transform gives several views


def add_preprocessing(
    net: NetDef,
    workspace: Workspace,
    fields: Mapping[str, Spec],
    options: Mapping[str, Any],
    selection: tuple[Any, Any],
) -> Preprocessed:
    """Appends the image operators and then the `map=` operator to a net that reads `fields`, and sets its outputs.

    `selection` is the indices and weights.
    """
    given = {name: value for name, value in options.items() if value is not None}
    writer, names, result = NetWriter(net, workspace, selection), list(fields), Preprocessed()
    if "image" in given or "transform" in given:
        names, result = _add_images(writer, fields, given)
    elif stray := [name for name in _IMAGE_KEYWORDS if name in given]:
        raise NetError(f"{stray[0]}= goes with image=", 'add image="train" or image="eval"')
    if "map" in given:
        names, texts = _add_map(writer, names, given["map"])
        result = Preprocessed(texts, [name for name in result.bfloat16 if name in names])
    net.external_output[:] = names
    return result


def raw_layout(spec: Spec, batched: bool) -> str:
    """Returns the layout of a field that could hold raw pixels, or "" for any other field."""
    dims = spec.shape[batched:]
    if spec.dtype not in (np.uint8, np.float32) or len(dims) not in (2, 3):
        return ""
    return spec.layout or ("HW" if len(dims) == 2 else "CHW" if dims[0] in (1, 3) and dims[2] not in (1, 3) else "HWC")


def image_field(fields: Mapping[str, Spec], name: str | None, batched: bool) -> str:
    _check_field("image_field", name, fields)
    known = {key: spec for key, spec in fields.items() if spec.kind is Kind.TENSOR and spec.is_known}
    possible = [key for key, spec in known.items() if is_encoded(spec, batched) or raw_layout(spec, batched)]
    usual = [key for likely in IMAGE_NAMES for key in possible if key.lower() == likely]
    if name in possible or name is None and (usual or len(possible) == 1):
        return name or (usual or possible)[0]
    if name is None and possible:
        raise NetError(f"any of the fields {', '.join(possible)} could be the image", "name it with image_field=")
    listed = "; ".join(f"{key}: {spec}" for key, spec in fields.items() if name in (None, key))
    raise NetError(f"image= needs a field of image files, or of uint8 or float32 pixels, but has only {listed}")


def _check_field(keyword: str, name: object, fields: Mapping[str, Spec]) -> None:
    if not isinstance(name, str | None):
        raise NetError(f"{keyword}= must be the name of a field, not {reprlib.repr(name)}")
    if name is not None and name not in fields:
        raise NetError(f'there is no field "{name}"', did_you_mean(name, fields, f"the fields are {', '.join(fields)}"))


def picture_fields(fields: Mapping[str, Spec], given: Mapping[str, Any], batched: bool = True) -> list[str]:
    """Returns the field that `image=` or `transform=` applies to, and then any field of masks."""
    for keyword in _FIELD_KEYWORDS:
        _check_field(keyword, given.get(keyword), fields)
    named = [given[keyword] for keyword in _FIELD_KEYWORDS if keyword in given]
    if len(set(named)) < len(named):
        raise NetError("image_field=, mask_field= and box_field= must name different fields")
    others = {key: spec for key, spec in fields.items() if key not in (given.get("mask_field"), given.get("box_field"))}
    return [image_field(others, given.get("image_field"), batched), *filter(None, [given.get("mask_field")])]


def _add_images(net: NetWriter, fields: Mapping[str, Spec], given: Mapping[str, Any]) -> tuple[list[str], Preprocessed]:
    """Appends the operators of `image=` or `transform=`. Returns the outputs, where views replace their field."""
    name = picture_fields(fields, given, net.batched)[0]
    pixels = _add_decoder(net, name, fields[name], given)
    annotations = add_annotations(net, fields, pixels, given)
    if "transform" in given:
        return _add_views(net, list(fields), pixels, annotations, given["transform"])
    if given["image"] == "decode":
        return list(fields), Preprocessed()
    writer = ImageWriter(net, pixels, annotations, {"image": name, **annotations.blobs})
    add_preset(writer, given)
    return list(fields), Preprocessed(bfloat16=[name] if writer.pixels.dtype == "bfloat16" else [])


def _add_decoder(net: NetWriter, name: str, spec: Spec, given: Mapping[str, Any]) -> Pixels:
    """Checks which keywords go together, and appends a DecodeImage if the field holds files."""
    mode, has_files = given.get("image"), is_encoded(spec, net.batched)
    if "transform" in given and "image" in given:
        raise NetError("give either image= or transform=", "a transform crops and normalises by itself")
    if "image" in given and (not isinstance(mode, str) or mode not in _MODES):
        raise NetError(f'image= must be "train", "eval" or "decode", not {mode!r}', did_you_mean(str(mode), _MODES))
    arguments = _decoder_arguments(given) if has_files else {}
    unused = [*(_MODES[mode] if mode else _PRESET_KEYWORDS), *(() if has_files else _DECODER_KEYWORDS)]
    for keyword in given.keys() & (unused if has_files or mode != "decode" else [*unused, "dtype"]):
        what = f'image="{mode}"' if mode else "transform="
        raise NetError(f"{keyword}= does nothing for {what} on {'image files' if has_files else 'raw pixels'}")
    if has_files:
        net.add("DecodeImage", [name], [name], **arguments)
        return Pixels(name, "HWC", 1 if given.get("color") == "gray" else 3)
    layout, dtype = raw_layout(spec, net.batched), spec.dtype.name
    channels: Any = spec.shape[net.batched :][layout.index("C")] if "C" in layout else 1
    return Pixels(name, layout, channels, dtype, "pil" if dtype == "uint8" else "tensor", dtype, has_layout=False)


def _decoder_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns DecodeImage's arguments. Only the keywords' types and combinations are checked here."""
    mode, color = given.get("image"), given.get("color")
    if not isinstance(color, str | None):
        raise NetError(f'color= must be "rgb", "bgr", "gray" or "unchanged", not {reprlib.repr(color)}')
    if mode is None and color in ("bgr", "unchanged"):
        raise NetError(f'a transform takes an RGB or gray image, so color= cannot be "{color}"')
    if color == "unchanged" and mode != "decode":
        raise NetError(
            f'image="{mode}" blends and normalises colours, so it cannot leave them unchanged',
            'use image="decode", or leave color= out',
        )
    dtype = dtype_keyword(given, ("uint8", "uint16", "float32")) if mode == "decode" else None
    return {"color": color, "dtype": dtype, **{keyword: given.get(keyword) for keyword in _DECODER_KEYWORDS[1:]}}


def _add_views(
    net: NetWriter, fields: list[str], pixels: Pixels, annotations: Annotations, transform: Any
) -> tuple[list[str], Preprocessed]:
    """Appends a transform, or several that share the decoded image. Each view has its own mask and boxes."""
    sources = {"image": pixels.blob, **annotations.blobs}
    outputs: dict[str, list[str]] = {name: [] for name in sources.values()}
    structure = next((kind for kind in (list, tuple, dict) if isinstance(transform, kind)), None)
    views = _views_of(transform, sources) if structure else [(transform, sources)]
    # A view that takes its field's name overwrites it, so it comes after the others that read it.
    results: dict[str, Translated] = {}
    for step, names in sorted(views, key=lambda view: view[1]["image"] == pixels.blob):
        results[names["image"]] = add_transform(ImageWriter(net, pixels, annotations, names), step)
    for _, names in views:
        for role, source in sources.items():
            outputs[source] += results[names["image"]].images if role == "image" else [names[role]]
    names_in_order = [output for field in fields for output in outputs.get(field, [field])]
    for name in {name for name in names_in_order if names_in_order.count(name) > 1}:
        raise NetError(f'a view of the image would be named "{name}", as another field is', "name the views in a dict")
    bfloat16 = [name for result in results.values() for name in result.bfloat16]
    return names_in_order, Preprocessed((), bfloat16, structure or results[pixels.blob].structure)


def _views_of(transforms: Any, sources: Mapping[str, str]) -> list[tuple[Any, dict[str, str]]]:
    """Pairs each transform of a list or dict with the names of its image, mask and boxes."""
    if not transforms or isinstance(transforms, dict) and not all(isinstance(key, str) and key for key in transforms):
        raise NetError("transform= must hold at least one transform, and a dict must have names for keys")
    if not isinstance(transforms, dict):
        return [(step, {role: f"{name}{i}" for role, name in sources.items()}) for i, step in enumerate(transforms)]
    return [
        (step, {role: key if role == "image" else f"{key}_{name}" for role, name in sources.items()})
        for key, step in transforms.items()
    ]


def _add_map(net: NetWriter, names: list[str], function: Function) -> tuple[list[str], list[str]]:
    if not callable(function):
        raise NetError(f"map= must be a function of a sample and a generator, not {function!r}")
    tried = net.try_out(names, function)
    fields = describe(tried)
    net.add_function(names, function, fields)
    strings = [field.name for field in fields if field.dtype == STRING]
    texts = [name for name in strings if any(_is_text(result.get(name)) for result in tried)]
    return [field.name for field in fields], texts


def _is_text(value: Any) -> bool:
    return any(isinstance(item, str) for item in np.asarray(value, object).flat)
