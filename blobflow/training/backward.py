"""Writes the backward pass of a graph, from its operators' `gradient` methods."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from blobflow.operators.base import derived
from blobflow.proto import Argument, NetDef, OpDef
from blobflow.proto.errors import Error, NetError
from blobflow.runtime.compile.graph import Graph, Node
from blobflow.runtime.gradient import UNSTATED, Backward, Refusal, Sparse, refuses, stops
from blobflow.runtime.ir.spec import Spec, may_be_float
from blobflow.runtime.op import registry
from blobflow.runtime.op.arguments import encode_arguments
from blobflow.runtime.op.base import Operator
from blobflow.runtime.transforms.per_sample import PerSample


def stated_policy(kind: type[Operator]) -> Callable[..., Any] | None:
    """Returns an operator's `gradient` method, or the Refusal that its traits imply, or None if it has neither."""
    if kind.gradient is derived and (kind.host_only or kind.contextual or not kind.pure):
        return refuses("it is implemented for inference only")
    if kind.gradient is not UNSTATED:
        return kind.gradient
    if kind.makes_handle:
        return refuses("it makes a handle")
    return refuses("it prepares samples") if issubclass(kind, PerSample) else None


def policy(node: Node) -> Callable[..., Any]:
    return stated_policy(type(node.op)) or UNSTATED


