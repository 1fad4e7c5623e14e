"""Random numbers and choices for each record, which steer other operators."""

import numpy as np

from blobflow.operators.images.augment.base import ENABLED, check_ranges, within
from blobflow.operators.images.base import LIKE, Drawing, Numbers, given
from blobflow.proto.errors import NetError, ShapeError
from blobflow.readers.transforms.addressed import Addressed
from blobflow.runtime.ir.dims import conflict, show
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array, Checked
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import BOOL, FLOAT32, INT32, NUMBERS, Port
from blobflow.runtime.op.registry import register
from blobflow.runtime.transforms.per_sample import PerSample
from blobflow.runtime.transforms.sample_context import SampleContext


@register
class Uniform(Drawing):
    """A random number for each sample of `like`, or with no input, for each record of the net's Read."""

    outputs = (Port("numbers", FLOAT32),)
    range: Numbers = arg(default=(0.0, 1.0), doc="[low, high].")

    def check(self) -> None:
        check_ranges(self, "range")

    def apply(self, context: SampleContext, like: Checked = None) -> Array:
        return within(self.range, context.rng_key.uniform(self.salt(), 1)[:, 0]).astype(np.float32)


@register
class RandomChoice(Drawing):
    """Chooses one of several alternatives for each sample. An output is 1 where its alternative was chosen, else 0.

    The outputs suit the `enabled` input of augmentations, and SelectSamples. The last alternatives need no output.
    """

    inputs = (LIKE, ENABLED)  # type: ignore[assignment]
    outputs = (Port("chosen", INT32, variadic=True),)
    weights: tuple[int, ...] | tuple[float, ...] = arg(
        ge=0, le=1e30, doc="Of the alternatives. Their sum need not be 1."
    )

    def check(self) -> None:
        if not any(self.weights) or len(self.weights) < len(self.site.outputs):
            raise NetError("weights needs a number for each output, and they must not all be 0")

    def infer(self, like: Spec | None = None, *enabled: Spec) -> list[Spec]:  # type: ignore[override]
        spec = super().infer(like)
        for each in enabled:
            if not each.has_at_most(1) and (
                len(each.shape) != len(spec.shape) or conflict(each.shape[0], spec.shape[0])
            ):
                raise ShapeError(f"enabled has the shape {show(each.shape)}, but needs one value for each sample")
        return [spec] * len(self.site.outputs)

    def apply(self, context: SampleContext, like: Checked = None, enabled: Array | None = None) -> tuple[Array, ...]:
        bounds = np.cumsum(self.weights)
        chosen = np.searchsorted(bounds, context.rng_key.uniform(self.salt(), 1)[:, 0] * bounds[-1], "right")
        return tuple(((chosen == i) & (given(enabled, 1) != 0)).astype(np.int32) for i in range(len(self.site.outputs)))


@register
class SelectSamples(PerSample):
    """Takes each sample from `a` where `chosen` is not 0, and else from `b`. It is ragged unless their shapes agree."""

    inputs = (
        Port("chosen", NUMBERS + BOOL, host=True, by_value=False),
        Port("a", NUMBERS + BOOL, ragged=True),
        Port("b", like="a", ragged=True),
    )
    outputs = (Port("result", like="a"),)

    def is_batch(self, *inputs: Spec) -> bool:
        return bool(inputs[0].shape)

    def infer(self, chosen: Spec, a: Spec, b: Spec) -> Spec:
        batched = len(chosen.shape)
        if (
            not batched <= min(1, len(a.shape))
            or len(a.shape) != len(b.shape)
            or a.lod_level + b.lod_level
            or batched and (conflict(chosen.shape[0], a.shape[0]) or conflict(chosen.shape[0], b.shape[0]))
        ):  # fmt: skip
            raise ShapeError("a and b must have one rank, and a sample for each value of chosen")
        if a.layout and b.layout and a.layout != b.layout:
            raise ShapeError(f"a has the layout {a.layout}, but b has {b.layout}")
        dims = [ours if ours == theirs else None for ours, theirs in zip(a.shape, b.shape, strict=True)][batched:]
        ragged = bool(batched) and (a.ragged or b.ragged or None in dims)
        return Spec((*a.shape[:batched], *dims), layout=a.layout or b.layout, ragged=ragged)

    def apply(self, context: SampleContext, chosen: Array, *batches: Checked) -> Addressed:
        (a, b), takes_a = map(Addressed.of, batches), chosen != 0
        addresses, shapes = np.where(takes_a, a.addresses, b.addresses), np.where(takes_a[:, None], a.shapes, b.shapes)
        return Addressed(addresses, shapes, a.dims if a.dims == b.dims else None, a.dtype, a.device, (a, b))
