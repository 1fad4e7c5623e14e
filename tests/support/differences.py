"""The shared check of a gradient: `add_gradients` against finite differences in float64."""

import numpy as np

import blobflow as bf
from blobflow.training.gradients import add_gradients
from support.nets import op

STEP = 1e-6


def with_loss(ops, weights):
    """The operators, and a loss that is the sum of these outputs times the blobs that weigh them."""
    terms = [op("Mul", f"{y} {weight}", f"{y}.weighted") for y, weight in weights.items()]
    sums = [op("SumElements", f"{y}.weighted", f"{y}.sum") for y in weights]
    return bf.NetDef(
        name="case", op=[*ops, *terms, *sums, op("Sum", " ".join(f"{y}.sum" for y in weights), "the_loss")]
    )


def run(net, feeds, device="cpu", names=()):
    with bf.Workspace(device) as ws:
        for name, value in feeds.items():
            ws.feed(name, value)
        ws.run(net)
        return {name: ws.fetch(name) for name in names}


def blobs_of(gradients):
    return [blob for found in gradients.values() for blob in ([found] if isinstance(found, str) else found)]


def as_dense(found, results, like):
    if isinstance(found, str):
        return results[found]
    dense = np.zeros_like(like)
    np.add.at(dense, results[found[0]], results[found[1]])
    return dense


def check_differences(ops, feeds, outputs, wrt, device, declared=False):
    """Along random directions, for each blob of `wrt`. With `declared`, the net knows its inputs' shapes."""
    rng = np.random.default_rng(1)
    feeds = {name: rng.standard_normal(x) if isinstance(x, tuple) else x for name, x in feeds.items()}
    results = run(bf.NetDef(op=ops), feeds, names=outputs)
    feeds |= {f"{y}.weight": rng.standard_normal(value.shape).astype(value.dtype) for y, value in results.items()}
    forward = with_loss(ops, {y: f"{y}.weight" for y in outputs})
    net = bf.NetDef.FromString(forward.SerializeToString())
    if declared:
        net = bf.Net("case")
        for name, value in feeds.items():
            net.input(name, value.shape, value.dtype)
        for each in forward.op:
            net.append(each)
    gradients = add_gradients(net, "the_loss", wrt)
    assert set(gradients) == set(wrt)
    results = run(net, feeds, device, blobs_of(gradients))
    specs = bf.infer(net, feeds)
    for name in wrt:
        x, got = feeds[name], as_dense(gradients[name], results, feeds[name])
        assert (got.shape, got.dtype) == (x.shape, x.dtype), name
        if isinstance(gradients[name], str):
            assert (specs[gradients[name]].shape, specs[gradients[name]].dtype) == (x.shape, x.dtype), name
        for _ in range(2):
            direction = rng.standard_normal(x.shape)
            above, below = (
                run(forward, feeds | {name: x + step * direction}, names=["the_loss"])["the_loss"]
                for step in (STEP, -STEP)
            )
            np.testing.assert_allclose(
                (got * direction).sum(), (above - below) / (2 * STEP), rtol=1e-6, atol=1e-7, err_msg=name
            )
