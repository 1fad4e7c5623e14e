"""What every kind of model comes down to, and the steps that importers share."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from blobflow.proto import NetDef, OpDef
from blobflow.proto.errors import NetError, counted, did_you_mean, listed
from blobflow.proto.tensor_pb2 import PROTO_CUDA, PROTO_HIP
from blobflow.proto.tensors import MAX_RANK
from blobflow.runtime.ir.values import Value
from blobflow.runtime.op import registry

MOST_TYPES = 40  # of operators that a refusal names
_LARGEST_EXAMPLE = 1 << 24  # elements. A saved model makes a stand-in of each example's size


@dataclass
class ImportedModel:
    net: NetDef
    params: dict[str, Value]  # on the host
    inputs: dict[str, tuple[int, ...] | None]  # each with the shape of an example, if the files give one
    outputs: list[str]  # empty: whatever the net computes last
    root: Path  # the only folder that the net may read


def nested_nets(op: OpDef) -> Iterator[tuple[str, NetDef]]:
    for argument in op.arg:
        for net in [argument.n] if argument.HasField("n") else argument.nets:
            yield argument.name, net


def all_ops(net: NetDef) -> Iterator[OpDef]:
    for op in net.op:
        yield op
        for _, nested in nested_nets(op):
            yield from all_ops(nested)


def check_operators(model: Path, nets: Iterable[NetDef]) -> None:
    """One error for all the operators that the nets need and blobflow lacks."""
    missing = []
    for name, uses in sorted(Counter(str(op.type) for net in nets for op in all_ops(net)).items()):
        try:
            registry.find(name)
        except NetError:
            missing.append(with_uses(name, uses))
    if missing:
        registry.registered()  # a plugin that fails to load is the better explanation
        raise NetError(
            f"{model} needs {counted(len(missing), 'operator')} that blobflow lacks: {listed(missing, MOST_TYPES)}",
            "add your own with bf.register",
        )


def with_uses(operator_type: str, uses: int) -> str:
    """An operator's type as a refusal lists it, with the number of such operators if there are several."""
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
    """The blobs that a net reads before it writes them, each with the operators and input positions that do."""
    written = set() if written is None else written
    reads: dict[str, list[tuple[OpDef, int]]] = {}
    for op in net.op:
        for position, name in enumerate(op.input):
            if name not in written:
                reads.setdefault(name, []).append((op, position))
        # A loop's condition runs before its body. Other nested nets are alternatives.
        nets = sorted(nested_nets(op), key=lambda pair: pair[0] != "cond_net")
        before = set(written if nets else ())
        for role, nested in nets:
            inside = before if role == "cond_net" else set(before)
            for name, readers in outside_reads(nested, inside).items():
                reads.setdefault(name, []).extend(readers)
            written |= inside
        written.update(op.output)
    return reads


def chosen_inputs(given: Sequence[str], reads: Iterable[str]) -> list[str]:
    """The inputs that a user has named."""
    names, known = [given] if isinstance(given, str) else list(given), list(reads)
    for name in names:
        if name not in known:
            raise NetError(f'inputs= names "{name}", which the net does not read', did_you_mean(str(name), known))
    return names


def claimed_example(dims: Iterable[int]) -> tuple[int, ...] | None:
    """For a shape that a file only states, where -1 is any size. None if it is too large to make."""
    shape = tuple(max(size, 1) for size in dims)
    return shape if len(shape) <= MAX_RANK and math.prod(shape) <= _LARGEST_EXAMPLE else None


def example_shape(stand_in: Value) -> tuple[int, ...] | None:
    """The shape of an input's stand-in, unless it is too small to mean anything."""
    return stand_in.shape if getattr(stand_in, "size", 0) > 1 else None
