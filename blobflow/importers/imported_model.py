"""ImportedModel, which every model format is converted to, and the helpers that importers share."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from blobflow.proto import NetDef, OpDef
from blobflow.proto.errors import DataError, NetError, counted, did_you_mean, listed
from blobflow.proto.tensor_pb2 import PROTO_CUDA, PROTO_HIP
from blobflow.proto.tensors import MAX_RANK
from blobflow.runtime.ir.values import Checked
from blobflow.runtime.op import registry
from blobflow.runtime.op.base import Operator, Scoped

MOST_TYPES = 40  # the most unsupported operator types that an error lists
# In elements. It is limited because saving a model writes a placeholder fill of each example's size.
_LARGEST_EXAMPLE = 1 << 24


@dataclass
class ImportedModel:
    net: NetDef
    params: dict[str, Checked]  # on the host
    inputs: dict[str, tuple[int, ...] | None]  # each with the shape of an example, if the files give one
    outputs: list[str]  # if empty, the outputs are the blobs that the net writes and never reads
    root: Path  # the only folder that the net may read


class MissingWeights(DataError):
    """Raised for a program whose weights are not there. `model` has no params, but its net declares them."""

    model: ImportedModel


def nested_nets(op: OpDef) -> Iterator[tuple[str, NetDef]]:
    """Yields the nets among an operator's arguments, except those that it ignores."""
    for argument in op.arg:
        for net in [argument.n] if argument.HasField("n") else argument.nets:
            if argument.name not in getattr(_operator(op.type), "ignored", ()):
                yield argument.name, net


def all_ops(net: NetDef) -> Iterator[OpDef]:
    for op in net.op:
        yield op
        for _, nested in nested_nets(op):
            yield from all_ops(nested)


def _operator(op_type: str) -> type[Operator] | None:
    try:
        return registry.find(op_type)
    except NetError:
        return None


def unknown_types(nets: Iterable[NetDef]) -> dict[str, int]:
    """Returns how often the nets use each operator type that blobflow lacks."""
    uses = Counter(str(op.type) for net in nets for op in all_ops(net))
    return {name: count for name, count in sorted(uses.items()) if _operator(name) is None}


def check_operators(model: Path, nets: Iterable[NetDef]) -> None:
    """Raises one error that lists every operator type that the nets use and blobflow lacks."""
    if missing := [with_uses(name, uses) for name, uses in unknown_types(nets).items()]:
        registry.registered()  # raises if a plugin fails to load, which explains the problem better
        raise NetError(
            f"{model} needs {counted(len(missing), 'operator')} that blobflow lacks: {listed(missing, MOST_TYPES)}",
            "add your own with bf.register, or load the model only up to a blob, with outputs= or --fetch",
        )


def with_uses(operator_type: str, uses: int) -> str:
    """Formats an operator type for an error, with its count if it is used more than once."""
    return operator_type if uses == 1 else f"{operator_type} ({uses:,} times)"


def marked_gpu(net: NetDef) -> int | None:
    """The highest-numbered GPU that a net's device options or copies ask for, or None if they ask for no GPU."""
    ops = list(all_ops(net))
    nets = [net, *(nested for op in ops for _, nested in nested_nets(op))]
    options = [each.device_option for each in nets] + [op.device_option for op in ops]
    is_marked = any(option.device_type in (PROTO_CUDA, PROTO_HIP) for option in options)
    if is_marked or any(op.type == "CopyCPUToGPU" for op in ops):
        return max(0, *(option.device_id for option in options))
    return None


def outside_reads(net: NetDef, written: set[str] | None = None) -> dict[str, list[tuple[OpDef, int]]]:
    """Returns the net's live-in blobs, which it reads before writing, each with its (operator, input position)s."""
    written = set() if written is None else written
    reads: dict[str, list[tuple[OpDef, int]]] = {}
    for op in net.op:
        for position, name in enumerate(op.input):
            if name not in written:
                reads.setdefault(name, []).append((op, position))
        # A loop's condition runs before its body. Other nested nets are alternatives.
        nets = sorted(nested_nets(op), key=lambda pair: pair[0] != "cond_net")
        if nets and not issubclass(_operator(op.type) or Scoped, Scoped):  # its nets see only its own inputs
            nets = []
        before = set(written if nets else ())
        for role, nested in nets:
            inside = before if role == "cond_net" else set(before)
            for name, readers in outside_reads(nested, inside).items():
                reads.setdefault(name, []).extend(readers)
            written |= inside
        written.update(op.output)
    return reads


def chosen_inputs(given: Sequence[str], reads: Iterable[str]) -> list[str]:
    """Returns the names in `inputs=` as a list, after checking that the net reads them."""
    names, known = [given] if isinstance(given, str) else list(given), list(reads)
    for name in names:
        if name not in known:
            raise NetError(f'inputs= names "{name}", which the net does not read', did_you_mean(str(name), known))
    return names


def claimed_example(dims: Iterable[int]) -> tuple[int, ...] | None:
    """Turns a declared shape into an example shape, with 1 for each -1. Returns None if it is too large."""
    shape = tuple(max(size, 1) for size in dims)
    return shape if len(shape) <= MAX_RANK and math.prod(shape) <= _LARGEST_EXAMPLE else None


def example_shape(placeholder: Checked) -> tuple[int, ...] | None:
    """Returns the shape of an input's placeholder, or None if it has at most one element and so tells nothing."""
    return placeholder.shape if getattr(placeholder, "size", 0) > 1 else None
