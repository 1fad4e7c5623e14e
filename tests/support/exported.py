"""Exports models as ONNX, and runs the files in ONNX Runtime."""

import os
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest

import blobflow as bf
from blobflow.importers import ImportedModel
from blobflow.runtime.ir.spec import Spec

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


Both = namedtuple("Both", "onnx_runtime read_back")


def model_of(net, inputs, outputs, params=()):
    return bf.Model(ImportedModel(net, dict(params), dict.fromkeys(inputs), list(outputs), Path()), "cpu")


def in_onnx_runtime(path, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, options).run(None, feeds)


def run_file(path, feeds, lod=None):
    """Returns the results of a file that passes ONNX's check: ONNX Runtime's, and blobflow's when it reads it back."""
    onnx.checker.check_model(path, full_check=True)
    offsets = {
        f"{name}_lod{at}": np.int64(x) for name, levels in (lod or {}).items() for at, x in enumerate(levels or ())
    }
    model = bf.load(path, "cpu")
    feeds = {name: (feeds | offsets)[name] for name in model.inputs}
    return Both(in_onnx_runtime(path, feeds), list(model.run(feeds).values()))


def exported_results(model, feeds, folder, lod=None, sizes="free", fixed=()):
    """`sizes` is "free", but for the inputs in `fixed`, or "own" to leave the inputs as the model has them."""
    stated = {
        name: x if sizes == "free" and name not in fixed else Spec(x.shape, x.dtype)
        for name, x in feeds.items()
        if name in model.inputs
    }
    model.save(folder / "exported.onnx", None if sizes == "own" else stated)
    return run_file(folder / "exported.onnx", feeds, lod)


def assert_same(results, wanted, rtol=1e-4, atol=5e-5):
    """`atol` may have a number for each output."""
    wanted = list(wanted)
    for outputs in results if isinstance(results, Both) else [results]:
        for got, want, margin in zip(outputs, wanted, np.broadcast_to(atol, len(wanted)), strict=True):
            if want is not None:
                np.testing.assert_allclose(got, want, rtol, margin, strict=True)
