"""`bf.infer`: what a net's blobs will be, without running it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from blobflow.proto import NetDef
from blobflow.proto.errors import NetError, raise_all
from blobflow.proto.files import PathLike
from blobflow.proto.io import Source, net_from
from blobflow.proto.tensors import DATA_TYPES
from blobflow.runtime.compile.graph import Graph
from blobflow.runtime.compile.passes.resolve import analyse_shapes, blob_specs
from blobflow.runtime.devices import device_name
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Handle
from blobflow.runtime.memory.blobs import snapshot, spec_of
from blobflow.runtime.system.sandbox import PathSandbox


def infer(
    net: NetDef | Source, inputs: Mapping[str, Any] | None = None, *, device: object = None, root: PathLike = "."
) -> dict[str, Spec]:
    """The Spec of each blob as the net leaves it. Raises every mistake that it finds, as one error.

    `inputs` maps names to arrays or Specs. It consumes no record, writes nothing and never waits.
    """
    net = net_from(net)
    if not isinstance(inputs, Mapping | None):
        raise NetError(f"inputs must be a dict by name, not {type(inputs).__name__}")
    graph = Graph(net, PathSandbox(Path(root).absolute()), net.SerializeToString())
    given = {name: input_spec(value) for name, value in (inputs or {}).items()}
    analysis = analyse_shapes(graph, given, None if device is None else device_name(device))
    raise_all(analysis.errors)
    return given | blob_specs(graph, analysis)


def input_spec(value: Any) -> Spec:
    if isinstance(value, Spec):
        return value
    as_it_is = isinstance(value, Handle) or isinstance(value, np.ndarray) and value.dtype in DATA_TYPES
    return spec_of(value if as_it_is else snapshot(value), with_value=True)
