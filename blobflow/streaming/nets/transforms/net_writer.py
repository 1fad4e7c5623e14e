"""Appends operators and Python functions to a stream's net."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from blobflow.operators.data.mapping import Function, RecordFunction
from blobflow.proto import NetDef, OpDef
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Handle
from blobflow.runtime.workspace import Workspace
from blobflow.streaming.nets.map_trial import try_out
from blobflow.workspace.pipeline import set_arguments, unused_name


@dataclass(frozen=True)
class NetWriter:
    net: NetDef
    workspace: Workspace
    selection: tuple[Any, Any]  # the indices and weights of the net's reader

    @property
    def batched(self) -> bool:
        readers = (op for op in self.net.op if op.type == "CreateReader")
        return not any(a.name == "batch_size" and a.i == 0 for op in readers for a in op.arg)

    def add(self, type: str, inputs: Sequence[str], outputs: Sequence[str], **arguments: Any) -> OpDef:
        """Appends an operator. Arguments that are None are left out."""
        op = self.net.op.add(type=type, input=inputs, output=outputs)
        set_arguments(op, arguments)
        return op

    def unused(self, name: str) -> str:
        """Returns a blob name like `name` that no operator writes."""
        return unused_name(name, {output for op in self.net.op for output in op.output})

    def try_out(self, inputs: Sequence[str], function: Function) -> list[Mapping[str, Any]]:
        """Runs the net so far on its first records, and returns the function's results for those blobs."""
        results = try_out(self.net, self.workspace, list(inputs), function, *self.selection)
        for name in (op.output[0] for op in self.net.op if op.type == "CreateReader"):
            if isinstance(reader := self.workspace.blobs.get(name), Handle):
                reader.origin = ()  # the trial has closed it, and the next trial must not reuse it
        return results

    def add_function(self, inputs: Sequence[str], function: Function, fields: Sequence[Field]) -> OpDef:
        """Appends a Map, whose outputs are named as `fields`."""
        blob = unused_name(self.unused("stream/map"), self.workspace)
        self.workspace.blobs[blob] = RecordFunction(function, fields)
        outputs = [field.name for field in fields]
        return self.add("Map", [blob, *inputs], outputs, batched=None if self.batched else False)
