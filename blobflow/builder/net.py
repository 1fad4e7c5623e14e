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
from blobflow.builder.protos import DeclaredFields, fill_for, handle_var, initialiser, tensor_var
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
from blobflow.runtime.system.urls import urls_to_open


class Net:
    """Builds a net from Python calls. It is accepted wherever a NetDef is.

    Every operator is a method: `y = net.FC(x, w, b)` adds an FC and returns its output, and `help(net.FC)` lists its
    arguments. Each call is checked at once. A mistake raises an error and leaves the net as it was.

    Parameters
    ----------
    name : str, default "net"
        The net's name, which errors show.
    device : {"cpu", "gpu", "gpu:N"}, optional
        The device of operators that neither name one nor have an input on a GPU. Building needs no GPU.
    root : path, default "."
        The folder where relative paths start when a reader peeks at its first record.

    Examples
    --------
    >>> net = bf.Net("layer")
    >>> x = net.input("x", (None, 3))
    >>> y = net.Relu(net.FC(x, net.param("w", (2, 3), 1.0), net.param("b", 2)), name="y")
    >>> [op.type for op in net.to_proto().op]
    ['FC', 'Relu']
    >>> ws = bf.Workspace()
    >>> ws.run(net.init)
    >>> ws.feed(x, np.float32([[1, 2, 3]]))
    >>> ws.run(net, fetch=["y"])
    {'y': array([[6., 6.]], dtype=float32)}
    """

    def __init__(self, name: str = "net", device: object = None, *, root: PathLike = ".") -> None:
        usual = None if device is None else device_name(device)
        self.draft = Draft(self, name, usual, PathSandbox(Path(root).absolute()))  # internal

    @property
    def _given_urls(self) -> tuple[str, ...]:
        return self.draft.sandbox.urls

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
        """Declares a blob that is fed or that another net makes, and returns it.

        Parameters
        ----------
        name : str
            The blob's name.
        shape : sequence of int, str or None, optional
            The shape, with the batch dimension. None stands for any size, and a string names a size.
        dtype : dtype, default float32
            The type of the elements.
        layout : str, optional
            A letter for each dimension of a sample, such as "HWC".
        lod_level : int, default 0
            The levels of sequence offsets that the blob has.
        ragged : bool, default False
            Whether the samples of a batch may differ in shape.
        device : str, default "cpu"
            The device that the value arrives on.
        kind : Kind or str, optional
            Declares a handle, such as "queue" or "db", in place of a tensor.
        fields : list or dict, optional
            The fields of the handle's records. With `fields`, the default kind is "reader".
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
        """Declares a weight, which `net.init` creates and `bf.add_optimizer` trains, and returns its blob.

        Parameters
        ----------
        name : str
            The blob's name.
        shape : int or sequence of int, optional
            The shape. It may be left out if `init` is an array.
        init : array, number or str, optional
            The first value, or the type of the fill operator that makes it. The default is "XavierFill" for two or
            more dimensions, and otherwise 0.
        dtype : dtype, optional
            The type of the elements. By default `init` decides.
        trainable : bool, default True
            False keeps the weight out of `net.params`, so that it is not trained.
        **arguments
            The fill operator's arguments.

        Examples
        --------
        >>> net = bf.Net()
        >>> w = net.param("w", (10, 784), "GaussianFill", std=0.01)
        >>> [op.type for op in net.init.op]
        ['GaussianFill']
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
        """Adds a loaded model's operators to the net, and its weights to the net's parameters.

        Parameters
        ----------
        model : Model
            The model, from `bf.load`.
        inputs : Blob or dict
            The value for the model's input, or a dict of values by the model's blob names.
        until : str or list of str, optional
            The model's blobs to compute, by default its outputs. Operators that they do not need are left out.
        trainable : bool or list of str, default False
            Whether to train the model's weights, or the names of those to train.
        prefix : str, optional
            Goes before the name of each of the model's blobs.

        Returns
        -------
        Blob or Outputs
            The blobs in `until`.
        """
        with self.draft.large_change():
            return add_model(self, model, inputs, until, trainable, prefix)

    def constant(self, value: Any, dtype: Any = None, *, name: str | None = None, device: object = None) -> Blob:
        """Embeds a copy of a value in the net, and returns its blob.

        Parameters
        ----------
        value : array, number, bytes or a list of them
            Python floats become float32.
        dtype : dtype, optional
            The type to convert the value to.
        name, device : str, optional
            As for `add`.
        """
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
        """Adds the operators that read a batch in each run (CreateDB, CreateReader and Read), and returns its fields.

        Parameters
        ----------
        source : path or Blob
            A data set's path, or a database or queue that the net already has.
        fields : list or dict, optional
            Declares the fields. By default they are those of the first record.
        outputs, device : optional
            As for `add`. They apply to the Read.
        **arguments
            The arguments of CreateDB and CreateReader, such as `batch_size` and `shuffle`. See `bf.stream`.

        Examples
        --------
        >>> np.savez("data.npz", x=np.float32([1, 2, 3]), label=np.arange(3))
        >>> net = bf.Net()
        >>> x, label = net.read("data.npz", batch_size=2)
        >>> net.output(label, doubled=x * 2)
        >>> [batch["doubled"].tolist() for batch in bf.stream(net)]
        [[2.0, 4.0], [6.0]]
        """
        with self.draft.change():
            own = parameters(registry.find("CreateReader"))
            if not isinstance(source, Blob):
                names = [name for name in parameters(registry.find("CreateDB")) if name in arguments.keys() - own]
                opening = {name: arguments.pop(name) for name in names}
                source = self.add("CreateDB", **{**opening, "db": source}, name=self.draft.unused("db"))
            reader = self.add("CreateReader", source, fields=fields, name=self.draft.unused("reader"), **arguments)
            return self.add("Read", reader, outputs=outputs, device=device)

    def output(self, *values: Any, **renamed: Any) -> None:
        """Adds blobs to the net's `external_output`, which is what `bf.stream` gives for each batch.

        Parameters
        ----------
        *values : Blob or str
            Blobs to output under their own names.
        **renamed : Blob or str
            Blobs to output under the keyword's name.
        """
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
        """Adds an operator. `net.Relu(x)` is short for `net.add("Relu", x)`.

        Parameters
        ----------
        type : str
            The operator's type, as `blobflow ops` lists it.
        *inputs : Blob, str or constant
            The inputs in order. An input may also be given as a keyword, by its port's name.
        name : str, optional
            The name of the first output.
        outputs : int or list of str, optional
            The number of outputs, or their names. A Blob among the names is overwritten.
        device : str, optional
            The device that runs the operator.
        **arguments
            The operator's arguments. One that makes a reader, a database or a queue also takes `fields`.

        Returns
        -------
        Blob or Outputs
            The output, or a tuple of them if there are several.

        Examples
        --------
        >>> net = bf.Net()
        >>> net.add("Scale", net.input("x", (4,)), scale=2.0, name="y").spec.shape
        (4,)
        """
        with self.draft.change(f"op {len(self.draft.ops)} ({type})"):
            self.draft.sandbox = self.draft.sandbox.allowing(urls_to_open(arguments))
            return add_call(self, type, inputs, name, outputs, device, arguments)

    def append(self, op: OpDef) -> list[Blob]:
        """Adds a copy of the OpDef `op` as it is written, and returns its outputs. It may overwrite any blob."""
        with self.draft.change(f"op {len(self.draft.ops)} ({op.type})"):
            return self.draft.append(deepcopy(op))

    def on_device(self, value: str, device: object) -> Blob:
        """Returns the blob `value` on `device`. It adds a copy operator only if the net has no copy there yet."""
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
        """Returns the NetDef. It is the same object until the net changes, so copy it before editing it."""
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
