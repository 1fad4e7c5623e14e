"""Makes the dict that a stream gives its user out of the values that its net has computed."""

from collections.abc import Sequence
from typing import Any

from blobflow.proto.errors import Unsupported
from blobflow.readers.batch import Rows
from blobflow.runtime.compile.passes.dataflow import exclusive_values
from blobflow.runtime.devices import CPU, Gpu, get_device, hand_out, hand_out_on
from blobflow.runtime.ir.values import Checked, Value
from blobflow.streaming.nets.prepare import ROW_FIELDS, PreparedNet, valid_in_all
from blobflow.streaming.outputs import converter, decoded
from blobflow.workspace.pipeline import Pipeline


class BatchBuilder:
    """Builds a stream's batch dicts, whose keys are the pipeline's outputs and row fields such as `_source`."""

    def __init__(self, pipeline: Pipeline, prepared: PreparedNet, output: object) -> None:
        names, readers = prepared.names, pipeline.readers.values()
        is_padded = any(reader.options.last_batch == "pad" for reader in readers)
        self._names = list(dict.fromkeys([*names, "_valid"])) if is_padded else names
        self.blobs = [name for name in names if name not in ROW_FIELDS]
        self.row_fields = [name for name in self._names if name in ROW_FIELDS]
        exclusive = exclusive_values(pipeline.graph, pipeline.values, (value for _, value in pipeline.executor.stored))
        self._outputs = [
            (name, value not in exclusive, None if spec.device == "cpu" else get_device(spec.device))
            for name, value, spec in zip(self.blobs, pipeline.values, pipeline.specs, strict=True)
        ]
        self.gpus = list({device: None for _, _, device in self._outputs if isinstance(device, Gpu)})
        self._texts = [name for name in prepared.texts if name in self.blobs]
        is_batched = all(reader.options.batch_size for reader in readers)
        self.convert = converter(output, is_batched, prepared.bfloat16, prepared.padded)

    def batch(self, values: list[Value], taken: list[Rows]) -> dict[str, Any]:
        batch = self.handed_out(values, taken)
        return self.converted([batch])[0] if self.convert else batch

    def handed_out(self, values: list[Checked], taken: list[Rows]) -> dict[str, Any]:
        """Returns the values by name, as arrays that the user owns. Each may span several batches."""
        batch = {}
        for (name, copy, device), value in zip(self._outputs, values, strict=True):
            batch[name] = hand_out_on(device, value, copy) if device else hand_out(value, copy)
        for name in self._texts:
            batch[name] = decoded(batch[name])
        return self._with_row_fields(batch, taken) if self.row_fields else batch

    def converted(self, batches: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Converts batches that were cut from one transfer to the array type that `output=` asks for."""
        assert self.convert
        converted = [batch.copy() for batch in batches]
        for name in batches[0]:
            for batch, value in zip(converted, self.convert(name, [batch[name] for batch in batches]), strict=True):
                batch[name] = value
        return converted

    def _with_row_fields(self, batch: dict[str, Any], taken: Sequence[Rows]) -> dict[str, Any]:
        if not taken:
            raise Unsupported(f"{self.row_fields[0]} describes the rows of a Read, and the net has none")
        for name in self.row_fields:
            batch[name] = ROW_FIELDS[name](taken[0])
        if "_valid" in batch:  # the mask goes to the device of the batch
            batch["_valid"] = hand_out_on(self.gpus[0] if self.gpus else CPU, valid_in_all(taken), False)
        return {name: batch[name] for name in self._names}
