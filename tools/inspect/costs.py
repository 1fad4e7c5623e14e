"""Counts the parameters, arithmetic and memory of one run of a net, operator by operator."""

import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from blobflow.proto.tensors import STRING
from blobflow.runtime.compile.graph import Graph, Node
from blobflow.runtime.compile.passes.resolve import Analysis
from blobflow.runtime.ir.dims import Dim, product, quotient
from blobflow.runtime.ir.spec import UNKNOWN, Kind, Spec, may_be_float
from blobflow.runtime.op.base import Elementwise, Operator, overrides
from blobflow.runtime.op.cost import Cost, Specs, size_of
from blobflow.tools.arguments.analysis import reads


class Total(NamedTuple):
    """A sum of which some terms may be unknown."""

    at_least: int
    is_whole: bool

    @property
    def exact(self) -> int | None:
        return self.at_least if self.is_whole else None


def add_up(terms: Iterable[Dim]) -> Total:
    terms = list(terms)
    numbers = [term for term in terms if isinstance(term, int)]
    return Total(sum(numbers), len(numbers) == len(terms))


@dataclass(eq=False)
class BlobInfo:
    """One SSA value, so a blob that is written twice has two of these."""

    name: str
    spec: Spec
    role: str = ""  # "input", "parameter" or "state"
    is_result: bool = False
    is_read: bool = False
    view_of: "BlobInfo | None" = None

    @property
    def elements(self) -> int | None:
        size = size_of(self.spec) if self.spec.kind in (Kind.TENSOR, Kind.UNKNOWN) else 0
        return size if isinstance(size, int) else None

    @property
    def bytes(self) -> int | None:
        if not self.elements:
            return self.elements
        dtype = self.spec.dtype
        return None if dtype is None or dtype == STRING else self.elements * dtype.itemsize

    @property
    def own_bytes(self) -> int | None:
        return 0 if self.view_of else self.bytes


@dataclass
class OperatorCost:
    node: Node
    device: str
    inputs: list[BlobInfo]
    outputs: list[BlobInfo]
    parameters: list[BlobInfo]  # only those that no earlier operator reads, so that each counts once
    cost: Cost
    copies: dict[BlobInfo, str]  # the inputs that are first copied, with the device that they go to

    @property
    def used_outputs(self) -> list[BlobInfo]:
        """The first output, and any others that are read or are results."""
        return [blob for at, blob in enumerate(self.outputs) if not at or blob.is_read or blob.is_result]


