"""Runs one resolved operator's plain kernel, with its device copies, ragged inputs, handles and error context."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from blobflow.proto.errors import DataError, Error, NetError, ShapeError, printable
from blobflow.runtime.compile.graph import Graph, Node
from blobflow.runtime.compile.passes.placement import Placement
from blobflow.runtime.devices import CPU, Device, get_device, move
from blobflow.runtime.ir.dims import broadcast
from blobflow.runtime.ir.spec import Kind, Spec
from blobflow.runtime.ir.symbolic import has_symbols
from blobflow.runtime.ir.values import Checked, Handle, LoDTensor, TensorList, Value
from blobflow.runtime.memory.blobs import spec_of
from blobflow.runtime.op.base import Elementwise, Operator, Scoped
from blobflow.runtime.op.context import Context, Env
from blobflow.runtime.transforms.reading import Reading

__all__ = ["Env", "Runnable", "Step", "explained"]

Invoker: TypeAlias = Callable[[Context, list[Checked]], Sequence[Checked]]  # a kernel, on the kinds that its specs say


class Runnable(Protocol):
    """A step: it reads its inputs from the environment, writes its outputs there, and drops the values in `frees`."""

    device: Device
    frees: Sequence[int]

    @property
    def label(self) -> str | None:
        """Its name in a profile, or None if it times its own parts."""

    def run(self, env: Env, context: Context) -> None: ...


class Step:
    """Runs one operator on inputs that match the specs it was resolved for.

    `as_written` is the node that errors name, if a rewrite has changed `node`. After a run, the values in `frees`,
    which no later step reads, are dropped from the environment.
    """

    def __init__(
        self,
        graph: Graph,
        node: Node,
        inputs: Sequence[Spec | None],
        placement: Placement,
        as_written: Node | None = None,
    ) -> None:
        self._as_written, self.label = as_written or node, f"{node.index} {node.type}"
        self.graph, self.node, self._specs = graph, node, inputs
        self.device = get_device(placement.device)
        rows_from = node.rows_from and node.rows_from.op.site.key
        self.op = node.op.placed(device=self.device, specs=tuple(inputs), rows_from=rows_from)
        self.frees: Sequence[int] = ()
        self._copies = [(i, get_device(target)) for i, target in enumerate(placement.copies) if target]
        self._inputs, self._outputs = node.inputs, node.outputs
        self._direct: Callable[..., Any] | None = None  # `op.run`, if it needs no wrapper
        self._call = self._bind(placement.outputs)

    def run(self, env: Env, context: Context) -> None:
        try:
            if self._direct:
                results = self._direct(*map(env.__getitem__, self._inputs))
            else:
                arguments = [env[value] for value in self._inputs]
                for i, device in self._copies:
                    arguments[i] = move(arguments[i], device)
                results = tuple(self._call(context, arguments))
        except Exception as error:
            raise self.explained(error, env) from error.__cause__
        if type(results) is np.ndarray:
            env[self._outputs[0]] = results
        else:
            for value, result in zip(self._outputs, results if type(results) is tuple else (results,), strict=False):
                env[value] = np.asarray(result) if isinstance(result, np.generic) else result
        for value in self.frees:
            env[value] = None

    def explained(self, error: Exception, env: Sequence[Checked] = ()) -> Exception:
        """Returns the error with its place. `env` gives the actual sizes of the inputs whose specs are symbolic."""
        specs = [
            spec.but(shape=spec_of(env[value]).shape) if spec and has_symbols(spec.shape) else spec
            for spec, value in zip(self._specs, self._inputs, strict=True)
        ]
        return explained(error, self.graph, self._as_written, specs, self.device)

    def _bind(self, outputs: Sequence[Spec]) -> Invoker:
        """Returns `op.run` inside the wrappers that these inputs, outputs and device need."""
        op, node = self.op, self.node
        if isinstance(op, Scoped):
            return _scoped(op, node, self.graph.names)
        call = plain = _plain(op)
        unwrapped = [spec for port, spec in zip(node.input_ports, self._specs, strict=True) if spec and not port.ragged]
        if isinstance(op, Elementwise) and any(spec.ragged for spec in unwrapped):
            call = _by_sample(op)
        if any(spec.lod_level for spec in unwrapped):
            call = _on_rows(call, node, outputs)
        if any(spec.kind not in (Kind.TENSOR, Kind.BYTES, Kind.UNKNOWN) for spec in outputs) and not op.pure:
            call = _making_handle(call, node)
        if self.device is not CPU and not isinstance(op, Reading):
            call = _on_device(call, self.device)
        if call is plain and outputs and not (op.contextual or self._copies):
            self._direct = op.run
        return call


def explained(error: Exception, graph: Graph, node: Node, inputs: Sequence[Spec | None], device: Device) -> Exception:
    """Returns `error` with the operator's position in the net added. A MemoryError becomes a DataError."""
    if isinstance(error, MemoryError):
        error = DataError(f"out of memory on {device}: {error}")
    if isinstance(error, Error):
        return graph.located(error, node, inputs)
    error.add_note(printable(f'raised in net "{graph.name}", op {node.index} ({node.type})'))
    return error


