"""RNN, GRU and LSTM. The usual cells become blobflow's fused layers, and any other a loop."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from blobflow.importers.onnx.rules import one_of, rules
from blobflow.importers.onnx.translations.control import iterate
from blobflow.importers.onnx.translations.indexing import reversed_within
from blobflow.importers.onnx.values import END, OnnxWriter, Value
from blobflow.proto.errors import NetError, counted

Activation = Callable[[Value], Value]


class _Cell(NamedTuple):
    gates: Sequence[int]  # ONNX's gates, in the order of blobflow's operator
    activations: Sequence[str]  # those that the operator has


_CELLS = {
    "RNN": _Cell([0], ["tanh"]),
    "GRU": _Cell([1, 0, 2], ["sigmoid", "tanh"]),
    "LSTM": _Cell([0, 2, 3, 1], ["sigmoid", "tanh", "tanh"]),
}
_PLAIN = {name.lower(): name for name in ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")}
_WITH_ALPHA = {name.lower(): name for name in ("LeakyRelu", "ThresholdedRelu", "Elu", "HardSigmoid")}


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float], clip: float | None
) -> list[Activation]:
    """Each function that has parameters takes the next ones from the lists."""
    alpha, beta = iter(alphas), iter(betas)

    def activation(name: str) -> Activation:
        arguments = {"alpha": next(alpha, None)} if name in _WITH_ALPHA else {}
        arguments |= {"beta": next(beta, None)} if name == "hardsigmoid" else {}
        kind = (_PLAIN | _WITH_ALPHA)[one_of("activations", name, *_PLAIN, *_WITH_ALPHA)]
        return lambda x: (x if clip is None else x.maximum(-clip).minimum(clip)).apply(kind, **arguments)

    return list(map(activation, names))


def _layer(
    kind: str,
    net: OnnxWriter,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None,
    lengths: Value | None,
    h: Value | None,
    c: Value | None,
    peepholes: Value | None,
    *,
    direction: str,
    hidden_size: int | None = None,
    layout: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    input_forget: int = 0,
    linear_before_reset: int = 0,
) -> Any:
    one_of("input_forget", input_forget, 0)
    one_of("direction", direction, "forward", "reverse", "bidirectional")
    reverses = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    cell, x = _CELLS[kind], x.with_rank(3).moveaxis(layout, 0)
    h, c = (state and state.with_rank(3) for state in (h, c))
    gates, hidden, count = len(cell.gates), hidden_size or r.size(-1), len(cell.activations)
    names = [name.lower() for name in activations] or [*cell.activations] * 2
    if len(names) < count * len(reverses):
        raise NetError(f"it has {counted(len(names), 'activation')}, but needs {count * len(reverses)}")
    functions = _activations(names, activation_alpha, activation_beta, clip)
    results = []
    for at, reverse in enumerate(reverses):
        biases = _parts(b.pick(0, at), 2, 0) if b else [net.full([gates * hidden], 0, x.dtype)] * 2
        weights = [w.pick(0, at), r.pick(0, at), *biases]
        states = [
            each.pick(layout, at) if each else net.full([x.size(1), hidden], 0, x.dtype)
            for each in (h, c)[: 1 + (kind == "LSTM")]
        ]
        own = names[at * count : (at + 1) * count]
        is_fused = (own == cell.activations or own == ["relu"]) and (kind != "GRU" or linear_before_reset)
        if is_fused and clip is None and not peepholes:
            parts = (_parts(each, gates, 0) for each in weights)
            ordered = [net.concat([each[gate] for gate in cell.gates]) for each in parts]
            options = {"activation": own[0]} if kind == "RNN" else {}
            operands = [x, *ordered, *states, *filter(None, [lengths])]
            results.append(net.apply_many(kind, 1 + len(states), *operands, reverse=reverse, **options))
        else:
            step = functools.partial(
                _STEPS[kind], functions[at * count :], peepholes and peepholes.pick(0, at), bool(linear_before_reset)
            )
            results.append(_looped(step, x, weights, states, lengths, reverse))
    y, *last = (net.apply("Concat", *parts, axis=0, add_axis=True) for parts in zip(*results, strict=True))
    return y.transpose([2, 1, 0, 3] if layout else [1, 0, 2, 3]), *(state.moveaxis(0, layout) for state in last)


def _looped(
    cell: Callable[..., list[Value]],
    x: Value,
    weights: Sequence[Value],
    states: Sequence[Value],
    lengths: Value | None,
    reverse: bool,
) -> list[Value]:
    net, (w, r, w_bias, r_bias) = x.net, weights

    def oriented(sequence: Value) -> Value:
        if not reverse:
            return sequence
        return reversed_within(sequence, lengths, 1, 0) if lengths else sequence.cut(0, -1, -END, -1)

    given = oriented(x).apply("FC", w, w_bias, axis=2)

    def step(number: Value, old: Sequence[Value]) -> Any:
        new = cell(given.take(number, 0), r, r_bias, *old)
        if not lengths:
            return None, new, new[:1]
        is_active = (number < lengths.astype(np.int64)).along(0, 2)
        return None, [is_active.where(*pair) for pair in zip(new, old, strict=True)], [is_active.where(new[0], 0)]

    last, (y,) = iterate(net, x.size(0), None, states, step, 1)
    return [oriented(y), *last]


def _parts(x: Value, count: int, axis: int = -1) -> list[Value]:
    return x.net.apply_many("Split", count, x, axis=axis)


def _simple(f: Sequence[Activation], _: object, __: object, x: Value, r: Value, bias: Value, h: Value) -> list[Value]:
    return [f[0](x + h.apply("FC", r, bias))]


def _gated(
    f: Sequence[Activation], _: object, reset_last: bool, x: Value, r: Value, bias: Value, h: Value
) -> list[Value]:
    given, layers = _parts(x, 3), list(zip(_parts(r, 3, 0), _parts(bias, 3), strict=True))
    update, reset = (f[0](given[gate] + h.apply("FC", *layers[gate])) for gate in (0, 1))
    recurring = reset * h.apply("FC", *layers[2]) if reset_last else (reset * h).apply("FC", *layers[2])
    return [(1 - update) * f[1](given[2] + recurring) + update * h]


def _long(
    f: Sequence[Activation], peepholes: Value | None, _: object, x: Value, r: Value, bias: Value, h: Value, c: Value
) -> list[Value]:
    terms, weights = _parts(x + h.apply("FC", r, bias), 4), _parts(peepholes, 3) if peepholes else []

    def gate(at: int, memory: Value) -> Value:
        return f[0](terms[at] + weights[at] * memory if weights else terms[at])

    c = gate(2, c) * c + gate(0, c) * f[1](terms[3])
    return [gate(1, c) * f[2](c), c]


_STEPS: dict[str, Callable[..., list[Value]]] = {"RNN": _simple, "GRU": _gated, "LSTM": _long}
rules({kind: kind for kind in _CELLS}, _layer)
