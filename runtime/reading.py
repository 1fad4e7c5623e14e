"""The base of operators that take batches from a reader."""

from collections.abc import Sequence

from blobflow.runtime.context import Context
from blobflow.runtime.dims import Dim
from blobflow.runtime.gradient import stops
from blobflow.runtime.operator import Operator
from blobflow.runtime.spec import Spec
from blobflow.runtime.stage import BoundStage
from blobflow.runtime.values import Value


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
