"""If, Loop and Scan, and the sequences that they work on."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from blobflow.importers.onnx.rules import rule
from blobflow.importers.onnx.values import END, OnnxWriter, Size, Value
from blobflow.importers.writing.control_flow import branch, loop
from blobflow.importers.writing.writer import NotTranslated
from blobflow.proto.errors import NetError, counted

_MOST_PARTS = 256  # of a split that gets an operator for each. More are made in a loop
Graph = Any  # a Subgraph, which translates itself when it is called
# Takes the iteration's number and the states. Returns whether to go on or None, the next states, and rows to collect.
Step = Callable[[Value, Sequence[Value]], tuple[Value | None, Sequence[Value], Sequence[Value]]]


def _assign(net: OnnxWriter, names: Sequence[str], values: Sequence[Value]) -> None:
    """Writes all the blobs at once, since one's new value may be another's old one."""
    if len(names) != len(values):
        raise NetError(f"its graph gives {counted(len(values), 'result')} where {len(names)} are needed")
    sources = [
        net.copy(x.blob) if x.name in names and x.name != name else x.blob
        for name, x in zip(names, values, strict=True)
    ]
    for name, source in zip(names, sources, strict=True):
        net.copy(source, name)


def choose(
    condition: Value, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]], count: int
) -> Sequence[Value]:
    net = condition.net
    if (known := condition.constant) is not None and known.size == 1:
        return then() if known.item() else otherwise()
    names = [net.fresh() for _ in range(count)]
    branch(net, condition.blob, lambda: _assign(net, names, then()), lambda: _assign(net, names, otherwise()), names)
    return [Value(net, name) for name in names]


def iterate(
    net: OnnxWriter, count: Size | None, condition: Value | None, states: Sequence[Value], step: Step, rows: int
) -> tuple[list[Value], list[Value]]:
    """Emits a loop of at most `count` iterations. Returns the last states, and each kind of row stacked."""
    limit = None if count is None else net.value(count, np.int64).reshape()

    def goes_on(number: Value, wish: Value | None) -> Value:
        tests = [*([number < limit] if limit else []), *([wish.reshape()] if wish else [])]
        return functools.reduce(Value.__and__, tests) if tests else net.value(True)

    zero = net.value(0, np.int64)
    first = [goes_on(zero, condition), zero, *states, *(net.sequence([]) for _ in range(rows))]
    names = [net.fresh() for _ in first]
    _assign(net, names, first)
    net.specs[names[0]] = net.specs[names[0]].but(value=None)  # the body is translated even if it never runs
    _, number, *carried = (Value(net, name) for name in names)

    def emit() -> None:
        wish, following, collected = step(number, carried[: len(states)])
        if len(collected) != rows:
            raise NetError(f"its graph gives {counted(len(collected), 'scan output')}, but it has {rows}")
        arrays = [array.apply("ArrayWrite", row) for array, row in zip(carried[len(states) :], collected, strict=True)]
        later = number + 1
        _assign(net, names, [goes_on(later, wish), later, *following, *arrays])

    loop(net, names[0], emit, names)
    return carried[: len(states)], [_stacked(array, number) for array in carried[len(states) :]]


def _stacked(array: Value, count: Value) -> Value:
    net, spec = array.net, array.spec
    if spec.shape is None or spec.dtype is None:
        return array.apply("ArrayConcat", add_axis=True)
    sizes = [0, *(size if isinstance(size, int) else 0 for size in spec.shape)]
    (y,) = choose(
        count > 0, lambda: [array.apply("ArrayConcat", add_axis=True)], lambda: [net.full(sizes, 0, spec.dtype)], 1
    )
    return y


@rule("If")
def conditional(net: OnnxWriter, condition: Value, *, then_branch: Graph, else_branch: Graph) -> Any:
    return choose(condition, then_branch, else_branch, len(net.wanted))


@rule("Loop")
def general_loop(net: OnnxWriter, count: Value | None, condition: Value | None, *states: Value, body: Graph) -> Any:
    def step(number: Value, given: Sequence[Value]) -> Any:
        wish, *results = body(number, net.value(True), *given)
        # The body may end even a loop that was given no condition. The standard says not, but ONNX Runtime lets it.
        never_ends_it = wish.array is not None and wish.array.all()
        return None if never_ends_it else wish, results[: len(states)], results[len(states) :]

    if body.outputs <= len(states):
        raise NetError("its graph must give a condition, and then each variable")
    last, stacked = iterate(net, count, condition, states, step, body.outputs - 1 - len(states))
    return [*last, *stacked]


@rule("Scan")
def scan(
    net: OnnxWriter,
    *inputs: Value,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> Any:
    if net.opset < 9:
        raise NotTranslated("the batched form of opset 8")
    held = len(inputs) - num_scan_inputs
    if not 0 <= held < len(inputs) or body.outputs < held:
        raise NetError(f"num_scan_inputs={num_scan_inputs} does not fit its inputs and its graph")
    scanned = [
        _oriented(x.moveaxis(axis, 0), backwards)
        for x, axis, backwards in _with_axes(inputs[held:], scan_input_axes, scan_input_directions)
    ]

    def step(number: Value, given: Sequence[Value]) -> Any:
        results = body(*given, *(x.take(number, 0) for x in scanned))
        return None, results[:held], results[held:]

    last, stacked = iterate(net, scanned[0].size(0), None, inputs[:held], step, body.outputs - held)
    rows = _with_axes(stacked, scan_output_axes, scan_output_directions)
    return [
        *last,
        *(
            _oriented(y, backwards).moveaxis(0, axis) if axis else _oriented(y, backwards)
            for y, axis, backwards in rows
        ),
    ]


def _with_axes(values: Sequence[Value], axes: Sequence[int], directions: Sequence[int]) -> Any:
    return zip(
        values,
        itertools.chain(axes, itertools.repeat(0)),
        itertools.chain(directions, itertools.repeat(0)),
        strict=False,
    )


def _oriented(x: Value, backwards: int) -> Value:
    return x.cut(0, -1, -END, -1) if backwards else x


@rule("SequenceEmpty", ignores="dtype")
@rule("SequenceConstruct")
def sequence(net: OnnxWriter, *items: Value) -> Value:
    return net.sequence(items)


def _position(items: Sequence[Value] | None, position: Value | None, end: int = 0) -> int | None:
    """Returns the place in a sequence, if both are known and so need no operator."""
    index = None if position is None else position.constant
    if items is None or index is None or index.size != 1 or not -len(items) <= index.item() < len(items) + end:
        return None
    return int(index.item() + len(items) * (index.item() < 0))


@rule("SequenceAt")
def item(net: OnnxWriter, x: Value, position: Value) -> Value:
    at = _position(x.items, position)
    return x.apply("ArrayRead", position) if at is None or x.items is None else x.items[at]


@rule("SequenceInsert")
def insert(net: OnnxWriter, x: Value, tensor: Value, position: Value | None) -> Value:
    if x.items is not None and (at := _position(x.items, position, 1) if position else len(x.items)) is not None:
        return net.sequence([*x.items[:at], tensor, *x.items[at:]])
    if position:
        return x.apply("ArrayInsert", tensor, position)
    return x.apply("ArrayWrite", tensor)


@rule("SequenceErase")
def erase(net: OnnxWriter, x: Value, position: Value | None) -> Value:
    return x.apply("ArrayErase", position or net.value(-1, np.int64))


@rule("SequenceLength")
def length(net: OnnxWriter, x: Value) -> Value:
    return x.apply("ArrayLength") if x.items is None else net.value(len(x.items), np.int64)


@rule("ConcatFromSequence")
def concat(net: OnnxWriter, x: Value, *, axis: int, new_axis: int) -> Value:
    kind, operands = ("Concat", x.items) if x.items else ("ArrayConcat", [x])
    return net.apply(kind, *operands, axis=axis, add_axis=bool(new_axis))


@rule("SplitToSequence")
def split_up(net: OnnxWriter, x: Value, split: Value | None, *, axis: int, keepdims: int) -> Value:
    if split and split.rank:
        return net.sequence(net.apply_many("Split", split.count, x, split, axis=axis))
    size, width = x.size(axis), split.astype(np.int64) if split else net.value(1, np.int64)
    if (known := width.constant) is not None and known < 1:
        raise NetError(f"split must be at least 1, not {known}")

    def part(start: Any, end: Any) -> Value:
        y = x.cut(axis, start, end)
        return y if split or keepdims else y.apply("Squeeze", dims=[x.axis(axis)])

    if known is not None and isinstance(size, int) and size <= _MOST_PARTS * known:
        return net.sequence([part(start, start + int(known)) for start in range(0, size, int(known))])

    def step(number: Value, parts: Sequence[Value]) -> Any:
        return None, [parts[0].apply("ArrayWrite", part(number * width, (number + 1) * width))], []

    return iterate(net, (size + width - 1) // width, None, [net.sequence([])], step, 0)[0][0]