def _plain(op: Operator) -> Invoker:
    run, contextual = op.run, op.contextual

    def call(context: Context, arguments: list[Checked]) -> Sequence[Value | None]:
        results = run(context, *arguments) if contextual else run(*arguments)
        return results if type(results) is tuple else (results,)

    return call


def _on_device(inner: Invoker, device: Device) -> Invoker:
    def call(context: Context, arguments: list[Checked]) -> Sequence[Value | None]:
        with device.computing():
            return inner(context, arguments)

    return call


def _on_rows(inner: Invoker, node: Node, outputs: Sequence[Spec]) -> Invoker:
    """Passes the kernel each LoD tensor's rows. Outputs with a LoD level inherit the first LoD input's offsets."""

    def call(context: Context, arguments: list[Checked]) -> Sequence[Value | None]:
        first = next(argument for argument in arguments if isinstance(argument, LoDTensor))
        rows = [
            argument.data if isinstance(argument, LoDTensor) and not port.ragged else argument
            for port, argument in zip(node.input_ports, arguments, strict=True)
        ]
        return [
            first.holding(result) if spec.lod_level and not isinstance(result, LoDTensor) else result
            for spec, result in zip(outputs, inner(context, rows), strict=False)
        ]

    return call


def _by_sample(op: Elementwise) -> Invoker:
    """Applies an elementwise operator to ragged batches: to the flat data if shapes allow, else sample by sample."""

    def call(context: Context, arguments: list[Checked]) -> Sequence[Value | None]:
        lists = [argument for argument in arguments if isinstance(argument, TensorList)]
        first = lists[0]
        shapes: Sequence[Any] = op.align(
            *((len(a), *[None] * a.shapes.shape[1]) if isinstance(a, TensorList) else a.shape for a in arguments)
        )
        rank = first.shapes.shape[1] + 1
        if any(len(s) > rank for s in shapes) or any(other.shapes.shape != first.shapes.shape for other in lists):
            raise ShapeError("ragged inputs must have one rank and batch size, and no other input a higher rank")
        if all(np.array_equal(a.shapes, first.shapes) if isinstance(a, TensorList) else a.size == 1 for a in arguments):
            flat = [a.data if isinstance(a, TensorList) else a.reshape(()) for a in arguments]
            return (first.holding(op.expression(*flat)),)
        if not len(first):
            empty = [a.data if isinstance(a, TensorList) else a.reshape(-1)[:0] for a in arguments]
            return (first.holding(op.expression(*empty)),)
        batches = [
            a
            if isinstance(a, TensorList)
            else op.xp.broadcast_to(a.reshape(s), broadcast((len(first), *[1] * (rank - 1)), s))
            for a, s in zip(arguments, shapes, strict=True)
        ]
        results = []
        for samples in zip(*batches, strict=True):
            broadcast(*(sample.shape for sample in samples))
            results.append(op.expression(*samples))
        return (TensorList.of(results),)

    return call


def _making_handle(inner: Invoker, node: Node) -> Invoker:
    """Wraps an operator that creates a handle, such as a reader or a queue.

    With `keeps_handle`, an earlier handle made from the same arguments is reused. A new handle is stored in the
    workspace at once, because this run may go on to wait for a thread that needs it.
    """
    op = node.op
    names = op.site.outputs
    recipe = op.origin((), op.site.declared.get(names[0]))[:-1]

    def call(context: Context, arguments: list[Checked]) -> Sequence[Value | None]:
        kept, key, origin = context.shared.kept_handles, (node.type, names[0]), (*recipe, arguments)
        if node.keeps_handle:
            for handle in (context.blobs.get(names[0]), kept.get(key), node.last_handle):
                if isinstance(handle, Handle) and handle.origin == origin:
                    kept[key] = node.last_handle = handle
                    return (handle,)
            if isinstance(other := context.blobs.get(names[0]), Handle) and other.waiting:
                raise NetError(
                    f'"{names[0]}" was made with other arguments, and making it anew would lose the records in it',
                    "leave it to this net to make it: run the net with iterations=0 before you fill it",
                )
        results = inner(context, arguments)
        for name, result in zip(names, results, strict=False):
            if isinstance(result, Handle):
                context.shared.adopt(result)
                if op.makes_handle:
                    result.origin = origin
                    context.blobs[name] = result
        if node.keeps_handle:
            kept[key] = node.last_handle = results[0]
        return results

    return call


def _scoped(op: Scoped, node: Node, names: Sequence[str]) -> Invoker:
    """Wraps a Scoped operator, which reads and writes a dict of blobs by name."""
    listed = len(node.input_ports)
    reached = [names[value] for value in node.inputs[listed:]]
    written = [names[value] for value in node.outputs]
    expected = set(reached)

    def call(context: Context, arguments: list[Checked]) -> Sequence[Value | None]:
        blobs = {name: value for name, value in zip(reached, arguments[listed:], strict=True) if value is not None}
        op.run(context, blobs, *arguments[:listed])
        context.blobs.update((name, value) for name, value in blobs.items() if name not in expected)
        return [blobs.get(name) for name in written]

    return call
