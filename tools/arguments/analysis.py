"""Shape analysis of the nets on a command line, for `blobflow check` and `blobflow inspect`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import click
import numpy as np

from blobflow.importers.imported_model import ImportedModel, MissingWeights
from blobflow.model.model import Model, last_results
from blobflow.model.specs import input_specs
from blobflow.proto import NetDef, PlanDef
from blobflow.proto.errors import DTypeError, Error, NetError, did_you_mean, listed
from blobflow.proto.io import load_net_or_plan
from blobflow.proto.tensors import dtype_of
from blobflow.runtime.compile.graph import Graph
from blobflow.runtime.compile.passes.resolve import Analysis, analyse_shapes, blob_specs
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.plan import plan_graphs
from blobflow.runtime.system.sandbox import PathSandbox
from blobflow.tools.arguments import options
from blobflow.tools.arguments.inputs import load_feed, model_in
from blobflow.tools.output.terminal import note
from blobflow.workspace.inference import input_spec

_LIKELY_DTYPES = tuple(map(np.dtype, ("float32", "int32", "int64", "uint8", "bool", "object")))


def _split_shapes(context: click.Context, parameter: click.Parameter, shapes: Sequence[str]) -> dict[str, Spec]:
    specs = {}
    for shape in shapes:
        name, _, given = shape.rpartition("=")
        sizes, _, dtype = given.partition(":")
        words = options.split_numbers(sizes)
        if not all(word.isdecimal() and len(word) < 19 for word in words):
            raise click.BadParameter(f"{shape!r} is not like data=1,3,224,224 or ids=8,20:int64")
        try:
            specs[name] = Spec(tuple(map(int, words)), dtype_of(dtype) if dtype else None)
        except Error as error:
            raise click.BadParameter(str(error)) from None
    return specs


shape_option = click.option(
    "--shape",
    "shapes",
    multiple=True,
    metavar="[NAME=]SIZES[:DTYPE]",
    callback=_split_shapes,
    help="An input's shape, such as data=1,3,224,224. A lone input needs no name. May be repeated.",
)


@dataclass
class NetSequence:
    """A sequence of nets, each of which sees the blobs that the earlier ones leave."""

    results: dict[Graph, Sequence[str]] = field(default_factory=dict)  # each net, with its outputs
    params: dict[str, Spec] = field(default_factory=dict)
    inputs: dict[str, Spec] = field(default_factory=dict)
    batches: dict[str, Spec] = field(default_factory=dict)  # the shapes that `--shape` gives for readers' outputs
    is_model: bool = False

    def add(self, net: NetDef, sandbox: PathSandbox) -> Graph:
        graph = Graph(net, sandbox, net.SerializeToString())
        self.results[graph] = list(net.external_output) or last_results(graph)
        return graph

    def analyses(self, device: str, lenient: bool = False) -> Iterator[tuple[Graph, Analysis]]:
        """Yields each net with its shape analysis. With `lenient`, an undefined blob is an input, not an error."""
        specs, graphs = self.params | self.inputs, list(self.results)
        lenient |= any(graph.writes_unnamed for graph in graphs)
        for graph in graphs:
            # The user's inputs override any placeholders that an init net made.
            given = specs | self.inputs if graph is graphs[-1] else specs
            analysis = analyse_shapes(graph, given, device, lenient, self.batches)
            yield graph, analysis
            specs |= blob_specs(graph, analysis)

    def open_inputs(self) -> dict[str, Spec]:
        """Returns the blobs that the nets read and nothing makes, with their declared Specs."""
        found, made = dict(self.inputs), set(self.params)
        for graph in self.results:
            found = {name: graph.declared.get(name, Spec()) for name in reads(graph) if name not in made} | found
            made.update(graph.written)
        return found

    def give(self, feeds: Mapping[str, str], shapes: Mapping[str, Spec]) -> None:
        """Sets the inputs' Specs from `--feed` and `--shape`."""
        self.inputs |= {name: input_spec(load_feed(path)) for name, path in feeds.items()}
        known = self.open_inputs()
        read = {name for graph in self.results for name in reads(graph)}
        delivered = {
            graph.names[v] for graph in self.results for node, _ in graph.batch_sources() for v in node.outputs
        }
        for name, given in shapes.items():
            if name in delivered:
                self.batches[name] = given.but(dtype=given.dtype or _LIKELY_DTYPES[0])
                continue
            if not name and len(known) != 1:
                raise click.UsageError(f"--shape needs a name, since the inputs are {listed(known)}")
            name = name or next(iter(known))
            if name not in read:
                hint = did_you_mean(name, {*known, *delivered}, f"the inputs are {listed(known)}")
                raise NetError(f'--shape names "{name}", which is no input', hint)
            spec = known.get(name) or self.params.get(name, Spec())
            self.inputs[name] = spec.but(shape=given.shape, dtype=given.dtype or spec.dtype, value=None)
        self._guess_dtypes()

    def _guess_dtypes(self) -> None:
        """Gives each input that has only a shape the first likely dtype that the nets accept."""
        untyped = {name: spec for name, spec in self.inputs.items() if spec.dtype is None and spec.shape is not None}
        floats = {name: spec.but(dtype=_LIKELY_DTYPES[0]) for name, spec in untyped.items()}
        if untyped and not self._takes(floats):
            for name, spec in untyped.items():
                taken = (typed for dtype in _LIKELY_DTYPES if self._takes({name: (typed := spec.but(dtype=dtype))}))
                self.inputs[name] = next(taken, floats[name])
        else:
            self.inputs |= floats

    def _takes(self, inputs: dict[str, Spec]) -> bool:
        analyses = replace(self, inputs=self.inputs | inputs).analyses("cpu", lenient=True)
        return not any(isinstance(error, DTypeError) for _, analysis in analyses for error in analysis.errors)


