"""Readers that regroup the records of an unbatched reader, in any order and to any depth."""

from typing import ClassVar

from blobflow.operators.data.reading import MAX_BATCH_SIZE, MakesHandle
from blobflow.proto.errors import NetError
from blobflow.readers.formats.parsing.base import Fields
from blobflow.readers.reader import Reader
from blobflow.readers.regrouping import Joining, Regrouping, Repeating, Shuffling, joined_fields
from blobflow.runtime.gradient import stops
from blobflow.runtime.ir.spec import Kind, Spec
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import Port
from blobflow.runtime.op.registry import register


class Regroups(MakesHandle):
    inputs: ClassVar[tuple[Port, ...]] = (Port("source", kinds=(Kind.READER,)),)
    outputs = (Port("reader", kinds=(Kind.READER,)),)
    gradient = stops

    def fields(self, given: Fields | None) -> Fields | None:
        return given

    def infer(self, source: Spec) -> Spec:
        if source.batch != 0:
            raise NetError("the source gives batches, but must give single records", "make it with batch_size 0")
        return Spec(kind=Kind.READER, fields=self.fields(source.fields), batch=0)


@register
class CreateJoiningReader(Regroups):
    """Joins records along their first dimension, adding none, and appends their LoDs. The last may hold fewer."""

    batch_size: int = arg(ge=1, le=MAX_BATCH_SIZE, doc="Records to join into one.")

    def fields(self, given: Fields | None) -> Fields | None:
        return joined_fields(given)

    def run(self, source: Reader) -> Regrouping:
        return Joining(source, self.batch_size)


@register
class CreateShufflingReader(Regroups):
    """Takes a chunk of records, and gives them all in a new order before it takes the next."""

    buffer_size: int = arg(ge=1, doc="Records in a chunk.")
    seed: int = arg(default=0, ge=0, doc="Decides the orders.")

    def run(self, source: Reader) -> Regrouping:
        return Shuffling(source, self.buffer_size, self.seed)


@register
class CreateRepeatingReader(Regroups):
    """Goes over its source several times. A queue gives its records once, so those of the first pass are kept."""

    passes: int = arg(ge=1, doc="Passes until the end.")

    def run(self, source: Reader) -> Regrouping:
        return Repeating(source, self.passes)
