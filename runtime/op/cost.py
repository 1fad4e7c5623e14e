"""The arithmetic that an operator's definition calls for, whichever kernel runs it."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from blobflow.runtime.ir.dims import Dim, product, total
from blobflow.runtime.ir.spec import Spec

Specs: TypeAlias = Sequence[Spec]


class Cost(NamedTuple):
    """Floating-point operations. Like a dimension, a count is None while it is unknown."""

    multiply_adds: Dim = 0  # of convolutions and matrix products
    others: Dim = 0

    @property
    def flops(self) -> Dim:
        return total((product((2, self.multiply_adds)), self.others))


def free(operator: object, inputs: Specs, outputs: Specs) -> Cost:
    """`cost = free`: it only moves data."""
    return Cost()


def uncounted(operator: object, inputs: Specs, outputs: Specs) -> Cost:
    """`cost = uncounted`: shapes do not tell what it does."""
    return Cost(None, None)


def size_of(spec: Spec) -> Dim:
    return None if spec.shape is None else product(spec.shape)
