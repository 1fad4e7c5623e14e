"""Preprocesses images for a model as `bf.stream` does, and describes the steps to the user."""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from blobflow.model.model import Model
from blobflow.proto.errors import NetError
from blobflow.proto.tensors import STRING
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.memory.blobs import freeze
from blobflow.streaming.nets.preprocessing import add_preprocessing, is_encoded, pixel_statistics, raw_layout
from blobflow.tools.run.score.data import Data
from blobflow.tools.run.score.fitting import Fitting, InputFormat, likeliest_first
from blobflow.tools.run.score.options import ScoringOptions
from blobflow.workspace.pipeline import set_arguments

_SIZE = 224
_USUAL_SIZES = (28, 32, 48, 64, 96, 112, 128, 160, 192, 224, 227, 256, 299, 384, 512)
_ZOO = re.compile(r"alexnet|caffenet|densenet|googlenet|inception|resnet|shufflenet|squeezenet|vgg|zfnet", re.I)
_CAFFE_POOLING = 3  # the legacy_pad that Caffe's translator writes
_SCALE = "--mean and --std are for pixels from 0 to 1"


def needs_preparing(field: Spec, wanted: Spec, options: ScoringOptions) -> bool:
    """Whether a field needs preprocessing.

    Image files do, unless the model decodes them itself. Raw pixels do only if an option asks for a resize.
    """
    if field.dtype == STRING:
        return is_encoded(field, True) and wanted.dtype != STRING
    asked = options.image or options.size or options.resize
    return bool(asked and (is_encoded(field, True) or raw_layout(field, True)))


def prepare(data: Data, field: str, model: Model, name: str, fitting: Fitting, options: ScoringOptions) -> str:
    """Adds preprocessing to the data's net, chooses the input's format, and returns a description of the steps."""
    spec, wanted = data.fields[field], model.inputs[name]
    encoded = is_encoded(spec, True)
    if options.color and not encoded:
        raise NetError(f'--color is for image files, but field "{field}" holds pixels, which stay in their order')
    if options.resize and options.image == "whole":
        raise NetError("--resize goes with --image eval, since --image whole crops nothing")
    as_bytes = _takes_bytes(model, name) and (wanted.dtype == np.uint8 or not (options.mean or options.std))
    if as_bytes and (options.mean or options.std):
        raise NetError(f'the input "{name}" takes uint8 pixels as they are, so --mean and --std do not apply')
    if encoded:
        channels: list[Any] = [1] if options.color == "gray" else [3] if options.color else [3, 1]
    else:
        layout = raw_layout(spec, True)
        channels = [spec.shape[1 + layout.index("C")] if "C" in layout else 1]
    dtype = np.dtype(np.uint8) if as_bytes else wanted.dtype if wanted.dtype in ("float16", "float64") else np.float32

    def formats_for(size: tuple[int, int] | None) -> dict[InputFormat, tuple[str, int, tuple[int, int]]]:
        found: dict[InputFormat, Any] = {}
        for count, (layout, sides) in itertools.product(channels, _sizes(wanted, size)):
            shape = (count, *sides) if layout == "CHW" else (*sides, count)
            # A one-channel image may also be fed without a channel axis, or flattened.
            for fed in [shape, *([sides, (sides[0] * sides[1],)] if count == 1 else [])]:
                found.setdefault(InputFormat(field, np.dtype(dtype), fed), (layout, count, sides))
        return found

    ways = formats_for(options.size)
    formats = likeliest_first(list(ways), wanted)
    try:
        layout, count, size = ways[dataclasses.replace(fitting.choose(name, formats, ""), has_batch_axis=True)]
    except NetError as error:
        fit = [n for n in _USUAL_SIZES if not all(fitting.problem(name, way) for way in formats_for((n, n)))]
        error.hint = f"it takes --size {' or '.join(map(str, fit[:4]))}" if fit else "check --size and --color"
        raise
    if count == 3 and not as_bytes:
        _check_stated(model, name, options, encoded)
    color = (options.color or ("gray" if count == 1 else "rgb")) if encoded else None
    if options.resize and options.resize < max(size):
        raise NetError(f"--resize must be at least the size, {max(size)}, not {options.resize}")
    keywords = {"image": "eval", "size": size, "resize": options.resize, "color": color, "image_field": field}
    keywords |= _statistics(options, count, spec.dtype != np.float32)
    data.read_files(field)
    add_preprocessing(data.net, data.workspace, data.fields, keywords, (None, None))
    resize, last = data.net.op[-2:]
    set_arguments(last, {"output_layout": layout} | ({"dtype": "uint8", "mean": 0, "std": 1} if as_bytes else {}))
    if options.image == "whole":
        set_arguments(resize, {"shorter": None, "size": size})
        steps = "resized to {}x{}".format(*size)
    else:
        steps = "shorter side to {}, centre {}x{}".format(next(a.i for a in resize.arg if a.name == "shorter"), *size)
    order = color.upper() if color else "channels as stored"
    if as_bytes:
        return f"{steps}, {order}, {layout}, uint8 from 0 to 255"
    given = {key: value for key, value in keywords.items() if value is not None}
    used = pixel_statistics(given, count, True)
    default = [f"--{key}" for key in used if key not in given]
    origin = f" (ImageNet's {' and '.join(default)})" if default else ""
    return f"{steps}, {order}, {layout}, {_formula(used['mean'], used['std'], spec.dtype != np.float32)}{origin}"


