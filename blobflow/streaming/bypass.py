"""Takes a stream's batches straight from its reader, where the reader's workers compute the whole net.

The executor costs tens of Python calls a run. Here the outputs are prepared once for each transfer, and a batch
costs one check and a move of the reader's position. Anything unusual, such as a bad record or the end of the data, is
left to the executor.
"""

import itertools
from collections.abc import Iterable, Sequence
from operator import is_
from typing import Any, Self

from blobflow.operators.data.reading import Read
from blobflow.operators.tensor.copies import Copy
from blobflow.proto.errors import Error
from blobflow.readers.batch import cut_each
from blobflow.readers.reader import Offer, Reader
from blobflow.runtime import profile
from blobflow.runtime.devices import Gpu
from blobflow.runtime.devices.gpu import Loan
from blobflow.runtime.execute.program import Program
from blobflow.runtime.execute.read_step import ReadStep
from blobflow.runtime.execute.steps import Env
from blobflow.runtime.ir.values import Array, Checked, Handle, Ragged
from blobflow.streaming.batch_builder import BatchBuilder
from blobflow.workspace.pipeline import Pipeline


class Bypass:
    """The executor's shortcut. `is_stale` turns True once an input of the net or the reader's fields change."""

    def __init__(self, pipeline: Pipeline, builder: BatchBuilder, step: ReadStep, env: Env, reader: Reader) -> None:
        self._builder, self._step, self._reader = builder, step, reader
        self._transform, self._signature = step.transform_in_use(env), reader.signature
        produced = [*step.node.outputs, *step.transformed]
        self._places = [produced.index(value) for value in pipeline.values]
        self._look_up, self._names = pipeline.workspace.blobs.get, list(step.graph.inputs)
        self._inputs = [env[value] for value in step.graph.inputs.values()]
        self._gpu = next(iter(builder.gpus), None)
        # An offer, the loans of its GPU memory, and the streams to which those have been lent.
        self._nothing: tuple[Offer, list[Loan], set[int]] = Offer(), [], set()
        self._current = self._nothing
        self.is_stale = bool(step.transformed) and self._transform is None

    @classmethod
    def around(cls, pipeline: Pipeline, builder: BatchBuilder) -> Self | None:
        """Called after a run of the executor. Returns a bypass if that run was a single read, else None."""
        executor = pipeline.executor
        steps = executor.last_steps if isinstance(executor, Program) else ()
        if len(steps) != 1 or not isinstance(step := steps[0], ReadStep) or len(builder.gpus) > 1:
            return None
        env = executor.gather(pipeline.workspace.blobs)
        reader, produced = env[step.node.inputs[0]], {*step.node.outputs, *step.transformed}
        if type(step.op) is not Read or not isinstance(reader, Reader) or not produced.issuperset(pipeline.values):
            return None
        if not all(isinstance(env[value], Handle) for _, value in executor.stored):  # the net keeps state in blobs
            return None
        return cls(pipeline, builder, step, env, reader)

    def take(self) -> dict[str, Any] | None:
        """The next batch of the current offer, or None if there is none."""
        offer, loans, lent_to = self._current
        while True:  # as the loop's condition, the check below could be followed by a thread switch
            if not (offer.is_open and offer.batches):
                return None
            batch = result = offer.batches[0]
            if not all(map(is_, map(self._look_up, self._names), self._inputs)):
                self.is_stale = True
                return None
            if self._gpu:
                stream = self._gpu.callers_stream()
                if stream[0] not in lent_to:
                    for loan in loans:
                        loan.lend_to(*stream)
                    lent_to.add(stream[0])
                if self._builder.convert:  # converted now, for the other library's current stream
                    (result,) = self._builder.converted([batch])
            if offer.accept(batch):
                return result  # type: ignore[no-any-return]

    def refill(self) -> None:
        """Asks the reader for a new offer, and waits for it. The reader may have none."""
        if not self._current[0].batches:
            self._current = self._nothing  # lets go of the last transfer's memory
        self.is_stale |= self._reader.signature != self._signature
        if self.is_stale or profile.active:
            return
        try:
            offer = self._reader.offer(self._step.device, self._transform)
        except Error as error:
            raise self._step.explained(error) from error.__cause__
        transfer = offer.transfer if offer else None
        if offer is None or transfer is None:
            return
        builder, gpu, columns = self._builder, self._gpu, [*transfer.columns, *(transfer.transformed or ())]
        values = list(map(columns.__getitem__, self._places))
        if gpu:
            for array in _arrays_on(gpu, values):
                gpu.accept(array)
        whole = builder.handed_out(values, [transfer.rows(0, transfer.bounds[-1][1])] if builder.row_fields else [])
        fields = dict(zip(builder.blobs, map(dict(enumerate(transfer.fields)).get, self._places), strict=True))
        bounds = transfer.bounds[offer.first :]
        # The stream's own row fields, which are not among `fields`, keep their dimension when records are unbatched.
        pieces = [
            cut_each(column, fields.get(name), bounds, transfer.is_batched or name not in fields)
            for name, column in whole.items()
        ]
        batches = list(map(dict, map(zip, itertools.repeat(list(whole)), zip(*pieces, strict=True))))
        offer.fill(builder.converted(batches) if builder.convert and not gpu else batches)
        loans = [gpu.loan_of(array) for array in _arrays_on(gpu, whole.values())] if gpu else []
        self._current = offer, list(filter(None, loans)), set()


def before_renaming(pipeline: Pipeline, outputs: Sequence[str]) -> list[str]:
    """Returns for each of a pipeline's outputs the blob of which it is only a copy, or else its own name.

    A net renames an output with a Copy. Asked for the originals, the executor has no such operator left to run.
    """
    graph, specs, originals = pipeline.graph, pipeline.executor.analysis.specs, list(outputs)
    sources = {node.outputs[0]: node.inputs[0] for node in graph.nodes if isinstance(node.op, Copy)}
    for i, value in enumerate(pipeline.values):
        while value in sources and specs[value] is not None and specs[value] == specs[sources[value]]:  # device too
            value = sources[value]
            # An original that is given twice would be one array under two keys.
            if graph.written.get(name := graph.names[value]) == value and name not in originals:
                originals[i] = name
    return originals


def _arrays_on(gpu: Gpu, values: Iterable[Checked]) -> list[Array]:
    return list(filter(gpu.owns, [value.data if isinstance(value, Ragged) else value for value in values]))
