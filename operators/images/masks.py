"""Pairing a segmentation mask with its image."""

from typing import Literal

from blobflow.operators.images.base import OnImages
from blobflow.operators.images.views import Views, refuse_rows
from blobflow.proto.errors import ShapeError
from blobflow.runtime.ir.dims import conflict
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Checked, TensorList
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import BOOL, NUMBERS, Port
from blobflow.runtime.op.registry import register
from blobflow.runtime.transforms.per_sample import as_batch
from blobflow.runtime.transforms.sample_context import SampleContext


@register
class MatchMask(OnImages):
    """Passes masks on, and makes a bad record of any whose height and width are not its image's.

    Operators with one seed take the same window of an image and of its mask only if the two have one size.
    """

    inputs = (Port("masks", NUMBERS + BOOL, ragged=True), Port("images", anywhere=True, ragged=True))
    outputs = (Port("result", like="masks"),)
    takes_deferred = False
    image_layout: Literal["HWC", "CHW", "HW"] = arg(default="HWC", doc="The layout of `images`.")
    squeeze: bool = arg(default=False, doc="The masks have one channel, and the result is HW.")

    def as_batches(self, x: Checked, *more: Checked) -> tuple[Checked, ...]:
        return tuple(map(as_batch, (x, *more)))

    def infer(self, masks: Spec, images: Spec) -> Spec:
        channels = self.dims_of(masks)["C"]
        if self.squeeze and conflict(channels, 1):
            raise ShapeError(f"squeeze needs masks of one channel, but they have {channels}")
        return self.shaped(masks, layout="HW" if self.squeeze else "")

    def apply(self, context: SampleContext, masks: Checked, images: Checked) -> Checked:
        ours, theirs = self.views(context, masks), Views.of(context, images, self.image_layout)
        if len(ours) != len(theirs):
            raise ShapeError(f"there are {len(ours)} masks for {len(theirs)} images")
        refuse_rows(
            (ours.extent != theirs.extent).any(axis=1),
            lambda row: f"the mask is {ours.show(row)}, but its image is {theirs.show(row)}",
        )
        if not self.squeeze:
            return masks
        refuse_rows(ours.channels != 1, lambda row: f"the mask has {ours.channels[row]} channels, and not one")
        if isinstance(masks, TensorList):
            return TensorList(masks.data, ours.extent)
        return masks.reshape(len(ours), *ours.dense or ())
