"""Einsum, which is computed by transposes, sums and matrix products."""

import math
import re
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

from blobflow.operators.common.summing import summed, times
from blobflow.proto.errors import NetError, ShapeError, counted
from blobflow.runtime.gradient import Backward, Gradients
from blobflow.runtime.ir.dims import Dim, broadcast, check_size, conflict, product
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, Operator, Port
from blobflow.runtime.op.cost import Cost, Specs
from blobflow.runtime.op.registry import register

# A label for each axis: a letter, or for an axis of the ellipsis its distance from the last such axis.
Labels: TypeAlias = list[str | int]

_TERM = re.compile(r"[a-zA-Z]{0,52}(\.\.\.[a-zA-Z]{0,52})?")


@register
class Einsum(Operator):
    """Sums of products in Einstein's notation, as in NumPy. The inputs are combined from the left."""

    inputs = (Port("X0", FLOATS), Port("X", like="X0", optional=True, variadic=True))
    outputs = (Port("Y", like="X0"),)
    allocates = True
    equation: str = arg(doc='A letter for each axis of the inputs and the output, such as "bij,bjk->bik".')

    def check(self) -> None:
        terms, result = self._terms()
        if not all(map(_TERM.fullmatch, [*terms, result])):
            raise NetError(f"equation {self.equation!r:.80} is not in Einstein's notation")
        if self.site.inputs and len(terms) != len(self.site.inputs):
            raise NetError(f"equation has {counted(len(terms), 'term')} for {counted(len(self.site.inputs), 'input')}")
        if any(result.count(letter) > 1 or letter not in "".join(terms) for letter in result.replace(".", "")):
            raise NetError(f'each letter of the output "{result}" must come once, and name an axis of an input')

    def _terms(self) -> tuple[list[str], str]:
        """Returns the inputs' terms and the output's, which by default has the letters that come once, in order."""
        given, arrow, result = self.equation.replace(" ", "").partition("->")
        if not arrow:
            result = "..." + "".join(sorted(c for c in set(given) if c.isalpha() and given.count(c) == 1))
        return given.split(","), result

    def _labels(self, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
        terms, result = self._terms()
        spans = [rank - len(term.replace(".", "")) for term, rank in zip(terms, ranks, strict=True)]
        for term, rank, span in zip(terms, ranks, spans, strict=True):
            if span < 0 or (span and "." not in term):
                raise ShapeError(f'the term "{term}" does not fit an input of {counted(rank, "dimension")}')
        return list(map(_labelled, terms, spans)), _labelled(result, max(spans))

    def _sizes(self, inputs: Sequence[Spec]) -> dict[str | int, Dim]:
        sizes: dict[str | int, Dim] = {}
        for labels, x in zip(self._labels([len(x.shape) for x in inputs])[0], inputs, strict=True):
            for label, size in zip(labels, x.shape, strict=True):
                known, own = sizes.get(label, 1), x.shape[labels.index(label)]
                if conflict(size, own) or (conflict(size, known) and 1 not in (size, known)):
                    raise ShapeError(f"the axes labelled {label if isinstance(label, str) else '...'} differ in size")
                (sizes[label],) = broadcast((known,), (size,))
        return sizes

    def infer(self, *inputs: Spec) -> Spec:
        sizes = self._sizes(inputs)
        return Spec([sizes[label] for label in self._labels([len(x.shape) for x in inputs])[1]])

    def cost(self, inputs: Specs, outputs: Specs) -> Cost:
        return Cost(product(self._sizes(inputs).values()))

    def run(self, *inputs: Array) -> Array:
        terms, result = self._labels([x.ndim for x in inputs])
        y, labels = inputs[0], terms[0]
        for i in range(1, len(inputs)):
            y, labels = _contracted(y, labels, inputs[i], terms[i], {*result}.union(*terms[i + 1 :]))
        y, labels = _reduced(y, labels, result)
        shape: Any = self.infer(*(Spec(x.shape) for x in inputs)).shape
        return y.transpose([labels.index(label) for label in result if label in labels]).reshape(shape).copy()

    def gradient(self, g: Backward) -> Gradients:
        (terms, result), gradients = self._terms(), []
        if any(term.count(letter) > 1 for term in terms for letter in term.replace(".", "")):
            raise NetError("it has no gradient: its equation takes a diagonal")
        for i, term in enumerate(terms):
            equation = f"{','.join([result, *terms[:i], *terms[i + 1 :]])}"
            others = [*g.inputs[:i], *g.inputs[i + 1 :]]
            if "." in term or not set(term) <= set(equation):  # ones supply the axes that nothing else has
                equation, others = f"{equation},{term}", [*others, g.add("Exp", g.zeros(g.inputs[i]))]
            gradient = g.add("Einsum", g.dy, *others, equation=f"{equation}->{term}")
            # Either side may have been broadcast along an axis.
            gradients.append(g.add("ExpandGradient", g.add("Add", gradient, g.zeros(g.inputs[i])), g.inputs[i]))
        return gradients


def _labelled(term: str, span: int) -> Labels:
    before, ellipsis, after = term.partition("...")
    return [*before, *reversed(range(span if ellipsis else 0)), *after]


def _reduced(x: Array, labels: Labels, needed: Collection[str | int]) -> tuple[Array, Labels]:
    """Takes the diagonal of axes that share a label, and sums over the axes that are not needed or have size 1."""
    while twice := [label for label in labels if labels.count(label) > 1]:
        first, second, *_ = (axis for axis, label in enumerate(labels) if label == twice[0])
        x = x.diagonal(0, first, second)
        labels = [*(label for axis, label in enumerate(labels) if axis not in (first, second)), twice[0]]
    axes = tuple(axis for axis, label in enumerate(labels) if label not in needed or x.shape[axis] == 1)
    return summed(x, axes) if axes else x, [label for axis, label in enumerate(labels) if axis not in axes]


def _contracted(a: Array, of_a: Labels, b: Array, of_b: Labels, needed: set[str | int]) -> tuple[Array, Labels]:
    """Multiplies two operands as one batch of matrices, which sums over the labels that are not needed later."""
    b, of_b = _reduced(b, of_b, {*needed, *of_a})
    a, of_a = _reduced(a, of_a, {*needed, *of_b})
    b, of_b = _reduced(b, of_b, {*needed, *of_a})  # an axis that A had with size 1 is now B's alone
    sizes = dict(zip(of_a + of_b, a.shape + b.shape, strict=True))
    batch = [label for label in of_a if label in of_b and label in needed]
    inner = [label for label in of_a if label in of_b and label not in needed]
    rows, columns = [label for label in of_a if label not in of_b], [label for label in of_b if label not in of_a]

    def matrices(x: Array, labels: Labels, *groups: Labels) -> Array:
        ordered = x.transpose([labels.index(label) for group in (batch, *groups) for label in group])
        return ordered.reshape(
            [*(sizes[label] for label in batch), *(math.prod(map(sizes.__getitem__, g)) for g in groups)]
        )

    labels = batch + rows + columns
    check_size(shape := [sizes[label] for label in labels])
    left, right = matrices(a, of_a, rows, inner), matrices(b, of_b, inner, columns)
    return (times(left, right) if inner else left * right).reshape(shape), labels