class CostReport:
    """The costs of one run of a net.

    `held` names the blobs that persist between runs, and `batch` is the size of the dimension N. With `makes_weights`,
    a float tensor that the net makes from no input and then reads is a parameter too.
    """

    def __init__(
        self,
        graph: Graph,
        analysis: Analysis,
        results: Sequence[str],
        held: Collection[str],
        batch: int | None,
        makes_weights: bool,
    ) -> None:
        self.name = graph.name
        blobs = [
            BlobInfo(name, with_batch(spec or UNKNOWN, batch), is_read=bool(readers))
            for name, spec, readers in zip(graph.names, analysis.specs, graph.readers, strict=True)
        ]
        outside = [blobs[graph.inputs[name]] for name in reads(graph)]
        for blob in outside:
            blob.role = _held_role(graph, blob) if blob.name in held else "input"
        only_written = set(graph.inputs.values()) - {graph.inputs[blob.name] for blob in outside}
        final = graph.inputs | graph.written
        self.outputs = [blobs[final[name]] for name in dict.fromkeys(results) if name in final]
        for blob in self.outputs:
            blob.is_result = True

        self.steps: list[OperatorCost] = []
        counted: set[BlobInfo] = set()
        for node in graph.nodes:
            inputs = [blobs[value] for value in node.inputs if value not in only_written]
            outputs = [blobs[value] for value in node.outputs]
            if makes_weights and not (inputs or node.op.needs_rows):
                for blob in outputs:
                    blob.role = "parameter" if blob.is_read and _is_float(blob.spec) else ""
            if node.op.rearranges and not node.op.allocates and _is_view(outputs[0].spec, inputs[0].spec):
                outputs[0].view_of = inputs[0].view_of or inputs[0]
            first_read = [blob for blob in dict.fromkeys(inputs) if blob.role == "parameter" and blob not in counted]
            counted.update(first_read)
            cost = cost_of(node, [blob.spec for blob in inputs], [blob.spec for blob in outputs])
            placement = analysis.placements[node]
            copies = {blob: target for blob, target in zip(inputs, placement.copies, strict=False) if target}
            self.steps.append(OperatorCost(node, placement.device, inputs, outputs, first_read, cost, copies))
        self.inputs, self.parameters, self.state = (
            [blob for blob in blobs if blob.role == role] for role in ("input", "parameter", "state")
        )
        self.peak, self.peak_step = self._peak()

    def _peak(self) -> tuple[Total, OperatorCost | None]:
        """Returns the peak memory and the operator at which it occurs, by liveness analysis.

        A value is live from its operator to its last reader. An updated weight replaces the old one at once.
        """
        held = {blob.name for blob in (*self.parameters, *self.state)}
        first, last = dict.fromkeys(self.inputs, 0), dict[BlobInfo, int]()
        for at, step in enumerate(self.steps):
            first |= {blob: at for blob in step.outputs if not (blob.view_of or blob.role)}
            last |= {blob.view_of or blob: at for blob in (*step.inputs, *step.outputs)}
        last |= {blob.view_of or blob: len(self.steps) - 1 for blob in self.outputs}
        changes = [0] * (len(self.steps) + 1)
        for blob, start in first.items():
            changes[start] += blob.bytes or 0
            changes[(start if blob.name in held else last[blob]) + 1] -= blob.bytes or 0
        live = list(itertools.accumulate(changes))
        peak = Total(max(live), all(blob.bytes is not None for blob in first))
        return peak, self.steps[live.index(peak.at_least)] if peak.at_least else None


def with_batch(spec: Spec, batch: int | None) -> Spec:
    def sized(dim: Dim) -> Dim:
        while isinstance(dim, str) and (rest := quotient(dim, "N")) is not None:
            dim = product((rest, batch))
        return dim

    return spec if spec.shape is None or batch is None else spec.but(shape=tuple(map(sized, spec.shape)))


def _held_role(graph: Graph, blob: BlobInfo) -> str:
    """Classifies a persistent blob as "parameter" or "state".

    State is rewritten by the net, and is either an integer counter or read only by the operators that rewrite it, like
    a momentum or a running mean.
    """
    if blob.spec.kind is Kind.UNKNOWN:
        return "parameter"
    if blob.spec.kind is not Kind.TENSOR:
        return ""
    readers = graph.readers[graph.inputs[blob.name]]
    only_updated = all(blob.name in (graph.names[value] for value in node.outputs) for node in readers)
    return "state" if blob.name in graph.written and (only_updated or not _is_float(blob.spec)) else "parameter"


def _is_float(spec: Spec) -> bool:
    return spec.dtype is not None and spec.dtype.kind == "f"


def _is_view(result: Spec, source: Spec) -> bool:
    return result.device == source.device and size_of(result) == size_of(source) is not None


def cost_of(node: Node, inputs: Specs, outputs: Specs) -> Cost:
    """What the operator's own `cost` says, or else an estimate from its traits."""
    op, specs = node.op, [*inputs, *outputs]
    if overrides(op, Operator.cost):
        return op.cost(inputs, outputs) if all(spec.is_known for spec in specs) else Cost(None, None)
    read = [spec for port, spec in zip(node.input_ports, inputs, strict=False) if not (port.anywhere or port.host)]
    if op.rearranges or op.host_only or op.takes_batches or not (read and outputs and any(map(may_be_float, specs))):
        return Cost()
    if isinstance(op, Elementwise):
        return Cost(others=product((max(len(inputs) - 1, 1), size_of(outputs[0]))))
    sizes = [size_of(spec) for spec in (outputs[0], read[0]) if not spec.ragged]
    numbers = [size for size in sizes if isinstance(size, int)]
    return Cost(others=max(numbers, default=None) if numbers == sizes else None)
