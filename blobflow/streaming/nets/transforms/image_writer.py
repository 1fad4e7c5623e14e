"""Writes the operators for one view of an image, and keeps the image's mask and boxes in step with it."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from blobflow.proto import OpDef
from blobflow.streaming.nets.transforms.net_writer import NetWriter

# The type that Python would hold: a PIL image, a plain tensor, or torchvision's `tv_tensors.Image`.
PythonType: TypeAlias = Literal["pil", "tensor", "tv_image"]


class Untranslatable(Exception):
    """No operator computes this step, with these arguments, on this kind of image. The step then runs as Python."""


@dataclass(frozen=True)
class Pixels:
    """A blob of images, and the value that it stands for, which is `(blob - mean) / std` as `dtype`.

    Conversions and normalisations only change that formula, so any run of them ends as one CropMirrorNormalize.
    """

    blob: str
    layout: str
    channels: int | None
    stored: str = "uint8"  # the blob's dtype
    python_type: PythonType = "pil"
    dtype: str = "uint8"
    mean: tuple[float, ...] = (0,)
    std: tuple[float, ...] = (1,)
    has_layout: bool = True  # the blob's spec states its layout

    @property
    def is_scaled(self) -> bool:
        return any(self.mean) or set(self.std) != {1}

    @property
    def python_layout(self) -> str:
        return "HWC" if self.python_type == "pil" else "CHW"


@dataclass(frozen=True)
class Annotations:
    """The blobs that follow an image. `geometry` are the steps that the boxes have not yet been moved by."""

    mask: str | None = None
    mask_layout: str = "HW"
    mask_dtype: str | None = None  # what the mask is converted to at the end
    boxes: str | None = None
    labels: str | None = None  # one for each box, for the Python steps that drop boxes
    geometry: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.mask or self.boxes)

    @property
    def blobs(self) -> dict[str, str]:
        """The blobs by their role. The roles are the keys of a target in torchvision's detection recipes."""
        roles = {"masks": self.mask, "boxes": self.boxes, "labels": self.labels}
        return {role: blob for role, blob in roles.items() if blob}


@dataclass
class ImageWriter:
    """`names` has the blob to write for "image" and for each role of the annotations."""

    net: NetWriter
    pixels: Pixels
    annotations: Annotations
    names: Mapping[str, str]
    enabled: str | None = None  # a blob of 0 or 1 for each sample, while the steps apply only to some
    has_fixed_size: bool = field(default=False, init=False)  # set by a step whose result has one size for any input

    @contextlib.contextmanager
    def atomically(self) -> Iterator[None]:
        """Undoes all that was written inside it, if that raises."""
        count, before = len(self.net.net.op), dict(vars(self))
        try:
            yield
        except BaseException:
            del self.net.net.op[count:]
            vars(self).update(before)
            raise

    def recolor(self, type: str, probability: float = 1, **arguments: Any) -> None:
        """Appends an operator that changes values and moves nothing, for a random share of the images."""
        self._add(type, self.gate, probability=None if probability == 1 else float(probability), **arguments)

    @property
    def gate(self) -> list[str]:
        """The `enabled` input of an operator that has one."""
        return [self.enabled] if self.enabled else []

    def move(
        self,
        type: str,
        inputs: Sequence[str] = (),
        *,
        random: bool = False,
        for_mask: Mapping[str, Any] | None = None,
        **arguments: Any,
    ) -> None:
        """Appends a geometric operator, for the image and again for the mask, with the arguments `for_mask` changed.

        `inputs` follow the image. A `random` operator gets a seed, so that both copies draw the same numbers.
        """
        if self.enabled and not inputs:
            raise Untranslatable
        before = self.annotations
        if random and before.mask:
            arguments["seed"] = len(self.net.net.op)
        op = self._add(type, inputs, **arguments)
        if before.boxes:
            op.output.append(self.net.unused("geometry"))
            self.annotations = replace(before, geometry=(*before.geometry, op.output[1]))
        if before.mask:
            arguments |= {**(for_mask or {}), "input_layout": before.mask_layout}
            self.net.add(type, [before.mask, *inputs], [self.names["masks"]], **arguments)
            self.annotations = replace(self.annotations, mask=self.names["masks"])

    def _add(self, type: str, inputs: Sequence[str], **arguments: Any) -> OpDef:
        pixels, name = self.pixels, self.names["image"]
        layout = None if pixels.has_layout else pixels.layout
        self.pixels = replace(pixels, blob=name, has_layout=True)
        return self.net.add(type, [pixels.blob, *inputs], [name], input_layout=layout, **arguments)

    def choose(self, weights: Sequence[float], count: int | None = None) -> list[str]:
        """Draws an alternative for each enabled sample. Returns a blob of 0 or 1 for each of the first `count`."""
        if not (self.net.batched or self.pixels.has_layout):  # only a layout tells one image from a batch
            self._add("Flip", (), horizontal=False)
        stem = f"choice{len(self.net.net.op)}"
        outputs = [self.net.unused(f"{stem}/{i}") for i in range(count or len(weights))]
        self.net.add("RandomChoice", [self.pixels.blob, *self.gate], outputs, weights=list(map(float, weights)))
        return outputs

    def normalize(self, mean: Any, std: Any) -> None:
        """Subtracts `mean` from the value and divides it by `std`. No operator is written yet."""
        pixels = self.pixels
        mean, std = np.add(pixels.mean, np.multiply(mean, pixels.std)), np.multiply(pixels.std, std)
        self.pixels = replace(pixels, mean=tuple(mean.tolist()), std=tuple(std.tolist()))

    def compute(
        self, dtype: str | None = None, layout: str | None = None, inputs: Sequence[str] = (), **arguments: Any
    ) -> None:
        """Makes the blob hold the value itself, by default with the dtype and layout that Python would have.

        A blob has no bfloat16, so that is stored as float32. `inputs` and `arguments` go to CropMirrorNormalize.
        """
        pixels = self.pixels
        dtype, layout = (dtype or pixels.dtype).replace("bfloat16", "float32"), layout or pixels.python_layout
        if (pixels.stored, pixels.layout) == (dtype, layout) and not (pixels.is_scaled or inputs or arguments):
            return
        if pixels.is_scaled:
            arguments |= {"mean": list(map(float, pixels.mean)), "std": list(map(float, pixels.std))}
        changed = {"dtype": None if dtype == "float32" else dtype, "output_layout": None if layout == "CHW" else layout}
        self._add("CropMirrorNormalize", inputs, **arguments, **changed)
        self.pixels = replace(self.pixels, stored=dtype, layout=layout, mean=(0,), std=(1,))

    def update_annotations(self) -> None:
        """Moves the boxes by the steps so far, and converts the mask."""
        before = self.annotations
        if before.boxes and before.geometry:
            self.net.add("MoveBoxes", [before.boxes, *before.geometry], [self.names["boxes"]])
            self.annotations = replace(before, boxes=self.names["boxes"], geometry=())
        if before.mask and before.mask_dtype:
            self.net.add("Cast", [before.mask], [self.names["masks"]], to=before.mask_dtype)
            self.annotations = replace(self.annotations, mask=self.names["masks"], mask_dtype=None)

    def finish(self) -> None:
        """Gives the image and its annotations their final values, under their names."""
        self.update_annotations()
        for role, blob in {"image": self.pixels.blob, **self.annotations.blobs}.items():
            if blob != self.names[role]:
                self.net.add("Copy", [blob], [self.names[role]])
