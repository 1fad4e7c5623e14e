"""Infers the Specs of a model's inputs, which its files rarely state, by trying candidates with shape inference."""

import heapq
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from blobflow.proto.errors import Error, NetError, did_you_mean
from blobflow.proto.tensors import DATA_TYPES
from blobflow.runtime.compile.graph import Graph
from blobflow.runtime.compile.passes.resolve import analyse, resolve_node
from blobflow.runtime.ir.dims import Dim
from blobflow.runtime.ir.spec import Kind, Spec

_RANKS = range(7)


def input_specs(
    graph: Graph, params: Mapping[str, Spec], examples: Mapping[str, tuple[int, ...] | None]
) -> dict[str, Spec]:
    """Returns each input's Spec.

    It has a dtype or a rank only if the net accepts no other, and sizes only if the net accepts the example that has
    them.
    """
    specs = {name: graph.declared.get(name, Spec()) for name in examples}
    known = analyse(graph, {**params, **specs}, None).specs

    def fitting(name: str, options: Iterable[Spec]) -> list[Spec]:
        """Returns up to two options that the net accepts, which is enough to tell if one is the only fit."""
        taken = (spec for spec in options if _consequences(graph, known, name, spec) is not None)
        return list(itertools.islice(taken, 2))

    first = next(iter(examples), "")
    for name, example in examples.items():
        if name in graph.declared:
            specs[name] = _with_needed_sizes(specs[name], example, partial(fitting, name))
        else:
            # Inputs share the first one's batch size only where their examples show it.
            batch = "N" if name == first or example and example[:1] == (examples[first] or ())[:1] else None
            specs[name] = _only_fit(batch, example, partial(fitting, name))
        for value, spec in (_consequences(graph, known, name, specs[name]) or {}).items():
            known[value] = spec
    return specs


def with_stated(specs: Mapping[str, Spec], stated: Mapping[str, Any]) -> dict[str, Spec]:
    """Returns the inputs' Specs with what the user has stated, as a Spec or as an example whose sizes stay free."""
    specs = dict(specs)
    for name, given in stated.items():
        if name not in specs:
            raise NetError(f'the model has no input "{name}"', did_you_mean(str(name), specs))
        known = specs[name]
        if not isinstance(given, Spec):
            example = np.asarray(given)
            is_ranked = known.shape is not None and len(known.shape) == example.ndim
            given = Spec(known.shape if is_ranked else (None,) * example.ndim, example.dtype)
        shape, dtype = (known.shape if given.shape is None else given.shape), given.dtype or known.dtype
        specs[name] = known.but(shape=shape, dtype=dtype, lod_level=given.lod_level or known.lod_level)
    return specs


def _consequences(graph: Graph, known: Sequence[Spec | None], name: str, spec: Spec) -> dict[int, Spec] | None:
    """Returns the SSA values whose Specs change if an input has `spec`, or None if the net refuses it.

    Only the operators downstream of a change are resolved again, since a model may have hundreds of inputs.
    """
    changed = {graph.inputs[name]: spec} if name in graph.inputs else {}
    pending, last = [node.index for value in changed for node in graph.readers[value]], -1
    while pending:
        if (index := heapq.heappop(pending)) == last:
            continue
        node, last = graph.nodes[index], index
        try:
            outputs = resolve_node(graph, node, [changed.get(v) or known[v] for v in node.inputs], None).outputs
        except Error:
            return None
        for value, output in zip(node.outputs, outputs, strict=True):
            if output != known[value] and (output.kind is not Kind.UNKNOWN or value not in graph.declared_values):
                changed[value] = output
                for reader in graph.readers[value]:
                    heapq.heappush(pending, reader.index)
    return changed


def _only_fit(batch: Dim, example: tuple[int, ...] | None, fitting: Callable[[Iterable[Spec]], list[Spec]]) -> Spec:
    typed = fitting(Spec(dtype=dtype) for dtype in DATA_TYPES)
    if not typed:
        return Spec()
    shaped = fitting([typed[0].but(shape=(batch, *example[1:]))]) if example else []
    shaped = shaped or fitting(typed[0].but(shape=(batch, *[None] * rank)[:rank]) for rank in _RANKS)
    return Spec(shaped[0].shape if len(shaped) == 1 else None, typed[0].dtype if len(typed) == 1 else None)


def _with_needed_sizes(
    declared: Spec, example: tuple[int, ...] | None, fitting: Callable[[Iterable[Spec]], list[Spec]]
) -> Spec:
    """Fills in the sizes of a declaration that has none, from the example.

    A size is taken as required if the net accepts it, and refuses one that is larger by 1.
    """
    if example == () and declared.shape is None and fitting([scalar := declared.but(shape=())]):
        return scalar
    if not example or any(isinstance(size, int) for size in declared.shape or ()):
        return declared
    shape = list(declared.shape or (None if declared.lod_level else "N", *[None] * (len(example) - 1)))
    if len(shape) != len(example) or not fitting([declared.but(shape=shape)]):
        return declared
    for axis, size in list(enumerate(example))[1:]:
        same, other = ([declared.but(shape=(*shape[:axis], n, *shape[axis + 1 :]))] for n in (size, size + 1))
        if fitting(same) and not fitting(other):
            shape[axis] = size
    return declared.but(shape=shape)
