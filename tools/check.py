"""`blobflow check`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from blobflow.inference import input_spec
from blobflow.proto import NetDef, PlanDef
from blobflow.proto.errors import Error, raise_all
from blobflow.proto.io import load_net_or_plan
from blobflow.proto.tensors import dtype_name
from blobflow.runtime.dims import show
from blobflow.runtime.folder import Folder
from blobflow.runtime.graph import Graph
from blobflow.runtime.passes.resolve import Analysis, blob_specs, forecast
from blobflow.runtime.plan import plan_graphs
from blobflow.runtime.spec import Kind, Spec
from blobflow.tools import options
from blobflow.tools.terminal import say, table


@click.command()
@options.files_argument
@options.device_option
@options.feed_option
@options.root_option
@options.allow_write_option
@options.debug_option
def check(files: Sequence[str], device: str, feeds: dict[str, str], root: Path, allow_write: Sequence[Path]) -> None:
    """Show every blob's kind, dtype, shape and device, or every mistake.

    NET is a net, a plan or a model. Nothing is written, and no record is used up.
    Several nets are checked in turn, each with the blobs that the earlier ones leave.
    """
    folder = Folder(root.absolute(), tuple(path.absolute() for path in allow_write))
    device = options.choose_device(device)
    fed = {name: input_spec(options.load_feed(path)) for name, path in feeds.items()}
    if model := options.model_in(files, "cpu"):
        specs = {name: input_spec(value) for name, value in model.params.items()} | dict(model.inputs) | fed
        graphs = _graphs(model.net, folder)
    else:
        specs, graphs = fed, [graph for file in files for graph in _graphs(load_net_or_plan(file), folder)]
    errors: list[Error] = []
    copies: list[str] = []
    writes_files = False
    for graph in graphs:
        analysis = forecast(
            graph,
            specs | {n: fed[n] for n in fed if graph is graphs[-1]},
            device,
            anything_may_exist=any(g.writes_unnamed for g in graphs),
        )
        errors += analysis.errors
        for node in analysis.placements:
            # Once a net has written files, what is on disk now says little about what later operators will find.
            writes_files |= node.op.writes_files
            if hasattr(node.op, "preflight") and not writes_files and not errors:
                try:
                    node.op.preflight(*(analysis.specs[value] for value in node.inputs[: len(node.input_ports)]))
                except Error as error:
                    errors.append(graph.located(error, node))
        copies += _copies_back(graph, analysis)
        specs |= blob_specs(graph, analysis)
    raise_all(errors)
    rows = [("blob", "kind", "dtype", "shape", "device", ""), *(_row(name, spec) for name, spec in specs.items())]
    say("\n".join([*table(rows), *copies]))


def _graphs(loaded: NetDef | PlanDef, folder: Folder) -> list[Graph]:
    def build(net: NetDef) -> Graph:
        return Graph(net, folder, net.SerializeToString())

    return list(plan_graphs(loaded, build).values()) if isinstance(loaded, PlanDef) else [build(loaded)]


def _row(name: str, spec: Spec) -> tuple[str, ...]:
    if spec.kind is Kind.UNKNOWN:
        return name, "?", "?", "?", "?", "known once it is fed or computed"
    if spec.kind is not Kind.TENSOR:
        return name, spec.kind, "", "", spec.device, "; ".join(map(str, spec.fields or ()))
    return name, spec.kind, dtype_name(spec.dtype), show(spec.shape), spec.device, " ".join(spec.notes)


def _copies_back(graph: Graph, analysis: Analysis) -> Iterator[str]:
    """A copy to the host makes the CPU wait for the GPU."""
    for node, placement in analysis.placements.items():
        for value, target in zip(node.inputs, placement.copies, strict=False):
            if target == "cpu":
                taker = f'op {node.index} ({node.type}) of net "{graph.name}"'
                yield f'copy to the host: "{graph.names[value]}", for {taker}'
