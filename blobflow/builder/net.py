"""Writes a NetDef one operator at a time, and checks each as it is added."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from blobflow import calls
from blobflow.builder.blob import Blob
from blobflow.builder.models import add_model
from blobflow.builder.parameters import initialiser
from blobflow.builder.protos import DeclaredFields, fill_for, handle_var, set_device, tensor_var
from blobflow.model import Model
from blobflow.proto import NetDef, OpDef, VarDef
from blobflow.proto.errors import DeviceError, DTypeError, NetError, Unsupported, did_you_mean, raise_all
from blobflow.proto.files import PathLike
from blobflow.proto.tensors import STRING, string_array
from blobflow.runtime import registry
from blobflow.runtime.arguments import ArgumentError, as_dtype, parameters
from blobflow.runtime.blobs import host_copy, snapshot
from blobflow.runtime.declarations import declared_spec
from blobflow.runtime.devices import device_name
from blobflow.runtime.folder import Folder
from blobflow.runtime.graph import Graph
from blobflow.runtime.operator import Operator, Port, match_ports
from blobflow.runtime.passes.resolve import forecast, resolve_node
from blobflow.runtime.spec import UNKNOWN, Kind, Spec
from blobflow.runtime.values import Ragged

OutputNames = int | str | Sequence[str] | None


class Net:
    """`y = net.FC(x, w, b)` adds an operator. A mistake raises an error there, and leaves the net as it was.

    A Net goes wherever a NetDef does. `device` is for the operators that neither name one nor have an input on
    a GPU, and building needs no GPU. Relative paths start at `root` when a reader peeks at its first record.
    """

    def __init__(self, name: str = "net", device: object = None, *, root: PathLike = ".") -> None:
        self._name = name
        self._device = None if device is None else device_name(device)
        self._folder = Folder(Path(root).absolute())
        self._ops: list[OpDef] = []
        self._blobs: dict[str, Blob] = {}
        self._vars: dict[str, VarDef] = {}
        self._inputs: dict[str, Spec] = {}
        self._outputs: dict[str, None] = {}
        self._copies: dict[str, dict[str, Blob]] = {}  # for a blob, those with the same value, by their device
        self._unread_copies: dict[str, int] = {}  # the index of each one's operator
        self._undone: set[int] = set()  # of those, the ones that were only taken back, as in `x.gpu().cpu()`
        self._proto: NetDef | None = None
        self._trainable: list[str] = []
        self._init = NetDef(name=f"{name}_init")

    @property
    def name(self) -> str:
        return self._name

    @property
    def device(self) -> str | None:
        return self._device

    @property
    def params(self) -> list[Blob]:
        """The trainable parameters."""
        return [self._blobs[name] for name in self._trainable]

    @property
    def init(self) -> NetDef:
        """The net that gives the parameters and the optimizer's state their first values. Run it once, or save it."""
        return self._init

    def input(
        self,
        name: str,
        shape: Sequence[int | str | None] | None = None,
        dtype: Any = np.float32,
        *,
        layout: str = "",
        lod_level: int = 0,
        ragged: bool = False,
        device: object = "cpu",
        kind: Kind | str | None = None,
        fields: DeclaredFields | None = None,
    ) -> Blob:
        """A blob that is fed, or that another net makes. `shape` includes the batch, and None is any size.

        With `kind` or `fields` it is a handle, by default a reader.
        """
        with self._change(f'input "{name}"'):
            self._check_free(name)
            if kind is not None and kind not in tuple(Kind):
                raise ArgumentError(f"kind must be one of {', '.join(Kind)}, not {kind!r}")
            kind = Kind(kind or (Kind.TENSOR if fields is None else Kind.READER))
            spec = Spec(kind=kind)
            if kind is Kind.TENSOR and fields is None:
                self._vars[name] = tensor_var(name, shape, dtype, layout, lod_level)
                spec = declared_spec(self._vars[name]).but(ragged=ragged, device=device_name(device))
                spec = spec.but(shape=()) if shape is not None and not len(shape) else spec
            elif fields is not None or kind in (Kind.READER, Kind.DB, Kind.QUEUE):
                self._vars[name] = handle_var(name, kind, fields or ())
                spec = declared_spec(self._vars[name])
            self._inputs[name] = spec
            return self._write(name, spec)

    def param(
        self,
        name: str,
        shape: int | Sequence[int] | None = None,
        init: Any = None,
        *,
        dtype: Any = None,
        trainable: bool = True,
        **arguments: Any,
    ) -> Blob:
        """A weight, which `net.init` makes and `bf.add_optimizer` trains.

        `init` is an array, a number, or the type of a fill operator, which takes the other keywords. By default it
        is XavierFill for two or more dimensions, and otherwise 0.
        """
        with self._change(f'param "{name}"'):
            self._check_free(name)
            ops, spec = initialiser(name, shape, init, dtype, arguments)
            blob = self.input(name, spec.shape, spec.dtype, device=self._device or "cpu")
            self._init.op.extend(ops)
            if trainable and spec.dtype.kind == "f":
                self._trainable.append(name)
            return blob

    def add_model(
        self,
        model: Model,
        inputs: Any,
        *,
        until: str | Sequence[str] | None = None,
        trainable: bool | Iterable[str] = False,
        prefix: str = "",
    ) -> Any:
        """Adds what a loaded model needs to compute the blobs in `until`, by default its outputs, and gives those.

        `inputs` is a value, or a dict of values by the model's names. Its weights become parameters, frozen unless
        `trainable` is true or names them. `prefix` goes before the names of its blobs.
        """
        with self._large_change():
            return add_model(self, model, inputs, until, trainable, prefix)

    def constant(self, value: Any, dtype: Any = None, *, name: str | None = None, device: object = None) -> Blob:
        """A copy of an array, or of numbers or byte strings, as part of the net. Python's floats become float32."""
        with self._change("constant"):
            dtype = None if dtype is None else as_dtype(dtype)
            held = calls.typed_numbers(value, dtype=dtype) if calls.is_python_numbers(value) else snapshot(value)
            if isinstance(held, Ragged):
                raise DTypeError("a ragged batch cannot be a constant", "declare an input, and feed it")
            array = string_array([held]).reshape(()) if isinstance(held, bytes) else host_copy(held)
            if dtype is not None and (dtype == STRING) != (array.dtype == STRING):
                raise DTypeError("strings and numbers cannot be converted into each other")
            type, arguments = fill_for(array if dtype is None else array.astype(dtype, copy=False))
            blob: Blob = self.add(type, name=name, device=device, **arguments)
            return blob

    def read(
        self,
        source: PathLike | Blob,
        fields: DeclaredFields | None = None,
        *,
        outputs: OutputNames = None,
        device: object = None,
        **arguments: Any,
    ) -> Any:
        """CreateDB for a path, CreateReader and Read. The arguments go to the first two, and it gives the fields."""
        with self._change():
            own = parameters(registry.find("CreateReader"))
            if not isinstance(source, Blob):
                names = [name for name in parameters(registry.find("CreateDB")) if name in arguments.keys() - own]
                opening = {name: arguments.pop(name) for name in names}
                source = self.add("CreateDB", **{**opening, "db": source}, name=self._unused("db"))
            reader = self.add("CreateReader", source, fields=fields, name=self._unused("reader"), **arguments)
            return self.add("Read", reader, outputs=outputs, device=device)

    def output(self, *values: Any, **renamed: Any) -> None:
        """Marks what `bf.stream` gives for each batch. A keyword gives its value under that name."""
        with self._change("output"):
            blobs = [self[value] for value in values]
            for name, value in renamed.items():
                blob = self[value]
                # Shapes and sources stay on the host, whichever device the net is then told to run on.
                type = "EnsureCPUOutput" if blob.host_only else "Copy"
                blobs.append(blob if blob == name else self.add(type, blob, name=name, device=blob.device))
            for blob in blobs:
                self._mark_read(blob)
                self._outputs[blob.name] = None

    def add(
        self,
        type: str,
        /,
        *inputs: Any,
        name: str | None = None,
        outputs: OutputNames = None,
        device: object = None,
        **arguments: Any,
    ) -> Any:
        """Adds an operator; `net.Relu(x)` is `net.add("Relu", x)`. It gives a Blob, or Outputs for several.

        An input is a Blob or its name, or a constant, and may be given by its port's name. `name` is for the first
        output. `outputs` is their number or their names, where a Blob is one to overwrite. An operator that makes
        a reader, a database or a queue takes `fields` to declare.
        """
        with self._change(f"op {len(self._ops)} ({type})"):
            kind = registry.find(type)
            fields = arguments.pop("fields", None) if kind.makes_handle else None
            by_name = {key: arguments.pop(key) for key in list(arguments) if _is_input(kind, key, arguments[key])}
            given = calls.in_port_order(kind, inputs, by_name, arguments)
            given = [self[x] if isinstance(x, str) else x for x in given]
            ports = match_ports(kind.inputs, len(given), "input")
            op = calls.op_def(kind, arguments)
            blobs = self._with_constants(kind, ports, given, self._place(kind, op, ports, given, device))
            op.input.extend(blobs)
            names = self._name_outputs(kind, op, blobs, name, outputs)
            if fields is not None:
                self._declare(op.output[0], kind.outputs[0].kinds[0], fields)
            return calls.results(self._append(op), names)

    def append(self, op: OpDef) -> list[Blob]:
        """Adds a copy of an operator as it is written, and gives its outputs. It may overwrite any blob."""
        with self._change(f"op {len(self._ops)} ({op.type})"):
            return self._append(OpDef.FromString(op.SerializeToString()))

    def on_device(self, value: str, device: object) -> Blob:
        """The value on a device. It is copied only if the net does not have it there."""
        blob, target = self[value], device_name(device)
        copies = self._copies.get(blob) or {blob.device: blob}
        if target in copies:
            if copies[target] is not blob and blob in self._unread_copies:
                self._undone.add(self._unread_copies[blob])
                self._proto = None
            return copies[target]
        if target != "cpu" and (blob.spec.kind not in (Kind.TENSOR, Kind.UNKNOWN) or blob.dtype == STRING):
            raise DeviceError(f'"{blob}" is {blob.spec}, which stays on the host')
        type = "CopyGPUToCPU" if target == "cpu" else "CopyCPUToGPU"
        name = self._unused(f"{blob}_{target.removesuffix(':0').replace(':', '')}")
        copy: Blob = self.add(type, blob, name=name, device=target)
        copies[target] = copy
        self._copies[blob] = self._copies[copy] = copies
        self._unread_copies[copy] = len(self._ops) - 1
        return copy

    def to_proto(self) -> NetDef:
        """The NetDef. It is the same object until the net changes, so copy it before editing it."""
        if self._proto is None:
            proto = self._empty()
            proto.op.extend(op for index, op in enumerate(self._ops) if index not in self._undone)
            proto.var.extend(self._vars.values())
            proto.external_input.extend(self._inputs)
            proto.external_output.extend(self._outputs)
            self._proto = proto
        return self._proto

    def __getitem__(self, name: str) -> Blob:
        if not isinstance(name, str):
            raise ArgumentError(f"expected a value of the net or its name, not {type(name).__name__}")
        if isinstance(name, Blob) and name.net is not self:
            raise NetError(f'"{name}" is a value of another net, "{name.net.name}"', "declare it with net.input")
        if name not in self._blobs:
            raise NetError(
                f'blob "{name}" does not exist', did_you_mean(name, self._blobs, "declare it with net.input")
            )
        return self._blobs[name]

    def __contains__(self, name: str) -> bool:
        return name in self._blobs

    def __iter__(self) -> Iterator[Blob]:
        return iter(self._blobs.values())

    def __getattr__(self, type: str) -> Callable[..., Any]:
        if type.startswith("_"):
            raise AttributeError(type)

        def add(*inputs: Any, **arguments: Any) -> Any:
            return self.add(type, *inputs, **arguments)

        add.__name__, add.__doc__ = type, calls.described(registry.find(type))
        return add

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *registry.registered()]

    def __reduce__(self) -> NoReturn:
        raise Unsupported("a Net cannot be copied or pickled", "its to_proto() can")

    def __repr__(self) -> str:
        return f'<Net "{self._name}": {", ".join(self._inputs)} -> {", ".join(self._outputs)}, {len(self._ops)} ops>'

    @contextlib.contextmanager
    def _change(self, what: str = "") -> Iterator[None]:
        """Takes back what a failing call has added. Whatever alters an earlier blob comes after the last check."""
        tables: list[dict[str, Any]] = [self._blobs, self._vars, self._inputs]
        count, sizes, proto = len(self._ops), list(map(len, tables)), self._proto
        try:
            with calls.errors_at(f'net "{self._name}", {what}') if what else contextlib.nullcontext():
                yield
            self._proto = None
        except BaseException:
            del self._ops[count:]
            for table, size in zip(tables, sizes, strict=True):
                while len(table) > size:
                    table.popitem()
            self._proto = proto
            raise

    @contextlib.contextmanager
    def _large_change(self) -> Iterator[None]:
        """Like `_change`, for calls that may alter earlier blobs and operators. It takes time to set up."""
        tables = {name: held.copy() for name, held in vars(self).items() if isinstance(held, list | dict | set)}
        blobs = [(blob, dict(vars(blob))) for blob in self]
        copies = [(group, dict(group)) for group in self._copies.values()]
        proto, fills = self._proto, len(self._init.op)
        try:
            yield
        except BaseException:
            vars(self).update(tables, _proto=proto)
            for table, before in [*((vars(blob), fields) for blob, fields in blobs), *copies]:
                table.clear()
                table.update(before)
            del self._init.op[fills:]
            raise

    def _empty(self) -> NetDef:
        proto = NetDef(name=self._name)
        if self._device:
            set_device(proto.device_option, self._device)
        return proto

    def _place(
        self, kind: type[Operator], op: OpDef, ports: Sequence[Port], inputs: Sequence[Any], asked: object
    ) -> str:
        """An operator runs where it is asked to, else on its inputs' GPU, else on the net's device."""
        held = [(port, x.device) for port, x in zip(ports, inputs, strict=True) if isinstance(x, Blob)]
        usual = self._device or kind.default_device
        if asked is not None:
            device = device_name(asked)
            calls.backend_of(kind, device)
        else:
            device = usual if kind.host_only else next((where for _, where in held if where != "cpu"), usual)
        for port, where in held:
            calls.check_input_device(kind, port, device, where, "move it with .cpu() or .gpu(index)")
        if device != usual:
            set_device(op.device_option, device)
        return device

    def _with_constants(
        self, kind: type[Operator], ports: Sequence[Port], inputs: Sequence[Any], device: str
    ) -> list[Blob]:
        """The inputs, with each constant as a blob. Python's numbers come last, to take the dtype of the others."""
        blobs = list(inputs)
        for numbers in (False, True):
            dtypes = calls.dtypes_by_group(ports, (x.dtype if isinstance(x, Blob) else None for x in blobs))
            for i, (port, x) in enumerate(zip(ports, blobs, strict=True)):
                if not isinstance(x, Blob) and calls.is_python_numbers(x) == numbers:
                    x = calls.typed_numbers(x, port, dtypes.get(port.like or port.name)) if numbers else x
                    blobs[i] = self.constant(x, device=calls.input_device(kind, port, device))
        return blobs

    def _name_outputs(
        self, kind: type[Operator], op: OpDef, inputs: Sequence[Blob], name: str | None, outputs: OutputNames
    ) -> list[str]:
        """Gives the operator its outputs, and returns what the caller can reach them by."""
        if name is not None and not isinstance(outputs, int | None):
            raise ArgumentError("name= and the names in outputs= cannot be used together")
        if not isinstance(outputs, int | str | list | tuple | None):
            raise ArgumentError(f"outputs must be a number, a name or a list of names, not {outputs!r:.60}")
        chosen = [outputs] if isinstance(outputs, str) else [] if isinstance(outputs, int | None) else list(outputs)
        count = outputs if isinstance(outputs, int | None) else len(chosen)
        fields = calls.field_names(kind, inputs[0].spec) if inputs else []
        labels = calls.output_names(kind, op, count, fields)
        chosen = chosen or ([] if name is None else [name][: len(labels)])
        for blob in chosen:
            if not isinstance(blob, Blob) or self[blob] is not blob:
                self._check_free(blob)
        if len(set(chosen)) < len(chosen):
            raise NetError(f'it has the output "{max(chosen, key=chosen.count)}" twice')
        op.output.extend(chosen)
        stem = name or f"{op.type}_{len(self._ops)}"
        for i, label in list(enumerate(labels))[len(chosen) :]:
            op.output.append(self._unused(label if labels == fields else f"{stem}_{label}" if i else stem, op.output))
        return labels if isinstance(outputs, int | None) else list(op.output)

    def _unused(self, stem: str, also_taken: Sequence[str] = ()) -> str:
        numbered = (f"{stem}_{number}" for number in itertools.count(len(self._ops)))
        return next(x for x in itertools.chain([stem], numbered) if x not in self._blobs and x not in also_taken)

    def _check_free(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise ArgumentError(f"{name!r:.60} is not a name for a blob")
        if name in self._blobs:
            raise NetError(f'there already is a blob "{name}"', f'to overwrite it, give outputs=net["{name}"]')

    def _declare(self, name: str, kind: Kind, fields: DeclaredFields) -> None:
        if name in self._blobs:
            raise NetError(f'"{name}" is overwritten here, and only a new blob can be declared')
        self._vars[name] = handle_var(name, kind, fields)

    def _append(self, op: OpDef) -> list[Blob]:
        """Checks the operator as a net of its own, so that the cost does not grow with what came before."""
        alone = self._empty()
        alone.op.append(op)
        declared = (self._vars[name] for name in dict.fromkeys([*op.input, *op.output]) if name in self._vars)
        alone.var.extend(var for var in declared if var.field)  # the others are already in their blobs' specs
        graph = Graph(alone, self._folder)
        raise_all([error for _, error in graph.errors])
        (node,) = graph.nodes
        read = [self._blobs.get(graph.names[value]) for value in node.inputs]
        placement = resolve_node(graph, node, [blob.spec if blob else None for blob in read], None)
        if node.op.needs_rows == "always":
            self._check_rows(op)
        self._ops.append(op)
        for blob in filter(None, read):
            self._mark_read(blob)
        written = zip(node.outputs, placement.outputs, strict=True)
        blobs = {graph.names[value]: self._write(graph.names[value], spec) for value, spec in written}
        for name, port in zip(op.output, node.output_ports, strict=True):
            blobs[name].host_only = (node.op.host_only or port.host) and blobs[name].device == "cpu"
        return [blobs[name] for name in op.output]

    def _check_rows(self, op: OpDef) -> None:
        """Which records a value's rows are is the one question that takes the whole net to answer."""
        whole = self._empty()
        whole.op.extend([*self._ops, op])
        whole.var.extend(self._vars.values())
        graph = Graph(whole, self._folder)
        raise_all(forecast(graph, dict.fromkeys(graph.inputs, UNKNOWN) | self._inputs, None).errors)

    def _mark_read(self, blob: Blob) -> None:
        self._undone.discard(self._unread_copies.pop(blob, -1))

    def _write(self, name: str, spec: Spec) -> Blob:
        if name not in self._blobs:
            self._blobs[name] = Blob(name, self, spec)
        blob = self._blobs[name]
        self._mark_read(blob)
        copies = self._copies.pop(name, {})  # they hold its old value
        for device in [device for device, copy in copies.items() if copy is blob]:
            del copies[device]
        blob.spec = spec
        return blob


def _is_input(kind: type[Operator], keyword: str, value: Any) -> bool:
    """Where an input and an argument share a name, as Reshape's `shape` does, the value tells which is meant."""
    if isinstance(value, Blob) or all(port.name != keyword for port in kind.inputs):
        return isinstance(value, Blob)
    parameter = parameters(kind).get(keyword)
    return parameter is None or isinstance(value, np.ndarray | list | tuple) and not parameter.takes_lists
