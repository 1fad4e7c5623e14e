"""Models from both of PyTorch's exporters. tools/bench/peers/torch_models.py compares many more."""

import runpy
from functools import partial
from types import SimpleNamespace

import pytest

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
