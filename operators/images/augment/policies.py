"""RandAugment, TrivialAugment and AutoAugment, in torchvision's and timm's forms."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from blobflow.operators.images.augment.base import COLORS, ENABLED, Augmentation, Filling, as_written
from blobflow.operators.images.augment.blurring import box_blurred
from blobflow.operators.images.augment.learned_policies import LEARNED_POLICIES
from blobflow.operators.images.augment.operations import (
    USUAL_OPERATIONS,
    Draw,
    Operation,
    timm_operations,
    torchvision_operations,
)
from blobflow.operators.images.augment.warping import INTERPOLATIONS, for_nearest
from blobflow.operators.images.edits import jobs
from blobflow.operators.images.edits.batch import Edits, EditStep
from blobflow.operators.images.edits.jobs import Edit
from blobflow.proto.errors import NetError, did_you_mean
from blobflow.runtime.ir.values import Array, Checked
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.registry import register
from blobflow.runtime.transforms.sample_context import SampleContext

_MOST_LAYERS = 64
_TIMM_SCALE = 10  # the magnitude at which an operation has its usual maximum
_AUTO_AUGMENT_BINS = 10
_NUMBERS_PER_LAYER = 6


class Layer(NamedTuple):
    """One operation for each image. The magnitude and the probability may be one number for all."""

    operation: Array  # an index into the policy's `names`
    magnitude: Array | float
    probability: Array | float = 1


class Policy(Augmentation, Filling):
    """The base of operators that give each image a few operations of its own."""

    inputs = (COLORS, ENABLED)
    needs_colors = True
    interp_type: Literal["nearest", "linear", "cubic", "random"] = arg(
        default="nearest", doc="For warps. `random` is linear or cubic."
    )

    @property
    def names(self) -> Sequence[str]:
        """The operations that it chooses from."""
        raise NotImplementedError

    def known_operations(self) -> dict[str, Operation]:
        raise NotImplementedError

    def layers(self, context: SampleContext) -> list[Layer]:
        """Draws the operations."""
        raise NotImplementedError

    def levels(self, magnitudes: Array | float, numbers: Array) -> Array | float:
        """The magnitudes as shares of their scale. `numbers` has two uniform ones for each image."""
        raise NotImplementedError

    def choices(self, context: SampleContext, count: int) -> Array:
        """Uniform numbers for `layers`, which are independent of those of `draw`."""
        return context.rng_key.uniform(self.salt() + (1 << 32), count)

    def apply(self, context: SampleContext, x: Checked, enabled: Array | None = None) -> Edits:
        edits, layers = self.edits(context, x), self.layers(context)
        chosen, numbers = self.draw(context, enabled, _NUMBERS_PER_LAYER * len(layers))
        fill = self.fill_for(edits.views.channels, edits.views.source.dtype)
        for i, layer in enumerate(layers):
            own = numbers[:, _NUMBERS_PER_LAYER * i :]
            gate, sign, uniform, interpolation = own[:, :4].T
            level = np.broadcast_to(self.levels(layer.magnitude, own[:, 4:6]), len(edits))
            draws = np.stack([level, np.where(sign < 0.5, -level, level), uniform, *edits.extent.T])
            kinds, parameters = self._edits_for(
                np.where(chosen & (gate < layer.probability), layer.operation, -1), draws
            )
            warps, blurs = kinds == Edit.NEAREST, kinds == Edit.FILTER
            if self.interp_type == "nearest":
                parameters[warps] = for_nearest(parameters[warps])
            else:
                either = np.where(interpolation[warps] < 0.5, Edit.LINEAR, Edit.CUBIC)
                kinds[warps] = INTERPOLATIONS.get(self.interp_type, either)
            edits = edits.then(EditStep(kinds * ~blurs, parameters, fill))
            if blurs.any():
                edits = box_blurred(edits, blurs, parameters[:, [0, 0]] * blurs[:, None])
        return edits

    def _edits_for(self, operations: Array, draws: Array) -> tuple[Array, Array]:
        """Each image's edit and its parameters. An operation of -1 is none."""
        known, names = self.known_operations(), self.names
        kinds, parameters = np.zeros(len(operations), np.int64), np.zeros((len(operations), jobs.MOST_PARAMETERS))
        for index in set(operations.tolist()) - {-1}:
            rows = np.flatnonzero(operations == index)
            kinds[rows], values = known[names[index]](Draw(*draws[:, rows]))
            parameters[rows, slice(None) if np.ndim(values) == 2 else 0] = values
        return kinds, parameters


