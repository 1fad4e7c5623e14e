"""Writes a NetDef one operator at a time, and checks each as it is added."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from blobflow.builder import calls
from blobflow.builder.adding import OutputNames, add_call
from blobflow.builder.blob import Blob
from blobflow.builder.draft import Draft
from blobflow.builder.models import add_model
from blobflow.builder.parameters import initialiser
from blobflow.builder.protos import DeclaredFields, fill_for, handle_var, tensor_var
from blobflow.model.model import Model
from blobflow.proto import NetDef, OpDef
from blobflow.proto.errors import DeviceError, DTypeError, NetError, Unsupported, did_you_mean
from blobflow.proto.files import PathLike
from blobflow.proto.tensors import STRING, string_array
from blobflow.runtime.devices import device_name
from blobflow.runtime.ir.spec import Kind, Spec
from blobflow.runtime.ir.values import Ragged
from blobflow.runtime.memory.blobs import host_copy, snapshot
from blobflow.runtime.op import registry
from blobflow.runtime.op.arguments import ArgumentError, as_dtype, parameters
from blobflow.runtime.op.declarations import declared_spec
from blobflow.runtime.system.sandbox import PathSandbox


class Net:
    """`y = net.FC(x, w, b)` adds an operator. A mistake raises an error there, and leaves the net as it was.

    A Net goes wherever a NetDef does. `device` is for the operators that neither name one nor have an input on
    a GPU, and building needs no GPU. Relative paths start at `root` when a reader peeks at its first record.
    """

    def __init__(self, name: str = "net", device: object = None, *, root: PathLike = ".") -> None:
        usual = None if device is None else device_name(device)
        self.draft = Draft(self, name, usual, PathSandbox(Path(root).absolute()))  # for blobflow's own use

    @property
    def name(self) -> str:
        return self.draft.name

    @property
    def device(self) -> str | None:
        return self.draft.device

    @property
    def params(self) -> list[Blob]:
        """The trainable parameters."""
        return [self.draft.blobs[name] for name in self.draft.trainable]

    @property
    def init(self) -> NetDef:
        """The net that gives the parameters and the optimizer's state their first values. Run it once, or save it."""
        return self.draft.init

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
        with self.draft.change(f'input "{name}"'):
            self.draft.check_free(name)
            if kind is not None and kind not in tuple(Kind):
                raise ArgumentError(f"kind must be one of {', '.join(Kind)}, not {kind!r}")
            kind = Kind(kind or (Kind.TENSOR if fields is None else Kind.READER))
            spec = Spec(kind=kind)
            if kind is Kind.TENSOR and fields is None:
                self.draft.vars[name] = tensor_var(name, shape, dtype, layout, lod_level)
                spec = declared_spec(self.draft.vars[name]).but(ragged=ragged, device=device_name(device))
                spec = spec.but(shape=()) if shape is not None and not len(shape) else spec
            elif fields is not None or kind in (Kind.READER, Kind.DB, Kind.QUEUE):
                self.draft.vars[name] = handle_var(name, kind, fields or ())
                spec = declared_spec(self.draft.vars[name])
            self.draft.inputs[name] = spec
            return self.draft.write(name, spec)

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
        with self.draft.change(f'param "{name}"'):
            self.draft.check_free(name)
            ops, spec = initialiser(name, shape, init, dtype, arguments)
            blob = self.input(name, spec.shape, spec.dtype, device=self.draft.device or "cpu")
            self.draft.init.op.extend(ops)
            if trainable and spec.dtype.kind == "f":
                self.draft.trainable.append(name)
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
        with self.draft.large_change():
            return add_model(self, model, inputs, until, trainable, prefix)

    def constant(self, value: Any, dtype: Any = None, *, name: str | None = None, device: object = None) -> Blob:
        """A copy of an array, or of numbers or byte strings, as part of the net. Python's floats become float32."""
        with self.draft.change("constant"):
            dtype = None if dtype is None else as_dtype(dtype)
            held = calls.typed_numbers(value, dtype=dtype) if calls.is_python_numbers(value) else snapshot(value)
            if isinstance(held, Ragged):
                raise DTypeError("a ragged batch cannot be a constant", "declare an input, and feed it")
            array = string_array([held]).reshape(()) if isinstance(held, bytes) else host_copy(held)
            if dtype is not None and (dtype == STRING) != (array.dtype == STRING):
                raise DTypeError("strings and numbers cannot be converted into each other")
            type, arguments = fill_for(calls.as_stated(array, dtype))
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
        with self.draft.change():
            own = parameters(registry.find("CreateReader"))
            if not isinstance(source, Blob):
                names = [name for name in parameters(registry.find("CreateDB")) if name in arguments.keys() - own]
                opening = {name: arguments.pop(name) for name in names}
                source = self.add("CreateDB", **{**opening, "db": source}, name=self.draft.unused("db"))
            reader = self.add("CreateReader", source, fields=fields, name=self.draft.unused("reader"), **arguments)
            return self.add("Read", reader, outputs=outputs, device=device)

    def output(self, *values: Any, **renamed: Any) -> None:
        """Marks what `bf.stream` gives for each batch. A keyword gives its value under that name."""
        with self.draft.change("output"):
            blobs = [self[value] for value in values]
            for name, value in renamed.items():
                blob = self[value]
                # Shapes and sources stay on the host, whichever device the net is then told to run on.
                type = "EnsureCPUOutput" if blob.host_only else "Copy"
                blobs.append(blob if blob == name else self.add(type, blob, name=name, device=blob.device))
            for blob in blobs:
                self.draft.mark_read(blob)
                self.draft.outputs[blob.name] = None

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
        with self.draft.change(f"op {len(self.draft.ops)} ({type})"):
            return add_call(self, type, inputs, name, outputs, device, arguments)

    def append(self, op: OpDef) -> list[Blob]:
        """Adds a copy of an operator as it is written, and gives its outputs. It may overwrite any blob."""
        with self.draft.change(f"op {len(self.draft.ops)} ({op.type})"):
            return self.draft.append(deepcopy(op))

    def on_device(self, value: str, device: object) -> Blob:
        """The value on a device. It is copied only if the net does not have it there."""
        blob, target = self[value], device_name(device)
        if (found := self.draft.copy_on(blob, target)) is not None:
            return found
        if target != "cpu" and (blob.spec.kind not in (Kind.TENSOR, Kind.UNKNOWN) or blob.dtype == STRING):
            raise DeviceError(f'"{blob}" is {blob.spec}, which stays on the host')
        type = "CopyGPUToCPU" if target == "cpu" else "CopyCPUToGPU"
        name = self.draft.unused(f"{blob}_{target.removesuffix(':0').replace(':', '')}")
        copy: Blob = self.add(type, blob, name=name, device=target)
        self.draft.note_copy(blob, copy, target)
        return copy

    def to_proto(self) -> NetDef:
        """The NetDef. It is the same object until the net changes, so copy it before editing it."""
        return self.draft.to_proto()

    def __getitem__(self, name: str) -> Blob:
        if not isinstance(name, str):
            raise ArgumentError(f"expected a value of the net or its name, not {type(name).__name__}")
        if isinstance(name, Blob) and name.net is not self:
            raise NetError(f'"{name}" is a value of another net, "{name.net.name}"', "declare it with net.input")
        if name not in self.draft.blobs:
            raise NetError(
                f'blob "{name}" does not exist', did_you_mean(name, self.draft.blobs, "declare it with net.input")
            )
        return self.draft.blobs[name]

    def __contains__(self, name: str) -> bool:
        return name in self.draft.blobs

    def __iter__(self) -> Iterator[Blob]:
        return iter(self.draft.blobs.values())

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
        inputs, outputs = ", ".join(self.draft.inputs), ", ".join(self.draft.outputs)
        return f'<Net "{self.name}": {inputs} -> {outputs}, {len(self.draft.ops)} ops>'
