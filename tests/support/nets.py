"""Nets written in one line."""

import blobflow as bf
from blobflow.runtime.op.arguments import encode_argument


def op(type, inputs="", outputs="", **arguments):
    """An OpDef. Blob names are separated by spaces."""
    return bf.OpDef(
        type=type,
        input=inputs.split(),
        output=outputs.split(),
        arg=[encode_argument(name, value) for name, value in arguments.items()],
    )


def net(*ops, outputs="", var="", name="test"):
    """A NetDef. `var` is text, such as 'var { name: "x" dtype: FLOAT }'."""
    built = bf.load_net(var.encode()) if var else bf.NetDef()
    built.MergeFrom(bf.NetDef(name=name, op=ops, external_output=outputs.split()))
    return built


def host(array):
    """A NumPy array for a batch from any device."""
    return array.get() if hasattr(array, "get") else array