class BackwardPass:
    """Reverse-mode differentiation of one graph. Each new blob is written once, under a name that the net lacks."""

    def __init__(self, net: NetDef, graph: Graph, specs: Sequence[Spec]) -> None:
        self.net, self.graph, self.specs = net, graph, specs
        self.ops: list[OpDef] = []
        self.kept: dict[int, str] = {}  # for each needed SSA value that the net overwrites, the blob that saves it
        # Optional outputs to add to the forward pass, by operator index.
        self.more_outputs: dict[int, list[str]] = defaultdict(list)
        self._taken = {*graph.names, *graph.declared, *net.external_input, *net.external_output}
        self._numbers = itertools.count(1)
        self._parts: dict[int, list[str | Sparse]] = defaultdict(list)
        self._totals: dict[int, str | Sparse] = {}
        # For each value, a consumer on whose device its partial gradients are summed.
        self._origins: dict[int, Node] = {}
        self._vectors: set[str] = set()  # blobs known to have one dimension

    def run(self, loss: int, sources: Collection[int], required: Collection[int]) -> None:
        """Backpropagates from `loss` to `sources`.

        It is an error if a value in `required` reaches the loss through an operator that has no gradient.
        """
        wanted, needed = self._downstream(sources), self._downstream(required)
        last = next((node for node in self.graph.nodes if loss in node.outputs), None)
        self.give(loss, self._seed(loss, last), last)
        for node in reversed(self.graph.nodes):
            rule = policy(node)
            if rule is stops or not any(value in self._parts for value in node.outputs):
                continue
            if (needed if isinstance(rule, Refusal) else wanted).isdisjoint(node.inputs):
                continue
            try:
                OperatorBackward(self, node, wanted).run(rule)
            except Error as error:
                raise self.graph.located(error, node) from error.__cause__

    def _downstream(self, sources: Collection[int]) -> set[int]:
        found = {value for value in sources if may_be_float(self.specs[value])}
        for node in self.graph.nodes:
            if policy(node) is not stops and not found.isdisjoint(node.inputs):
                found.update(value for value in node.outputs if may_be_float(self.specs[value]))
        return found

    def _seed(self, loss: int, node: Node | None) -> str:
        spec, blob = self.specs[loss], self.blob(loss)
        if spec.is_concrete and spec.has_at_most(1) and 0 not in spec.shape:  # ConstantFill also runs in Caffe2
            return self.add(node, "ConstantFill", [blob], value=1.0, dtype=spec.dtype)[0]
        return self.add(node, "LossGradient", [blob])[0]

    def unused(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            name = f"{stem}_{next(self._numbers)}"
        self._taken.add(name)
        return name

    def blob(self, value: int) -> str:
        """Returns a blob that holds an SSA value after the forward pass, and saves the value if it is overwritten."""
        name = self.graph.names[value]
        if self.graph.written.get(name, value) != value:
            if value not in self.kept:
                self.kept[value] = self.unused(f"{name}_kept")
            name = self.kept[value]
        if len(self.specs[value].shape or ()) == 1:
            self._vectors.add(name)
        return name

    def add(
        self,
        node: Node | None,
        type: str,
        inputs: Sequence[str],
        count: int = 1,
        inherited: Iterable[Argument] = (),
        /,
        **arguments: Any,
    ) -> list[str]:
        """Adds an operator on the device of the forward operator `node`, and returns its `count` new outputs."""
        outputs = [self.unused(f"{type}_{len(self.ops)}_{i}") for i in range(count)]
        op = OpDef(type=type, input=inputs, output=outputs)
        op.arg.extend(argument for argument in inherited if argument.name not in arguments)
        op.arg.extend(encode_arguments(registry.find(type), arguments))
        if node and self.net.op[node.index].HasField("device_option"):
            op.device_option.CopyFrom(self.net.op[node.index].device_option)
        self.ops.append(op)
        return outputs

    def give(self, value: int, part: str | Sparse, node: Node | None) -> None:
        self._parts[value].append(part)
        if node:
            self._origins.setdefault(value, node)

    def reaches(self, value: int) -> bool:
        return value in self._parts

    def total(self, value: int) -> str | Sparse:
        """Returns the sum of a value's partial gradients, which is sparse if they all are."""
        if value not in self._totals:
            parts = self._parts[value]
            dense = [part for part in parts if isinstance(part, str)]
            sparse = [part for part in parts if isinstance(part, Sparse)]
            if dense:
                dense += [self.dense(value, part) for part in sparse]
            self._totals[value] = self.summed(self._origins.get(value), dense) if dense else self._joined(value, sparse)
        return self._totals[value]

    def summed(self, node: Node | None, parts: Sequence[str]) -> str:
        return parts[0] if len(parts) == 1 else self.add(node, "Sum", parts)[0]

    def dense(self, value: int, part: str | Sparse) -> str:
        if isinstance(part, str):
            return part
        return self.add(self._origins[value], "BatchGatherGradient", [self.blob(value), *part], axis=0)[0]

    def _joined(self, value: int, parts: Sequence[Sparse]) -> Sparse:
        if len(parts) == 1:
            return parts[0]
        node, flat = self._origins[value], []
        for indices, values in parts:
            if indices not in self._vectors:
                (indices,) = self.add(node, "FlattenToVec", [indices])
                rows = self.add(node, "Gather", [self.blob(value), indices])  # only their shape is used
                (values,) = self.add(node, "ResizeLike", [values, *rows])
            # One lookup may have int32 indices and the other int64.
            flat.append((*self.add(node, "Cast", [indices], to="int64"), values))
        return Sparse(*(self.add(node, "Concat", blobs, 2, axis=0)[0] for blobs in zip(*flat, strict=True)))

    def finish(self, values: Iterable[int]) -> dict[str, str | Sparse]:
        """Names these values' gradients after their blobs, removes dead operators, and returns the gradients."""
        totals = {value: self.total(value) for value in values}
        renamed: dict[str, str] = {}
        results: dict[str, str | Sparse] = {}
        for value, total in totals.items():
            name, blob = self.graph.names[value], total if isinstance(total, str) else total.values
            if blob in renamed:  # an optimizer may write over a gradient, so each has its own blob
                (blob,) = self.add(self._origins.get(value), "Copy", [blob])
            renamed[blob] = self.unused(f"{name}_grad" if isinstance(total, str) else f"{name}_grad_values")
            results[name] = renamed[blob] if isinstance(total, str) else Sparse(total.indices, renamed[blob])
        read = {*renamed, *(total.indices for total in totals.values() if isinstance(total, Sparse))}
        live = []
        for op in reversed(self.ops):
            if not read.isdisjoint(op.output):
                read.update(op.input)
                op.input[:] = [renamed.get(blob, blob) for blob in op.input]
                op.output[:] = [renamed.get(blob, blob) for blob in op.output]
                live.append(op)
        self.ops = live[::-1]
        self.kept = {value: blob for value, blob in self.kept.items() if blob in read}
        self.more_outputs = {at: blobs for at, blobs in self.more_outputs.items() if not read.isdisjoint(blobs)}
        return results


class OperatorBackward(Backward):
    """The implementation of Backward that one operator's `gradient` method receives."""

    def __init__(self, whole: BackwardPass, node: Node, wanted: Collection[int]) -> None:
        self._whole, self._node, self._wanted = whole, node, wanted
        self.inputs: Sequence[str] = [whole.blob(value) for value in node.inputs]
        self.specs: Sequence[Spec] = [whole.specs[value] for value in node.inputs]
        self._grads: dict[int, str] = {}

    def run(self, rule: Callable[..., Any]) -> None:
        node = self._node
        found = rule(self) if isinstance(rule, Refusal) else node.op.gradient(self)
        for index, port in enumerate(node.output_ports):
            if self.has_grad(index) and index not in self._grads:
                raise NetError(
                    f"the loss depends on its output {port.name}, which has no gradient",
                    "put a StopGradient on that blob",
                )
        for value, part in zip(node.inputs, [found] if isinstance(found, str) else found, strict=False):
            if part is not None and value in self._wanted:
                self._whole.give(value, part, node)

    def output(self, index: int) -> str:
        whole, node = self._whole, self._node
        if index < len(node.outputs):
            return whole.blob(node.outputs[index])
        more = whole.more_outputs[node.index]
        for port in node.op.outputs[len(node.outputs) + len(more) : index + 1]:
            more.append(whole.unused(f"{node.op.site.outputs[0]}_{port.name}"))
        return more[index - len(node.outputs)]

    def grad(self, index: int) -> str:
        if index not in self._grads:
            whole, value = self._whole, self._node.outputs[index]
            reached = whole.reaches(value)
            self._grads[index] = whole.dense(value, whole.total(value)) if reached else self.zeros(self.output(index))
        return self._grads[index]

    def has_grad(self, index: int) -> bool:
        return self._whole.reaches(self._node.outputs[index])

    def wants(self, index: int) -> bool:
        return self._node.inputs[index] in self._wanted

    def add_many(self, type: str, outputs: int, /, *inputs: str, **arguments: Any) -> list[str]:
        return self._whole.add(self._node, type, inputs, outputs, **arguments)

    def gradient_op(self, type: str, /, *inputs: str, outputs: int = 1, **arguments: Any) -> list[str]:
        inherited = self._whole.net.op[self._node.index].arg
        return self._whole.add(self._node, type, inputs, outputs, inherited, **arguments)

    def alone(self) -> NetDef:
        op = self._whole.net.op[self._node.index]
        inputs, outputs = (
            [f"{stem}{i}" for i in range(len(blobs))] for stem, blobs in (("x", op.input), ("y", op.output))
        )
        return NetDef(op=[OpDef(type=op.type, input=inputs, output=outputs, arg=op.arg)])

    def zeros(self, like: str) -> str:
        return self.add("ZerosLike", like)

    def summed(self, parts: Sequence[str]) -> str:
        return self._whole.summed(self._node, parts)
