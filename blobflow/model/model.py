"""`bf.load`: a trained net with its weights, ready to predict."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from blobflow.exporters import save_onnx
from blobflow.importers import ImportedModel, import_model
from blobflow.importers.imported_model import marked_gpu
from blobflow.importers.predictor import save_model
from blobflow.importers.pruning import with_outputs
from blobflow.model.feeds import (
    as_feed,
    held_feed,
    input_columns,
    mistyped,
    with_fed_records,
    with_results,
    wrong_names,
)
from blobflow.model.specs import input_specs, with_stated
from blobflow.operators.data.saved.handles import handle_from_proto, handle_to_proto
from blobflow.proto import NetDef
from blobflow.proto.errors import (
    DataError,
    DeviceError,
    DTypeError,
    NetError,
    did_you_mean,
    listed,
    printable,
    raise_all,
)
from blobflow.proto.files import PathLike
from blobflow.proto.saved_pb2 import BlobProto
from blobflow.proto.tensors import DATA_TYPES, STRING
from blobflow.readers.queues.queue import BlobsQueue
from blobflow.runtime import profile
from blobflow.runtime.compile.graph import Graph
from blobflow.runtime.compile.passes.dataflow import exclusive_values
from blobflow.runtime.compile.passes.resolve import analyse, blob_specs
from blobflow.runtime.devices import CPU, Device, device_of, get_device, hand_out_on
from blobflow.runtime.execute.interpreter import Interpreter, look_up
from blobflow.runtime.execute.shortcut import Shortcut
from blobflow.runtime.ir.spec import UNKNOWN, Kind, Spec
from blobflow.runtime.ir.values import Checked, Handle, LoDTensor, Ragged, Value
from blobflow.runtime.memory.blobs import freeze, spec_of
from blobflow.runtime.op.tuning import Precision
from blobflow.runtime.system.sandbox import PathSandbox
from blobflow.runtime.workspace import Workspace

_NUMERIC = frozenset(DATA_TYPES) - {STRING}
_CACHED_FETCHES = 32


def load(
    path: PathLike,
    device: object = None,
    *,
    precision: Precision = "float32",
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    name: str | None = None,
) -> "Model":
    """Loads a trained model with its weights.

    Parameters
    ----------
    path : path
        A model's folder, the predict net of a Caffe2 init/predict pair, a predictor database, a Paddle program, or a
        net that `blobflow convert` wrote.
    device : {"cpu", "gpu", "gpu:N", "auto"}, optional
        Where the model runs. By default the net's device options decide. A model that is marked for a GPU which this
        machine lacks runs as with "auto": on another GPU, or else on the CPU.
    precision : {"float32", "bf16", "tf32", "fp16"}, default "float32"
        A lower precision lets a GPU trade accuracy for speed.
    inputs : list of str, optional
        The blobs that the caller will feed. By default they are inferred from the nets.
    outputs : list of str, optional
        The blobs to return in place of the model's own outputs. The model then ends there: only the operators that
        they need must be supported, and only the inputs that they need must be fed.
    name : str, optional
        The export to load, for a predictor database that holds several.

    Returns
    -------
    Model

    Examples
    --------
    >>> net = bf.Net()
    >>> y = net.Relu(net.input("x", (None, 2)), name="y")
    >>> bf.extract_model(net, bf.Workspace(), "x", y).save("model.minidb")
    >>> model = bf.load("model.minidb")
    >>> model.run({"x": np.float32([[-1, 2]])})
    {'y': array([[0., 2.]], dtype=float32)}
    """
    return Model(path, device, precision, inputs=inputs, outputs=outputs, name=name)


class _Fetch(NamedTuple):
    """The executor that is compiled for one `fetch` list, and where to find its results."""

    executor: Interpreter
    # For each result: its blob, its SSA value if the net writes it, and whether it must be copied.
    results: list[tuple[str, int | None, bool]]


class Model:
    """A net with its weights, ready to predict. `bf.load` and `bf.extract_model` return one.

    Every run starts from the same weights, so any number of threads may run a model at once. The class takes the
    arguments of `bf.load` and its instances are callable, so it can be passed to Ray's `map_batches`.

    Parameters
    ----------
    source : path or Model
        The model's files, or a model to set up again, for example on another device.
    device, precision, inputs, outputs, name
        As for `bf.load`.

    Attributes
    ----------
    net : NetDef
        A copy of the predict net. Editing it does not change the model.

    Examples
    --------
    >>> net = bf.Net()
    >>> y = net.Mul(net.input("x", (None, 2)), net.param("w", 2, 3.0), name="y")
    >>> ws = bf.Workspace()
    >>> ws.run(net.init)
    >>> model = bf.extract_model(net, ws, "x", y)
    >>> list(model.inputs), list(model.params), list(model.outputs)
    (['x'], ['w'], ['y'])
    >>> model.run({"x": np.float32([[1, 2]])})
    {'y': array([[3., 6.]], dtype=float32)}
    >>> model({"x": np.float32([[1, 2]]), "id": np.array([7])})
    {'id': array([7]), 'y': array([[3., 6.]], dtype=float32)}
    """

    def __init__(
        self,
        source: "PathLike | Model | ImportedModel",
        device: object = None,
        precision: Precision = "float32",
        *,
        inputs: Sequence[str] | None = None,
        outputs: Sequence[str] | None = None,
        name: str | None = None,
    ) -> None:
        imported = _import(source, inputs, name, None if outputs is None else _output_names(outputs))
        # Unresolved, since a pickled model may be loaded on another machine.
        self._device = None if device is None else str(device)
        device = _default_device(imported.net) if device is None else device
        self._workspace = Workspace(device, imported.root, precision=precision, sealed=True)
        serialized = imported.net.SerializeToString()
        self.net = NetDef.FromString(serialized)
        self._graph = graph = Graph(imported.net, self._workspace.sandbox, serialized)
        self._imported = dataclasses.replace(imported, outputs=imported.outputs or last_results(graph))
        self._params = {name: freeze(value) for name, value in imported.params.items()}
        self._param_specs = {name: spec_of(value, with_value=True) for name, value in self._params.items()}
        self._feedable = {*imported.inputs, *self._params, *graph.inputs, *graph.external_inputs}
        # Feeds need no copy, unless an impure operator might keep one.
        self._borrows_feeds = all(node.op.pure for node in graph.nodes)
        self._fetches: dict[tuple[tuple[str, ...] | None, bool], _Fetch] = {}
        # For the last run's shapes, with that run's `fetch` and the names of its results.
        self._shortcut: tuple[Shortcut, object, list[str]] | None = None

        unknown = {name: graph.declared.get(name, UNKNOWN) for name in imported.inputs}
        analysis = analyse(graph, self._param_specs | unknown, self._workspace.device)
        raise_all(analysis.errors)
        for needed in {placement.device for placement in analysis.placements.values()}:
            get_device(needed)
        self._prepare(None, False)

        # Queues are created now, so that the caller can fill them before the first run. Every run reuses them.
        makers = [
            imported.net.op[node.index]
            for node, placement in analysis.placements.items()
            if node.keeps_handle and placement.outputs[0].kind is Kind.QUEUE
        ]
        self._queue_net = NetDef(name=graph.name, op=makers, var=imported.net.var)
        self._queues = self._make_queues(self._workspace)
        self._with_fed_records = with_fed_records(self._imported, graph, analysis) if self._queues else None

    @property
    def params(self) -> Mapping[str, Any]:
        """The weights, as read-only arrays on the host."""
        return MappingProxyType(self._params)

    @cached_property
    def inputs(self) -> Mapping[str, Spec]:
        """The Spec of each blob that `run` must be fed. A dtype or shape that the files do not state is None."""
        return input_specs(self._graph, self._param_specs, self._imported.inputs)

    @cached_property
    def outputs(self) -> Mapping[str, Spec]:
        """The Spec of each blob that `run` returns by default."""
        given = {**self._param_specs, **self.inputs}
        specs = given | blob_specs(self._graph, analyse(self._graph, given, self._workspace.device))
        return {name: specs.get(name, UNKNOWN) for name in self._imported.outputs}

    def run(
        self,
        feeds: Mapping[str, Any],
        lod: Mapping[str, Sequence[Sequence[int]]] | None = None,
        fetch: Iterable[str] | None = None,
    ) -> dict[str, Any]:
        """Runs the model once.

        Parameters
        ----------
        feeds : dict
            An array for each input. A feed may also replace a weight for this run. Feeds for all the outputs of a
            `Read` replace a record of the model's queue, which is then not read. A GPU feed is read as if on its
            library's current stream, and the host does not wait for it.
        lod : dict, optional
            For each feed that holds sequences, its lists of offsets, such as `{"words": [[0, 2, 5]]}`.
        fetch : list of str, optional
            The blobs to return, by default the model's outputs.

        Returns
        -------
        dict
            Arrays by name, which the caller owns. They are on the GPU if any feed is.
        """
        if (shortcut := self._shortcut) and lod is None and type(feeds) is dict and not profile.active:
            (inputs, run), last_fetch, names = shortcut
            is_alike = len(feeds) == len(inputs) and type(fetch) is type(last_fetch) and fetch == last_fetch
            if is_alike and (results := run([*map(feeds.get, inputs)])):
                return {names[0]: results[0]} if len(names) == 1 else dict(zip(names, results, strict=True))
            self._shortcut = None
        return self._run(feeds, lod, fetch, False)

    def __call__(
        self, batch: Mapping[str, Any], columns: Mapping[str, str] | None = None, fetch: Iterable[str] | None = None
    ) -> dict[str, Any]:
        """Runs the model on a batch of columns, and returns the batch with the results in place of the fed columns.

        Parameters
        ----------
        batch : dict
            Columns by name, each with a row for each record.
        columns : dict, optional
            The column to feed to each input. By default an input takes the column of its own name, and a model's
            only input also takes "image" or the only column.
        fetch : list of str, optional
            The blobs to add to the batch, by default the model's outputs.
        """
        chosen = input_columns(self.inputs, batch, columns or {})
        feeds = {name: as_feed(name, batch[column], self.inputs.get(name)) for name, column in chosen.items()}
        return with_results(batch, chosen.values(), self._run(feeds, None, fetch, True))

    def _run(
        self,
        feeds: Mapping[str, Any],
        lod: Mapping[str, Sequence[Sequence[int]]] | None,
        fetch: Iterable[str] | None,
        keeps_lod: bool,
    ) -> dict[str, Any]:
        names = None if fetch is None else (fetch,) if isinstance(fetch, str) else tuple(fetch)
        is_mapping = type(feeds) is dict or isinstance(feeds, Mapping)
        key = names, is_mapping and not self._params.keys().isdisjoint(feeds)
        executor, results = self._fetches.get(key) or self._prepare(*key)
        if not (is_mapping and self._feedable.issuperset(feeds) and self._imported.inputs.keys() <= feeds.keys()):
            if (
                is_mapping
                and self._with_fed_records
                and (feeds.keys() - self._feedable) & self._with_fed_records.inputs.keys()
            ):
                return self._record_model._run(feeds, lod, names, keeps_lod)
            raise wrong_names(feeds, self._imported.inputs, self._feedable)
        if lod is not None and not (isinstance(lod, Mapping) and lod.keys() <= feeds.keys()):
            raise NetError("lod must map names of feeds to their lists of offsets", 'such as {"words": [[0, 2, 5]]}')
        blobs = self._params | self._queues
        target: Device = CPU
        for name, value in feeds.items():
            plain = type(value) is np.ndarray and value.dtype in _NUMERIC and value.flags.c_contiguous
            if plain and self._borrows_feeds and not lod:
                # Each run gets a new view, since it may mark the array read-only, and the GPU copy dies with the view.
                blobs[name] = value.view()
            else:
                blobs[name] = held = held_feed(name, value, lod.get(name) if lod else None)
                if target is CPU and not isinstance(held, bytes):
                    target = device_of(held.data if isinstance(held, Ragged) else held)

        # The annotations are quoted so that they are not evaluated in every run.
        def deliver(env: "list[Checked]") -> "dict[str, Any]":
            fetched = {}
            for name, number, copy in results:
                value = None if number is None else env[number]
                value = look_up(blobs, name) if value is None else value
                fetched[name] = _fetched(name, value, copy, target, keeps_lod)
            if not key[1] and (shortcut := Shortcut.around(executor, [result[1:] for result in results])):
                last_fetch = list(fetch) if type(fetch) is list else fetch if type(fetch) is str else names
                self._shortcut = (shortcut, last_fetch, list(fetched)) if len(shortcut.inputs) == len(feeds) else None
            return fetched

        try:
            return executor.run(self._workspace.context(blobs), deliver)  # type: ignore[no-any-return]
        except NetError as error:
            raise mistyped(feeds, self._param_specs | dict(self.inputs)) or error from error.__cause__

    def queue(self, name: str | None = None) -> BlobsQueue:
        """Returns a queue that `run` reads from, for the caller to fill.

        Parameters
        ----------
        name : str, optional
            The queue's blob. It may be left out if the model has only one queue.
        """
        if name is None and len(self._queues) == 1:
            (name,) = self._queues
        if name is None or name not in self._queues:
            names = listed(f'"{queue}"' for queue in self._queues) or "none"
            problem = "no single queue" if name is None else f'no queue "{name}"'
            raise NetError(f"the model has {problem}", f"its queues are {names}")
        return self._queues[name]

    def feed_into(self, workspace: Workspace) -> dict[str, BlobsQueue]:
        """Prepares a workspace to run `net`, and returns the net's queues by name.

        Parameters
        ----------
        workspace : Workspace
            Receives a copy of the weights, and the new queues.
        """
        for name, value in self._params.items():
            workspace.feed(name, value)
        return self._make_queues(workspace)

    def save(self, path: PathLike, inputs: Mapping[str, Any] | None = None) -> None:
        """Writes the model atomically to one file, which `bf.load` can load.

        Parameters
        ----------
        path : path
            A name that ends in .onnx gives standard ONNX. Otherwise the file is one that Caffe2's predictor_exporter
            loads, if it exists or its name ends in .minidb or .db. Any other path is the folder to write that in.
        inputs : dict, optional
            For ONNX, which states every input's dtype and rank: a Spec or an example array for inputs whose files do
            not. An example's sizes stay free. By default, the most usual dtype and rank that the net accepts are taken.
        """
        if Path(path).suffix.lower() != ".onnx":
            if inputs:
                raise NetError(f"inputs= applies only to ONNX, and {path} does not end in .onnx")
            return save_model(self._imported, Path(path))
        model = self._record_model if self._with_fed_records else self
        save_onnx(model._imported, with_stated(model.inputs, inputs or {}), Path(path))

    def __reduce__(self) -> tuple[Any, ...]:
        params = {
            name: handle_to_proto(name, value) if isinstance(value, Handle) else value
            for name, value in self._params.items()
        }
        return _unpickle, (
            dataclasses.replace(self._imported, params=params),
            self._device,
            self._workspace.settings.precision,
        )

    def __repr__(self) -> str:
        inputs, outputs = ", ".join(self._imported.inputs), ", ".join(self._imported.outputs)
        return printable(f'<Model "{self._graph.name}": {inputs} -> {outputs}>')

    @cached_property
    def _record_model(self) -> "Model":
        assert self._with_fed_records is not None
        return Model(self._with_fed_records, self._device, self._workspace.settings.precision)

    def _make_queues(self, workspace: Workspace) -> dict[str, BlobsQueue]:
        if self._queue_net.op:
            workspace.run(self._queue_net)
        return {op.output[0]: workspace.queue(op.output[0]) for op in self._queue_net.op}

    def _prepare(self, fetch: tuple[str, ...] | None, feeds_weights: bool) -> _Fetch:
        graph, names = self._graph, list(dict.fromkeys(self._imported.outputs if fetch is None else fetch))
        known = {*graph.written, *self._imported.inputs, *self._params}
        for name in names:
            if name not in known and not graph.writes_unnamed:
                role = "lists the output" if fetch is None else "is asked for"
                raise NetError(f'the model {role} "{name}", but has no such blob', did_you_mean(str(name), known))
        executor = self._workspace.executor_for(graph, names, store_wanted=False)
        if not feeds_weights:
            executor.fix_weights(self._params)
        values = {name: graph.written[name] for name in names if name in graph.written}
        exclusive = exclusive_values(graph, list(values.values()), (value for _, value in executor.stored))
        prepared = _Fetch(executor, [(name, values.get(name), values.get(name) not in exclusive) for name in names])
        if len(self._fetches) >= _CACHED_FETCHES:
            self._fetches = {}
        self._fetches[fetch, feeds_weights] = prepared
        return prepared


def _output_names(given: object) -> list[str]:
    names = [given] if isinstance(given, str) else list(given) if isinstance(given, Iterable) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise NetError(f"outputs= must list the names of one or more blobs, not {given!r:.60}")
    return list(dict.fromkeys(map(str, names)))


def _import(source: object, inputs: Sequence[str] | None, name: str | None, outputs: list[str] | None) -> ImportedModel:
    if isinstance(source, Model | ImportedModel) and inputs is None and name is None:
        imported = source._imported if isinstance(source, Model) else source
        return imported if outputs is None else with_outputs(imported, outputs)
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise DataError(f"a model is loaded from a path, not from {source!r:.60}")
    return import_model(Path(source), inputs, name, outputs)


def _default_device(net: NetDef) -> str | None:
    """Returns "auto" if the net names a GPU that this machine lacks, else None, so that its device options apply."""
    try:
        if (ordinal := marked_gpu(net)) is not None:
            get_device(f"gpu:{ordinal}")
    except DeviceError:
        return "auto"
    return None


def last_results(graph: Graph) -> list[str]:
    """Returns the blobs that the net writes and never reads, as the outputs of a model that lists none.

    An operator's secondary outputs are left out if its first output is read.
    """
    return [
        graph.names[value]
        for node in graph.nodes
        for port, value in zip(node.output_ports, node.outputs, strict=False)
        if graph.written[graph.names[value]] == value and not graph.readers[value]
        if port.variadic or not graph.readers[node.outputs[0]]
    ]


def _fetched(name: str, value: Value, copy: bool, target: Device, keeps_lod: bool) -> Any:
    if isinstance(value, LoDTensor) and not keeps_lod:
        value = value.data
    elif isinstance(value, Handle):
        raise DTypeError(f'blob "{name}" is a {value.spec.kind}, which has no value to fetch')
    return hand_out_on(target, value, copy)


def _unpickle(imported: ImportedModel, device: str | None, precision: Precision) -> Model:
    sandbox = PathSandbox(imported.root, sealed=True)
    for name, value in imported.params.items():
        if isinstance(value, BlobProto):
            imported.params[name] = handle_from_proto(value, sandbox)
    return Model(imported, device, precision)
