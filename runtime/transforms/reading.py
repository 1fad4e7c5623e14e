"""The base of operators that take batches from a reader."""

from collections.abc import Sequence

from blobflow.runtime.gradient import stops
from blobflow.runtime.ir.dims import Dim
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Value
from blobflow.runtime.op.base import Operator
from blobflow.runtime.op.context import Context
from blobflow.runtime.transforms.stage import BoundStage


class Reading(Operator):
    """Takes batches from a reader, whose workers can also compute the operators that follow it."""

    pure = False
    contextual = True
    allocates = True
    takes_batches = True
    mixed = True
    gradient = stops

    def batch(self, source: Spec) -> Dim:
        """The first dimension of its outputs, or 0 if they are one record's."""
        raise NotImplementedError

    def take(
        self, context: Context, source: Value, stage: BoundStage | None
    ) -> tuple[Sequence[Value], Sequence[Value] | None]:
        """The next batch's fields, and the stage's outputs if the workers computed them for this batch."""
        raise NotImplementedError

    def run(self, context: Context, source: Value) -> tuple[Value, ...]:
        return tuple(self.take(context, source, None)[0])
