"""Tells a predict net's inputs from its weights, by heuristics.

The files do not say which is which: the init net makes the weights, but often a placeholder for each input too. In
doubt a blob is an input, since that mistake only asks for a feed, while the other would compute on a placeholder.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from blobflow.proto import NetDef, OpDef
from blobflow.runtime.ir.values import Checked, Value

Readers = Sequence[tuple[OpDef, int]]

# Layers, by the prefix of their type, with the position of their weight matrix if they have one. A layer takes its
# data first and then its weights. A lookup takes its table first, and then indices and lengths.
_LAYERS = {"Conv": 1, "FC": 1, "SpatialBN": None, "InstanceNorm": None, "LayerNorm": None, "GroupNorm": None}
_LAYERS |= dict.fromkeys(("PRelu", "AffineChannel", "NormalizePlanarYUV", "ElementwiseLinear"))
_RANDOM_FILLS = ("GaussianFill", "UniformFill", "UniformIntFill")
_LOOKUPS = ("Gather", "SparseLengths", "SparseSortedSegment", "SparseUnsortedSegment")


def find_inputs(init: NetDef, predict: NetDef, reads: Mapping[str, Readers], made: Mapping[str, Checked]) -> list[str]:
    """Returns the predict net's inputs, in the order of `external_input` and then of first use.

    `made` holds the blobs that the init net made.
    """
    makers = {name: op.type for op in init.op for name in op.output}
    ordered = [name for name in dict.fromkeys([*predict.external_input, *reads]) if name in reads]
    arrays = {name: made[name] for name in ordered if isinstance(made.get(name), np.ndarray)}
    marked = {name for name, array in arrays.items() if _is_exporters_mark(array, makers.get(name))}
    candidates = [name for name, array in arrays.items() if not _is_weight(array, reads[name])]

    def is_placeholder(name: str) -> bool:
        array, constant = arrays[name], makers.get(name) == "ConstantFill"
        if marked and not constant:  # mobile_exporter marks every input, so a given value is a real one
            return False
        if (constant or array.size <= 1) and _meets_weights(reads[name], made):
            return True
        return (constant or array.dtype.kind == "f") and not array.any()

    def may_be_example(name: str) -> bool:
        return _meets_weights(reads[name], made) or (arrays[name].dtype.kind == "f" and arrays[name].size > 1)

    inputs = {*marked, *filter(is_placeholder, candidates), *(name for name in reads if name not in made)}
    if not inputs:  # every model has an input, so this init net must hold real examples
        inputs = {*candidates[:1], *filter(may_be_example, candidates)}
    if not marked:  # without the exporter's marks, further inputs may have real examples too
        batches = {len(arrays[name]) for name in inputs if name in arrays and arrays[name].ndim > 1} - {1}
        trained = "GivenTensorFill" in makers.values()
        inputs.update(
            name
            for name in candidates
            if (_meets_weights(reads[name], made) and not _counts_up(arrays[name]))
            or (trained and makers.get(name) in _RANDOM_FILLS)  # a trained weight is never a random fill
            or (arrays[name].ndim > 1 and len(arrays[name]) in batches and not _is_multiplied(reads[name]))
        )
    # A blob that equals a known placeholder is a placeholder too.
    placeholders = [arrays[name] for name in inputs if name in arrays]
    inputs.update(name for name in candidates if any(_are_equal(arrays[name], other) for other in placeholders))
    return [name for name in ordered if name in inputs]


def _counts_up(array: Checked) -> bool:
    """Whether the array is 0, 1, 2, ..., like the stored position ids of a sequence model."""
    return array.size > 1 and array.dtype.kind in "iu" and np.array_equal(array.reshape(-1), np.arange(array.size))


def _is_multiplied(readers: Readers) -> bool:
    return any(op.type.endswith("MatMul") for op, _ in readers)


def _are_equal(a: Checked, b: Checked) -> bool:
    return a.dtype == b.dtype and np.array_equal(a, b)


def _is_exporters_mark(array: Checked, maker: str | None) -> bool:
    return maker == "GivenTensorFill" and array.shape == (1, 1) and array.dtype == np.float32 and not array.any()


def _layer(op: OpDef) -> str | None:
    return next((start for start in _LAYERS if op.type.startswith(start)), None)


def taken_as_data(net: NetDef) -> set[str]:
    """Returns the blobs that some layer takes as its data, and that none takes as a weight."""
    layers = [op for op in net.op if _layer(op) and not op.type.endswith("Gradient")]
    return {name for op in layers for name in op.input[:1]} - {name for op in layers for name in op.input[1:]}


def _is_weight(array: Checked, readers: Readers) -> bool:
    """Whether some operator takes the array at a weight's position."""
    for op, position in readers:
        layer = _layer(op)
        if (layer and position == _LAYERS[layer]) or (op.type.startswith(_LOOKUPS) and position == 0):
            if array.size > 1 or array.any():  # a single zero may be a bias, but not a weight matrix
                return True
        elif (layer and position) or (position == 1 and array.size > 1 and _broadcasts(op)):
            return True
    return False


def _broadcasts(op: OpDef) -> bool:
    return any(argument.name == "broadcast" and argument.i for argument in op.arg)


def _meets_weights(readers: Readers, made: Mapping[str, Value]) -> bool:
    """Whether a layer takes the blob as its data, or a lookup in a stored table takes it as indices."""
    return any(
        position > 0 and getattr(made.get(op.input[0]), "size", 0) > 1
        if op.type.startswith(_LOOKUPS)
        else position == 0 and _layer(op) is not None
        for op, position in readers
    )
