"""`blobflow inspect`: prints or draws a cost report for each net."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from blobflow.importers.finding import SingleNet, find_model
from blobflow.importers.net_files import NetPair
from blobflow.model.model import Model, load
from blobflow.proto.errors import Error, counted, raise_all
from blobflow.proto.files import write_whole
from blobflow.runtime.compile.graph import Graph
from blobflow.runtime.ir.spec import Kind, Spec
from blobflow.tools.arguments import options
from blobflow.tools.arguments.analysis import NetSequence, open_nets, reads, shape_option
from blobflow.tools.arguments.inputs import check_spared, choose_device
from blobflow.tools.inspect import cost_tables, drawing
from blobflow.tools.inspect.costs import CostReport, with_batch
from blobflow.tools.output.tables import show_json
from blobflow.tools.output.terminal import note, say


@click.command()
@options.files_argument
@shape_option
@click.option(
    "--batch-size", type=click.IntRange(1), help="The size of an open batch dimension. By default the reader's, or 1."
)
@options.feed_option
@click.option("--svg", type=options.FILE, help="Draw the graph, with shapes and devices. Needs Graphviz.")
@click.option("--dot", type=options.FILE, help="Write that drawing as DOT, which needs no Graphviz.")
@options.device_option
@options.net_options
def inspect(
    files: Sequence[str],
    shapes: dict[str, Spec],
    batch_size: int | None,
    feeds: dict[str, str],
    svg: Path | None,
    dot: Path | None,
    device: str,
    as_json: bool,
    **opening: Any,
) -> None:
    """Show the inputs and outputs, and each operator's parameters, FLOPs and memory.

    NET is a model, a net or a plan. Give a training net after the net that makes its weights.
    The figures are for one run of the net as it is written. A multiply-add is two FLOPs.
    """
    for path, option in ((svg, "--svg"), (dot, "--dot")):
        check_spared(path, option, [*files, *feeds.values()])
    device = choose_device(device)
    nets = open_nets(files, fallback=_model_of_nets, **opening)
    nets.give(feeds, shapes)
    reports = _reports(nets, device, batch_size)
    if svg or dot:
        text = drawing.as_dot(reports)
        for path, make in ((dot, str.encode), (svg, drawing.as_svg)):
            if path:
                with write_whole(path) as file:
                    file.write(make(text))
    if as_json:
        show_json({"nets": list(map(cost_tables.as_object, reports))})
    else:
        say("\n\n".join(map(cost_tables.as_text, reports)))
    for hint in dict.fromkeys(hint for report in reports for hint in _hints(report)):
        note(f"hint: {hint}")


def _model_of_nets(files: Sequence[str]) -> Model | None:
    """Loads the files as a model if they are its predict net, its pair of nets or one converted net."""
    paths = list(map(Path, files))
    try:
        found = find_model(paths[-1])
    except Error:
        return None
    is_pair = isinstance(found, NetPair) and paths in ([found.predict], list(found))
    if not (is_pair or (isinstance(found, SingleNet) and len(paths) == 1)):
        return None
    try:
        return load(paths[-1], "cpu")
    except Error as error:  # nets may be named like a model's and still break a model's rules
        note(f"warning: {paths[-1]} is taken as a plain net, since it does not load as a model: {error.message}")
        return None


def _reports(nets: NetSequence, device: str, batch_size: int | None) -> list[CostReport]:
    """Returns a cost report for each net, except the init nets before the last."""
    graphs, inputs = list(nets.results), nets.open_inputs()
    batches = dict(zip(graphs, _batch_sizes(graphs), strict=True))
    for name, spec in inputs.items():
        if spec.kind is Kind.TENSOR and "N" in (spec.shape or ()):
            nets.inputs[name] = with_batch(spec, batch_size or batches[graphs[-1]])
    analyses = list(nets.analyses(device, lenient=True))
    errors: list[Error] = [error for _, analysis in analyses for error in analysis.errors]
    raise_all(errors)
    reports, held = [], set(nets.params)
    for graph, analysis in analyses:
        sets_up = not (reads(graph) or graph.batch_sources())
        if graph is graphs[-1] or not sets_up:
            batch = batch_size or batches[graph]
            reports.append(CostReport(graph, analysis, nets.results[graph], held - {*inputs}, batch, not nets.is_model))
        held.update(graph.written if sets_up else ())
    return reports


def _batch_sizes(graphs: Sequence[Graph]) -> Iterator[int | None]:
    """For each net, the size of a full batch of its readers: 1 without any, and None where they differ."""
    of_handles: dict[str, Any] = {}
    for graph in graphs:
        makers = (node for node in graph.nodes if node.op.makes_handle and node.outputs)
        of_handles |= {graph.names[node.outputs[0]]: getattr(node.op, "batch_size", 0) for node in makers}
        sizes = {
            getattr(node.op, "batch_size", 0) or of_handles.get(graph.names[handle], 0)
            for node, handle in graph.batch_sources()
        } - {0}
        yield None if len(sizes) > 1 else max(sizes, default=1)


def _hints(report: CostReport) -> Iterator[str]:
    vague = [blob for blob in report.inputs if blob.elements is None]
    if len(vague) > 4:
        yield f"{counted(len(vague), 'input')} have no shape; if they are weights, first name the net that makes them"
        return
    batches = (blob for step in report.steps if step.node.op.takes_batches for blob in step.outputs)
    vague += (blob for blob in batches if blob.is_read and blob.elements is None)
    for blob in vague:
        sizes = ",".join(str(dim) if isinstance(dim, int) else "?" for dim in blob.spec.shape or ()) or "SIZES"
        yield f'the size of "{blob.name}" is unknown; give it as --shape {blob.name}={sizes}'
