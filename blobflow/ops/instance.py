"""One operator, run as a net of its own on the arrays that it is called with."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np

from blobflow.builder import calls
from blobflow.ops.inputs import InputConverter, InputSignature
from blobflow.ops.shortcut import step_shortcut
from blobflow.proto import NetDef, OpDef
from blobflow.proto.errors import Error, NetError, ShapeError, counted
from blobflow.proto.tensors import STRING
from blobflow.runtime import profile
from blobflow.runtime.compile.graph import Graph
from blobflow.runtime.compile.passes.dataflow import exclusive_values
from blobflow.runtime.devices import CPU, device_name, get_device, hand_out_on
from blobflow.runtime.execute.shortcut import Shortcut
from blobflow.runtime.ir.values import Array, Checked, Handle, Ragged, Value
from blobflow.runtime.memory.blobs import spec_of
from blobflow.runtime.op.arguments import ArgumentError, decode_arguments, parameters
from blobflow.runtime.op.base import Elementwise, Operator, match_ports
from blobflow.runtime.system.urls import urls_to_open
from blobflow.runtime.threads.forks import new_lock
from blobflow.runtime.transforms.per_sample import PerSample
from blobflow.runtime.workspace import Workspace

Layouts = str | Sequence[str] | Mapping[str, str] | None


class Instance:
    """An operator bound to its arguments and device. Any number of threads may call it at once.

    Nothing is set up until the first call, which also fixes each input's dtype, rank and layout.

    Parameters
    ----------
    max_batch_size : int, optional
        The most samples that a call may have. It is also the default of an operator's `batch_size`.
    name : str, optional
        Shown in errors. Random operators with different names draw different numbers.
    device : str, default "cpu"
        The device that runs the operator and holds its results.
    outputs : int, optional
        The number of results, for an operator that has optional ones.
    **arguments
        The operator's arguments.
    """

    operator: ClassVar[type[Operator]]

    def __init__(
        self,
        max_batch_size: int | None = None,
        name: str | None = None,
        device: object = "cpu",
        *,
        outputs: int | None = None,
        **arguments: Any,
    ) -> None:
        self.max_batch_size, self.name = max_batch_size, name
        self._place = type(self).__name__ + (f' "{name}"' if name else "")
        self._keywords = {"device": device, "outputs": outputs, **arguments}
        with calls.errors_at(self._place):
            for keyword, number in (("max_batch_size", max_batch_size), ("outputs", outputs)):
                if number is not None and not (isinstance(number, int | np.integer) and number > 0):
                    raise ArgumentError(f"{keyword} must be a whole number above 0, or None, not {number!r:.60}")
            if not isinstance(name, str | None):
                raise ArgumentError(f"name must be a str, not {type(name).__name__}")
            self.device = device_name("cpu" if device is None else device)
            self.backend = calls.backend_of(self.operator, self.device)
            self._op = self._op_def(arguments)
        self._count = None if outputs is None else int(outputs)
        self._prepared: _Prepared | None = None
        self._lock = new_lock()

    def _op_def(self, arguments: Mapping[str, Any]) -> OpDef:
        return calls.op_def(self.operator, self._checked(self.operator, arguments))

    def _checked(self, kind: type[Operator], arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns an operator's arguments, with `max_batch_size` as the default and the limit of `batch_size`."""
        if "batch_size" in parameters(kind) and arguments.get("batch_size") is None:
            arguments = {**arguments, "batch_size": self.max_batch_size}
        size = decode_arguments(kind, calls.op_def(kind, arguments).arg).get("batch_size", 0)
        if self.max_batch_size and size > self.max_batch_size:
            raise NetError(f"batch_size is {size}, but max_batch_size is {self.max_batch_size}")
        return arguments

    def __call__(self, *inputs: Any, layout: Layouts = None, **by_name: Any) -> Any:
        """Runs the operator.

        Parameters
        ----------
        *inputs, **by_name : array, number or list
            The inputs, in order or by their ports' names. A list of arrays or of bytes is a batch of samples.
        layout : str, list or dict, optional
            The layout of the first input, such as "HWC", or those of several inputs, in order or by name.

        Returns
        -------
        array or Outputs
            The result, or a tuple of several. The caller owns them, and they are on the instance's device.
        """
        prepared = self._prepared
        if (
            prepared
            and prepared.shortcut
            and (len(inputs) == prepared.count and layout is prepared.layout and not by_name and not profile.active)
            and (results := prepared.shortcut(inputs))
        ):
            return results[0] if len(results) == 1 else calls.results(results, prepared.labels)
        try:
            if by_name or inputs and inputs[-1] is None:
                inputs = tuple(calls.in_port_order(self.operator, inputs, by_name, self._keywords))
            if self._prepared is None:
                with self._lock:
                    if self._prepared is None:
                        return self._first_call(inputs, layout)
            prepared = self._prepared
            return prepared.run(prepared.accept(inputs, layout, self.max_batch_size))
        except Error as error:
            raise calls.placed_at(self._place, error) from error.__cause__

    def _first_call(self, inputs: Sequence[Any], layout: Layouts) -> Any:
        prepared = _Prepared(self, inputs, layout)
        prepared.check_batch(prepared.first_values, self.max_batch_size)
        results = prepared.run(prepared.first_values)
        prepared.first_values = []
        self._prepared = prepared  # set last, so that a failed call does not fix the signatures
        return results

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the constructor's arguments, so a copy has no input signatures yet."""
        keywords = {**self._keywords, "max_batch_size": self.max_batch_size, "name": self.name}
        return partial(type(self), **keywords), ()

    def __repr__(self) -> str:
        keywords = {"max_batch_size": self.max_batch_size, "name": self.name, **self._keywords, "device": self.device}
        listed = ", ".join(f"{name}={value!r:.60}" for name, value in keywords.items() if value is not None)
        return f"{type(self).__name__}({listed})"


