"""The per-sample operators that a reader's workers run, handing each other deferred batches."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from blobflow.runtime.devices import Device, Gpu
from blobflow.runtime.ir.spec import DType, Field
from blobflow.runtime.ir.values import Value
from blobflow.runtime.transforms.per_sample import PerSample
from blobflow.runtime.transforms.sample_context import SampleContext


@dataclass(frozen=True)
class Task:
    """A placed operator. Values go by their numbers in the graph."""

    op: PerSample
    inputs: tuple[int, ...]
    devices: tuple[Device | None, ...]  # where each input must be; None for one that is not read
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Source:
    """A field that the routine reads."""

    value: int
    dtype: DType
    rank: int


@dataclass(frozen=True)
class Routine:
    tasks: Sequence[Task]
    sources: Mapping[int, Source]  # by the field's number
    withheld: frozenset[int]  # the fields that nothing else needs
    operands: Mapping[int, int]  # values that are the same for every record, and their place in the stage's inputs
    outputs: Mapping[int, Device]
    record_bytes: int = 0  # of the outputs, as far as that is known

    @cached_property
    def gpu(self) -> Gpu | None:
        return next((task.op.site.device for task in self.tasks if isinstance(task.op.site.device, Gpu)), None)

    @cached_property
    def slow(self) -> bool:
        return any(task.op.slow for task in self.tasks)

    @cached_property
    def decodes(self) -> bool:
        """Whether it decodes records, so that their size says little about the memory that a batch takes."""
        return bool(self._decoders)

    @cached_property
    def runs_user_code(self) -> bool:
        return any(task.op.runs_user_code for task in self.tasks)

    @cached_property
    def only_launches(self) -> bool:
        """Whether, after `decode`, the host does no more than describe the work to a GPU."""
        others = [task.op for task in self.tasks if task not in self._decoders]
        return self.gpu is not None and not any(
            op.slow or (op.takes_deferred and not op.host_only and op.site.device is not self.gpu) for op in others
        )

    @cached_property
    def _decoders(self) -> list[Task]:
        fields = {source.value for source in self.sources.values()}
        return [task for task in self.tasks if task.op.decodes and fields.issuperset(task.inputs)]

    @cached_property
    def _only_decoded(self) -> frozenset[int]:
        """The fields that nothing but the decoders needs."""
        read = {value for task in self.tasks if task not in self._decoders for value in task.inputs}
        return frozenset(field for field in self.withheld if self.sources[field].value not in read)

    @cached_property
    def _shared(self) -> set[int]:
        """Left deferred, these would be computed twice."""
        uses = Counter(
            value for task in self.tasks for value, device in zip(task.inputs, task.devices, strict=True) if device
        )
        return {value for value, count in (uses + Counter(list(self.outputs))).items() if count > 1}

    @cached_property
    def decoding(self) -> object:
        """Equal for two routines whose `decode` gives the same."""
        fields = {source.value: field for field, source in self.sources.items()}
        decoders = [(repr(t.op), t.op.site.device, *map(fields.get, t.inputs)) for t in self._decoders]
        return (self._only_decoded, *decoders) if decoders else None

    def fits(self, fields: Sequence[Field]) -> bool:
        return all(
            index < len(fields) and (fields[index].dtype, len(fields[index].dims)) == (source.dtype, source.rank)
            for index, source in self.sources.items()
        )

    def decode(self, work: SampleContext, columns: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        """What a cache keeps: the columns that are still needed, and the decoders' results, which may be lazy."""
        values = {source.value: columns[field] for field, source in self.sources.items()}
        for task in self._decoders:
            self._apply(work, task, values)
        needed = [None if field in self._only_decoded else column for field, column in enumerate(columns)]
        return needed, [values[value] for task in self._decoders for value in task.outputs]

    def run(
        self, work: SampleContext, columns: Sequence[Value], inputs: Sequence[Value], decoded: Sequence[Value] = ()
    ) -> list[Value]:
        values = {source.value: columns[field] for field, source in self.sources.items()}
        values.update((value, inputs[index]) for value, index in self.operands.items())
        values.update(zip((value for task in self._decoders for value in task.outputs), decoded, strict=False))
        for task in self.tasks:
            if task.outputs[0] not in values:
                self._apply(work, task, values)
        return [work.on(device, work.finished(values[value])) for value, device in self.outputs.items()]

    def _apply(self, work: SampleContext, task: Task, values: dict[int, Value]) -> None:
        inputs = []
        for position, (value, device) in enumerate(zip(task.inputs, task.devices, strict=True)):
            if device and (position or not task.op.takes_deferred or value in self._shared):
                values[value] = work.finished(values[value])
            inputs.append(work.on(device, values[value]) if device else values[value])
        results = task.op.apply(work, *inputs)
        values.update(zip(task.outputs, results if type(results) is tuple else (results,), strict=False))
