"""Decoding of sequences: the best tags under a conditional random field, and the results of a beam search."""

from typing import Any

import numpy as np

from blobflow.operators.common.arrays import check_range
from blobflow.operators.math.variadic import one_shape
from blobflow.proto.errors import DataError, ShapeError
from blobflow.runtime.gradient import stops
from blobflow.runtime.ir.dims import shapes_conflict, show
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array, LoDTensor, Value
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOATS, INDICES, INT64, Operator, Port
from blobflow.runtime.op.registry import register


def _best_path(emissions: Array, into: Array, ends: Array) -> tuple[list[int], Array]:
    """Returns the tags and the score of one sequence. `into[j, i]` is the score of going from tag i to tag j."""
    scores = np.empty_like(emissions)  # of the best path to each tag at each step
    scores[0] = emissions[0] + ends[0]
    for step in range(1, len(emissions)):
        np.add((into + scores[step - 1]).max(axis=1), emissions[step], out=scores[step])
    totals = scores[-1] + ends[1]
    tags = [int(totals.argmax())]
    for earlier in scores[-2::-1]:
        tags.append(int((into[tags[-1]] + earlier).argmax()))
    return tags[::-1], totals.max()


@register
class ViterbiDecode(Operator):
    """For each sequence, the tags with the highest sum of emission and transition scores, and that sum.

    The emissions are (sequences, steps, tags) with `lengths`, and the path is then 0 past each length. Otherwise they
    are (rows, tags) with a LoD, and the path is a column. `transitions[i, j]` scores tag j after tag i, and the two
    rows of `ends` score the first tag and the last.
    """

    inputs = (
        Port("emissions", FLOATS, rank=2, or_more=True, ragged=True),
        Port("transitions", like="emissions", rank=2),
        Port("ends", like="emissions", rank=2),
        Port("lengths", INDICES, rank=1, optional=True),
    )
    outputs = (Port("path", INT64), Port("scores", like="emissions", optional=True))
    host_only = allocates = True
    gradient = stops
    trim: bool = arg(default=False, doc="The path has only as many steps as the longest sequence.")

    def infer(self, x: Spec, transitions: Spec, ends: Spec, lengths: Spec | None = None) -> tuple[Spec, Spec]:
        if x.ragged or len(x.shape) != 2 + (lengths is not None) or bool(x.lod_level) == (lengths is not None):
            raise ShapeError("the emissions need either three dimensions and lengths, or two dimensions and a LoD")
        if (tags := x.shape[-1]) == 0:
            raise ShapeError("there are no tags")
        given, needed = (transitions, ends, lengths), ((tags, tags), (2, tags), x.shape[:1])
        for port, spec, shape in zip(self.inputs[1:], given, needed, strict=True):
            if spec is not None and shapes_conflict(spec.shape, shape):
                raise ShapeError(f"{port.name} has shape {show(spec.shape)}, but needs {show(shape)}")
        if lengths is None:
            return Spec((x.shape[0], 1), lod_level=x.lod_level), Spec((None,))
        return Spec((x.shape[0], None if self.trim else x.shape[1])), Spec(x.shape[:1])

    def run(self, x: Any, transitions: Array, ends: Array, lengths: Any = None) -> tuple[Value, Array]:
        if isinstance(x, LoDTensor):
            rows, starts, lengths = x.data, x.lod[-1][:-1], np.diff(x.lod[-1])
            if x.lod[-1][-1] != len(rows):
                raise DataError(f"the sequences end at row {x.lod[-1][-1]}, but there are {len(rows)} rows")
        else:
            check_range(lengths, 0, x.shape[1] + 1, "length")
            rows, starts = x.reshape(-1, x.shape[2]), np.arange(len(x)) * x.shape[1]
        path, scores, into = np.zeros(len(rows), np.int64), np.zeros(len(lengths), rows.dtype), transitions.T.copy()
        for i in np.flatnonzero(lengths):
            steps = slice(starts[i], starts[i] + lengths[i])
            path[steps], scores[i] = _best_path(rows[steps], into, ends)
        if isinstance(x, LoDTensor):
            return x.holding(path.reshape(-1, 1)), scores
        return path.reshape(x.shape[:2])[:, : lengths.max(initial=0) if self.trim else None].copy(), scores


@register
class GatherTree(Operator):
    """The whole sequences that a beam search ends with. Both inputs are (steps, batch, beams), and a parent is the beam
    of the step before that an id continues."""

    inputs = (Port("ids", INDICES, rank=3), Port("parents", like="ids", rank=3))
    outputs = (Port("Y", like="ids"),)
    host_only = allocates = True
    gradient = stops

    def infer(self, ids: Spec, parents: Spec) -> Spec:
        return Spec(one_shape(ids, parents))

    def run(self, ids: Array, parents: Array) -> Array:
        check_range(parents[1:], 0, ids.shape[2], "parent")
        y, beams = np.empty_like(ids), np.broadcast_to(np.arange(ids.shape[2]), ids.shape[1:])
        for step in reversed(range(len(ids))):
            y[step], beams = (np.take_along_axis(x[step], beams, 1) for x in (ids, parents))
        return y
