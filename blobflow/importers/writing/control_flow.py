"""Emits Cond and Loop from functions that emit their bodies.

A body reads and writes blobs by name, as the code around it does. Whatever it reads from outside becomes an operand,
and whatever it overwrites becomes a result. So a format whose blocks have parameters and results, such as ONNX, copies
values to and from those names, and collects the results of each iteration in a tensor array.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from blobflow.importers.imported_model import outside_reads
from blobflow.importers.writing.writer import GraphWriter, NotTranslated
from blobflow.operators.control.subnets import check_condition, either
from blobflow.proto import NetDef
from blobflow.runtime.ir.spec import Kind, Spec

_EXACT_ROUNDS = 3  # of translating a loop's body. After them, no size of a carried tensor is taken as known
_MOST_ROUNDS = 8


class _Body(NamedTuple):
    net: NetDef
    written: dict[str, Spec]  # the blobs that outlive it


def known_condition(writer: GraphWriter, condition: str) -> bool | None:
    """Returns a condition's value if it is the same at every run."""
    spec = writer.spec(condition)
    check_condition(spec)
    return spec.value[0] if spec.value and isinstance(spec.value[0], bool) else None


def branch(
    writer: GraphWriter,
    condition: str,
    then: Callable[[], object],
    otherwise: Callable[[], object],
    outputs: Collection[str],
) -> None:
    """Emits `then` for a true condition and `otherwise` for a false one. If it is known, only that one is emitted.

    `outputs` are the new blobs that stay afterwards. One that the chosen branch does not write holds zeros.
    """
    if (known := known_condition(writer, condition)) is not None:
        (then if known else otherwise)()
        return
    bodies = [_body(writer, name, emit, {}, outputs) for name, emit in (("then", then), ("else", otherwise))]
    written = bodies[1].written | bodies[0].written
    for body in bodies:
        with writer.scope("") as rest:
            for name, spec in written.items():
                if name not in body.written and not writer.has(name):
                    _placeholder(writer, name, spec)
        body.net.op.extend(rest.op)
        body.net.external_output.extend(written)
    operands = sorted(_operands(writer, [body.net for body in bodies], ()), key=writer.weights.__contains__)
    for body in bodies:
        body.net.external_input.extend(operands)
    nets = {"then_net": bodies[0].net, "else_net": bodies[1].net}
    weights = sum(name in writer.weights for name in operands)
    writer.ops("Cond", [condition, *operands], list(written), **nets, num_weights=weights or None)


def loop(writer: GraphWriter, condition: str, emit: Callable[[], object], outputs: Collection[str]) -> None:
    """Emits a loop that runs while the blob `condition`, which the body overwrites, is true.

    `outputs` are the blobs that the body is expected to write. A new one holds zeros if the loop never runs.

    A translation may rely on its inputs' sizes and constant values. So `emit` is called again, with less known about
    the carried blobs, until what it has relied on holds for every iteration.
    """
    if known_condition(writer, condition) is False:
        return
    start = {name: writer.spec(name).but(value=None) for name in (condition, *outputs) if writer.has(name)}
    for rounds in range(1, _MOST_ROUNDS + 1):
        body = _body(writer, "loop", emit, start, outputs)
        carried = {name: start.get(name) or writer.spec(name) for name in body.written if writer.has(name)}
        widened = {name: either(spec, body.written[name]) for name, spec in carried.items()}
        if all(repr(spec) == repr(carried[name]) for name, spec in widened.items()):
            break
        start |= widened if rounds < _EXACT_ROUNDS else {name: _sizeless(spec) for name, spec in widened.items()}
    else:
        raise NotTranslated("variables whose ranks or types keep changing")
    for name, spec in body.written.items():
        if name not in carried:
            _placeholder(writer, name, spec)
    body.net.external_output.extend([condition, *body.written])
    operands = [*body.written, *_operands(writer, [body.net], body.written)]
    body.net.external_input.extend(operands)
    writer.ops("Loop", [condition, *operands], list(body.written), body=body.net)


def _body(
    writer: GraphWriter, name: str, emit: Callable[[], object], start: Mapping[str, Spec], outputs: Collection[str]
) -> _Body:
    with writer.scope(name) as net:
        writer.specs.update(start)
        emit()
        written = {blob: writer.specs[blob] for op in net.op for blob in op.output}
    return _Body(net, {blob: spec for blob, spec in written.items() if blob in outputs or writer.has(blob)})


def _sizeless(spec: Spec) -> Spec:
    return spec.but(shape=spec.shape and (None,) * len(spec.shape), value=None)


def _placeholder(writer: GraphWriter, name: str, like: Spec) -> None:
    """Gives a blob a value that keeps as much of `like` known as it can."""
    if like.kind is Kind.ARRAY:
        writer.op("CreateArray", [], name)
    else:
        shape = [size if isinstance(size, int) else 0 for size in like.shape or ()]
        writer.op("ConstantFill", [], name, shape=shape, dtype=like.dtype or np.dtype(np.float32))


def _operands(writer: GraphWriter, nets: Sequence[NetDef], carried: Collection[str]) -> list[str]:
    """Returns the outside blobs that the nets use, besides `carried`.

    A small constant is made inside the nets instead, where the shapes that it determines are then known.
    """
    operands: dict[str, None] = {}
    for net in nets:
        written = {name for op in net.op for name in op.output}
        used = [*outside_reads(net), *(name for name in net.external_output if name not in written)]
        with writer.scope("") as constants:
            for name in dict.fromkeys(name for name in used if name not in carried):
                spec: Any = writer.spec(name)
                if spec.value and spec.dtype.kind in "if" and all(isinstance(x, int | float) for x in spec.value):
                    values = np.array(spec.value, spec.dtype)
                    writer.op("GivenTensorFill", [], name, shape=spec.shape, dtype=spec.dtype, values=values)
                else:
                    operands[name] = None
        constants.op.extend(net.op)
        del net.op[:]
        net.op.extend(constants.op)
    return list(operands)
