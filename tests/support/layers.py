"""Layers that a GPU fuses, spelled with separate operators."""

import numpy as np

from support.nets import op

LAYER_NORM = op("LayerNorm", "sum scale bias", "y mean std", axis=2, elementwise_affine=1)


def spelled_norm(axes):
    return [
        op("ReduceMean", "x", "mean", axes=axes),
        op("Sub", "x mean", "centred"),
        op("Pow", "centred", "squares", exponent=2.0),
        op("ReduceMean", "squares", "variance", axes=axes),
        op("Sqrt", "variance", "std"),
        op("Div", "centred std", "normal"),
        op("Mul", "normal scale", "y"),
    ]


def encoder(batch=2, length=16, features=8, masked=True, softmax_axis=-1):
    """Self-attention of two heads as Paddle spells it, with the projections, the residual and the norm around it."""
    ops, rng = [], np.random.default_rng(1)
    for name in "qkv":
        ops += [
            op("BatchMatMul", f"x w{name}", f"{name}0", broadcast=1),
            op("Add", f"{name}0 bias", f"{name}1"),
            op("Reshape", f"{name}1", f"{name}2 {name}_shape", shape=[0, 0, 2, features]),
            op("Transpose", f"{name}2", name, axes=[0, 2, 1, 3]),
        ]
    ops += [op("Scale", "q", "scaled", scale=features**-0.5), op("BatchMatMul", "scaled k", "scores", trans_b=1)]
    ops += [op("Add", "scores mask", "scores")] * masked
    ops += [
        op("Softmax", "scores", "p", axis=softmax_axis),
        op("Copy", "p", "kept"),
        op("BatchMatMul", "kept v", "heads"),
    ]
    ops += [op("Transpose", "heads", "t", axes=[0, 2, 1, 3]), op("Reshape", "t", "joined old", shape=[0, 0, -1])]
    ops += [op("Add", "joined x", "sum"), LAYER_NORM]
    width, mask = 2 * features, np.zeros((batch, 1, 1, length), np.float32)
    mask[-1, ..., -3:] = -1e9, -np.inf, -1e4
    shapes = {f"w{name}": rng.standard_normal((width, width), np.float32) / width**0.5 for name in "qkv"}
    return ops, shapes | {"x": (batch, length, width), "bias": (width,), "scale": (width,), "mask": mask}
