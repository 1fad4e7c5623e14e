"""The shared check of an operator: values, inferred against actual shapes, and inputs left alone."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest

import blobflow as bf
from blobflow.runtime.op.registry import find


@dataclass
class Case:
    """`inputs` holds arrays, or shapes for seeded float32 ones. `reference` is written another way than the kernel."""

    op: bf.OpDef
    inputs: list
    reference: Callable | None = None
    raises: str | None = None
    tolerance: float = 1e-5


def check(case, device):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(x).astype(np.float32) if isinstance(x, tuple) else x for x in case.inputs]
    feeds = dict(zip(case.op.input, arrays, strict=True))
    net = bf.NetDef(name="case", op=[case.op])
    with bf.Workspace(device) as ws:
        for name, array in feeds.items():
            ws.feed(name, array)
        if case.raises:
            with pytest.raises(bf.Error, match=case.raises):
                ws.run(net)
            return
        held = {name: ws.blobs[name] for name in feeds}
        ws.run(net)
        expected = case.reference(*arrays)
        expected = expected if isinstance(expected, tuple) else (expected,)
        for name, want in zip(case.op.output, expected, strict=False):
            got, want = ws.fetch(name), np.asarray(want)
            assert got.shape == want.shape
            if got.dtype.kind == "f":
                np.testing.assert_allclose(got, want, rtol=case.tolerance, atol=case.tolerance)
            else:
                np.testing.assert_array_equal(got, want)
        check_inference(net, feeds, {name: ws.fetch(name) for name in case.op.output})
        if device == "cpu" and find(case.op.type).allocates:
            assert not any(np.shares_memory(ws.blobs[y], x) for y in case.op.output for x in held.values())
        for name, array in feeds.items():
            ws.blobs[name] = held[name]
            np.testing.assert_array_equal(ws.fetch(name), array)


def check_inference(net, feeds, results, complete=False):
    """What `infer` says agrees with the results. With `complete`, it must know every dimension."""
    specs = bf.infer(net, feeds)
    for name, result in results.items():
        assert_describes(specs[name], result, name)
        assert not complete or specs[name].shape == result.shape, name


def assert_describes(spec, result, name=""):
    assert spec.dtype is not None and spec.dtype == result.dtype, name
    assert len(spec.shape) == result.ndim, name
    assert all(dim == size for dim, size in zip(spec.shape, result.shape, strict=True) if isinstance(dim, int)), name
