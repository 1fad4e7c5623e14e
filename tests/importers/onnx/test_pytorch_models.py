"""Models from both of PyTorch's exporters. tools/bench/peers/torch_models.py compares many more."""

import importlib
import runpy
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import blobflow as bf
from support.processes import ROOT

TINY = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 48,
    "vocab_size": 1000,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vit", "llama"])
def test_a_model_matches_pytorch_at_other_sizes(name, tmp_path):
    for package in ("onnxscript", "timm", "transformers"):
        pytest.importorskip(package)
    script = SimpleNamespace(**runpy.run_path(ROOT / "tools/bench/peers/torch_models.py"))
    build, inputs = {
        "vit": (partial(script.timm, "test_vit", img_size=32, depth=1), script.image(32)),
        "llama": (partial(script.transformer, "llama", num_key_value_heads=1, **TINY), script.text(48)),
    }[name]
    model = script.seeded(build, inputs)
    for dynamo in (False, True):
        script.export(model, inputs, tmp_path, dynamo)
        script.record(model, inputs, tmp_path)
        assert script.error(tmp_path) < script.TOLERANCE


@pytest.mark.slow
def test_minilm_with_its_published_weights_in_float_and_quantized_form():
    hub, runtime = pytest.importorskip("huggingface_hub"), importlib.import_module("support.exported").onnxruntime
    try:
        paths = [hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/model{s}.onnx") for s in ("", "_quantized")]
    except OSError:
        pytest.skip("Hugging Face cannot be reached")
    ids = np.random.default_rng(0).integers(1000, 20000, (3, 37))
    feeds = {"input_ids": ids, "attention_mask": (np.arange(37) < [[37], [30], [9]]) + 0, "token_type_ids": 0 * ids}
    floats, integers = (bf.load(path, "cpu").run(feeds)["last_hidden_state"] for path in paths)
    wanted, quantized = (runtime.InferenceSession(path).run(None, feeds)[0] for path in paths)
    assert np.linalg.norm(floats - wanted) < 1e-5 * np.linalg.norm(wanted)
    # One value that rounds the other way changes every later layer's rounding, so only the errors' sizes compare.
    assert np.linalg.norm(integers - wanted) < 1.2 * np.linalg.norm(quantized - wanted)
