"""The base of operators that treat each sample on its own, and so can run in a reader's workers."""

import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NoReturn

import numpy as np

from blobflow.proto.errors import DataError, EndOfData, Error
from blobflow.proto.tensors import string_array
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array, Checked, Handle, TensorList
from blobflow.runtime.op.base import Operator
from blobflow.runtime.op.context import Context
from blobflow.runtime.transforms.sample_context import BadRecord, RngKey, SampleContext


class PerSample(Operator):
    """An operator for which each row of the results depends only on that row of the inputs.

    A subclass defines `apply(context: SampleContext, *inputs)` instead of `run`. Any thread may call `apply`, always
    with batches. It may return a Deferred, and raises BadRecord for a row that it cannot process. An operator that
    takes random numbers from `context.rng_key` must set `pure = False`.
    """

    contextual = True
    allocates = True
    needs_rows: ClassVar[Literal["", "always", "if known"]] = "if known"
    takes_deferred: ClassVar[bool] = False  # its first input may be a Deferred
    decodes: ClassVar[bool] = False  # slow and pure: a record cache keeps its result instead of its input
    slow: ClassVar[bool] = False  # call overhead is negligible, so a transfer holds only one batch
    runs_user_code: ClassVar[bool] = False  # that code may change between epochs, so prefetch stops there
    mixes_samples: ClassVar[bool] = False  # a result also depends on other rows, so it runs in the net, batch by batch
    needs_bounds: ClassVar[bool] = False  # it works batch by batch, on the rows that `context.bounds` gives
    repeat: ClassVar[int] = 0  # how many earlier operators of its net have the same type and blobs

    if TYPE_CHECKING:
        apply: ClassVar[Callable[..., Any]]

    def is_batch(self, *inputs: Spec) -> bool:
        """Whether these inputs have a first dimension of samples, or are one sample."""
        return True

    def salt(self) -> int:
        """A number for the RNG key that makes this operator's random numbers differ from every other's."""
        site = self.site
        return zlib.crc32(repr((type(self).__name__, site.inputs, site.outputs, self.repeat, site.seed)).encode())

    def rows_alone(self) -> int:
        """The batch size to produce when there is neither an input nor a reader to take it from."""
        return 1

    def run(self, context: Context, *inputs: Checked) -> tuple[Checked, ...]:
        specs: Any = self.site.specs
        batched, rows = self.is_batch(*specs), context.rows(self)
        batches = inputs if batched else self.as_batches(*inputs)
        first = next((batch for batch in batches if not isinstance(batch, Handle)), None)
        count = len(first) if first is not None else self.rows_alone() if rows is None else len(rows.ids)
        if rows is not None and len(rows.ids) != count:  # one record that holds several samples
            rows = None
        samples = SampleContext(self._key_without_reader(context, count) if rows is None else rows.rng_key())
        try:
            results = self.apply(samples, *batches)
            results = [samples.finished(result) for result in (results if type(results) is tuple else (results,))]
        except BadRecord as bad:
            raise_named(bad.error, f"sample {bad.row}" if rows is None else rows.source(rows.ids[bad.row]))
        return tuple(results if batched else map(_only_sample, results))

    def as_batches(self, x: Checked, *more: Checked) -> tuple[Checked, ...]:
        """Turns inputs that are one sample into batches of one."""
        return tuple(map(as_batch, (x, *more)))

    def _key_without_reader(self, context: Context, count: int) -> RngKey:
        seed, run = (0, 0) if self.pure else context.random_key(self, context.shared.seed)
        return RngKey(seed, run, np.arange(count))


def as_batch(sample: Array | bytes) -> Array:
    return string_array([sample]) if isinstance(sample, bytes) else sample.reshape(1, *sample.shape)


def _only_sample(batch: Checked) -> Checked:
    return batch[0] if isinstance(batch, TensorList) else batch.reshape(batch.shape[1:])


def raise_named(error: Exception, source: str) -> NoReturn:
    """Raises the error with the record's name added. It may be the user's own, so it keeps its type and traceback."""
    if isinstance(error, StopIteration | EndOfData):  # unwrapped, these would silently end the consumer's loop
        raise DataError(f"{source}: {type(error).__name__} was raised while it was processed") from error
    if isinstance(error, Error):
        error.message = f"{source}: {error.message}"
        error.args = (error.message,)
    elif type(error).__str__ is BaseException.__str__ and [type(item) for item in error.args] == [str]:
        error.args = (f"{source}: {error}",)
    else:
        error.add_note(f"raised for {source}")
    context = error.__context__
    try:
        raise error from error.__cause__
    finally:  # a cycle through the error would keep its frames, and so its reader, until a collection
        error.__context__ = context
        del error