def scaled(input_format: InputFormat, field: Spec, name: str, options: ScoringOptions) -> tuple[InputFormat, str]:
    """Applies --mean and --std to a field that is not resized. Both are required to feed uint8 to a float input."""
    bytes_in = field.dtype == np.uint8 and input_format.dtype.kind == "f"
    if not (bytes_in or options.mean or options.std):
        return input_format, ""
    if not (options.mean and options.std):
        raise NetError(
            f'to feed "{name}" ({input_format.dtype}) from "{input_format.field}" ({field.dtype}), '
            "give both --mean and --std",
            f"{_SCALE}: --mean 0 --std 1 feeds that range, and --mean 0 --std 1/255 feeds 0 to 255",
        )
    layout = raw_layout(field, True) if not field.lod_level and not input_format.lod_level else ""
    axis = layout.find("C")
    _statistics(options, field.shape[1 + axis] if axis >= 0 else 1, field.dtype == np.uint8)
    dtype = input_format.dtype if input_format.dtype.kind == "f" else np.dtype(np.float32)
    shape = (-1, *[1] * (len(layout) - axis - 1)) if axis >= 0 else (1,)
    mean, std = (
        freeze((np.array(values) * (255 if field.dtype == np.uint8 else 1)).astype(dtype).reshape(shape).copy())
        for values in (options.mean, options.std)
    )
    input_format = dataclasses.replace(input_format, dtype=dtype, statistics=(mean, std))
    return input_format, _formula(options.mean, options.std, field.dtype == np.uint8)


def _sizes(wanted: Spec, given: tuple[int, int] | None) -> list[tuple[str, tuple[int, int]]]:
    dims: Any = (wanted.shape or ())[1:]
    stated = {"CHW": dims[1:], "HWC": dims[:2]} if len(dims) == 3 else {"CHW": dims} if len(dims) == 2 else {}
    layouts = ["HWC", "CHW"] if wanted.layout.endswith("HWC") else ["CHW", "HWC"]
    return [
        (layout, given or (sides if all(isinstance(side, int) and side > 1 for side in sides) else (_SIZE, _SIZE)))
        for layout in layouts
        for sides in [stated.get(layout, (None, None))]
    ]


def _takes_bytes(model: Model, name: str) -> bool:
    """Whether the input takes uint8 pixels. A net that starts by casting its input does its own scaling."""
    dtype = model.inputs[name].dtype
    casts = any(op.type == "Cast" and name in op.input for op in model.net.op)
    return bool(dtype == np.uint8) or (dtype is None and casts)


def _statistics(options: ScoringOptions, channels: Any, of_bytes: bool) -> dict[str, Any]:
    given = {"mean": options.mean, "std": options.std}
    for key, values in given.items():
        if values and len(values) not in (1, channels):
            raise NetError(f"--{key} has {len(values)} values, but needs one, or one for each of {channels} channels")
        if values and of_bytes and max(values) > 1:
            raise NetError(
                f"{_SCALE}, as in bf.stream and torchvision",
                f"for pixels from 0 to 255, write --{key} {','.join(f'{value:g}/255' for value in values)}"
                + " (and a divisor of 1 as --std 1/255)" * (key == "mean"),
            )
    return given


def _check_stated(model: Model, name: str, options: ScoringOptions, encoded: bool) -> None:
    """Requires explicit --color, --mean and --std for a model that looks like Caffe's.

    Model files do not record their preprocessing, and for that family ImageNet's defaults give wrong scores.
    """
    missing = [f"--{key}" for key in ("color", "mean", "std")[not encoded :] if getattr(options, key) is None]
    net = model.net
    if any(a.name == "legacy_pad" and a.i == _CAFFE_POOLING for op in net.op for a in op.arg):
        sign = "was translated from Caffe"
    elif name.startswith("gpu_0/"):
        sign = "was trained with Caffe2's own image reader"
    elif name == "data" and (_ZOO.search(net.name) or any(op.type == "LRN" for op in net.op)):
        sign = "looks like one from the Caffe2 zoo"
    else:
        return
    if missing:
        error = NetError(
            f"the model {sign}, so the default pixels would probably give wrong scores: it needs {', '.join(missing)}",
            "the model's own page says how it was trained",
        )
        color = ["--color bgr ", "--color rgb "] if encoded else ["", ""]
        error.details = [
            f"BGR from 0 to 255, less a mean, as most of the zoo: {color[0]}--mean 104/255,117/255,123/255 --std 1/255",
            f"as torchvision: {color[1]}--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225",
        ]
        raise error


def _formula(mean: Sequence[float], std: Sequence[float], of_bytes: bool) -> str:
    subtracted, divisor = (",".join(f"{value:.4g}" for value in values) for values in (mean, std))
    if not of_bytes:
        return f"(x - {subtracted}) / {divisor}"
    low, high = (-np.array(mean) / std).min(), ((1 - np.array(mean)) / std).max()
    return f"(x/255 - {subtracted}) / {divisor}, which is from {low + 0:.3g} to {high:.3g}"
