"""`blobflow check`: runs shape analysis on nets, and prints each blob's Spec or the errors."""

from collections.abc import Iterator, Mapping
from typing import Any

import click

from blobflow.proto.errors import Error, NetError, did_you_mean, raise_all
from blobflow.proto.tensors import dtype_name
from blobflow.runtime.compile.graph import Graph
from blobflow.runtime.compile.passes.resolve import Analysis, blob_specs
from blobflow.runtime.ir.dims import show
from blobflow.runtime.ir.spec import Field, Kind, Spec
from blobflow.tools.arguments import options
from blobflow.tools.arguments.analysis import NetSequence, open_nets, shape_option
from blobflow.tools.arguments.inputs import choose_device
from blobflow.tools.output.tables import aligned, show_json
from blobflow.tools.output.terminal import say


@click.command()
@options.files_argument
@options.device_option
@shape_option
@options.feed_option
@options.net_options
def check(device: str, shapes: dict[str, Spec], feeds: dict[str, str], as_json: bool, **opening: Any) -> None:
    """Show every blob's kind, dtype, shape and device, or the mistakes.

    NET is a net, a plan or a model. Nothing is written, and no record is used up.
    Several nets are checked in turn, each with the blobs that the earlier ones leave.
    """
    device = choose_device(device)
    nets = open_nets(**opening)
    nets.give(feeds, shapes)
    specs = nets.params | nets.inputs
    errors: list[Error] = []
    copies: list[dict[str, Any]] = []
    writes_files = False
    for graph, analysis in nets.analyses(device):
        errors += analysis.errors
        for node in analysis.placements:
            # Preflight checks stop at the first operator that writes files, since later ones may read those files.
            writes_files |= node.op.writes_files
            if not writes_files and not errors:
                try:
                    node.op.preflight(*(analysis.specs[value] for value in node.inputs[: len(node.input_ports)]))
                except Error as error:
                    errors.append(graph.located(error, node))
        copies += _copies_back(graph, analysis)
        specs |= blob_specs(graph, analysis)
    if nets.results and not any(graph.writes_unnamed for graph in nets.results):
        errors += _unmade_outputs(nets, specs)
    raise_all(errors)
    if as_json:
        show_json({"blobs": [_described(name, spec) for name, spec in specs.items()], "copies_to_host": copies})
        return
    rows = [("blob", "kind", "dtype", "shape", "device", ""), *(_row(name, spec) for name, spec in specs.items())]
    say("\n".join(aligned(rows)))
    for copy in copies:
        say('copy to the host: "{blob}", for op {op} ({type}) of net "{net}"'.format_map(copy))


def _unmade_outputs(nets: NetSequence, specs: Mapping[str, Spec]) -> Iterator[Error]:
    """Yields an error for each output of the last net that nothing makes, since `run` would fetch it."""
    made = {*specs, *(name for graph in nets.results for name in graph.written)}
    for name in list(nets.results.values())[-1]:
        if name not in made:
            yield NetError(f'external_output lists "{name}", which no operator makes', did_you_mean(name, made))


def _row(name: str, spec: Spec) -> tuple[str, ...]:
    if spec.kind is Kind.UNKNOWN:
        return name, "?", "?", "?", "?", "known once it is fed or computed"
    if spec.kind is not Kind.TENSOR:
        return name, spec.kind, "", "", spec.device, "; ".join(map(str, spec.fields or ()))
    return name, spec.kind, dtype_name(spec.dtype), show(spec.shape), spec.device, " ".join(spec.notes)


def _described(name: str, spec: Spec) -> dict[str, Any]:
    def shared(of: Spec | Field, shape: object) -> dict[str, Any]:
        dtype = None if of.dtype is None else dtype_name(of.dtype)
        return {"dtype": dtype, "shape": shape, "layout": of.layout, "lod_level": of.lod_level}

    fields = spec.fields and [{"name": field.name, **shared(field, field.dims)} for field in spec.fields]
    device = None if spec.kind is Kind.UNKNOWN else spec.device
    rest = {"ragged": spec.ragged, "device": device, "fields": fields}
    return {"name": name, "kind": spec.kind, **shared(spec, spec.shape), **rest}


def _copies_back(graph: Graph, analysis: Analysis) -> Iterator[dict[str, Any]]:
    """Yields the implicit GPU-to-host copies, which are worth showing because each one synchronises."""
    for node, placement in analysis.placements.items():
        for value, target in zip(node.inputs, placement.copies, strict=False):
            if target == "cpu":
                yield {"blob": graph.names[value], "net": graph.name, "op": node.index, "type": node.type}
