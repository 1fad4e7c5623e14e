"""The one interface between a net and its reader: what the reader's workers compute from each batch."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from blobflow.readers.transforms.fused import FusedKernel
from blobflow.runtime.devices import CPU, Device, Gpu, move
from blobflow.runtime.ir.spec import DType, Field
from blobflow.runtime.ir.values import Array, Checked, Value
from blobflow.runtime.transforms.reading import Pushdown, SampleCall
from blobflow.runtime.transforms.sample_context import SampleContext


class Transform:
    """A pushdown made runnable, for fixed operand values and one device, which may be the host or a GPU.

    It has two independent parts, and its outputs are those of the first followed by those of the second:

    - `run_fused` applies one fused kernel to each field that elementwise operators read.
    - `run_per_sample` calls the per-sample operators, such as an image decoder, which pass each other deferred batches.

    A transform never changes, so workers share it. Readers compare transforms by identity: a prefetched batch serves
    only the object that computed it.
    """

    def __init__(self, pushdown: Pushdown, operands: Sequence[Value], device: Device) -> None:
        self._pushdown, calls = pushdown, pushdown.calls
        self._kernels = [FusedKernel(group, operands, device) for group in pushdown.groups]
        self._operands = {v: move(x, CPU) for v, x in zip(pushdown.operands, operands, strict=True) if calls}
        if isinstance(device, Gpu):
            device.synchronize()  # the kernels' operands are read on the copy stream

        self.has_per_sample = bool(calls)
        # The fields that the net does not need, because only a fused kernel or only per-sample operators read them.
        self.fused_only = [kernel.field for kernel in self._kernels if not kernel.keeps_input]
        self.per_sample_only = pushdown.consumed
        self.keeps_fused_input = len(self.fused_only) < len(self._kernels)
        fused_bytes = sum(math.prod(k.dims) * dtype.itemsize for k in self._kernels for dtype in k.output_dtypes)
        self.record_bytes = fused_bytes + pushdown.call_bytes  # of the outputs, as far as their shapes are known
        self.gpu = next((c.op.site.device for c in calls if isinstance(c.op.site.device, Gpu)), None)
        # Operators take one batch at a time of a column whose batches differ in shape.
        by_batch = {value for call in calls if call.op.needs_bounds for value in call.outputs}
        self.is_slow = any(call.op.slow or by_batch.intersection(call.inputs) for call in calls)
        self.runs_user_code = any(call.op.runs_user_code for call in calls)

        field_of = {value: field for field, value in pushdown.field_values.items()}
        self._decoders = [call for call in calls if call.op.decodes and field_of.keys() >= set(call.inputs)]
        self._decoded = [value for call in self._decoders for value in call.outputs]
        others = [call for call in calls if call not in self._decoders]
        self._decoder_only = pushdown.consumed - {field_of.get(value) for call in others for value in call.inputs}
        # Whether it decodes records, in which case their size says little about the memory that a batch takes.
        self.decodes = bool(self._decoders)
        # Equal for two transforms whose `decode` gives the same result, so that they can share a record cache.
        decoders = [(repr(c.op), c.op.site.device, *map(field_of.get, c.inputs)) for c in self._decoders]
        self.cache_key: object = (self._decoder_only, *decoders) if decoders else None
        # Whether, after `decode`, the host only launches kernels on a GPU.
        self.only_launches = self.gpu is not None and not any(
            op.slow or (op.takes_deferred and not op.host_only and op.site.device is not self.gpu) for op, *_ in others
        )
        # A value with several uses is computed once: left deferred, it would be computed for each use.
        uses = [value for call in calls for value, device in zip(call.inputs, call.devices, strict=True) if device]
        self._shared = {value for value, count in Counter([*uses, *pushdown.call_outputs]).items() if count > 1}

    def fits(self, fields: Sequence[Field]) -> bool:
        """Whether it applies to these fields. Without a declaration, a reader's fields may change between batches."""
        return all(kernel.fits(fields) for kernel in self._kernels) and all(
            index < len(fields) and (fields[index].dtype, len(fields[index].dims)) == expected
            for index, expected in self._pushdown.field_types.items()
        )

    def allocate_fused(self, rows: int, empty: Callable[[tuple[int, ...], DType], Array]) -> list[Array]:
        """Allocates, with `empty`, the arrays that `run_fused` fills for a batch of this many rows."""
        return [empty((rows, *kernel.dims), dtype) for kernel in self._kernels for dtype in kernel.output_dtypes]

    def run_fused(
        self, columns: Sequence[Checked], addresses: Mapping[int, Array], outputs: Sequence[Array], rows: slice | None
    ) -> None:
        """Computes some rows of `outputs`, or all if `rows` is None.

        On the host, a field that is a key of `addresses` is read in place, from the address of each of its records.
        """
        outputs, first = outputs if rows is None else [output[rows] for output in outputs], 0
        for kernel in self._kernels:
            in_place, stop = kernel.field in addresses, first + len(kernel.output_dtypes)
            records = addresses[kernel.field] if in_place else columns[kernel.field]
            records = records if rows is None else records[rows]
            kernel.apply(records, outputs[first:stop], in_place)
            first = stop

    def decode(self, context: SampleContext, columns: Sequence[Checked]) -> tuple[list[Checked], list[Checked]]:
        """Runs only the decoders, and returns what a record cache keeps.

        That is the columns, with None for each that only a decoder reads, and the decoders' results, which may be lazy.
        """
        values = {value: columns[field] for field, value in self._pushdown.field_values.items()}
        for call in self._decoders:
            self._apply(context, call, values)
        needed = [None if field in self._decoder_only else column for field, column in enumerate(columns)]
        return needed, [values[value] for value in self._decoded]

    def run_per_sample(
        self, context: SampleContext, columns: Sequence[Value], decoded: Sequence[Value] = ()
    ) -> list[Value]:
        """Runs the per-sample operators, but not the decoders if `decoded` has their results. Raises BadRecord."""
        values = {value: columns[field] for field, value in self._pushdown.field_values.items()} | self._operands
        values.update(zip(self._decoded, decoded, strict=False))
        for call in self._pushdown.calls:
            if call.outputs[0] not in values:
                self._apply(context, call, values)
        return [context.on(device, context.finished(values[v])) for v, device in self._pushdown.call_outputs.items()]

    def _apply(self, context: SampleContext, call: SampleCall, values: dict[int, Value]) -> None:
        inputs = []
        for position, (value, device) in enumerate(zip(call.inputs, call.devices, strict=True)):
            if device and (position or not call.op.takes_deferred or value in self._shared):
                values[value] = context.finished(values[value])
            inputs.append(context.on(device, values[value]) if device else values[value])
        results = call.op.apply(context, *inputs)
        values.update(zip(call.outputs, results if type(results) is tuple else (results,), strict=False))


IDENTITY = Transform(Pushdown(), (), CPU)  # computes nothing
