"""Runs the steps of a transform that have no operator, on the PIL images and tensors that they expect."""

import json
import numbers
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.runtime.ir.values import Array
from blobflow.streaming.nets.transforms.image_writer import Annotations, Pixels, PythonType

# Of a result with several views. `object` stands for any subclass of the others, such as a named tuple.
STRUCTURES: dict[str, type] = {"list": list, "tuple": tuple, "dict": dict, "other": object}
_TV_TENSORS = "torchvision.tv_tensors"
_TYPE_FIELD = "_result_type"


class PythonStep(NamedTuple):
    call: Callable[..., Any]
    takes_target: bool  # it is called with the annotations too, and returns them


class ImageType(NamedTuple):
    python_type: PythonType
    dtype: str
    channels: int


class ResultType(NamedTuple):
    """What a result's arrays do not tell. A trial may run in another process, so it returns this as one more field."""

    image: ImageType | None
    views: list[str]
    bfloat16: list[str]  # some of the views
    structure: str  # a key of STRUCTURES, or ""

    @classmethod
    def taken_from(cls, fields: dict[str, Any]) -> Self:
        image, *others = json.loads(fields.pop(_TYPE_FIELD))
        return cls(image and ImageType(*image), *others)


def image_type(image: Any) -> ImageType | None:
    """Describes a Python value that operators can go on from, and returns None for any other."""
    if _is_instance(image, "PIL.Image", "Image"):
        return ImageType("pil", "uint8", len(image.mode)) if image.mode in ("L", "RGB") else None
    is_plain = _is_instance(image, "torch", "Tensor") and type(image).__module__ == "torch"
    if (is_plain or _is_instance(image, _TV_TENSORS, "Image")) and image.ndim == 3 and len(image) in (1, 3):
        dtype = dtype_name_of(image.dtype)
        if dtype in ("uint8", "float32"):
            return ImageType("tensor" if is_plain else "tv_image", dtype, len(image))
    return None


def dtype_name_of(dtype: Any) -> str:
    """Returns NumPy's name for a dtype of NumPy's or PyTorch's. A name is returned as it is."""
    return np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")


def _is_instance(value: Any, module: str, name: str) -> bool:
    """`isinstance` without an import: a value cannot be of a class whose module is not loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


@dataclass(frozen=True)
class PythonSteps:
    """The function of a Map. It takes the blobs of `pixels` and `annotations`, and gives those in `names`."""

    steps: tuple[PythonStep, ...]
    pixels: Pixels
    annotations: Annotations
    names: Mapping[str, str]
    expected: ImageType | None = None  # what the operators after it take the image for

    def __call__(self, sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        image, target = self.apply(sample)
        if self.expected and image_type(image) != self.expected:
            raise DataError(
                f"{self.description} gave {image!r:.80}, which is not the kind of image that it gave at first",
                "give the same type, mode and dtype for every record",
            )
        return self.fields_of(image, target)

    def probe(self, is_last: bool, sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        """Gives a record's fields and their ResultType. Only the last steps of a transform must give arrays."""
        image, target = self.apply(sample)
        views, kind = self.views_of(image), image_type(image)
        other = "other" if isinstance(image, list | tuple | dict) else ""
        structure = next((name for name, known in STRUCTURES.items() if type(image) is known), other)
        bfloat16 = [name for name, view in views.items() if _is_bfloat16(view)]
        fields = self.fields_of(image, target) if kind or is_last else {}
        if not all(isinstance(fields[name], np.ndarray | numbers.Number) for name in views if fields):
            raise DataError(f"{self.description} must give an image, a tensor, or several, not {image!r:.80}")
        return fields | {_TYPE_FIELD: json.dumps(ResultType(kind, list(views), bfloat16, structure))}

    @property
    def inputs(self) -> list[str]:
        return [self.pixels.blob, *self.annotations.blobs.values()]

    @property
    def description(self) -> str:
        return ", ".join(name_of(step.call) for step in self.steps)

    def apply(self, sample: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Returns what the steps make of a record: its image, and its annotations by role."""
        array = sample[self.pixels.blob]
        image, target = self._image_of(array), self._target_of(sample, array)
        for call, takes_target in self.steps:
            if not takes_target:
                image = call(image)
            elif "boxes" in target:
                image, target = call(image, target)
            else:
                image, target["masks"] = call(image, target["masks"])
        return image, target

    def _image_of(self, array: Array) -> Any:
        if self.pixels.python_type == "pil":
            from PIL import Image

            return Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)
        import torch

        tensor = torch.from_numpy(array).to(getattr(torch, self.pixels.dtype))
        return sys.modules[_TV_TENSORS].Image(tensor) if self.pixels.python_type == "tv_image" else tensor

    def _target_of(self, sample: Mapping[str, Any], image: Array) -> dict[str, Any]:
        target = {role: sample[blob] for role, blob in self.annotations.blobs.items()}
        if not any(step.takes_target for step in self.steps):
            return target
        import torch
        from torchvision import tv_tensors

        if "masks" in target:
            mask = target["masks"]
            target["masks"] = tv_tensors.Mask(np.moveaxis(mask, 2, 0) if self._has_mask_channels else mask)
        if "boxes" in target:
            size = image.shape[:2] if self.pixels.layout == "HWC" else image.shape[1:]
            boxes = target["boxes"].astype(np.float32).reshape(-1, 4)
            target["boxes"] = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size)
        if "labels" in target:
            target["labels"] = torch.as_tensor(target["labels"])
        return target

    @property
    def _has_mask_channels(self) -> bool:
        """Whether the mask's channels come last in its blob, and first in the steps."""
        return self.annotations.mask_layout == "HWC" and any(step.takes_target for step in self.steps)

    def views_of(self, image: Any) -> dict[str, Any]:
        """Names the result of the steps. A list, tuple or dict holds several views."""
        if isinstance(image, dict):
            return dict(image)
        name = self.names["image"]
        return (
            {f"{name}{i}": view for i, view in enumerate(image)} if isinstance(image, list | tuple) else {name: image}
        )

    def fields_of(self, image: Any, target: Mapping[str, Any]) -> dict[str, Any]:
        fields = {name: _array_of(view) for name, view in self.views_of(image).items()}
        for role in self.annotations.blobs:
            array = _array_of(target[role])
            fields[self.names[role]] = (
                np.moveaxis(array, 0, 2) if role == "masks" and self._has_mask_channels else array
            )
        return fields


def _array_of(value: Any) -> Any:
    if _is_instance(value, "PIL.Image", "Image"):
        return np.atleast_3d(np.asarray(value))
    if _is_instance(value, "torch", "Tensor"):
        return (value.float() if _is_bfloat16(value) else value).numpy(force=True)
    return value


def _is_bfloat16(value: Any) -> bool:
    return dtype_name_of(getattr(value, "dtype", "")) == "bfloat16"


def name_of(step: Any) -> str:
    return getattr(step, "__name__", type(step).__name__)
