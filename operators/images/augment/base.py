"""The bases of augmenting operators, and helpers for their arguments."""

from typing import Any, ClassVar

import numpy as np

from blobflow.operators.images.base import Numbers, OnImages, Random, by_sample, given, pair
from blobflow.operators.images.edits import jobs
from blobflow.operators.images.edits.batch import Edits
from blobflow.operators.images.views import refuse_rows
from blobflow.proto.errors import NetError, ShapeError, counted
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array, Checked
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import UINT8, Port
from blobflow.runtime.transforms.sample_context import SampleContext

COLORS = Port("images", UINT8, ragged=True)
ENABLED = by_sample("enabled")
_LAYOUT_HINT = "if the channels come first, set input_layout to CHW"


def as_written(number: float) -> float:
    """The shortest decimal that a float argument stands for, since a net holds it as float32."""
    return float(str(np.float32(number)))


def check_ranges(op: object, *names: str) -> None:
    for name in names:
        if (numbers := getattr(op, name)) is not None:
            low, high = pair(name, numbers)
            if not (low <= high and np.isfinite(high - low)):
                raise NetError(f"{name} must be a finite number or [low, high], not [{low:g}, {high:g}]")


def within(numbers: Numbers, uniform: Array) -> Array:
    """Maps numbers from [0, 1) into a range, which may be one fixed number."""
    low, high = map(as_written, pair("a range", numbers))
    drawn: Array = low + (high - low) * uniform
    return drawn


class Editing(OnImages):
    """The base of operators that record edits on their images."""

    needs_colors: ClassVar[bool] = False  # it takes only gray or RGB

    def edits(self, context: SampleContext, x: Checked) -> Edits:
        is_pending = isinstance(x, Edits) and x.views.layout == self.layout_of(self.site.specs[0])  # type: ignore[arg-type]
        edits: Edits = x if is_pending else Edits.of(self.views(context, x))
        channels = edits.views.channels
        if self.needs_colors:
            refuse_rows((channels != 1) & (channels != 3), lambda row: _not_colors(channels[row]), _LAYOUT_HINT)
        return edits

    def unchanged(self, x: Spec, *by_sample: Spec) -> Spec:
        """The spec of a result that has the shape of `x`."""
        channels = self.dims_of(x)["C"]
        if self.needs_colors and isinstance(channels, int) and channels not in (1, 3):
            raise ShapeError(_not_colors(channels), _LAYOUT_HINT)
        return self.shaped(x, *by_sample).but(shape=x.shape)


def _not_colors(channels: int) -> str:
    return f"the image has {counted(channels, 'channel')}, but must have 1 or 3"


class Filling(OnImages):
    """The base of operators that make pixels which come from no image."""

    fill_values: Numbers = arg(default=0, doc="The value of new pixels, for all channels or for each.")

    def fill_for(self, channels: Array, dtype: Any) -> Any:
        """Returns `fill_values`, after checking that they suit images with these channels and this dtype."""
        values = np.atleast_1d(self.fill_values)
        refuse_rows(
            (len(values) != 1) & ((channels != len(values)) | (channels > jobs.MOST_FILLS)),
            lambda row: f"the image has {counted(channels[row], 'channel')}, but fill_values has {len(values)} values",
            f"give one value, or one for each of up to {jobs.MOST_FILLS} channels",
        )
        if dtype.kind in "iu" and not np.iinfo(dtype).min <= values.min() <= values.max() <= np.iinfo(dtype).max:
            raise NetError(f"fill_values is {self.fill_values}, which {dtype} pixels cannot hold")
        return values


class Augmentation(Editing, Random):
    """The base of operators that change each image with a probability, and only where `enabled` is not 0."""

    probability: int | float = arg(default=1, ge=0, le=1, doc="That an image is changed.")

    def infer(self, x: Spec, *enabled: Spec) -> Any:
        return self.unchanged(x, *enabled)

    def draw(self, context: SampleContext, enabled: Array | None, count: int = 0) -> tuple[Array, Array]:
        """Returns whether each image is changed, and `count` numbers in [0, 1) for each."""
        numbers = context.rng_key.uniform(self.salt(), count + 1)
        return (numbers[:, 0] < self.probability) & (given(enabled, 1) != 0), numbers[:, 1:]