def open_nets(
    files: Sequence[str],
    root: Path,
    allow_write: Sequence[Path],
    allow_url: Sequence[str],
    fallback: Callable[[Sequence[str]], Model | None] | None = None,
) -> NetSequence:
    """Loads the model, or the nets and plans, in `files`. `fallback` may find a model where `model_in` finds none."""
    nets, sandbox = NetSequence(), PathSandbox(root.absolute(), tuple(path.absolute() for path in allow_write))
    sandbox = sandbox.allowing(allow_url)
    try:
        model = model_in(files, "cpu") or (fallback(files) if fallback else None)
    except MissingWeights as error:
        note(f"warning: {files[0]} has no weights beside it, so they are described as the program declares them")
        return _without_weights(error.model, sandbox)
    if model:
        params = {name: input_spec(value) for name, value in model.params.items()}
        nets = NetSequence({}, params, dict(model.inputs), is_model=True)
        nets.results[nets.add(model.net, sandbox)] = list(model.outputs)
        return nets
    for file in files:
        if isinstance(loaded := load_net_or_plan(file), PlanDef):
            plan_graphs(loaded, lambda net: nets.add(net, sandbox))
        else:
            nets.add(loaded, sandbox)
    return nets


def _without_weights(model: ImportedModel, sandbox: PathSandbox) -> NetSequence:
    nets = NetSequence(is_model=True)
    graph = nets.add(model.net, sandbox).checked()
    nets.params = {name: graph.declared[name] for name in graph.external_inputs if name not in model.inputs}
    nets.inputs = input_specs(graph, nets.params, model.inputs)
    return nets


def reads(graph: Graph) -> list[str]:
    """Returns the graph's inputs, without those that an operator only writes to."""
    read = {value for node in graph.nodes for value in node.inputs[: len(node.input_ports)]}
    nested = {name for node in graph.nodes for name in getattr(node.op, "reads", tuple)()}
    return [name for name, value in graph.inputs.items() if value in read or name in nested]
