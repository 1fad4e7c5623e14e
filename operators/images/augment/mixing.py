"""MixUp and CutMix, which mix each image of a batch with another, and their labels alike."""

from typing import Any, Literal

import numpy as np

from blobflow.operators.images.augment.base import Editing
from blobflow.operators.images.base import Random
from blobflow.operators.images.edits.batch import Edits, EditStep
from blobflow.operators.images.edits.jobs import Edit
from blobflow.operators.images.views import refuse_rows
from blobflow.proto.errors import ShapeError
from blobflow.runtime.ir.dims import conflict, shapes_conflict, show
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOAT32, NUMBERS, UINT8, Port
from blobflow.runtime.op.registry import register
from blobflow.runtime.transforms.sample_context import SampleContext

_HALF = np.dtype(np.float16)


class Mixing(Editing, Random):
    """The base of operators that mix images. A label is a class's number, or a row with a weight for each class."""

    inputs = (Port("images", (*FLOAT32, _HALF, *UINT8)), Port("labels", NUMBERS, host=True, by_value=False))
    outputs = (Port("result", like="images"), Port("mixed_labels", FLOAT32))  # type: ignore[assignment]
    mixes_samples = True
    num_classes: int = arg(ge=1, le=1 << 24, doc="The width of the mixed labels.")
    alpha: int | float = arg(default=1, ge=1e-6, le=1e6, doc="An image's own share is drawn from Beta(alpha, alpha).")
    probability: int | float = arg(default=1, ge=0, le=1, doc="Of mixing at all.")
    label_smoothing: int | float = arg(default=0, ge=0, le=1, doc="The weight that is spread over all classes.")
    mode: Literal["batch", "elem"] = arg(default="batch", doc="Draw once for the batch, or for each image.")
    style: Literal["torchvision", "timm"] = arg(
        default="torchvision", doc="torchvision mixes with the image before, and timm with the reversed batch."
    )

    def cuts(self, generator: np.random.Generator, count: int) -> tuple[Array, Any]:
        """Draws whether each mix pastes a box instead of blending, and gives each one's alpha."""
        raise NotImplementedError

    def infer(self, x: Spec, labels: Spec) -> tuple[Spec, Spec]:
        if not self.is_batch(x):
            raise ShapeError(f"images has the shape {show(x.shape)}, which is one image and not a batch")
        rows, *width = labels.shape or (-1,)
        is_label = width in ([], [1]) or not shapes_conflict(tuple(width), (self.num_classes,))
        if conflict(rows, x.shape[0]) or not is_label:
            raise ShapeError(
                f"labels has the shape {show(labels.shape)}, but needs a number or {self.num_classes} for each image"
            )
        return self.unchanged(x), Spec((x.shape[0], self.num_classes))

    def apply(self, context: SampleContext, x: Array, labels: Array) -> tuple[Array, Array]:
        views, targets = self.views(context, x.astype(np.float32) if x.dtype == _HALF else x), self._rows_of(labels)
        rows, sides = np.arange(len(views)), np.array(views.dense)
        partners = rows[::-1] if self.style == "timm" else np.roll(rows, 1)
        shares, boxes = self._draw(context, len(views) if self.mode == "elem" else 1, sides)
        parameters = np.empty((len(views), 6))
        parameters[:, 0], parameters[:, 1], parameters[:, 2:] = views.source.addresses[partners], shares, boxes
        result = Edits.of(views).then(EditStep(np.full(len(views), Edit.MIX), parameters)).finish(context)
        shares = (shares + (boxes[:, 2:] - boxes[:, :2]).prod(axis=1) / sides.prod()).astype(np.float32)[:, None]
        targets = targets * (1 - shares) + targets[partners] * shares
        return result.astype(_HALF) if x.dtype == _HALF else result, context.on(views.device, targets)

    def _draw(self, context: SampleContext, count: int, sides: Array) -> tuple[Array, Array]:
        """The partner's share in each blend, and each pasted box as top, left, bottom and right. One of them is 0."""
        generator = np.random.default_rng(context.rng_key.bits(self.salt(), 1)[:, 0].tolist() or 0)
        cuts, alpha = self.cuts(generator, count)
        shares = (1 - generator.beta(alpha, alpha, count)) * (generator.random(count) < self.probability)
        centres = generator.integers(np.maximum(sides, 1), size=(count, 2))
        sizes = np.sqrt(shares * cuts)[:, None] * sides
        sizes = sizes.astype(np.int64) if self.style == "timm" else (sizes / 2).astype(np.int64) * 2
        return shares * ~cuts, np.hstack(
            [(centres - sizes // 2).clip(0), np.minimum(centres + (sizes + 1) // 2, sides)]
        )

    def _rows_of(self, labels: Array) -> Array:
        """The labels as smoothed float32 rows."""
        if labels.shape[1:] == (self.num_classes,) and (self.num_classes > 1 or labels.dtype.kind == "f"):
            rows = labels.astype(np.float32)
        else:
            classes = labels.reshape(-1)
            refuse_rows(
                ~((classes >= 0) & (classes < self.num_classes) & (classes % 1 == 0)),
                lambda row: f"the label is {classes[row]}, but must be a whole number below {self.num_classes}",
            )
            rows = (classes[:, None] == np.arange(self.num_classes)).astype(np.float32)
        smoothed: Array = rows * np.float32(1 - self.label_smoothing) + np.float32(
            self.label_smoothing / self.num_classes
        )
        return smoothed


@register
class MixUp(Mixing):
    """Blends each image of a batch with another, and their labels alike. With `cutmix_alpha` it is timm's Mixup."""

    cutmix_alpha: int | float = arg(default=0, ge=0, le=1e6, doc="If above 0, some mixes are CutMix with this alpha.")
    switch_probability: int | float = arg(default=0.5, ge=0, le=1, doc="That a mix is then CutMix.")

    def cuts(self, generator: np.random.Generator, count: int) -> tuple[Array, Any]:
        cuts = (generator.random(count) < self.switch_probability) & (self.cutmix_alpha > 0)
        return cuts, np.where(cuts, self.cutmix_alpha, self.alpha)


@register
class CutMix(Mixing):
    """Pastes a random box of another image of the batch into each, and mixes their labels by its area."""

    def cuts(self, generator: np.random.Generator, count: int) -> tuple[Array, Any]:
        return np.ones(count, bool), self.alpha
