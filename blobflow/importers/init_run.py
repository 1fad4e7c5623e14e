"""Runs a model's init nets within limits: loading a model may not loop, wait, or fill memory from a tiny file."""

import math
from collections.abc import Iterable
from pathlib import Path

from blobflow.operators.tensor.fills import GivenFill
from blobflow.proto import NetDef
from blobflow.proto.errors import Error, NetError
from blobflow.runtime.compile.graph import Graph, Node
from blobflow.runtime.compile.passes.resolve import resolve_node
from blobflow.runtime.execute.interpreter import Interpreter
from blobflow.runtime.execute.steps import Env
from blobflow.runtime.ir.spec import Kind, Spec
from blobflow.runtime.op.context import Blobs, Context
from blobflow.runtime.workspace import Workspace

MAX_COMPUTED_BYTES = 4 << 30  # not counting the weights stored in the model's files
_INSTEAD = "run it in a Workspace, and make a model with bf.extract_model"


def run_init(net: NetDef, blobs: Blobs, root: Path, file: Path) -> None:
    """Runs a net once, on the host, whatever its device options say."""
    workspace = Workspace("cpu", root, optimize=False, sealed=True)
    try:
        graph = Graph(net, workspace.sandbox).checked()
        has_queue = any(port.kinds == (Kind.QUEUE,) for node in graph.nodes for port in node.output_ports)
        for node, op in zip(graph.nodes, net.op, strict=True):
            waits = has_queue and (node.op.takes_batches or node.op.gives_entries)
            if waits or any(argument.HasField("n") for argument in op.arg):
                raise graph.located(NetError("an init net may not run nested nets or wait on a queue", _INSTEAD), node)
        _Metered(graph, workspace.settings).run(workspace.context(blobs))
    except Error as error:
        error.details = [*error.details, f"in {file}"]
        raise


class _Metered(Interpreter):
    _computed = 0

    def interpret(self, nodes: Iterable[Node], env: Env, context: Context, override: str | None = None) -> None:
        """Runs the nodes within the memory budget.

        Outputs of known size are counted before any node runs, and the others just before their own node.
        """
        outputs = {node: self.analysis.placements[node].outputs for node in nodes}
        known = {node: specs for node, specs in outputs.items() if all(spec.is_concrete for spec in specs)}
        for node, specs in known.items():
            self._count(node, specs)
        for node in outputs:
            if node not in known:
                given = [self._spec(value, env) for value in node.inputs]
                self._count(node, resolve_node(self.graph, node, given, "cpu").outputs)
            super().interpret([node], env, context, override)

    def _count(self, node: Node, outputs: Iterable[Spec]) -> None:
        if isinstance(node.op, GivenFill) or node.type == "Alias":
            return
        for spec in outputs:
            if spec.kind is Kind.TENSOR and spec.is_known:
                self._computed += math.prod(dim for dim in spec.shape if isinstance(dim, int)) * spec.dtype.itemsize
        if self._computed > MAX_COMPUTED_BYTES:
            problem = f"the init net computes more than the limit of {MAX_COMPUTED_BYTES >> 30} GiB"
            raise self.graph.located(NetError(problem, _INSTEAD), node)
