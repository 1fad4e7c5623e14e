"""A model that reads from a queue, rewritten to take the record's fields as feeds."""

import dataclasses

from blobflow.importers.parts import ImportedModel
from blobflow.proto import NetDef
from blobflow.proto.tensors import DATA_TYPES
from blobflow.runtime.compile.graph import Graph
from blobflow.runtime.compile.passes.resolve import Analysis


def with_fed_records(parts: ImportedModel, graph: Graph, analysis: Analysis) -> ImportedModel | None:
    """Without the net's own readers and their `Read`s, whose outputs become inputs. None where that changes more."""
    handles = {node.outputs[0] for node in graph.nodes if node.keeps_handle}
    net, inputs, used = NetDef(), dict(parts.inputs), {*parts.inputs, *parts.params}
    net.CopyFrom(parts.net)
    del net.op[:], net.var[:]
    for node in graph.nodes:
        op = parts.net.op[node.index]
        if node.keeps_handle:
            continue
        if handles.isdisjoint(node.inputs):
            net.op.append(op)
        elif op.type == "Read" and used.isdisjoint(op.output):
            for name, spec in zip(op.output, analysis.placements[node].outputs, strict=True):
                inputs[name] = None
                dims = [size if isinstance(size, int) else -1 for size in spec.shape or ()]
                net.var.add(name=name, dtype=DATA_TYPES.get(spec.dtype), dims=dims, lod_level=spec.lod_level or None)
        else:
            return None
        used.update(op.input, op.output)
    replaced = {graph.names[value] for value in handles} | {var.name for var in net.var}
    net.var.extend(var for var in parts.net.var if var.name not in replaced)
    return dataclasses.replace(parts, net=net, inputs=inputs)