@register
class TrivialAugment(Policy):
    """Gives each image one random operation at a random magnitude, as torchvision's TrivialAugmentWide does."""

    num_magnitude_bins: int = arg(default=31, ge=2, doc="How many magnitudes there are.")

    @property
    def names(self) -> Sequence[str]:
        return USUAL_OPERATIONS["torchvision"]

    def known_operations(self) -> dict[str, Operation]:
        return torchvision_operations(wide=True)

    def layers(self, context: SampleContext) -> list[Layer]:
        return [Layer(*(self.choices(context, 2) * (len(self.names), self.num_magnitude_bins)).astype(np.int64).T)]

    def levels(self, magnitudes: Array | float, numbers: Array) -> Array | float:
        return magnitudes / (self.num_magnitude_bins - 1)


class StyledPolicy(Policy):
    """The base of the policies that both libraries have."""

    style: Literal["torchvision", "timm"] = arg(default="torchvision", doc="Whose operations and magnitudes to use.")
    magnitude_std: int | float = arg(default=0, ge=0, doc="timm: of noise on the magnitude. inf draws from 0 up to it.")
    magnitude_max: int | float = arg(default=10, ge=0, le=1000, doc="timm: the limit of the magnitude.")
    translate_const: int | float = arg(default=250, ge=0, le=1e6, doc="timm: the pixels of a shift at magnitude 10.")
    translate_pct: int | float = arg(default=0.45, ge=0, le=1e3, doc="timm: the same as a share of the side.")

    @property
    def bins(self) -> int:
        """How many magnitudes there are in torchvision's style."""
        return _AUTO_AUGMENT_BINS

    def known_operations(self) -> dict[str, Operation]:
        if self.style == "timm":
            return timm_operations(self.translate_const, as_written(self.translate_pct))
        return torchvision_operations(wide=False)

    def check_operations(self, magnitudes: Array) -> None:
        known = self.known_operations()
        for name in self.names:
            if name not in known:
                hint = did_you_mean(name, known, f"its operations are {', '.join(known)}")
                raise NetError(f'{self.style} has no operation "{name}"', hint)
        if self.style == "torchvision" and self.magnitude_std:
            raise NetError("magnitude_std goes only with the style timm")
        if self.style == "torchvision" and ((magnitudes % 1 != 0) | (magnitudes >= self.bins)).any():
            raise NetError(f"a magnitude in torchvision's style must be a whole number below {self.bins}")

    def levels(self, magnitudes: Array | float, numbers: Array) -> Array | float:
        if self.style == "torchvision":
            return magnitudes / (self.bins - 1)
        if math.isinf(self.magnitude_std):
            magnitudes = magnitudes * numbers[:, 0]
        else:
            normal = np.sqrt(-2 * np.log1p(-numbers[:, 0])) * np.cos(2 * np.pi * numbers[:, 1])
            magnitudes = magnitudes + self.magnitude_std * normal
        return np.clip(magnitudes, 0, self.magnitude_max) / _TIMM_SCALE


