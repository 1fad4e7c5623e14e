"""`bf.infer`: shape and dtype inference for a whole net."""

from collections.abc import Iterable, Mapping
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
from blobflow.runtime.system.urls import given_urls
from blobflow.runtime.workspace import Workspace


def infer(
    net: NetDef | Source,
    inputs: Mapping[str, Any] | None = None,
    *,
    device: object = None,
    root: PathLike = ".",
    allow_urls: str | Iterable[str] = (),
) -> dict[str, Spec]:
    """Checks a net and infers the dtype and shape of each blob, without running it.

    It may peek at a data set's first record, but it consumes none, writes nothing and never waits.

    Parameters
    ----------
    net : Net, NetDef, path or bytes
        The net, or its file or serialized form.
    inputs : dict, optional
        An example array or a Spec for each blob that is fed.
    device : {"cpu", "gpu", "gpu:N", "auto"}, optional
        Overrides the net's device options.
    root : path, default "."
        The folder where the net's relative paths start.
    allow_urls : str or list of str, optional
        The prefixes of the URLs at which it may peek, such as "s3://bucket/". Those given to a `bf.Net` need none.

    Returns
    -------
    dict
        The Spec of each blob after the last operator that writes it.

    Raises
    ------
    NetError
        One error that lists every mistake found.

    Examples
    --------
    >>> net = bf.Net()
    >>> y = net.Transpose(net.input("x", (None, 3)), name="y")
    >>> bf.infer(net, {"x": np.zeros((8, 3), np.float32)})["y"].shape
    (3, 8)
    """
    sandbox = PathSandbox(Path(root).absolute()).allowing(allow_urls).allowing(given_urls(net))
    net = net_from(net)
    if not isinstance(inputs, Mapping | None):
        raise NetError(f"inputs must be a dict by name, not {type(inputs).__name__}")
    graph = Graph(net, sandbox, net.SerializeToString())
    given = {name: input_spec(value) for name, value in (inputs or {}).items()}
    analysis = analyse_shapes(graph, given, None if device is None else device_name(device))
    raise_all(analysis.errors)
    return given | blob_specs(graph, analysis)


def infer_in(workspace: Workspace, net: NetDef) -> dict[str, Spec]:
    """`infer` with the workspace's blobs as the inputs, and with its root and its allowed URLs."""
    held = {name: value for name, value in workspace.blobs.items() if name in workspace}
    return infer(net, held, root=workspace.sandbox.root, allow_urls=workspace.sandbox.urls)


def input_spec(value: Any) -> Spec:
    if isinstance(value, Spec):
        return value
    as_it_is = isinstance(value, Handle) or isinstance(value, np.ndarray) and value.dtype in DATA_TYPES
    return spec_of(value if as_it_is else snapshot(value), with_value=True)
