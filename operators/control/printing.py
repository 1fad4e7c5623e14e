"""Print."""

import sys
from typing import Any

from blobflow.operators.base import Caffe2Operator
from blobflow.proto.errors import printable
from blobflow.proto.files import writing
from blobflow.runtime.gradient import stops
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Handle, Ragged, Value
from blobflow.runtime.memory.blobs import host_copy, spec_of
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import Port
from blobflow.runtime.op.context import Context
from blobflow.runtime.op.registry import register


@register
class Print(Caffe2Operator):
    """Writes a line with a blob's name, dtype, shape and first values to standard error."""

    inputs = (Port("X", kinds=(), anywhere=True, ragged=True),)
    pure = False
    contextual = True
    host_only = True
    gradient = stops
    to_file: bool = arg(default=False, doc="Write to `<blob>.log` below the root instead.")
    limit: int = arg(default=0, ge=0, doc="The most values to show. 0 means 1000.")
    every_n: int = arg(default=1, ge=1, doc="Print at the first run and at every n-th after it.")

    def check(self) -> None:
        if self.to_file:
            self.site.sandbox.check_write(f"{self.site.inputs[0]}.log")

    def infer(self, x: Spec) -> None:
        pass

    def run(self, context: Context, x: Value) -> None:
        count = context.count_run(self)
        if count % self.every_n:
            return
        name = self.site.inputs[0]
        line = printable(f"{name} {spec_of(x)}: {', '.join(map(str, self._values(x)))}", keep="")
        if not self.to_file:
            print(line, file=sys.stderr)
            return
        path = self.site.sandbox.to_write(f"{name}.log")
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(path, "a" if count else "w", encoding="utf-8") as file:
                print(line, file=file)

    def _values(self, x: Value) -> Any:
        limit = self.limit or 1000
        if isinstance(x, Handle | bytes):
            return [x[:limit]] if isinstance(x, bytes) else []
        return host_copy(x.data if isinstance(x, Ragged) else x).reshape(-1)[:limit]