@register
class RandAugment(StyledPolicy):
    """Gives each image a few random operations at one magnitude."""

    num_ops: int = arg(default=2, ge=0, le=_MOST_LAYERS, doc="How many each image draws.")
    magnitude: int | float = arg(default=9, ge=0, le=1e6, doc="A bin for torchvision, and from 0 to 10 for timm.")
    num_magnitude_bins: int = arg(default=31, ge=2, doc="torchvision: how many magnitudes there are.")
    operations: tuple[str, ...] = arg(default=(), doc="By the library's names. By default its usual or increasing set.")
    weights: tuple[int, ...] | tuple[float, ...] = arg(
        default=(), ge=0, le=1e30, doc="Of the operations. With them, none is drawn twice."
    )
    op_probability: int | float | None = arg(
        default=None, ge=0, le=1, doc="That a drawn operation is applied. By default 1, and 0.5 for timm."
    )

    @property
    def names(self) -> Sequence[str]:
        return self.operations or USUAL_OPERATIONS[self.style]

    @property
    def bins(self) -> int:
        return self.num_magnitude_bins

    def check(self) -> None:
        self.check_operations(np.array(self.magnitude))
        if self.weights and (len(self.weights) != len(self.names) or np.count_nonzero(self.weights) < self.num_ops):
            raise NetError(f"weights needs {len(self.names)} numbers, of which at least num_ops are above 0")

    def layers(self, context: SampleContext) -> list[Layer]:
        if self.weights:  # the first arrivals of exponential clocks are a weighted sample without replacement
            with np.errstate(divide="ignore", invalid="ignore"):
                drawn = (-np.log1p(-self.choices(context, len(self.weights))) / self.weights).argsort(axis=1)
        else:
            drawn = (self.choices(context, self.num_ops) * len(self.names)).astype(np.int64)
        usual = 0.5 if self.style == "timm" else 1
        probability = usual if self.op_probability is None else self.op_probability
        return [Layer(operation, as_written(self.magnitude), probability) for operation in drawn.T[: self.num_ops]]


@register
class AutoAugment(StyledPolicy):
    """Gives each image the operations of one sub-policy, chosen at random."""

    policy: str | tuple[str, ...] = arg(
        doc="torchvision's imagenet, cifar10 or svhn; timm's original, originalr, v0, v0r or 3a; or a list of "
        'sub-policies, each with names, probabilities and magnitudes, as in "Posterize 0.4 8, Rotate 0.6 9".'
    )

    @property
    def names(self) -> Sequence[str]:
        return _parsed(self.policy, self.style)[0]

    def check(self) -> None:
        self.check_operations(_parsed(self.policy, self.style)[1][..., 1])

    def layers(self, context: SampleContext) -> list[Layer]:
        table = _parsed(self.policy, self.style)[1]
        drawn = table[(self.choices(context, 1)[:, 0] * len(table)).astype(np.int64)]
        return [Layer(index.astype(np.int64), *rest) for index, *rest in drawn.transpose(1, 2, 0)]


@functools.lru_cache(maxsize=64)
def _parsed(policy: str | tuple[str, ...], style: str) -> tuple[list[str], Array]:
    """The names in a policy, and for each step of each sub-policy its name's index, magnitude and probability."""
    if isinstance(policy, str):
        if policy not in (known := LEARNED_POLICIES[style]):
            raise NetError(f'{style} has no policy "{policy:.80}"', f"give one of {', '.join(known)}, or a list")
        policy = tuple(known[policy].split(";"))
    steps = [list(_steps_of(text)) for text in policy]
    if not steps or max(map(len, steps)) > _MOST_LAYERS:
        raise NetError(f"policy needs at least one sub-policy, and each may have up to {_MOST_LAYERS} operations")
    names = {name: i for i, name in enumerate(dict.fromkeys(name for each in steps for name, _, _ in each))}
    table = np.zeros((len(steps), max(map(len, steps)), 3))
    for row, each in zip(table, steps, strict=True):
        row[: len(each)] = [(names[name], magnitude, probability) for name, probability, magnitude in each]
    return list(names), table


def _steps_of(text: str) -> Iterator[tuple[str, float, float]]:
    for step in text.split(","):
        try:
            name, *numbers = step.split()
            probability, magnitude = map(float, numbers)
        except ValueError:
            probability = magnitude = math.nan
        if not (0 <= probability <= 1 and 0 <= magnitude < math.inf):
            raise NetError(
                f'"{step.strip():.80}" in policy is not a name, a probability and a magnitude',
                'write a sub-policy as "Posterize 0.4 8, Rotate 0.6 9"',
            )
        yield name, probability, magnitude
