"""What a model is fed, and what is wrong with it."""

from collections.abc import Collection, Container, Mapping, Sequence
from typing import Any

from blobflow.proto.errors import DTypeError, Error, NetError, did_you_mean
from blobflow.proto.tensors import STRING, dtype_name
from blobflow.runtime.ir.spec import UNKNOWN, Spec
from blobflow.runtime.ir.values import Value
from blobflow.runtime.memory.blobs import snapshot, spec_of


def held_feed(name: str, value: Any, lod: Sequence[Sequence[int]] | None) -> Value:
    try:
        return snapshot(value, lod, wait=False)
    except Error as error:
        error.place = f'feed "{name}"'
        raise


def wrong_names(feeds: Any, needed: Collection[str], feedable: Container[str]) -> Error:
    inputs = ", ".join(f'"{name}"' for name in needed) or "none"
    if not isinstance(feeds, Mapping):
        return NetError(f"feeds must be a dict by name, not {type(feeds).__name__}", f"the inputs are {inputs}")
    for name in feeds:
        if name not in feedable:
            hint = did_you_mean(str(name), needed, f"its inputs are {inputs}")
            return NetError(f'the model has no input or parameter "{name}"', hint)
    missing = [f'"{name}"' for name in needed if name not in feeds]
    return NetError(
        f"no feed is given for the input{'s' * (len(missing) > 1)} {', '.join(missing)}",
        "if the init net holds its real value, name the true inputs with bf.load(..., inputs=[...])",
    )


def mistyped(feeds: Mapping[str, Any], specs: Mapping[str, Spec]) -> Error | None:
    """A feed of the wrong dtype, which explains a failure better than the operator that met it."""
    for name, value in feeds.items():
        expected = specs.get(name, UNKNOWN).dtype
        given = spec_of(snapshot(value)).dtype
        if expected is not None and given is not None and given != expected:
            return DTypeError(
                f'feed "{name}" is {dtype_name(given)}, but the model takes {dtype_name(expected)}',
                "" if STRING in (given, expected) else f'convert it with astype("{expected}")',
            )
    return None