class _Prepared:
    """The executor and input signatures that an instance's first call sets up. Later calls only read them."""

    def __init__(self, instance: Instance, inputs: Sequence[Any], layout: Layouts) -> None:
        kind = instance.operator
        ports = match_ports(kind.inputs, len(inputs), "input")
        self._device = get_device(instance.device)
        self._names, self.count = calls.port_names(ports), len(ports)
        self.shortcut: Callable[[Sequence[Any]], list[Array] | None] | None = None  # for inputs like the last call's
        self._converter = InputConverter(kind, ports, instance.device)
        self.first_values = self._converter.values(inputs, None)
        self.layout, self._layouts = layout if isinstance(layout, str | None) else object(), self._layouts_of(layout)
        self._signatures = list(map(InputSignature.of, self.first_values, self._layouts))
        for name, signature in zip(self._names, self._signatures, strict=True):
            signature.check_layout(name)
        # Arrays of these dtypes and ranks are used without a copy. Rank -1 rules that out for strings, and for an
        # impure operator, which might keep its input.
        self._plain = [
            (signature.dtype, signature.rank if kind.pure and signature.dtype != STRING else -1)
            for signature in self._signatures
        ]

        self._fields = calls.field_names(kind, spec_of(self.first_values[0])) if inputs else []
        self.labels = calls.output_names(kind, instance._op, instance._count, self._fields)
        self._workspace = Workspace(instance.device)
        self._workspace.sandbox = self._workspace.sandbox.allowing(urls_to_open(instance._keywords))
        self._workspace.memory_lease.cancel()  # an instance may be made and dropped at every step of a loop
        graph = Graph(self._net(instance), self._workspace.sandbox).checked()
        (node,) = graph.nodes
        self._batches = self._batches_among_inputs(node.op)
        self._executor = self._workspace.executor_for(graph, list(graph.written), store_wanted=False)
        self._executor.fix_weights({})
        values = node.outputs[: len(self.labels)]
        exclusive = exclusive_values(graph, values, ())
        self._results = [
            (value, value not in exclusive, CPU if port.host else self._device)
            for value, port in zip(values, node.output_ports, strict=True)
        ]

    def _batches_among_inputs(self, op: Operator) -> list[int]:
        """Returns the positions of the dense inputs whose first dimension is the batch, unlike that of a weight."""
        if isinstance(op, PerSample) and self._signatures:
            specs = [
                spec_of(x).but(layout=signature.layout)
                for x, signature in zip(self.first_values, self._signatures, strict=True)
            ]
            return [0] if self._signatures[0].rank and op.is_batch(*specs) else []
        widest = max((signature.rank or 0 for signature in self._signatures), default=0)
        return [
            i
            for i, signature in enumerate(self._signatures)
            if signature.is_batch and (signature.rank == widest if isinstance(op, Elementwise) else i == 0)
        ]

    def _net(self, instance: Instance) -> NetDef:
        net = NetDef(name=instance._place, op=[instance._op])
        net.op[0].input.extend(self._names)
        # Random numbers depend on the blobs' names, so instances with different names draw different ones.
        net.op[0].output.extend(f"{instance.name or net.op[0].type}/{label}" for label in self.labels)
        for name, signature in zip(self._names, self._signatures, strict=True):
            if signature.layout:
                net.var.add(name=name, layout=signature.layout)
        return net

    def _layouts_of(self, layout: Layouts) -> list[str]:
        """Expands the `layout` argument to a string for each input."""
        if isinstance(layout, Mapping):
            for name in layout.keys() - set(self._names):
                raise ArgumentError(f'layout names "{name}", but the inputs are {", ".join(self._names)}')
            layout = [layout.get(name, "") for name in self._names]
        given = [] if layout is None else list(layout) if isinstance(layout, list | tuple) else [layout]
        if len(given) > len(self._names) or not all(isinstance(item, str | None) for item in given):
            raise ArgumentError(f"layout must be at most one str for each of the inputs, not {layout!r:.60}")
        return [str(item or "") for item in given] + [""] * (len(self._names) - len(given))

    def accept(self, inputs: Sequence[Any], layout: Layouts, limit: int | None) -> list[Checked]:
        """Converts the inputs of a later call, and checks them against the first call's signatures."""
        if len(inputs) != len(self._names):
            raise NetError(
                f"it is given {counted(len(inputs), 'input')}, but its first call had {len(self._names)}",
                "make another instance for them",
            )
        values = [
            x.view()
            for x, (dtype, rank) in zip(inputs, self._plain, strict=True)
            if type(x) is np.ndarray and x.dtype is dtype and x.ndim == rank and x.flags.c_contiguous
        ]
        if len(values) < len(inputs) or layout != self.layout:
            values = self._converter.values(inputs, self._signatures)
            for name, value, letters, first in zip(
                self._names, values, self._layouts_of(layout), self._signatures, strict=True
            ):
                if (signature := InputSignature.of(value, letters)) != first:
                    signature.check_like(first, name)
        if limit:
            self.check_batch(values, limit)
        return values

    def check_batch(self, values: Sequence[Checked], limit: int | None) -> None:
        for i, value in enumerate(values if limit else ()):
            if limit and (i in self._batches or isinstance(value, Ragged)) and len(value) > limit:
                raise ShapeError(
                    f"{self._names[i]} is a batch of {len(value)} samples, but max_batch_size is {limit}",
                    "split the batch, or make an instance with a larger max_batch_size",
                )

    def run(self, values: Sequence[Value]) -> Any:
        env = self._executor.run(self._workspace.context(dict(zip(self._names, values, strict=True))))
        results = [_handed_out(env[value], copy, device) for value, copy, device in self._results]
        # A launch leaves its results on the host, and a GPU instance may run there too, as it does for small integers.
        shared = [result[:2] for result in self._results]
        if self._device is CPU and (shortcut := Shortcut.around(self._executor, shared)):
            self.shortcut = shortcut.run if shortcut.inputs == self._names else None
        elif self._device is CPU:
            self.shortcut = step_shortcut(self._executor, values, shared) or self.shortcut
        if self._fields:
            return dict(zip(self.labels, results, strict=True))
        return results[0] if len(results) == 1 else calls.results(results, self.labels)


def _handed_out(value: Value, copy: bool, device: Any) -> Any:
    if isinstance(value, Handle):
        value.exposed = True
        return value
    return hand_out_on(device, value, copy)  # small integers are computed on the host
