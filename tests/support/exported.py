"""Exports models as ONNX, and runs the files in ONNX Runtime."""

import os
from pathlib import Path

import numpy as np
import pytest

import blobflow as bf
from blobflow.importers import ImportedModel
from blobflow.runtime.ir.spec import Spec

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


def model_of(net, inputs, outputs, params=()):
    return bf.Model(ImportedModel(net, dict(params), dict.fromkeys(inputs), list(outputs), Path()), "cpu")


def run_file(path, feeds, lod=None):
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    offsets = {
        f"{name}_lod{at}": np.int64(x) for name, levels in (lod or {}).items() for at, x in enumerate(levels or ())
    }
    session = onnxruntime.InferenceSession(path, options)
    return session.run(None, {given.name: (feeds | offsets)[given.name] for given in session.get_inputs()})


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
    for got, want in zip(results, wanted, strict=True):
        if want is not None:
            np.testing.assert_allclose(got, want, rtol, atol, strict=True)
